"""The steps from a model and its weights to a verified package."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trackstop.compat.torch import uncompiled_calls
from trackstop.errors import TrackstopError
from trackstop.model.modes import in_mode
from trackstop.model.unwrap import plain_modules, served_module
from trackstop.packaging.arguments import describe_call
from trackstop.packaging.call import Call, from_example
from trackstop.packaging.comparison import run_model
from trackstop.packaging.formats import FORMATS
from trackstop.packaging.formats.protocol import FormatError
from trackstop.packaging.isolation import isolated
from trackstop.packaging.options import FormatName, Register, RegisterIfPossible
from trackstop.packaging.outline import CallOutline
from trackstop.packaging.probing import probe
from trackstop.packaging.replay import keep_validated_modes, require_reproduced
from trackstop.packaging.replica import replicate
from trackstop.packaging.runner import describe_error
from trackstop.packaging.served_call import (
    GIVE_EXAMPLE,
)
from trackstop.packaging.sizes import ProbedModel
from trackstop.packaging.witness import Witness, device_of, modules_in_training
from trackstop.store.masking import mask_text
from trackstop.system.memory import without_collections

_CPU = torch.device("cpu")
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


@dataclass(frozen=True)
class Package:
    """A packaged model that passed verification.

    Attributes:
        format: The format that holds it.
        note: Why the format before it was not possible, if one was tried.
        served_call: The call of `forward` that it makes, with the arguments that are fixed.
        limits: Sentences about what its users might not expect.
    """

    format: FormatName
    note: str | None = None
    served_call: str = field(default="", compare=False)
    limits: tuple[str, ...] = ()

    def remarks(self) -> str | None:
        """What the user is to be told of it, if anything."""
        fallback = [f"Packaged with its code, because pt2 cannot hold it: {self.note}."]
        return mask_text(" ".join([*(fallback if self.note else []), *self.limits])) or None


def package_model(
    model: nn.Module,
    weights: Mapping[str, Any],
    register: Register,
    folder: Path,
    *,
    inputs: Call | CallOutline | None = None,
    witness: Witness | None = None,
    holds_weights: bool = False,
    checkpoint: Callable[[], Path | None] = lambda: None,
) -> Package:
    """Write `model` with `weights` into the new `folder`, and verify it by reloading.

    Args:
        model: The model, wrapped or not, on any device. It is not changed.
        weights: A state dict, with the keys of the unwrapped model.
        register: The user's options.
        folder: Where to write. It must not exist yet.
        inputs: A call that the model accepts, or the outline of one. By default, the call with
            `register.example`.
        witness: What the model with these weights must reproduce.
        holds_weights: Whether `model` itself has them, and can be asked on its own device.
        checkpoint: Gives the file that holds `weights`, to a format that can share it.

    Raises:
        TrackstopError: It cannot be packaged or fails verification; `folder` is removed.
    """
    require_packageable(model, register)
    inputs = inputs or example_call(model, register)
    folder.mkdir(parents=True)
    try:
        if witness and holds_weights and device_of(model) == witness.conditions.device != _CPU:
            _ask_on_own_device(served_module(model), witness)
        with isolated():
            limits: tuple[str, ...] = ()
            if register.wants_transformers:
                try:
                    return _package_transformers(
                        model, weights, register, folder, witness, checkpoint()
                    )
                except FormatError as error:
                    limits = (without_processor(register, error),)
                    register = replace(register, processor=None)
                    _empty(folder)
            package = _package_copy(model, weights, register, folder, inputs, witness)
            return replace(package, limits=(*limits, *package.limits))
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, TrackstopError) or not isinstance(error, Exception):
            raise
        reason = describe_error(error)
        raise TrackstopError(f"The model could not be packaged ({reason}).") from error


def without_processor(register: Register, error: FormatError) -> str:
    """What to tell a user whose model the transformers format cannot hold.

    Raises:
        TrackstopError: They have asked for that format.
    """
    problem = f"The model cannot be stored with its processor: {error}."
    fix = "use preprocess= and postprocess= to serve raw input"
    if not isinstance(register, RegisterIfPossible):
        raise TrackstopError(
            f"{problem} Correct that, or leave out processor= and {fix}."
        ) from error
    return f"{problem} So it takes tensors; {fix}."


def example_call(model: nn.Module, register: Register) -> Call | None:
    """The call that the user's example stands for, if it stands for one."""
    module = served_module(model)
    if register.example is None or register.wants_transformers:
        return None
    if not register.takes_raw_input:
        return from_example(module.forward, register.example)
    from trackstop.packaging.raw import path  # Only raw input needs pandas.

    with isolated():
        path.input_form(register)
        call = path.prepared_call(module, register, register.example)
    # A table of whole numbers holds counts, unless the model looks them up. The witness will tell.
    if register.preprocess or any(isinstance(each, _EMBEDDINGS) for each in module.modules()):
        return call
    return call.using({name: tensor.double() for name, tensor in call.tensors.items()})


