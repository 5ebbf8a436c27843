"""Making a model repeat the witness's call, and judging what it answers."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import nn

from trackstop.errors import TrackstopError
from trackstop.model import attributes
from trackstop.model.unwrap import plain_modules
from trackstop.packaging.call import Call
from trackstop.packaging.comparison import in_model_precision
from trackstop.packaging.runner import describe_error, state_restored
from trackstop.packaging.witness import RandomState, Samples, Witness, device_of, sample_outputs

_NOISE_FACTOR = 4
_FEWEST_FOR_A_SPREAD = 16
_SHARE_OF_FLIPPED_INTEGERS = 0.05


class WitnessError(TrackstopError):
    """A model does not give the outputs that validation got.

    Attributes:
        difference: A clause that says how.
    """

    def __init__(self, message: str, difference: str | None = None) -> None:
        super().__init__(message)
        self.difference = difference


@dataclass(frozen=True)
class _Replay:
    """One way to repeat the call.

    Attributes:
        rewound: First put back what the call itself wrote, as a stateful model needs.
        seed: Use this seed instead of the witness's random state.
    """

    call: Call
    autocast: torch.dtype | None
    rewound: bool
    seed: int | None = None


class _Answer(NamedTuple):
    """A replay's outputs, and whether it is known to have drawn the witness's random numbers."""

    outputs: Samples
    drew_alike: bool


def require_reproduced(model: nn.Module, witness: Witness) -> Call:
    """Return the witness's call, in the form in which `model` reproduces the outputs.

    Args:
        model: The served module in eval mode, on the CPU or where the witness was taken. It is
            left as it was, and so is the random state.
        witness: What it must reproduce.

    Raises:
        WitnessError: It answers otherwise, by more than precision or sampling explains.
    """
    first_error, difference = None, None
    for replay in _replays(model, witness):
        actual = _run(model, witness, replay)
        if isinstance(actual, str):
            first_error = first_error or f"it fails ({actual})"
            continue
        difference = _difference(actual.outputs, witness, {})
        if difference and (noise := _noise(model, witness, replay, actual)):
            difference = _difference(actual.outputs, witness, noise)
        if difference is None:
            return replay.call
    difference = difference or first_error
    raise WitnessError(_refusal(difference, witness.call), difference)


def keep_validated_modes(model: nn.Module, witness: Witness) -> None:
    """Put the submodules that validation ran in training mode into that mode."""
    for name, module in plain_modules(model):
        if name in witness.conditions.left_training:
            module.training = True


def _replays(model: nn.Module, witness: Witness) -> Iterator[_Replay]:
    """The plainest way comes first, since it is how the package will run."""
    conditions, call = witness.conditions, witness.call
    is_moved = device_of(model) != conditions.device
    # What validation had on the CPU, such as lengths, stays there.
    call = call.using(
        {k: t if t.is_cpu else t.to(device_of(model)) for k, t in call.tensors.items()}
    )
    casts = [conditions.autocast]
    if is_moved and conditions.autocast:  # The CPU lacks some kernels of reduced precision.
        casts.append(None)
    gradients = (False, True) if conditions.gradients else (False,)
    rewinds = (False, True) if witness.state else (False,)
    for with_gradients, autocast, rewound in product(gradients, casts, rewinds):
        form = replace(call, gradients=with_gradients, redirected=False)
        yield _Replay(form, autocast, rewound)
        if autocast is None and (is_moved or conditions.casts_itself):
            form = in_model_precision(model, form)
            yield _Replay(form, autocast, rewound)
        if is_moved:
            yield _Replay(replace(form, redirected=True), autocast, rewound)


def _run(model: nn.Module, witness: Witness, replay: _Replay) -> _Answer | str:
    device, call = device_of(model), replay.call
    with ExitStack() as undo:
        undo.callback(RandomState.now(device).restore, device)
        before = attributes.Attributes(model)
        undo.callback(before.restore, model, exactly=True)
        undo.enter_context(state_restored(model))
        if replay.rewound:
            attributes.put(model, {k: _copied(v, device) for k, v in witness.state.items()})
        if replay.seed is None:
            witness.conditions.random.restore(device)
        else:
            RandomState.seed(replay.seed, device)
        try:
            if replay.autocast:
                undo.enter_context(torch.autocast(device.type, replay.autocast))
            with torch.no_grad():
                inputs = {name: tensor.clone() for name, tensor in call.tensors.items()}
                outputs = sample_outputs(call.make(model, inputs))
        except Exception as error:  # The model's own code may raise anything.
            return describe_error(error)
        # Compiled kernels, another device and a model's own generator all leave another state.
        has_drawn = device == witness.conditions.device and witness.random_after.differs_from(
            witness.conditions.random
        )
        is_same = not RandomState.now(device).differs_from(witness.random_after)
        return _Answer(outputs, has_drawn and is_same)


def _copied(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to(device, copy=True)
    if type(value) in (tuple, list):
        return type(value)(_copied(item, device) for item in value)
    return copy.copy(value) if isinstance(value, dict) else value


def _noise(
    model: nn.Module, witness: Witness, replay: _Replay, answer: _Answer
) -> dict[str, float]:
    """By how much each output changes through what cannot be repeated here, as measured."""
    conditions, actual = witness.conditions, answer.outputs
    is_moved = device_of(model) != conditions.device
    rounds_otherwise = conditions.autocast or conditions.casts_itself or is_moved
    others = []
    if rounds_otherwise:
        call = in_model_precision(model, replay.call)
        others.append(_Replay(call, None if replay.autocast else torch.bfloat16, replay.rewound))
    if not answer.drew_alike:
        others += [replace(replay, seed=seed) for seed in (1, 2)]
    noise: dict[str, float] = {}
    for other in others:
        if isinstance(outcome := _run(model, witness, other), str):
            continue
        for name, (shape, values) in outcome.outputs.items():
            if name not in actual:
                continue
            is_alike = shape == actual[name].shape
            spread = _gaps(values, actual[name].values).max().item() if is_alike else torch.inf
            if other.seed and spread and len(values) < _FEWEST_FOR_A_SPREAD:
                spread = torch.inf  # A few draws say nothing about the next.
            if spread:
                noise[name] = max(noise.get(name, 0), _NOISE_FACTOR * spread)
    return noise


def _difference(actual: Samples, witness: Witness, noise: dict[str, float]) -> str | None:
    """A clause about the first output that is not the witness's, if there is one."""
    if actual.keys() != witness.outputs.keys():
        return f"it returns {list(actual)} instead of {list(witness.outputs)}"
    conditions = witness.conditions
    is_exact = conditions.device.type == "cpu" and not conditions.may_be_fused
    for name, (shape, expected) in witness.outputs.items():
        label, allowed = f"the output {name!r}" if name else "the output", noise.get(name, 0)
        if allowed == torch.inf:
            continue
        if actual[name].shape != shape:
            return f"{label} has the shape {actual[name].shape} instead of {shape}"
        gaps, sizes = _gaps(actual[name].values, expected), _numbers(expected).abs()
        sizes = sizes.nan_to_num(0, 0)
        # The median, since one masked logit of -1e9 would otherwise excuse any error.
        typical = sizes[sizes > 0].median().nan_to_num(0).item()
        if expected.is_floating_point() or expected.is_complex():
            rounding = max(1e-4 if is_exact else 1e-3, 4 * torch.finfo(expected.dtype).eps)
            is_wrong = (gaps > rounding * (sizes + typical) + allowed + 1e-7).any()
        else:  # Rounding can tip an argmax.
            is_wrong = (gaps > allowed).double().mean() > (
                not is_exact
            ) * _SHARE_OF_FLIPPED_INTEGERS
        if is_wrong:
            return f"{label} differs by up to {gaps.max():.3g}, with values of about {typical:.3g}"
    return None


def _numbers(values: torch.Tensor) -> torch.Tensor:
    return values.cpu().to(torch.complex128 if values.is_complex() else torch.float64)


def _gaps(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """The distances, which are 0 between two NaN, and infinite between NaN and a number."""
    one, other = _numbers(one), _numbers(other)
    agree = (one == other) | (one.isnan() & other.isnan())
    gaps = (one - other).abs().nan_to_num(torch.inf, torch.inf).masked_fill(agree, 0)
    return gaps if len(gaps) else gaps.new_zeros(1)


def _refusal(clause: str | None, call: Call) -> str:
    problem = f"The restored model does not answer as it did at the best check: {clause}."
    if call.omitted:
        return (
            f"{problem} It was called without {', '.join(call.omitted)}, which cannot be served: "
            "pass register=ts.Register(name, example=batch) with tensors and plain values only."
        )
    return (
        f"{problem} Its forward reads something that has changed and is neither a weight nor a "
        "plain attribute of a module, such as a global variable or the state of another object. "
        "Set that back as it was at the best check and call ts.register_model; in later runs, keep "
        "it in a buffer or an attribute."
    )
