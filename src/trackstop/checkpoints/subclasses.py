"""Tensor subclasses as plain data, where no live tensor is there to be filled at a resume.

That is so for the 8-bit state of an optimizer, which is made at its first step.
"""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from trackstop.checkpoints import statefile
from trackstop.compat.torch import inner_tensors, rebuilt_tensor, tensor_context
from trackstop.errors import TrackstopError
from trackstop.model.shards import is_sharded

_CLASS = "tensor subclass"


def taken_apart(value: Any) -> Any:
    """A subclass as a dict of what it holds; anything else as it is."""
    if is_sharded(value) or not (inner := inner_tensors(value)):
        return value
    context = tensor_context(value)
    try:
        statefile.pack(context, {})
    except TrackstopError:  # Its values are saved instead, as a plain tensor.
        return value
    return {
        _CLASS: (type(value).__module__, type(value).__name__),
        "inner": {name: taken_apart(tensor) for name, tensor in inner.items()},
        "context": context,
        "shape": tuple(value.shape),
        "stride": value.stride(),
    }


def put_together(value: Any) -> Any:
    """Undo `taken_apart`. A file can name only a tensor class that the script has imported."""
    if not (isinstance(value, Mapping) and _CLASS in value):
        return value
    module, name = value[_CLASS]
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if not (isinstance(kind, type) and issubclass(kind, torch.Tensor)):
        raise TrackstopError(
            f"The saved optimizer holds tensors of the class {module}.{name}, which this script "
            "has not imported. Build the optimizer as before, or use another resume key."
        )
    inner = {key: put_together(each) for key, each in value["inner"].items()}
    return rebuilt_tensor(kind, inner, value["context"], value["shape"], value["stride"])
