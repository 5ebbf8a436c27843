"""Learning a model's inputs from the calls that the user's own loop makes."""

from collections import OrderedDict
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch._C._dynamo import eval_frame
from torch.nn.parallel import DataParallel, DistributedDataParallel

from trackstop.packaging.call import Call, Varying, capture
from trackstop.packaging.replica import served


class Observer:
    """A forward pre-hook that copies the first training call and the first validation call.

    Attributes:
        training: The first call with gradients in training mode.
        validation: The first other call.
    """

    def __init__(self, model: nn.Module) -> None:
        self.training: Call | None = None
        self.validation: Call | None = None
        self._numbers: dict[int | str, float] = {}
        self._varying: set[int | str] = set()
        self._traced_training: Any = None
        self._traced_validation: Any = None
        self._forward = served(model).forward
        # Inside wrappers that validation often bypasses, but outside a compiled one.
        wrappers = (DataParallel, DistributedDataParallel, torch.optim.swa_utils.AveragedModel)
        while isinstance(model, wrappers):
            model = model.module
        self._undo = ExitStack()
        if model._compiled_call_impl is None:
            self._add_hook(model)
        else:
            self._precede_compiled_call(model)

    def latest(self) -> Call | None:
        """The validation call, or failing that the training call."""
        if self.validation is None and self._traced_validation is not None:
            self.validation = self._copy(*self._traced_validation)
        if self.training is None and self._traced_training is not None:
            self.training = self._copy(*self._traced_training)
        # Validation by `generate` passes caches, which a served model is never given.
        calls = [call for call in (self.validation, self.training) if call]
        return min(calls, key=lambda call: len(call.omitted), default=None)

    def close(self) -> None:
        """Remove the hook."""
        self.latest()
        self._traced_training = self._traced_validation = None
        self._undo.close()

    def _add_hook(self, model: nn.Module) -> None:
        # Handles count up from 0. The same key in each run lets compiled code be reused.
        key = min([0, *model._forward_pre_hooks]) - 1
        tables: list[Any] = [model._forward_pre_hooks, model._forward_pre_hooks_with_kwargs]
        for table, entry in zip(tables, (self._hook, True), strict=True):
            table[key] = entry
            table.move_to_end(key, last=False)  # Before hooks that rewrite the arguments.
            table.__reduce_ex__ = partial(_reduce_without_observers, table)
            self._undo.callback(_remove, table, key)

    def _precede_compiled_call(self, model: Any) -> None:
        """After `model.compile()`, any hook would change what gets compiled."""
        compiled = model._compiled_call_impl

        def observed(*args: Any, **kwargs: Any) -> Any:
            self._hook(model, args, kwargs)
            return compiled(*args, **kwargs)

        def restore() -> None:
            if model._compiled_call_impl is observed:
                model._compiled_call_impl = compiled

        model._compiled_call_impl = observed
        self._undo.callback(restore)

    def _hook(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_dynamo_compiling():
            # A bare assignment adds no guard and breaks no graph; `latest` makes the copy.
            if torch.is_grad_enabled():
                self._traced_training = (args, kwargs)
            else:
                self._traced_validation = (args, kwargs)
        elif module.training and torch.is_grad_enabled():
            if self.training is None and not _is_redirected(module):
                self.training = self._copy(args, kwargs)
        elif not _is_redirected(module):
            self._note_validation(args, kwargs)

    def _note_validation(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Copy the first call, and any in which a number such as the epoch first changes."""
        arguments = dict(enumerate(args)) | kwargs
        changed = False
        for key, value in arguments.items():
            first = self._numbers.setdefault(key, value) if type(value) in (int, float) else None
            if first is not None and first != value and key not in self._varying:
                self._varying.add(key)
                changed = True
        if changed or self.validation is None:
            arguments |= {k: Varying(v) for k, v in arguments.items() if k in self._varying}
            marked = tuple(arguments[index] for index in range(len(args)))
            self.validation = self._copy(marked, {name: arguments[name] for name in kwargs})

    def _copy(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        # Under export, tracing or vmap the tensors are stand-ins; a later call will do.
        with suppress(Exception), torch.inference_mode(False):
            if not (torch._C._get_tracing_state() or torch._guards.active_fake_mode()):
                call = capture(self._forward, args, kwargs)
                for tensor in call.tensors.values():
                    tensor.data_ptr()  # Raises for vmap's.
                return call
        return None


def _is_redirected(module: nn.Module) -> bool:
    """Under DDP, Lightning runs `validation_step` by putting it in the place of `forward`."""
    return getattr(vars(module).get("forward"), "__name__", None) == "wrapped_forward"


def _remove(table: dict[int, Any], key: int) -> None:
    table.pop(key, None)
    if min(table, default=0) >= 0:
        vars(table).pop("__reduce_ex__", None)


def _reduce_without_observers(table: dict[int, Any], protocol: int) -> tuple[Any, ...]:
    """Keep the hook out of the user's own `copy.deepcopy(model)` and `torch.save(model)`."""
    return OrderedDict, (), None, None, iter([item for item in table.items() if item[0] >= 0])


# Called from a compiled wrapper, the hook would be compiled as a frame of its own.
_SKIP = eval_frame._FrameAction.SKIP
eval_frame.set_code_exec_strategy(
    Observer._hook.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP)
)
