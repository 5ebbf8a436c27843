"""torch's private names.

What a run uses while it trains has a fallback. What only packaging uses may raise instead: the
error becomes the reason why the model is not registered, and the best weights are kept.
"""

import gc
import importlib
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, SequentialLR
from torch.utils.hooks import RemovableHandle

from trackstop.compat.fallback import warn_missing

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor
    from torch.export import ExportedProgram

COMPILED_CHILD = "_orig_mod"
"""The name of the user's module inside a torch.compile wrapper, and so in its state dict."""

GuardTest = Callable[[Sequence[object]], object]
HookTable = dict[int, Callable[..., object]]


def children_by_every_name(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """As `named_children`, which lists a child that has two names only once."""
    children = getattr(module, "_modules", None)
    if children is None:
        consequence = "regularizers know a layer that one module holds twice by its first name only"
        warn_missing("torch", "Module._modules", consequence)
        return list(module.named_children())
    return [(name, child) for name, child in children.items() if child is not None]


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
        warn_missing(
            "torch", COMPILED_CHILD, "weights are saved under the compiled wrapper's names"
        )
    return inner


def member_tables(module: nn.Module) -> list[dict[str, Any]]:
    """The live tables of the module's own parameters, buffers and children."""
    tables = [vars(module).get(name) for name in ("_parameters", "_buffers", "_modules")]
    if None in tables:
        warn_missing("torch", "tables of members", "a change of a model's layers is not undone")
        return []
    return tables  # type: ignore[return-value]


def parameters_and_children(module: nn.Module) -> set[str]:
    """The names of the module's own parameters and children."""
    return {*vars(module).get("_parameters", ()), *vars(module).get("_modules", ())}


def own_buffers(module: nn.Module, *, saved: bool) -> dict[str, Tensor | None]:
    """The buffers that the state dict leaves out; with `saved`, the live table of them all."""
    buffers: dict[str, Tensor | None] = vars(module).get("_buffers", {})
    if saved:
        return buffers
    transient = vars(module).get("_non_persistent_buffers_set", ())
    return {name: buffers[name] for name in transient if name in buffers}


def persistent_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own buffers that belong in its state dict, unset ones included."""
    transient = own_buffers(module, saved=False)
    return {k: v for k, v in own_buffers(module, saved=True).items() if k not in transient}


def is_added_by_wrapper(name: str) -> bool:
    """Whether `fully_shard` or `module.compile()` set the attribute of this name."""
    return name == "_compiled_call_impl" or name.startswith("__composable_api")


def is_hook_table(name: str, value: object) -> bool:
    """Whether this attribute of a module is a table of hooks."""
    return name.endswith("_hooks") and isinstance(value, dict)


def computes_weights(hook: object) -> bool:
    """Whether this is one of torch's own hooks, for pruning or a norm of the weights."""
    hook = getattr(hook, "hook", hook)  # Hooks for loading are wrapped.
    return (getattr(hook, "__module__", None) or "").startswith("torch.nn.")


def inner_tensors(tensor: object) -> dict[str, Tensor]:
    """The tensors that a subclass such as torchao's wraps, by attribute; else nothing."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    return {name: getattr(tensor, name) for name in flatten()[0]} if flatten else {}


def tensor_context(tensor: Any) -> object:
    """What a subclass with `inner_tensors` needs beside those to be built again."""
    return tensor.__tensor_flatten__()[1]


def rebuilt_tensor(
    kind: Any, inner: dict[str, Tensor], context: object, shape: Sequence[int], stride: object
) -> Tensor:
    """The subclass's tensor that has these `inner_tensors` and this `tensor_context`."""
    tensor: Tensor = kind.__tensor_unflatten__(inner, context, torch.Size(shape), stride)
    return tensor


def uncompiled_calls() -> AbstractContextManager[object]:
    """A context in which compiled code runs as written. It does not pay for importing dynamo."""
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    stance: AbstractContextManager[object] = torch.compiler.set_stance("force_eager")
    return stance


def may_have_fused_kernels() -> bool:
    """Whether torch.compile has generated code, which rounds in its own way."""
    return "torch._inductor.compile_fx" in sys.modules


def has_no_values(tensor: Tensor) -> bool:
    """Whether `tensor` is a stand-in, as under `vmap` or on the meta device."""
    is_wrapped = getattr(getattr(torch._C, "_functorch", None), "is_functorch_wrapped_tensor", None)
    return tensor.is_meta or bool(is_wrapped and is_wrapped(tensor))


def hook_tables(handle: RemovableHandle) -> list[dict[int, object]]:
    """The module's tables that have an entry for the hook of `handle`."""
    try:
        references = [handle.hooks_dict_ref, *handle.extra_dict_ref]
    except AttributeError:
        warn_missing(
            "torch", "hooks_dict_ref", "copies of the model made in the run keep its hooks"
        )
        return []
    tables = [reference() for reference in references]
    return [table for table in tables if table is not None and handle.id in table]


def run_around_compiled_call(
    model: nn.Module,
    before: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], None],
    after: Callable[[nn.Module, tuple[Any, ...], Any], None],
) -> Callable[[], None] | None:
    """Call hooks around each call of a model that was compiled with `model.compile()`.

    An ordinary hook would be compiled with the model, which costs users one more compilation.

    Returns:
        The function that undoes this, or None if the model needs an ordinary hook.
    """
    compiled = getattr(model, "_compiled_call_impl", None)
    if compiled is None:
        return None

    def observed(*args: Any, **kwargs: Any) -> Any:
        before(model, args, kwargs)
        output = None
        try:
            output = compiled(*args, **kwargs)
            return output
        finally:
            after(model, args, output)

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
        warn_missing("torch", "way to skip a frame", "a compiled model may be compiled once more")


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


