"""torch's private names.

What a run uses while it trains has a fallback. What only packaging uses may raise instead: the
error becomes the reason why the model is not registered, and the best weights are kept.
"""

import importlib
import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_log = logging.getLogger("trackstop")

COMPILED_CHILD = "_orig_mod"
"""The name of the user's module inside a torch.compile wrapper, and so in its state dict."""

HookTable = dict[int, Callable[..., object]]


@cache
def _warn_missing(name: str, cost: str) -> None:
    _log.warning("trackstop: torch %s has no %s, so %s.", torch.__version__, name, cost)


def copy_all(
    targets: Sequence[Tensor], sources: Sequence[Tensor], *, non_blocking: bool = False
) -> None:
    """Copy each source into its target. torch's one call for all is faster for small tensors."""
    if foreach_copy := getattr(torch, "_foreach_copy_", None):
        foreach_copy(targets, sources, non_blocking=non_blocking)
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=non_blocking)


def child_named(module: nn.Module, name: str) -> nn.Module | None:
    """The direct child called `name`, if there is one.

    `getattr` will not do, because wrappers pass it on to what they wrap. `named_children` is
    only the fallback, because it skips the second name of a child that has two.
    """
    children = vars(module).get("_modules")
    if children is None:
        children = dict(module.named_children())
    if name not in children:  # A scripted module's table has no `get`.
        return None
    child: nn.Module | None = children[name]
    return child


def inside_compile_wrapper(module: nn.Module) -> nn.Module | None:
    """The module that `module` wraps if torch.compile made it, else None."""
    # Known by its child rather than its class, whose import takes a second.
    inner = child_named(module, COMPILED_CHILD)
    if inner is None and type(module).__name__ == "OptimizedModule":
        _warn_missing(COMPILED_CHILD, "weights are saved under the compiled wrapper's names")
    return inner


def hook_tables(handle: RemovableHandle) -> list[dict[int, object]]:
    """The module's tables that have an entry for the hook of `handle`."""
    try:
        references = [handle.hooks_dict_ref, *handle.extra_dict_ref]
    except AttributeError:
        _warn_missing("hooks_dict_ref", "copies of the model made in the run keep its hooks")
        return []
    tables = [reference() for reference in references]
    return [table for table in tables if table is not None and handle.id in table]


def run_before_compiled_call(
    model: nn.Module, before: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], None]
) -> Callable[[], None] | None:
    """Call `before` ahead of each call of a model that was compiled with `model.compile()`.

    An ordinary hook would be compiled with the model, which costs users one more compilation.

    Returns:
        The function that undoes this, or None if the model needs an ordinary hook.
    """
    compiled = getattr(model, "_compiled_call_impl", None)
    if compiled is None:
        return None

    def observed(*args: Any, **kwargs: Any) -> Any:
        before(model, args, kwargs)
        return compiled(*args, **kwargs)

    def undo() -> None:
        if vars(model).get("_compiled_call_impl") is observed:
            vars(model)["_compiled_call_impl"] = compiled

    vars(model)["_compiled_call_impl"] = observed
    return undo


def never_compile_alone(code: CodeType) -> None:
    """Keep torch.compile from compiling a hook as a frame of its own. It may still inline it.

    `torch.compiler.disable` would break the user's graph, which is an error with `fullgraph`.
    """
    try:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        _warn_missing("way to skip a frame", "a compiled model may be compiled once more")


def forget_compiled_code() -> None:
    """Make torch.compile compile again, if it has been used at all."""
    dynamo = sys.modules.get("torch._dynamo")
    if dynamo is not None:
        # The public function also resets the backends, and their CUDA graphs.
        getattr(dynamo, "reset_code_caches", torch.compiler.reset)()


def in_fake_mode() -> bool:
    """Whether this thread's tensors have no values, as during an export."""
    try:
        return torch._guards.active_fake_mode() is not None
    except AttributeError:
        return torch.compiler.is_exporting()  # This is also true while another thread exports.


# Only packaging uses what follows. It mutes the log, so these report through its errors.


def size_oblivious_export() -> AbstractContextManager[object] | None:
    """A context in which export does not assume that sizes differ from 1; None if there is none.

    Without it, the graph of a CNN refuses each image that some layer reduces to one pixel, so
    users would get a bundle of code for most CNNs that take images of any size.
    """
    try:
        config = importlib.import_module("torch.fx.experimental._config")
    except ImportError:
        return None
    if not hasattr(config, "backed_size_oblivious"):
        return None
    context: AbstractContextManager[object] = config.patch(backed_size_oblivious=True)
    return context


def uncompiled(function: Callable[..., object]) -> Callable[..., object]:
    """The function that torch.compile made `function` from, or else `function` itself."""
    original: Callable[..., object] = getattr(function, "_torchdynamo_orig_callable", function)
    return original


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """The attributes of `module`, without what `fully_shard` and `module.compile()` added."""
    return {
        name: value
        for name, value in vars(module).items()
        if name != "_compiled_call_impl" and not name.startswith("__composable_api")
    }


def is_extra_state(key: str) -> bool:
    """Whether this entry of a state dict comes from a module's `get_extra_state`."""
    return key.endswith("_extra_state")


def is_hook_table(name: str, value: object) -> bool:
    """Whether this attribute of a module is a table of hooks."""
    return name.endswith("_hooks") and isinstance(value, dict)


def is_backward_hook_table(name: str) -> bool:
    """Whether the hooks in the table of this name run in the backward pass."""
    return "backward" in name


def is_parallelism_hook(hook: object) -> bool:
    """Whether torch.distributed added `hook` to communicate, and not to save activations."""
    origin = getattr(hook, "__module__", None) or ""
    return origin.startswith("torch.distributed") and "_checkpoint" not in origin


def forward_hook_tables(module: nn.Module) -> list[HookTable]:
    """The live tables of the hooks that run before and after `forward`."""
    return [module._forward_pre_hooks, module._forward_hooks]


def persistent_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own buffers that belong in its state dict, unset ones included."""
    transient = module._non_persistent_buffers_set
    return {name: buffer for name, buffer in module._buffers.items() if name not in transient}


def share_state(target: nn.Module, source: nn.Module) -> None:
    """Give `target` the very parameters, buffers and children of `source`, under their names."""
    for name in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
        vars(target)[name] = vars(source)[name]