def require_packageable(model: nn.Module, register: Register) -> None:
    """Raise `TrackstopError` for a model that no format can hold, whatever its weights."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TrackstopError(
            "A model with TorchScript parts cannot be registered. Track the model as it was "
            "before torch.jit.script or trace, or leave out `register`."
        )
    for name in register.methods:
        owner: object = served_module(model)
        for part in name.split("."):
            owner = getattr(owner, part, None)
        if not callable(owner):
            kind = type(served_module(model)).__name__
            raise TrackstopError(f"{kind} has no method {name!r}: correct it in methods=.")


def unknown_inputs_message(model: nn.Module) -> str:
    """What to tell a user who gave no example, when no call of the model was seen."""
    return (
        f"The inputs of {type(served_module(model)).__name__} are unknown, because it has not "
        "been called as model(...), only through forward, another method or a submodule; "
        "call it that way in validation, track the module or wrapper that you do call, "
        f"or {GIVE_EXAMPLE}."
    )


@without_collections()
def _package_transformers(
    model: nn.Module,
    weights: Mapping[str, Any],
    register: Register,
    folder: Path,
    witness: Witness | None,
    checkpoint: Path | None,
) -> Package:
    from trackstop.packaging.huggingface.package import write_and_verify

    served = write_and_verify(model, weights, register, folder, witness, checkpoint)
    return Package("transformers", served_call=served)


def _package_copy(
    model: nn.Module,
    weights: Mapping[str, Any],
    register: Register,
    folder: Path,
    inputs: Call | CallOutline | None,
    witness: Witness | None,
) -> Package:
    """Package a replica, in one of `FORMATS`."""
    if inputs is None:
        raise TrackstopError(unknown_inputs_message(model))
    probed = probe(replicate(model, weights), inputs, witness, register)
    parts = dict(plain_modules(probed.model))
    probed.copies = {id(live): parts[name] for name, live in plain_modules(served_module(model))}
    probed.copies[id(model)] = probed.model
    format, note = _write_first_format(probed, folder, register)
    served_call = describe_call(type(probed.model).__name__, probed.call)
    return Package(format, note, served_call, _limits(probed, register))


def _empty(folder: Path) -> None:
    shutil.rmtree(folder)
    folder.mkdir()


def _ask_on_own_device(module: nn.Module, witness: Witness) -> None:
    """There the random numbers and the rounding can be repeated, which on the CPU they cannot."""
    with uncompiled_calls(), torch.inference_mode(False), in_mode(module, training=False):
        keep_validated_modes(module, witness)
        require_reproduced(module, witness)


def _limits(probed: ProbedModel, register: Register) -> tuple[str, ...]:
    limits = []
    fixed_arguments = {} if register.preprocess else probed.call.arguments()
    for name, template in fixed_arguments.items():
        items = template.get("list", [])
        shorter = probed.call.with_argument((name,), {"list": items[:-1] or items * 2})
        holds_inputs = items and not any("value" in item for item in items)
        if holds_inputs and not isinstance(run_model(probed.model, shorter), str):
            limits.append(
                f"The served model takes exactly {len(items)} items of the list {name!r}, as "
                "inputs of their own; to serve any number, pass a preprocess that makes the list."
            )
    if training := modules_in_training(probed.model):
        limits.append(f"As in validation, {training[0]!r} is served in training mode.")
    return tuple(limits)


def _write_first_format(
    probed: ProbedModel, folder: Path, register: Register
) -> tuple[FormatName, str | None]:
    """Try the formats that `register` allows, and keep the first that verifies."""
    names = list(FORMATS)
    if register.format in FORMATS:
        names = [name for name in names if name == register.format]
    elif register.has_steps or register.methods:  # They are code themselves.
        names = ["code"]
    failures: list[str] = []
    last_error: FormatError | None = None
    for name in names:
        format = FORMATS[name]
        try:
            format.write(probed, folder, register)
            format.verify(probed, folder, register)
        except FormatError as error:
            last_error = error
            failures.append(f"{format.failure}: {error}.")
            _empty(folder)
        else:
            return name, str(last_error) if last_error else None
    raise TrackstopError(" ".join([*failures, format.fix])) from last_error
