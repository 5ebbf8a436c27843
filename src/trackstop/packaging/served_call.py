"""Settling the call that a package serves: a few rows that the model accepts, without labels."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from torch import nn

from trackstop.errors import TrackstopError
from trackstop.packaging.call import Call, CallOutline, from_outline
from trackstop.packaging.comparison import describe_shapes, run_model, same_tensor
from trackstop.packaging.loader import Tensors
from trackstop.packaging.passive_hooks import remove_passive_hooks
from trackstop.packaging.runner import Outcome
from trackstop.packaging.sizes import cut_to_few_rows

GIVE_EXAMPLE = "pass register=ts.Register(name, example=batch) with inputs that forward accepts"

_LABEL_NAMES = {
    "y",
    "label",
    "labels",
    "target",
    "targets",
    "start_positions",
    "end_positions",
    "next_sentence_label",
    "num_items_in_batch",
}


def choose_served_call(model: nn.Module, inputs: Call | CallOutline) -> tuple[Call, Tensors]:
    """The call to serve and its outputs. Hooks that only watch are removed from `model`.

    Raises:
        TrackstopError: The model refuses the inputs, or takes or returns no tensor.
    """
    call, outputs = remove_passive_hooks(model, lambda: _first_accepted(model, inputs))
    if isinstance(outputs, str) or not call.tensors:
        given = describe_shapes(call.tensors) or "no tensor"
        left_out = f" without {', '.join(call.omitted)}" if call.omitted else ""
        why = f"fails ({outputs})" if isinstance(outputs, str) else "has nothing to serve"
        raise TrackstopError(
            f"Given {given}{left_out}, the model in eval mode on the CPU {why}. "
            f"A served model takes tensors and plain values: {GIVE_EXAMPLE}."
        )
    if not outputs:
        raise TrackstopError(
            "The model's forward returns no tensor, so there is nothing to serve. Return "
            "tensors, alone or in tuples, dicts or dataclasses."
        )
    return _drop_labels(model, call, outputs)


def _first_accepted(model: nn.Module, inputs: Call | CallOutline) -> tuple[Call, Outcome]:
    """The first form of `inputs` that the model accepts, or else the first with its error."""
    failures = []
    for candidate in _candidates(model, inputs):
        call, outputs = cut_to_few_rows(model, candidate)
        if not isinstance(outputs, str):
            return call, outputs
        failures.append((call, outputs))
    return failures[0]


def _candidates(model: nn.Module, inputs: Call | CallOutline) -> Iterator[Call]:
    if isinstance(inputs, Call):
        calls = [inputs]
    else:
        calls = [from_outline(inputs), from_outline(inputs, random_integers=False)]
    for call in calls:
        yield call
        yield _in_model_precision(model, call)


def _in_model_precision(model: nn.Module, call: Call) -> Call:
    """`call` with its floats in the model's type, which autocast may have bridged."""
    tensors = chain(model.parameters(), model.buffers())
    dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)
    cast = {name: t.to(dtype) for name, t in call.tensors.items() if t.is_floating_point()}
    return call.using(call.tensors | cast)


def _drop_labels(model: nn.Module, call: Call, outputs: Tensors) -> tuple[Call, Tensors]:
    """Leave out each input named like a label, if all that goes with it is a loss."""
    outputs_with_labels = outputs
    labels = [name for name in call.tensors if name in _LABEL_NAMES or name.endswith("_labels")]
    for label in labels:
        for candidate in _calls_without(label, model, call):
            outcome = run_model(model, candidate)
            if isinstance(outcome, str) or not outcome or not candidate.tensors:
                continue
            if _only_loss_is_gone(outputs_with_labels, outcome):
                call, outputs = candidate, outcome
                break
    return call, outputs


def _calls_without(label: str, model: nn.Module, call: Call) -> list[Call]:
    calls = [call.without(label)]
    # An encoder-decoder makes its decoder's input from the labels.
    if shift := getattr(model, "prepare_decoder_input_ids_from_labels", None):
        with suppress(Exception):  # The model's own code, given what may be another kind of label.
            calls.append(calls[0].adding("decoder_input_ids", shift(call.tensors[label])))
    return calls


def _only_loss_is_gone(before: Tensors, after: Tensors) -> bool:
    """Labels that a model is conditioned on change its predictions, and have to stay."""
    scalars_before = sum(tensor.ndim == 0 for tensor in before.values())
    scalars_after = sum(tensor.ndim == 0 for tensor in after.values())
    if scalars_after < scalars_before:
        return True
    return all(any(same_tensor(new, old) for old in before.values()) for new in after.values())
