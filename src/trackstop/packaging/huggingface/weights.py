"""Putting the weights of a Transformers model, and of its adapter, into a package."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from trackstop.checkpoints import in_model
from trackstop.checkpoints.files import read_header
from trackstop.packaging.huggingface.fit import Parts

Locations = dict[str, tuple[str, str]]
"""For each weight of the Transformers model, its file in ``model/`` and its name there."""

_INDEX = "model.safetensors.index.json"
_WRAPPERS = re.compile(r"\.(base_layer|original_module)(?=\.)")


def write_adapter(parts: Parts, weights: Mapping[str, Any], folder: Path) -> None:
    """Write the active adapter as PEFT does."""
    import peft

    adapter = peft.get_peft_model_state_dict(
        parts.module, dict(weights), str(parts.adapter), save_embedding_layers=False
    )
    tensors = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in adapter.items()}
    _save(tensors, folder / "peft" / "adapter_model.safetensors")


def link_base(
    parts: Parts, weights: Mapping[str, Any], folder: Path, checkpoint: Path
) -> Locations | None:
    """Use the files of the checkpoint that `weights` are from, if they hold the whole model."""
    held: Locations = {}
    for file in in_model.link_into(folder, checkpoint):
        place = file.relative_to(folder / in_model.FOLDER).as_posix()
        with safetensors.safe_open(file, "pt") as opened:
            names = {name: name for name in opened.keys()}  # noqa: SIM118
        names |= read_header(file).get("tied", {})
        held |= {key: (place, name) for key, name in names.items()}
    wanted = base_names(parts, weights)
    if not wanted.keys() <= held.keys():
        return None
    if parts.adapter is None and not (folder / in_model.FOLDER / in_model.WHOLE_FILE).exists():
        index = {"metadata": {}, "weight_map": {name: place for place, name in held.values()}}
        (folder / in_model.FOLDER / _INDEX).write_text(json.dumps(index), encoding="utf-8")
    return {name: held[key] for key, name in wanted.items()}


def write_base(parts: Parts, weights: Mapping[str, Any], folder: Path) -> Locations:
    """Write the weights of the Transformers model. Tied ones are stored once."""
    _remove_weights(folder)
    tensors: dict[str, torch.Tensor] = {}
    first_names: dict[object, str] = {}
    locations = {}
    for key, name in base_names(parts, weights).items():
        tensor = weights[key].detach()
        stored_as = first_names.setdefault((tensor.data_ptr(), tensor.shape), name)
        if stored_as == name:
            tensors[name] = tensor.cpu().contiguous()
        locations[name] = in_model.WHOLE_FILE, stored_as
    _save(tensors, folder / in_model.FOLDER / in_model.WHOLE_FILE)
    return locations


def base_names(parts: Parts, weights: Mapping[str, Any]) -> dict[str, str]:
    """The keys of `weights` that belong to the Transformers model, and their names in it."""
    if parts.adapter is None:
        return {key: key for key in weights}
    prefix = next(f"{name}." for name, each in parts.module.named_modules() if each is parts.base)
    return {
        key: _WRAPPERS.sub("", key).removeprefix(prefix)
        for key in weights
        if key.startswith(prefix) and parts.module.peft_config.keys().isdisjoint(key.split("."))
    }


def _remove_weights(folder: Path) -> None:
    for each in (folder / in_model.FOLDER).iterdir():
        if each.is_dir():
            shutil.rmtree(each)
        elif "safetensors" in each.name:
            each.unlink()


def _save(tensors: dict[str, torch.Tensor], file: Path) -> None:
    safetensors.torch.save_file(tensors, file, {"format": "pt"})
