"""Nested state as a safetensors file: the tensors, and a JSON tree of the rest. No pickle."""

import base64
import ctypes
import json
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
import xxhash

from trackstop.checkpoints.files import Details, FrozenLinks, Header, find_frozen, read_header
from trackstop.checkpoints.hub import HubTensor
from trackstop.checkpoints.integrity import (
    CHECKSUM_KEY,
    METADATA_KEY,
    DamagedFileError,
    file_checksum,
    is_sound,
)
from trackstop.compat.torch import shard_offset
from trackstop.errors import TrackstopError
from trackstop.journal import records
from trackstop.model.shards import is_sharded, local
from trackstop.system.files import replacing

Tensors = dict[str, torch.Tensor]

form_of = attrgetter("shape", "dtype", "device")
"""What two tensors must share for one to be copied into the other as it is."""

_PLAIN = (type(None), bool, int, float, str)
_STORABLE = {torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.bool}
_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}


@dataclass(frozen=True)
class Shard:
    """One rank's piece of a tensor of `shape`, which starts at `offset`."""

    piece: torch.Tensor
    shape: Sequence[int]
    offset: Sequence[int]


def pack(value: object, tensors: Tensors, path: str = "") -> object:
    """Return `value` as a JSON tree, putting its tensors into `tensors` under their paths."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, torch.Tensor):
        return _pack_tensor(value, tensors, path)
    if isinstance(value, Mapping):
        prefix = f"{path}/" if path else ""
        if _are_plain_tensors(value):  # Most state is, and it may have thousands of entries.
            keys = list(value)
            paths = [prefix + key for key in keys] if prefix else keys
            if tensors.keys().isdisjoint(paths):
                tensors.update(zip(paths, value.values(), strict=True))
                return {"tensors": [prefix, keys]}
        pairs = [[pack(k, tensors), pack(v, tensors, f"{prefix}{k}")] for k, v in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple | set | frozenset | deque):
        items = [pack(item, tensors, f"{path}/{i}") for i, item in enumerate(value)]
        if isinstance(value, deque):
            return {"deque": [items, value.maxlen]}
        for label, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                return {label: items}
        return items
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        name = pack(torch.from_numpy(np.array(value)), tensors, path)
        return {"array" if isinstance(value, np.ndarray) else "scalar": name}
    if isinstance(value, HubTensor):
        return {"hub": list(astuple(value))}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, torch.dtype | torch.device):
        return {type(value).__name__: str(value).removeprefix("torch.")}
    raise TrackstopError(
        f"{path or 'The state'} holds a {type(value).__name__}, which cannot be saved without "
        "pickle. Have its state_dict() return tensors, arrays, numbers, strings and containers."
    )


def unpack(tree: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """Undo `pack`. A piece of a distributed tensor comes back as a `Shard`."""
    if isinstance(tree, list):
        return [unpack(item, tensors) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "tensors":
        prefix, keys = content
        return {key: tensors[prefix + key] for key in keys}
    content = unpack(content, tensors)
    match kind:
        case "dict":
            return dict(content)
        case "counter":
            return Counter(dict(content))
        case "deque":
            return deque(*content)
        case "array":
            return content.numpy()
        case "scalar":
            return content.numpy()[()]
        case "complex":
            return torch.view_as_complex(content)
        case "sparse":
            *parts, layout = content
            coo = torch.sparse_coo_tensor(*parts, check_invariants=True).coalesce()
            return coo.to_sparse(layout=getattr(torch, layout))
        case "shard":
            return Shard(*content)
        case "hub":
            return HubTensor(*content).read()
        case "bytes":
            return base64.b64decode(content)
        case "dtype":
            return getattr(torch, content)
        case "device":
            return torch.device(content)
    if kind not in _SEQUENCES:
        raise TrackstopError(f"A later trackstop stored a {kind!r} in this checkpoint: upgrade.")
    return _SEQUENCES[kind](content)


def survives(value: object) -> bool:
    """Whether `value` would come back from a file with the types that it has."""
    tensors: Tensors = {}
    try:
        return repr(unpack(pack(value, tensors), tensors)) == repr(value)
    except TrackstopError:
        return False


def identity(tensor: torch.Tensor) -> object:
    """What two tensors share only if they have the same values."""
    address = torch.Tensor.data_ptr(tensor)
    if address == 0:  # A subclass that wraps other tensors has no memory of its own.
        return id(tensor)
    return address, form_of(tensor), tensor.stride(), tensor.is_conj(), tensor.is_neg()


def on_host(tensors: Tensors) -> Tensors:
    """The tensors as `write` takes them. Only those that are not so already are copied."""
    moved: dict[object, torch.Tensor] = {}
    for tensor in tensors.values():
        if (key := identity(tensor)) not in moved:
            moved[key] = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    return {name: moved[identity(tensor)] for name, tensor in tensors.items()}


def digest(tensor: torch.Tensor) -> bytes:
    """A digest of the bytes of a contiguous CPU tensor."""
    if tensor.numel() == 0:
        return xxhash.xxh3_128_digest(b"")
    if tensor.data_ptr() == 0:
        raise TrackstopError(f"A {type(tensor).__name__} cannot be written without a copy.")
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    whole = xxhash.xxh3_128()
    whole.update(memoryview(memory))  # Unlike the one-shot function, this lets other threads run.
    return whole.digest()


def write(
    file: Path,
    tree: object,
    tensors: Tensors,
    about: Mapping[str, object],
    details: Details | None = None,
    frozen: FrozenLinks | None = None,
) -> None:
    """Write contiguous CPU tensors atomically. Tied tensors are stored under their first name."""
    header = Header(format=records.FORMAT, about=dict(about), tree=tree)
    first_names: dict[object, str] = {}
    for name, tensor in tensors.items():
        if (first := first_names.setdefault(identity(tensor), name)) != name:
            header.setdefault("tied", {})[name] = first
    if details:
        header["details"] = details
    if frozen:
        header["frozen"] = frozen
    stored = {name: tensors[name] for name in first_names.values()}
    specs = {
        name: safetensors.TensorSpec(
            dtype=str(tensor.dtype).removeprefix("torch."),
            shape=tensor.shape,
            data_ptr=tensor.data_ptr(),
            data_len=tensor.nbytes,
        )
        for name, tensor in stored.items()
    }
    text = json.dumps(header)
    metadata = {"format": "pt", METADATA_KEY: text, CHECKSUM_KEY: _checksum(text, stored)}
    file.parent.mkdir(exist_ok=True)
    with replacing(file) as draft:
        try:
            safetensors.serialize_file(specs, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None


def read(file: Path) -> Any:
    """The state that a file itself holds, in memory of its own.

    Raises:
        DamagedFileError: It fails its checksum.
    """
    header = read_header(file)
    with safetensors.safe_open(file, "pt", backend="pread") as opened:
        metadata = opened.metadata()
        tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
    if (stored := metadata.get(CHECKSUM_KEY)) and stored != _checksum(
        metadata[METADATA_KEY], tensors
    ):
        raise DamagedFileError(file)
    return _unpacked(header, tensors)


@torch.no_grad()
def read_into(file: Path, state: object) -> Any:
    """As `read`, but one tensor at a time, and into those of `state` that have the same form."""
    if not is_sound(file):
        raise DamagedFileError(file)
    header, live = read_header(file), Tensors()
    pack(state, live)
    tensors = {}
    with safetensors.safe_open(file, "pt", backend="pread") as opened:
        for name in opened.keys():  # noqa: SIM118
            tensor, target = opened.get_tensor(name), live.get(name)
            fits = target is not None and form_of(target) == form_of(tensor)
            tensors[name] = live[name].detach().copy_(tensor) if fits else tensor
    return _unpacked(header, tensors)


def read_frozen(links: FrozenLinks, folder: Path) -> dict[str, Any]:
    """The weights that a file in `folder` links to."""
    weights: dict[str, Any] = {}
    for name in sorted({name for name, _ in links.values()}):
        held = read(find_frozen(folder, name))
        weights |= {key: held[key] for key, (holder, _) in links.items() if holder == name}
    return weights


def read_weights(files: Sequence[Path]) -> dict[str, Any]:
    """Whole weights from one file, or from the files of every rank of a sharded model."""
    weights: dict[str, Any] = {}
    for file in files:
        frozen = read_frozen(read_header(file).get("frozen", {}), file.parent)
        for key, value in (frozen | read(file)).items():
            if not isinstance(value, Shard):
                weights.setdefault(key, value)
                continue
            if key not in weights:
                weights[key] = value.piece.new_empty(value.shape)
            ranges = zip(value.offset, value.piece.shape, strict=True)
            weights[key][tuple(slice(at, at + size) for at, size in ranges)] = value.piece
    return weights


def _unpacked(header: Header, tensors: Tensors) -> Any:
    tied = {name: tensors[first] for name, first in header.get("tied", {}).items()}
    return unpack(header["tree"], tensors | tied)


def _checksum(header: str, tensors: Tensors) -> str:
    return file_checksum(header, {name: digest(tensor) for name, tensor in tensors.items()})


def _are_plain_tensors(mapping: Mapping[Any, Any]) -> bool:
    values = mapping.values()
    kinds = set(map(type, values))
    if not kinds <= {torch.Tensor, torch.nn.Parameter} or set(map(type, mapping)) != {str}:
        return False
    forms = set(map(attrgetter("layout", "dtype", "is_meta"), values))
    return all(
        layout == torch.strided and dtype in _STORABLE and not is_meta
        for layout, dtype, is_meta in forms
    )


def _pack_tensor(tensor: torch.Tensor, tensors: Tensors, path: str) -> object:
    if is_sharded(tensor):
        piece = pack(local(tensor), tensors, path)
        return {"shard": [piece, list(tensor.shape), shard_offset(tensor)]}  # type: ignore[arg-type]
    if tensor.layout != torch.strided:
        coo, layout = tensor.to_sparse_coo().coalesce(), str(tensor.layout).removeprefix("torch.")
        parts = [coo.indices(), coo.values(), list(coo.shape), layout]
        return {"sparse": pack(parts, tensors, path)}
    if tensor.dtype == torch.complex128:
        return {"complex": pack(torch.view_as_real(tensor), tensors, path)}
    if tensor.is_quantized or tensor.is_meta:
        raise TrackstopError(
            f"{path} is a {'meta' if tensor.is_meta else 'quantized'} tensor, which cannot be "
            "saved. Track the model with real weights, and quantize it afterwards."
        )
    while path in tensors:
        path += "'"
    tensors[path] = tensor
    return {"tensor": path}
