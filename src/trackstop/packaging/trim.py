"""Taking out of a model and its call what only training and validation needed."""

from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

from torch import nn

from trackstop.packaging.call import Call, invent
from trackstop.packaging.loader import Tensors
from trackstop.packaging.reference import difference, outcome, same

_LABELS = {"y", "label", "labels", "target", "targets", "start_positions", "end_positions"}
_LABELS |= {"next_sentence_label", "num_items_in_batch"}


def in_model_precision(model: nn.Module, call: Call) -> Call:
    """`call` with its floats in the model's type, which autocast may have bridged."""
    tensors = chain(model.parameters(), model.buffers())
    dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)
    cast = {name: t.to(dtype) for name, t in call.tensors.items() if t.is_floating_point()}
    return call.using(call.tensors | cast)


def drop_labels(model: nn.Module, call: Call, outputs: Tensors) -> tuple[Call, Tensors]:
    """Leave out each input named like a label, if all that goes with it is a loss."""
    with_labels = outputs
    for name in [name for name in call.tensors if name in _LABELS or name.endswith("_labels")]:
        options = [call.without(name)]
        with suppress(Exception):  # An encoder-decoder makes its decoder's input from the labels.
            shift: Any = model.prepare_decoder_input_ids_from_labels
            options.append(options[0].adding("decoder_input_ids", shift(call.tensors[name])))
        for option in options:
            fewer = outcome(model, option)
            if (
                option.tensors
                and fewer
                and not isinstance(fewer, str)
                and _only_loss_went(with_labels, fewer)
            ):
                call, outputs = option, fewer
                break
    return call, outputs


def _only_loss_went(before: Tensors, after: Tensors) -> bool:
    """Labels that a model is conditioned on change its predictions, and have to stay."""
    if sum(t.ndim == 0 for t in after.values()) < sum(t.ndim == 0 for t in before.values()):
        return True
    return all(any(same(new, old) for old in before.values()) for new in after.values())


def drop_spectators(
    model: nn.Module, run: Callable[[], tuple[Call, Tensors | str]]
) -> tuple[Call, Tensors | str]:
    """Remove the forward hooks that only watch, such as a logger's, and return `run()`.

    Each hook is called on two inputs, to see whether it returns anything or changes the outputs.
    """
    tables = [t for m in model.modules() for t in (m._forward_pre_hooks, m._forward_hooks) if t]
    # torch's own hooks, for weight norm and pruning, return nothing but compute the weights.
    hooks = [
        (table, key, hook)
        for table in tables
        for key, hook in table.items()
        if not (getattr(hook, "__module__", None) or "").startswith("torch.nn.")
    ]
    if not hooks:
        return run()
    answered: set[int] = set()
    for table, key, hook in hooks:
        table[key] = _noting_answers(hook, key, answered)
    call, outputs = run()
    outcome(model, invent(call.outline()))  # Or what a hook stored would stand in for the hook.
    for table, key, hook in hooks:
        table[key] = hook if key in answered else _nothing
    call, bare = (call, outcome(model, call)) if not isinstance(outputs, str) else run()
    needed = not isinstance(outputs, str) and difference(bare, outputs)
    for table, key, hook in hooks:
        table[key] = hook
        if not needed and key not in answered:
            del table[key]
    return call, outputs if needed else bare


def _noting_answers(hook: Callable[..., Any], key: int, answered: set[int]) -> Callable[..., Any]:
    def noting(*args: Any) -> Any:
        if (answer := hook(*args)) is not None:
            answered.add(key)
        return answer

    return noting


def _nothing(*args: Any) -> None:
    return None
