"""The attributes that changed while a model trained, as JSON in the header of its best weights.

The file goes to MLflow, so secrets and what looks like rows of data are left out.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trackstop.checkpoints import statefile
from trackstop.errors import TrackstopError
from trackstop.model.attributes import ABSENT, SMALL, Path, Values, is_array
from trackstop.store.masking import is_secret, mask_text

Entry = dict[str, Any]
"""``path``, and then ``tree`` and ``tensors`` as `statefile.pack` makes them, or ``absent``.

One with only a path says that the attribute had changed, and could not be stored.
"""

_LONGEST_TEXT = 200
_MOST_ITEMS = 64


def encode(changes: Mapping[Path, Any], row_shapes: Collection[Sequence[int]]) -> list[Entry]:
    """The entries for `changes`. `row_shapes` are the shapes of one row of the model's inputs."""
    entries = []
    for path, value in changes.items():
        if not all(type(part) in (str, int) for part in path) or isinstance(value, dict):
            continue
        entry: Entry = {"path": list(path)}
        if value is ABSENT:
            entry["absent"] = True
        elif _may_be_stored(str(path[-1]), value, row_shapes):
            entry |= _packed(value)
        entries.append(entry)
    return entries


def decode(entries: Sequence[Entry]) -> tuple[Values, list[Path]]:
    """The stored values, and the paths of those that could not be stored."""
    values: Values = {}
    unknown = []
    for entry in entries:
        path = tuple(entry["path"])
        if "tree" in entry:
            tensors = {
                name: torch.tensor(numbers, dtype=getattr(torch, dtype)).reshape(shape)
                for name, (dtype, shape, numbers) in entry["tensors"].items()
            }
            values[path] = statefile.unpack(entry["tree"], tensors)
        elif entry.get("absent"):
            values[path] = ABSENT
        else:
            unknown.append(path)
    return values, unknown


def _may_be_stored(name: str, value: Any, row_shapes: Collection[Sequence[int]]) -> bool:
    if isinstance(value, str):
        is_private = is_secret(name, value) or mask_text(value) != value
        return len(value) <= _LONGEST_TEXT and not is_private
    if isinstance(value, list | tuple | set):
        fits = len(value) <= _MOST_ITEMS and not any(map(is_array, value))
        return fits and all(_may_be_stored(name, item, row_shapes) for item in value)
    if is_array(value):
        shape = tuple(value.shape)
        are_rows = len(shape) > 1 and shape[0] > 1 and shape[1:] in map(tuple, row_shapes)
        return bool(np.prod(shape) <= SMALL) and not are_rows
    return value is None or isinstance(value, int | float | np.generic)


def _packed(value: object) -> Entry:
    tensors: statefile.Tensors = {}
    try:
        tree = statefile.pack(value, tensors)
    except TrackstopError:
        return {}
    if any(tensor.is_complex() for tensor in tensors.values()):
        return {}
    return {
        "tree": tree,
        "tensors": {
            name: [
                str(each.dtype).removeprefix("torch."),
                list(each.shape),
                each.flatten().tolist(),
            ]
            for name, each in tensors.items()
        },
    }
