"""The base of a PEFT model on the Hugging Face hub, which need not be stored a second time."""

import json
import sys
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn

from trackstop.errors import TrackstopError

_CHUNK_VALUES = 2**20
_FIRST_VALUES = 64
_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Revision:
    """A commit of a hub repository, and its `folder` in this machine's cache."""

    repository: str
    commit: str
    folder: Path


@dataclass(frozen=True)
class HubTensor:
    """A weight that is the tensor `name` of a file on the hub, cast to `dtype`."""

    repository: str
    commit: str
    file: str
    name: str
    dtype: str

    def read(self) -> torch.Tensor:
        """Get it from the cache, or else from the hub.

        Raises:
            TrackstopError: Neither has it.
        """
        try:
            from huggingface_hub import hf_hub_download, try_to_load_from_cache

            path = try_to_load_from_cache(self.repository, self.file, revision=self.commit)
            if not isinstance(path, str):
                path = hf_hub_download(self.repository, self.file, revision=self.commit)
            with safetensors.safe_open(path, "pt", backend="pread") as opened:
                tensor: torch.Tensor = opened.get_tensor(self.name)
        except Exception as error:  # The hub's client has many kinds of error.
            raise TrackstopError(
                f"The frozen weights are those of {self.repository} at revision {self.commit} on "
                f"the Hugging Face hub, which cannot be had ({type(error).__name__}). Install "
                "huggingface_hub and get access, or copy that revision into your hub cache."
            ) from error
        return tensor.to(getattr(torch, self.dtype))


@dataclass(frozen=True)
class _CachedTensor:
    """One that lies in a safetensors file from the byte `start` on."""

    revision: Revision
    file: Path
    name: str
    dtype: torch.dtype
    start: int

    def equals(self, tensor: torch.Tensor) -> bool:
        """Whether it casts to `tensor`. It is read piece by piece, to take no memory."""
        values = tensor.detach().reshape(-1)
        with self.file.open("rb") as opened:
            opened.seek(self.start)
            for piece in (values[:_FIRST_VALUES], *values[_FIRST_VALUES:].split(_CHUNK_VALUES)):
                stored = torch.empty(len(piece), dtype=self.dtype, device="cpu")
                if opened.readinto(stored.view(torch.uint8).numpy().data) != stored.nbytes:
                    return False
                if not torch.equal(stored.to(piece.dtype), piece.cpu()):
                    return False
        return True


def referring_to_hub(weights: Mapping[str, Any], revisions: list[Revision]) -> dict[str, Any]:
    """`weights`, with a `HubTensor` in place of each one that equals a tensor of `revisions`.

    They are matched by their values, since Transformers and PEFT both rename them.
    """
    by_shape = _cached_tensors(revisions)
    found: dict[object, Any] = {}  # Tied weights are compared once.

    def reference(tensor: torch.Tensor) -> Any:
        equal = (each for each in by_shape[tuple(tensor.shape)] if each.equals(tensor))
        if (match := next(equal, None)) is None:
            return tensor
        revision, dtype = match.revision, str(tensor.dtype).removeprefix("torch.")
        return HubTensor(revision.repository, revision.commit, match.file.name, match.name, dtype)

    referring = dict(weights)
    for key, value in weights.items():
        is_plain = type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided
        if by_shape and is_plain and value.is_floating_point():
            if id(value) not in found:
                found[id(value)] = reference(value)
            referring[key] = found[id(value)]
    return referring


def cached_revisions(module: nn.Module) -> list[Revision]:
    """Those that the base of a PEFT model may be, likeliest first. It makes no request.

    A model remembers only its repository's name, so the caller must compare the weights.
    """
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(module, peft.PeftModel):
        return []
    name = getattr(module.get_base_model(), "name_or_path", None)
    if not name or Path(name).exists():
        return []
    from huggingface_hub import constants

    cached = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    main = cached / "refs" / "main"
    latest = main.read_text(encoding="utf-8").strip() if main.is_file() else None
    folders = sorted(cached.glob("snapshots/*"), key=lambda each: (each.name != latest, each.name))
    return [Revision(name, folder.name, folder) for folder in folders]


def _cached_tensors(revisions: list[Revision]) -> dict[tuple[int, ...], list[_CachedTensor]]:
    by_shape = defaultdict(list)
    for revision in revisions:
        for file in sorted(revision.folder.glob("*.safetensors")):
            try:
                with safetensors.safe_open(file, "numpy"), file.open("rb") as opened:
                    length = int.from_bytes(opened.read(8), "little")
                    entries = json.loads(opened.read(length))
            except (OSError, safetensors.SafetensorError):  # The cache is damaged.
                continue
            for name, entry in entries.items():
                if dtype := _TYPES.get(entry.get("dtype")):
                    start = 8 + length + entry["data_offsets"][0]
                    cached = _CachedTensor(revision, file, name, dtype, start)
                    by_shape[tuple(entry["shape"])].append(cached)
    return by_shape