def inner_schedulers(scheduler: object) -> list[LRScheduler]:
    """The schedulers that a `SequentialLR` or `ChainedScheduler` holds; [] for other kinds."""
    inner = getattr(scheduler, "_schedulers", None)
    if inner is None and isinstance(scheduler, SequentialLR | ChainedScheduler):
        warn_missing(
            "torch",
            f"{type(scheduler).__name__}._schedulers",
            "early stopping does not wait for its drops, and it is stepped once an epoch unless "
            "it is given as ts.Schedule(scheduler, every='step')",
        )
    return list(inner or ())


def sequential_milestones(scheduler: SequentialLR) -> list[int] | None:
    """The steps at which `scheduler` moves on to its next inner scheduler; None if unknown."""
    milestones: list[int] | None = getattr(scheduler, "_milestones", None)
    if milestones is None:
        consequence = "early stopping does not wait for its drops"
        warn_missing("torch", "SequentialLR._milestones", consequence)
    return milestones


def write_count(tensor: Tensor) -> int | None:
    """A number that changes whenever `tensor` is written in place; None if unknown."""
    version: int | None = getattr(tensor, "_version", None)
    if version is None:
        consequence = "each step waits for the GPU to read a learning rate that is kept there"
        warn_missing("torch", "Tensor._version", consequence)
    return version


def runs_step_hooks(optimizer: object) -> bool:
    """Whether `Optimizer.__init__` has set it up for step hooks. If unknown, `step` is wrapped."""
    has_tables = hasattr(optimizer, "_optimizer_step_pre_hooks")
    return has_tables and hasattr(getattr(type(optimizer), "step", None), "hooked")


def run_hook_first(handle: RemovableHandle) -> None:
    """Put an optimizer's step hook before the others. torch has no `prepend=` for these."""
    try:
        handle.hooks_dict_ref().move_to_end(handle.id, last=False)  # type: ignore[union-attr]
    except AttributeError:
        consequence = "proximal L1 and MaxNorm act after the optimizer's other step hooks"
        warn_missing("torch", "RemovableHandle.hooks_dict_ref", consequence)


