"""A plain CPU copy of a model in eval mode, free of whatever training attached to it."""

import copy
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset

from trackstop.errors import TrackstopError
from trackstop.model.unwrap import unwrap
from trackstop.packaging.bytecode import closure, enclosed

_ACCELERATOR = re.compile(r"(cuda|mps|xpu)(:\d+)?")
TRAINING_GEAR = (DataLoader, Dataset, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_OWNERS = ("_trainer", "_fabric")
_TRAINING_HOOKS = ("torch.distributed", "trackstop.")


def served(model: nn.Module) -> nn.Module:
    """The module whose `forward` is served: for an EMA wrapper, the average inside."""
    model = unwrap(model)
    return unwrap(model.module) if isinstance(model, torch.optim.swa_utils.AveragedModel) else model


def replicate(model: nn.Module, weights: Mapping[str, Any]) -> nn.Module:
    """Copy `model`'s structure and fill it from `weights`; live parameters are never read."""
    replica = _Copier(unwrap(model), weights).build()
    try:
        missing, unexpected = replica.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        raise TrackstopError(f"The best weights do not fit the model: {error}") from error
    if unfit := [key for key in [*missing, *unexpected] if not key.endswith("_extra_state")]:
        raise TrackstopError(
            f"The best weights and the model differ in {unfit[:5]}. Keep the model's structure "
            "fixed inside the block, and prune or fuse it afterwards."
        )
    for module in replica.modules():
        if type(module).__module__.startswith("torchmetrics.") and hasattr(module, "reset"):
            module.reset()  # type: ignore[operator]  # Its state can list predictions and labels.
    replica.eval()  # Not chained: overrides of `train` often return nothing.
    return served(replica)


def on_cpu(value: Any) -> Any:
    """The CPU in place of an accelerator or its name; any other value as it is."""
    if isinstance(value, torch.device) and _ACCELERATOR.fullmatch(value.type):
        return torch.device("cpu")
    return "cpu" if isinstance(value, str) and _ACCELERATOR.fullmatch(value) else value


class _Copier(TorchFunctionMode):
    """Copies module by module, since `deepcopy` fails on many models and stays on the GPU."""

    def __init__(self, model: nn.Module, weights: Mapping[str, Any]) -> None:
        super().__init__()
        self._model = model
        self._memo: dict[int, Any] = {}
        self._plain = [module for module in model.modules() if "_orig_mod" not in module._modules]
        for module in self._plain:
            self._memo[id(module)] = object.__new__(_own_class(module))
        for module in model.modules():
            self._memo.setdefault(id(module), self._memo.get(id(unwrap(module))))
        for name, parameter in model.named_parameters():
            like = weights.get(name, parameter)  # Sharding may have changed the live type.
            blank = torch.empty(parameter.shape, dtype=like.dtype, device="cpu")
            self._memo[id(parameter)] = nn.Parameter(blank, parameter.requires_grad)

    def build(self) -> nn.Module:
        with self:
            for module in self._plain:
                vars(self._memo[id(module)]).update(self._state(module))
        replica: nn.Module = self._memo[id(self._model)]
        return replica

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.__deepcopy__:
            # `to` leaves behind the rest of a storage that the tensor is only a view of.
            return args[0].detach().to("cpu", copy=True)
        return func(*args, **(kwargs or {}))

    def _state(self, module: nn.Module) -> dict[str, Any]:
        state = {k: v for k, v in vars(module).items() if not k.startswith("__composable_api")}
        state.pop("_compiled_call_impl", None)
        if "_original_forward" in state:  # Accelerate's wrapper for mixed precision.
            state["forward"] = state.pop("_original_forward")
        if "forward" in state:
            forward = getattr(state["forward"], "_torchdynamo_orig_callable", state["forward"])
            state["forward"] = forward
            if forward == MethodType(type(module).forward, module):
                del state["forward"]
        return {name: self._attribute(name, value) for name, value in state.items()}

    def _attribute(self, name: str, value: Any) -> Any:
        if name in _OWNERS:
            return None
        if isinstance(value, TRAINING_GEAR):  # Too large to copy, and stored only if it is used.
            return value
        if name.endswith("_hooks") and isinstance(value, dict):
            hooks = {} if "backward" in name else value
            return type(value)((k, self._hook(h)) for k, h in hooks.items() if _serves(h))
        if name == "_modules":
            return {key: self._memo.get(id(child)) for key, child in value.items()}
        if isinstance(value, FunctionType):
            return self._rebound(value)
        if "device" in name:
            value = on_cpu(value)
        try:
            return copy.deepcopy(value, self._memo)
        except Exception:  # A lock, a file or a logger: shared, and left out of the package.
            return value

    def _hook(self, hook: Any) -> Any:
        if isinstance(hook, FunctionType):
            return self._rebound(hook)
        if isinstance(hook, MethodType) and id(hook.__self__) not in self._memo:
            return hook  # Its owner can be anything, a whole trainer included.
        with suppress(Exception):
            return copy.deepcopy(hook, self._memo)
        return hook

    def _rebound(self, function: FunctionType) -> Callable[..., Any]:
        """`function`, closing over the copy wherever it closed over the model."""
        own = {k: self._memo[id(v)] for k, v in enclosed(function).items() if id(v) in self._memo}
        if not own:
            return function
        cells = closure(function, own)
        rebound = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, cells
        )
        rebound.__kwdefaults__ = function.__kwdefaults__
        return rebound


def _own_class(module: nn.Module) -> type:
    """The module's class before `fully_shard` swapped it."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and isinstance(module, fsdp.FSDPModule):
        return type(module).__bases__[-1]
    return type(module)


def _serves(hook: Any) -> bool:
    origin = getattr(hook, "__module__", None) or ""
    return "_checkpoint" in origin or not origin.startswith(_TRAINING_HOOKS)
