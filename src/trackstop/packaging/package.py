"""The steps from a model and its weights to a verified package."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trackstop.errors import TrackstopError
from trackstop.packaging.call import Call, CallOutline, from_example
from trackstop.packaging.formats import FORMATS
from trackstop.packaging.formats.protocol import FormatError
from trackstop.packaging.isolation import isolated
from trackstop.packaging.options import FormatName, Register
from trackstop.packaging.replica import replicate, served_module
from trackstop.packaging.runner import describe_error
from trackstop.packaging.served_call import GIVE_EXAMPLE, choose_served_call
from trackstop.packaging.sizes import ProbedModel, probe_sizes


@dataclass(frozen=True)
class Package:
    """A packaged model that passed verification.

    Attributes:
        format: The format that holds it.
        note: Why the format before it was not possible, if one was tried.
    """

    format: FormatName
    note: str | None = None


def package_model(
    model: nn.Module,
    weights: Mapping[str, Any],
    register: Register,
    folder: Path,
    *,
    inputs: Call | CallOutline | None = None,
) -> Package:
    """Write `model` with `weights` into the new `folder`, and verify it by reloading.

    Args:
        model: The model, wrapped or not, on any device. Its parameters are not read or changed.
        weights: A state dict, with the keys of the unwrapped model.
        register: The user's options.
        folder: Where to write. It must not exist yet.
        inputs: A call that the model accepts, or the outline of one. By default, the call with
            `register.example`.

    Raises:
        TrackstopError: It cannot be packaged or fails verification; `folder` is removed.
    """
    require_packageable(model)
    if inputs is None:
        if register.example is None:
            raise TrackstopError(unknown_inputs_message(model))
        inputs = from_example(served_module(model).forward, register.example)
    folder.mkdir(parents=True)
    try:
        with isolated(model):
            replica = replicate(model, weights)
            call, outputs = choose_served_call(replica, inputs)
            return _write_first_format(probe_sizes(replica, call, outputs), folder, register)
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, TrackstopError) or not isinstance(error, Exception):
            raise
        reason = describe_error(error)
        raise TrackstopError(f"The model could not be packaged ({reason}).") from error


def require_packageable(model: nn.Module) -> None:
    """Raise `TrackstopError` for a model that no format can hold, whatever its weights."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TrackstopError(
            "A model with TorchScript parts cannot be registered. Track the model as it was "
            "before torch.jit.script or trace, or leave out `register`."
        )


def unknown_inputs_message(model: nn.Module) -> str:
    """What to tell a user who gave no example, when no call of the model was seen."""
    return (
        f"The inputs of {type(served_module(model)).__name__} are unknown, because it has not "
        "been called as model(...), only through forward, another method or a submodule; "
        "call it that way in validation, track the module or wrapper that you do call, "
        f"or {GIVE_EXAMPLE}."
    )


def _write_first_format(probed: ProbedModel, folder: Path, register: Register) -> Package:
    """Try the formats that `register` allows, and keep the first that verifies."""
    names = list(FORMATS) if register.format == "auto" else [register.format]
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
            shutil.rmtree(folder)
            folder.mkdir()
        else:
            return Package(name, note=str(last_error) if last_error else None)
    raise TrackstopError(" ".join([*failures, format.fix])) from last_error