def shard_offset(tensor: "DTensor") -> list[int]:
    """Where this rank's piece of a distributed tensor starts, in each dimension."""
    if describe := getattr(tensor, "__create_chunk_list__", None):
        (chunk,) = describe()
        return list(chunk.offsets)
    warn_missing("torch", "__create_chunk_list__", "shards are taken to be cut as torch.chunk cuts")
    offset, mesh = [0] * tensor.ndim, tensor.device_mesh
    for axis, placement in enumerate(tensor.placements):
        if (dim := getattr(placement, "dim", None)) is not None:
            piece = math.ceil(tensor.shape[dim] / mesh.size(axis))
            offset[dim] += piece * mesh.get_local_rank(axis)
    return offset


# torch's one call for a list is faster for small tensors. The loops give the same results.


def copy_all(
    targets: Sequence[Tensor], sources: Sequence[Tensor], *, non_blocking: bool = False
) -> None:
    """Copy each source into its target."""
    if foreach_copy := getattr(torch, "_foreach_copy_", None):
        foreach_copy(targets, sources, non_blocking=non_blocking)
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=non_blocking)


def free_pinned_memory() -> None:
    """Empty the cache of pinned memory, for which torch has no public function."""
    if empty_cache := getattr(torch._C, "_host_emptyCache", None):
        empty_cache()


def add_all(targets: Sequence[Tensor], terms: Sequence[Tensor], alpha: float) -> None:
    """Add `alpha` times each term to its target, in place."""
    if foreach_add := getattr(torch, "_foreach_add_", None):
        foreach_add(targets, terms, alpha=alpha)
        return
    for target, term in zip(targets, terms, strict=True):
        target.add_(term, alpha=alpha)


def lerp_all(targets: Sequence[Tensor], ends: Sequence[Tensor], weight: float) -> None:
    """Move each target by the share `weight` towards its end, in place."""
    if foreach_lerp := getattr(torch, "_foreach_lerp_", None):
        foreach_lerp(targets, ends, weight)
        return
    for target, end in zip(targets, ends, strict=True):
        target.lerp_(end, weight)


def multiply_all(tensors: Sequence[Tensor], factor: Tensor) -> Sequence[Tensor]:
    """Each tensor times `factor`, as new tensors."""
    if foreach_mul := getattr(torch, "_foreach_mul", None):
        return list(foreach_mul(tensors, factor))
    return [tensor * factor for tensor in tensors]


def scaled_signs(tensors: Sequence[Tensor], factor: Tensor | None) -> Sequence[Tensor]:
    """The signs of each tensor, times `factor` if there is one, as new tensors."""
    foreach_sign = getattr(torch, "_foreach_sign", None)
    foreach_mul = getattr(torch, "_foreach_mul_", None)
    if foreach_sign is None or foreach_mul is None:
        return [each.sign() if factor is None else each.sign() * factor for each in tensors]
    signs: Sequence[Tensor] = foreach_sign(tensors)
    if factor is not None:
        foreach_mul(signs, factor)
    return signs


def clamp_all(tensors: Sequence[Tensor], bound: float) -> Sequence[Tensor]:
    """Each tensor clamped to the range from `-bound` to `bound`, as new tensors."""
    clamp_max = getattr(torch, "_foreach_clamp_max", None)
    clamp_min = getattr(torch, "_foreach_clamp_min_", None)
    if clamp_max is None or clamp_min is None:
        return [tensor.clamp(-bound, bound) for tensor in tensors]
    clamped: Sequence[Tensor] = clamp_max(tensors, bound)
    clamp_min(clamped, -bound)
    return clamped


# Only packaging uses what follows. It mutes the log, so these report through its errors.


