"""Finding out before training whether the example and its steps fit the model."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from trackstop.errors import TrackstopError
from trackstop.model.unwrap import served_module
from trackstop.packaging.call import Call
from trackstop.packaging.comparison import describe_shapes, same_outputs, same_tensor
from trackstop.packaging.formats.code.bundle import attach_steps, reaches, write_bundle
from trackstop.packaging.formats.protocol import FormatError
from trackstop.packaging.options import Register
from trackstop.packaging.raw import forms, path, reading, serving
from trackstop.packaging.recording import borrowed
from trackstop.packaging.runner import describe_error, state_restored
from trackstop.packaging.served_call import precisions
from trackstop.packaging.witness import device_of

_log = logging.getLogger("trackstop")

_CPU = torch.device("cpu")
_ROWS_TRIED_ALONE = 8


def require_fit(model: nn.Module, call: Call, register: Register) -> None:
    """Take the example the whole way through the live `model`, and leave that as it was.

    Args:
        model: The tracked model, which this rank can call alone.
        call: The example's call.
        register: The options, with an example and a table or steps.

    Raises:
        TrackstopError: The example, `preprocess`, the model or `postprocess` does not fit.
    """
    module, device = served_module(model), device_of(model)
    with borrowed(model):
        accepted = _accepted(module, call.to(device))
        if isinstance(accepted, str):
            source = "preprocess returns" if register.preprocess else "The example gives"
            raise TrackstopError(
                f"{source} {describe_shapes(call.tensors) or 'no tensor'}, on which the model "
                f"fails ({accepted}). It must be one batch as forward takes it: a tensor, a tuple "
                "of positional inputs or a dict of keyword inputs."
            )
        followed = path.follow(module, accepted, register, device)
        if register.preprocess:
            _require_rows_apart(module, call, register)
            _require_portable(module, accepted, register, followed)


def _accepted(module: nn.Module, call: Call) -> Call | str:
    """The form of `call` that `module` takes, or else its error in the model's own precision."""
    failure = ""
    for gradients in (False, True):
        for form in precisions(module, replace(call, gradients=gradients)):
            try:
                with torch.no_grad(), state_restored(module):
                    form.make(module, {name: t.clone() for name, t in form.tensors.items()})
            except Exception as error:  # The model's own code may raise anything.
                failure = failure if gradients else describe_error(error)
            else:
                return form
    return failure


def _require_rows_apart(module: nn.Module, whole: Call, register: Register) -> None:
    """A `preprocess` that fits a scaler or finds the categories anew fails small requests."""
    again = path.prepared_call(module, register, register.example, seed=1)
    if not same_outputs(again.tensors, whole.tensors):
        _log.warning(
            "trackstop: preprocess draws random numbers, so the served model will too. If it "
            "augments the data, pass the transform that validation uses instead."
        )
        return
    count = forms.row_count(register.example) or 0
    for index in range(min(count, _ROWS_TRIED_ALONE) if count > 1 else 0):
        if (name := _input_that_differs_alone(module, whole, register, index)) is None:
            continue
        problem = (
            f"preprocess gives row {index} of the example another {name!r} when it comes alone, "
            "so an answer would depend on the rest of its request. Use what was fitted in "
            "training: transform and not fit_transform, and fixed categories."
        )
        if index == 0:
            raise TrackstopError(problem)
        _log.warning("trackstop: %s Ignore this if the rows are the steps of one series.", problem)
        return


def _input_that_differs_alone(
    module: nn.Module, whole: Call, register: Register, index: int
) -> str | None:
    try:
        one = path.prepared_call(module, register, forms.row(register.example, index))
    except TrackstopError:  # The rows may be one input together, as those of a time series are.
        return None
    count = forms.row_count(register.example)
    for name, tensor in whole.tensors.items():
        alone = one.tensors.get(name)
        if alone is None or tensor.shape[:1] != (count,) or alone.shape[:1] != (1,):
            continue
        if tensor.layout != torch.strided:
            continue
        if alone.shape[1:] == tensor.shape[1:]:
            is_alike = same_tensor(alone, tensor[index : index + 1])
        else:  # Padding may differ, but a number of features may not.
            is_alike = index > 0 or isinstance(_accepted(module, one.to(device_of(module))), Call)
        if not is_alike:
            return name
    return None


def _require_portable(
    module: nn.Module, call: Call, register: Register, followed: path.RawPath
) -> None:
    """Pickle the steps as the package will, and give the copy the example as a client would."""
    holder = nn.Module()
    attach_steps(holder, register)
    if reaches(holder, module, register):
        return  # The live model cannot be pickled with them. Packaging will have a copy of it.
    assert followed.entry["input"]
    form, request = followed.entry["input"], followed.exchanges[0].request
    try:
        with tempfile.TemporaryDirectory(prefix="trackstop-") as scratch:
            file = Path(scratch, "steps.pth")
            write_bundle(holder, file, register, drops_unread=False)
            preprocess, postprocess = getattr(torch.load(file, weights_only=False), serving.STEPS)
        is_single = form["type"] in reading.SINGLE_ITEMS
        raw = reading.read_request(request[0] if is_single else request, form)
        original = path.prepared_call(module, register, register.example)
        copied = path.prepared_call(module, replace(register, preprocess=preprocess), raw)
        if not same_outputs(copied.to(_CPU).tensors, original.to(_CPU).tensors):
            raise FormatError("a copy of preprocess makes other inputs of the example")
        path.follow(module, call, replace(register, postprocess=postprocess), device_of(module))
    except (FormatError, TrackstopError, ValueError) as error:
        raise TrackstopError(
            f"preprocess and postprocess cannot be packaged: {str(error).rstrip('.')}. They may "
            "close over what was fitted, such as a scaler or a list of names, but not over a data "
            "set or an open resource, and a DataFrame's index is not sent."
        ) from error
