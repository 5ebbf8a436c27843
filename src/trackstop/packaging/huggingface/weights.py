"""Putting the weights of a Transformers model, and of its adapter, into a package."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from trackstop.packaging.huggingface.fit import Parts

Locations = dict[str, tuple[str, str]]
"""For each weight of the Transformers model, its file in ``model/`` and its name there."""

_FILE = "model.safetensors"
_WRAPPERS = re.compile(r"\.(base_layer|original_module)(?=\.)")


def write_adapter(parts: Parts, weights: Mapping[str, Any], folder: Path) -> None:
    """Write the active adapter as PEFT does."""
    import peft

    adapter = peft.get_peft_model_state_dict(
        parts.module, dict(weights), str(parts.adapter), save_embedding_layers=False
    )
    tensors = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in adapter.items()}
    _save(tensors, folder / "peft" / "adapter_model.safetensors")


def write_base(parts: Parts, weights: Mapping[str, Any], folder: Path) -> Locations:
    """Write the weights of the Transformers model. Tied ones are stored once."""
    tensors: dict[str, torch.Tensor] = {}
    first_names: dict[object, str] = {}
    locations = {}
    for key, name in base_names(parts, weights).items():
        tensor = weights[key].detach()
        stored_as = first_names.setdefault((tensor.data_ptr(), tensor.shape), name)
        if stored_as == name:
            tensors[name] = tensor.cpu().contiguous()
        locations[name] = _FILE, stored_as
    _save(tensors, folder / "model" / _FILE)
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


def _save(tensors: dict[str, torch.Tensor], file: Path) -> None:
    safetensors.torch.save_file(tensors, file, {"format": "pt"})