def size_oblivious_export() -> AbstractContextManager[object]:
    """A context in which export does not assume that sizes differ from 1, if torch has one.

    Without it, the graph of a CNN refuses each image that some layer reduces to one pixel, so
    users would get a bundle of code for most CNNs that take images of any size.
    """
    try:
        config = importlib.import_module("torch.fx.experimental._config")
        context: AbstractContextManager[object] = config.patch(backed_size_oblivious=True)
    except ImportError:
        return nullcontext()
    return context if hasattr(config, "backed_size_oblivious") else nullcontext()


def graphs_have_guards() -> bool:
    """Whether an exported graph refuses the sizes for which it would take a wrong branch."""
    return "check_guards" in inspect.signature(torch.export.ExportedProgram.module).parameters


def drop_guards(program: "ExportedProgram", is_needless: Callable[[GuardTest], bool]) -> None:
    """Remove conditions on input sizes from a graph. With a torch that hides them, none goes.

    A size-oblivious export adds guards against sizes of 1, from its own reasoning about strides.
    Without removing those, users would get a bundle of code for attention models and ConvNeXt.

    Args:
        program: The graph.
        is_needless: Is given each guard, as a test of the inputs' stand-ins in their order.
    """
    shapes = importlib.import_module("torch.fx.experimental.symbolic_shapes")
    if not (hasattr(program, "_guards_code") and hasattr(shapes, "SYMPY_INTERP")):
        return
    signature = program.module_call_graph[0].signature
    labels = (signature and signature.forward_arg_names) or []
    functions = {**shapes.SYMPY_INTERP, "math": math, "inf": math.inf}

    def as_test(source: str) -> GuardTest:
        code = compile(source, "<guard>", "eval")  # torch wrote it, as an expression over `L`.
        return lambda inputs: eval(
            code, {**functions, "L": dict(zip(labels, inputs, strict=False))}
        )

    program._guards_code = [each for each in program._guards_code if not is_needless(as_test(each))]


def failed_guard_finder(program: "ExportedProgram") -> Callable[[Sequence[object]], str | None]:
    """A function that names the guard by which the graph refuses stand-ins for its inputs.

    It computes nothing. If torch has no module of guards, it finds none, and a graph may then
    refuse a size with an error when it is served.
    """
    guards = getattr(program.module(), "_guards_fn", None)

    def failed_guard(inputs: Sequence[object]) -> str | None:
        try:
            if guards is not None:
                guards(*inputs)
        except (AssertionError, ArithmeticError) as error:
            return str(error).removeprefix("Guard failed: ")
        return None

    return failed_guard


def uncompiled(function: Callable[..., object]) -> Callable[..., object]:
    """The function that torch.compile made `function` from, or else `function` itself."""
    original: Callable[..., object] = getattr(function, "_torchdynamo_orig_callable", function)
    return original


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """The attributes of `module`, without what `fully_shard` and `module.compile()` added."""
    return {name: value for name, value in vars(module).items() if not is_added_by_wrapper(name)}


def is_operator_without_writes(target: object) -> bool:
    """Whether a graph's node calls one of torch's operators that writes to no argument."""
    schema = getattr(target, "_schema", None)
    return schema is not None and not schema.is_mutable


def save_unzipped(value: object, path: Path) -> None:
    """Write a file for which `torch.load` hands the open file itself to the unpickler."""
    torch.save(value, path, _use_new_zipfile_serialization=False)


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


def share_state(target: nn.Module, source: nn.Module) -> None:
    """Give `target` the very parameters, buffers and children of `source`, under their names."""
    for name in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
        vars(target)[name] = vars(source)[name]


def is_amid_a_data_loader() -> bool:
    """Whether any DataLoader's iterator has batches left. It searches the heap, so ask once.

    Nothing else knows of an iterator. If its names change, the answer is False.
    """
    iterator_class = getattr(torch.utils.data.dataloader, "_BaseDataLoaderIter", ())
    for each in gc.get_objects():
        if issubclass(type(each), iterator_class) and (done := getattr(each, "_num_yielded", 0)):
            try:
                if done < len(each):
                    return True
            except TypeError:  # Its data set is a stream.
                return True
    return False
