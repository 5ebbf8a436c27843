"""A plain CPU copy of a model in eval mode, free of whatever training attached to it."""

import copy
import re
import sys
from collections.abc import Mapping
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset

from trackstop.checkpoints.weights import put_weights
from trackstop.compat import bitsandbytes
from trackstop.compat import torch as torch_compat
from trackstop.compat.accelerate import undo_mixed_precision
from trackstop.compat.lightning import TRAINER_ATTRIBUTES
from trackstop.model.shards import is_sharded
from trackstop.model.unwrap import served_module, unwrap
from trackstop.packaging.closures import closure_values, closure_with

TRAINING_OBJECTS = (
    DataLoader,
    Dataset,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
)
_ACCELERATOR = re.compile(r"(cuda|mps|xpu)(:\d+)?")


def replicate(model: nn.Module, weights: Mapping[str, Any]) -> nn.Module:
    """Copy `model`'s structure and fill it from `weights`; live parameters are never read."""
    replica = _ModelCopier(unwrap(model), weights).copy()
    put_weights(replica, weights)
    for module in replica.modules():
        if type(module).__module__.startswith("torchmetrics.") and hasattr(module, "reset"):
            module.reset()  # type: ignore[operator]  # Its state can list predictions and labels.
    replica.eval()  # Not chained: overrides of `train` often return nothing.
    return served_module(replica)


def on_cpu(value: object) -> object:
    """The CPU in place of an accelerator or its name; any other value as it is."""
    if isinstance(value, torch.device) and _ACCELERATOR.fullmatch(value.type):
        return torch.device("cpu")
    return "cpu" if isinstance(value, str) and _ACCELERATOR.fullmatch(value) else value


class _TensorsCopiedToCpu(TorchFunctionMode):
    """Makes `copy.deepcopy` put tensors on the CPU, so that packaging needs no GPU memory."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.__deepcopy__:
            # `to` leaves behind the rest of a storage that the tensor is only a view of.
            return args[0].detach().to("cpu", copy=True)
        return func(*args, **(kwargs or {}))


class _ModelCopier:
    """Copies attribute by attribute, since `deepcopy` fails on many models as a whole.

    The copy has empty parameters, and no torch.compile wrappers.
    """

    def __init__(self, model: nn.Module, weights: Mapping[str, Any]) -> None:
        self._model = model
        self._copies: dict[int, Any] = {}  # By the original's id. It is also deepcopy's memo.
        self._originals = [
            module
            for module in model.modules()
            if torch_compat.inside_compile_wrapper(module) is None
        ]
        for module in self._originals:
            self._copies[id(module)] = object.__new__(_own_class(module))
        for module in model.modules():
            if id(module) not in self._copies:
                self._copies[id(module)] = self._copies[id(unwrap(module))]
        for name, parameter in model.named_parameters():
            if bitsandbytes.is_quantized(parameter):
                with _TensorsCopiedToCpu():
                    copied = bitsandbytes.empty_like(parameter, self._copy_value)
                self._copies[id(parameter)] = copied
                continue
            if torch_compat.inner_tensors(parameter) and not is_sharded(parameter):
                empty = (
                    copy.deepcopy(parameter).detach().cpu()
                )  # Its class decides what it computes.
            else:
                dtype = weights.get(
                    name, parameter
                ).dtype  # Sharding may have changed the live type.
                empty = torch.empty(parameter.shape, dtype=dtype, device="cpu")
            self._copies[id(parameter)] = nn.Parameter(empty, parameter.requires_grad)

    def copy(self) -> nn.Module:
        with _TensorsCopiedToCpu():
            for module in self._originals:
                attributes = vars(self._copies[id(module)])
                for name, value in _attributes_without_wrappers(module).items():
                    attributes[name] = self._copy_attribute(name, value)
        replica: nn.Module = self._copies[id(self._model)]
        return replica

    def _copy_attribute(self, name: str, value: Any) -> object:
        if name in TRAINER_ATTRIBUTES:
            return None
        if isinstance(value, TRAINING_OBJECTS):  # Too large to copy, and stored only if it is used.
            return value
        if torch_compat.is_hook_table(name, value):
            table = type(value)()
            if not torch_compat.is_backward_hook_table(name):
                for key, hook in value.items():
                    if not _is_training_hook(hook):
                        table[key] = self._copy_hook(hook)
            return table
        return self._copy_value(on_cpu(value) if "device" in name else value)

    def _copy_hook(self, hook: object) -> object:
        if isinstance(hook, MethodType) and id(hook.__self__) not in self._copies:
            return hook  # Its owner can be anything, a whole trainer included.
        return self._copy_value(hook)

    def _copy_value(self, value: object) -> object:
        if isinstance(value, FunctionType):
            return self._copy_function(value)
        try:
            return copy.deepcopy(value, self._copies)
        except Exception:  # A lock, a file or a logger: shared, and left out of the package.
            return value

    def _copy_function(self, function: FunctionType) -> FunctionType:
        """`function`, closing over the copy wherever it closed over the model."""
        replaced = {
            name: self._copies[id(value)]
            for name, value in closure_values(function).items()
            if id(value) in self._copies
        }
        if not replaced:
            return function
        duplicate = FunctionType(
            function.__code__,
            function.__globals__,
            argdefs=function.__defaults__,
            closure=closure_with(function, replaced),
        )
        duplicate.__kwdefaults__ = function.__kwdefaults__
        return duplicate


def _attributes_without_wrappers(module: nn.Module) -> dict[str, Any]:
    """The module's attributes, with the `forward` that it had before it was prepared to train."""
    attributes = torch_compat.own_attributes(module)
    undo_mixed_precision(attributes)
    if "forward" in attributes:
        attributes["forward"] = torch_compat.uncompiled(attributes["forward"])
        if attributes["forward"] == MethodType(type(module).forward, module):
            del attributes["forward"]
    return attributes


def _own_class(module: nn.Module) -> type:
    """The module's class before `fully_shard` swapped it."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and isinstance(module, fsdp.FSDPModule):
        return type(module).__bases__[-1]
    return type(module)


def _is_training_hook(hook: object) -> bool:
    origin = getattr(hook, "__module__", None) or ""
    return origin.startswith("trackstop.") or torch_compat.is_parallelism_hook(hook)
