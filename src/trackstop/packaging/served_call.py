"""Settling the call that a package serves: one that the model accepts, without labels."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from torch import nn

from trackstop.errors import TrackstopError
from trackstop.model.attributes import ABSENT, describe
from trackstop.packaging.call import Call
from trackstop.packaging.comparison import (
    describe_shapes,
    in_model_precision,
    run_model,
    same_outputs,
    same_tensor,
)
from trackstop.packaging.loader import Tensors
from trackstop.packaging.outline import CallOutline, from_outline
from trackstop.packaging.passive_hooks import remove_passive_hooks
from trackstop.packaging.runner import Outcome, seed_for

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


def accepted_call(model: nn.Module, inputs: Call | CallOutline) -> tuple[Call, Tensors]:
    """The form of `inputs` that `model` accepts, and its outputs. Hooks that only watch go.

    Raises:
        TrackstopError: The model refuses the inputs, or takes or returns no tensor.
    """
    call, outputs = remove_passive_hooks(model, lambda: _first_accepted(model, inputs))
    if isinstance(outputs, str) or not (call.tensors or call.has_objects()):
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
    return call, outputs


def precisions(model: nn.Module, call: Call) -> Iterator[Call]:
    """`call`, and then with its floats in the model's type if they are not."""
    yield call
    if (cast := in_model_precision(model, call)) is not call:
        yield cast


def require_settled(model: nn.Module, call: Call, outputs: Tensors) -> None:
    """Raise if a fixed argument had other values in validation, and they change the outputs."""
    for place, value in call.alternatives:
        other = call.with_argument(place, None if value is ABSENT else {"value": value})
        outcome = run_model(model, other)
        if not same_outputs(outcome, outputs):
            raise TrackstopError(_unsettled_message(describe(place), call))


def drop_labels(model: nn.Module, call: Call, outputs: Tensors) -> Call:
    """Leave out each input named like a label, if all that goes with it is a loss."""
    labels = [name for name in call.tensors if name in _LABEL_NAMES or name.endswith("_labels")]
    seed = seed_for(call.tensors)  # That of `outputs`, so that a sampling model can be compared.
    for label in labels:
        for candidate in _calls_without(label, model, call):
            outcome = run_model(model, candidate, seed)
            if isinstance(outcome, str) or not outcome or not candidate.tensors:
                continue
            if only_loss_is_gone(outputs, outcome):
                call = candidate
                break
    return call


def _unsettled_message(name: str, call: Call) -> str:
    entries = [f"{key!r}: {'<the value>' if key == name else '...'}" for key in call.arguments()]
    if "." not in name and name not in call.arguments():
        entries.append(f"{name!r}: <the value>")
    return (
        f"Validation calls the model with more than one value of {name!r}, and they give different "
        "outputs, so it is not known which to serve. Choose one: pass "
        f"register=ts.Register(name, example={{{', '.join(entries)}}})."
    )


def _first_accepted(model: nn.Module, inputs: Call | CallOutline) -> tuple[Call, Outcome]:
    """The first form of `inputs` that the model accepts, or else the first with its error."""
    failures = []
    for call in _forms(model, inputs):
        outputs = run_model(model, call)
        if not isinstance(outputs, str) and all(each.is_cpu for each in outputs.values()):
            return call, outputs
        failures.append((call, outputs))
    return failures[0]


def _forms(model: nn.Module, inputs: Call | CallOutline) -> Iterator[Call]:
    if isinstance(inputs, Call):
        calls = [inputs]
    elif unsettled := inputs.get("unsettled"):
        raise TrackstopError(_unsettled_message(unsettled[0], from_outline(inputs)))
    else:
        calls = [from_outline(inputs), from_outline(inputs, random_integers=False)]
    for gradients, redirected in ((False, False), (False, True), (True, False), (True, True)):
        for call in calls:
            yield from precisions(model, replace(call, gradients=gradients, redirected=redirected))


def _calls_without(label: str, model: nn.Module, call: Call) -> list[Call]:
    calls = [call.without(label)]
    # An encoder-decoder makes its decoder's input from the labels.
    if shift := getattr(model, "prepare_decoder_input_ids_from_labels", None):
        with suppress(Exception):  # The model's own code, given what may be another kind of label.
            calls.append(calls[0].adding("decoder_input_ids", shift(call.tensors[label])))
    return calls


def only_loss_is_gone(before: Tensors, after: Tensors) -> bool:
    """Labels that a model is conditioned on change its predictions, and have to stay."""
    changed = [
        new for new in after.values() if not any(same_tensor(new, old) for old in before.values())
    ]
    if not changed:
        return True
    # Some models return only a loss when given labels, or only the last logits when not.
    old_shapes = {old.shape for old in before.values()}
    lost_a_loss = () in old_shapes and all(new.ndim for new in after.values())
    return lost_a_loss and not any(new.shape in old_shapes for new in changed)
