"""The steps from a model in training to a verified package."""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from trackstop.errors import TrackstopError
from trackstop.packaging import manifest, sizes, trim
from trackstop.packaging.call import Call, capture, invent
from trackstop.packaging.isolation import isolated
from trackstop.packaging.loader import Tensors
from trackstop.packaging.observer import Observer
from trackstop.packaging.options import Register
from trackstop.packaging.reference import Unfit, shapes
from trackstop.packaging.replica import replicate, served
from trackstop.packaging.requirements import pins
from trackstop.packaging.trial import brief

_GIVE_EXAMPLE = "pass register=ts.Register(name, example=batch) with inputs that forward accepts"


@dataclass(frozen=True)
class Package:
    """A packaged model that passed verification.

    Attributes:
        format: ``"pt2"`` or ``"code"``.
        note: Why pt2 was not possible, if it was tried.
    """

    format: Literal["pt2", "code"]
    note: str | None = None


class Packager:
    """Learns a model's inputs while it trains, and packages it afterwards.

    Args:
        model: The model as the user passed it, wrapped or not, on any device.
        register: The user's settings.

    Raises:
        TrackstopError: The model is TorchScript, which neither format can hold.
    """

    def __init__(self, model: nn.Module, register: Register) -> None:
        if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
            raise TrackstopError(
                "A model with TorchScript parts cannot be registered. Track the model as it was "
                "before torch.jit.script or trace, or leave out `register`."
            )
        self._model = model
        self._register = register
        self._outline: dict[str, Any] | None = None
        self._outlined: Call | None = None
        self._example = None if register.example is None else _read(model, register.example)
        self._observer = None if self._example else Observer(model)

    def state_dict(self) -> dict[str, Any]:
        """The inputs' structure, shapes and ranges, as plain data without their values."""
        if (call := self._call()) and call is not self._outlined:
            self._outline, self._outlined = call.outline(), call
        return {"version": 1, "inputs": self._outline}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the inputs that an earlier process learned, in case this one sees none."""
        self._outline = state["inputs"]

    def missing_inputs(self) -> str | None:
        """A sentence that names the fix if no inputs are known yet, else None."""
        if self._call() or self._outline:
            return None
        return (
            f"The inputs of {type(served(self._model)).__name__} are unknown, because it has not "
            "been called as model(...), only through forward, another method or a submodule; "
            "call it that way in validation, track the module or wrapper that you do call, "
            f"or {_GIVE_EXAMPLE}."
        )

    def close(self) -> None:
        """Stop watching the model. What has been learned is kept."""
        if self._observer:
            self._observer.close()

    def package(self, weights: Mapping[str, Any], folder: Path) -> Package:
        """Write the model with `weights` into the new `folder`, and verify it by reloading.

        Raises:
            TrackstopError: It cannot be packaged or fails verification; `folder` is removed.
        """
        if problem := self.missing_inputs():
            raise TrackstopError(problem)
        folder = Path(folder)
        folder.mkdir(parents=True)
        try:
            with isolated(self._model):
                return self._write(self._survey(replicate(self._model, weights)), folder)
        except BaseException as error:
            shutil.rmtree(folder, ignore_errors=True)
            if isinstance(error, TrackstopError) or not isinstance(error, Exception):
                raise
            raise TrackstopError(f"The model could not be packaged ({brief(error)}).") from error

    def _call(self) -> Call | None:
        return self._observer.latest() if self._observer else self._example

    def _candidates(self, model: nn.Module) -> Iterator[Call]:
        if call := self._call():
            calls = [call]
        else:
            calls = [invent(self._outline or {}, varied=varied) for varied in (True, False)]
        for call in calls:
            yield call
            yield trim.in_model_precision(model, call)

    def _first_accepted(self, model: nn.Module) -> tuple[Call, Tensors | str]:
        failures = []
        for candidate in self._candidates(model):
            call, outputs = sizes.shrunk(model, candidate)
            if not isinstance(outputs, str):
                return call, outputs
            failures.append((call, outputs))
        return failures[0]

    def _survey(self, model: nn.Module) -> sizes.Survey:
        call, outputs = trim.drop_spectators(model, partial(self._first_accepted, model))
        if isinstance(outputs, str) or not call.tensors:
            left_out = f" without {', '.join(call.omitted)}" if call.omitted else ""
            why = f"fails ({outputs})" if isinstance(outputs, str) else "has nothing to serve"
            raise TrackstopError(
                f"Given {shapes(call.tensors) or 'no tensor'}{left_out}, the model in eval mode on "
                f"the CPU {why}. A served model takes tensors and plain values: {_GIVE_EXAMPLE}."
            )
        if not outputs:
            raise TrackstopError(
                "The model's forward returns no tensor, so there is nothing to serve. Return "
                "tensors, alone or in tuples, dicts or dataclasses."
            )
        return sizes.survey(model, *trim.drop_labels(model, call, outputs))

    def _write(self, survey: sizes.Survey, folder: Path) -> Package:
        from trackstop.packaging import export  # Slow to import, and only needed now.

        register, data = self._register, folder / "data"
        data.mkdir()
        loader_name = manifest.write_loader(folder)
        if register.store_example:
            manifest.write_example(folder, survey)
        note = None
        if register.format != "code":
            try:
                export.write_graph(survey, data)
                manifest.write_manifest(folder, survey, "pt2", pins((), register.requirements))
                export.verify_graph(survey, data)
                return Package("pt2")
            except Unfit as unfit:
                note = str(unfit)
                (data / "model.pt2").unlink(missing_ok=True)
                if register.format == "pt2":
                    raise TrackstopError(
                        f"pt2 cannot represent the model: {note}. Pass format='auto' to bundle "
                        "its code instead."
                    ) from unfit
        return self._write_code(survey, folder, loader_name, note)

    def _write_code(
        self, survey: sizes.Survey, folder: Path, loader_name: str, note: str | None
    ) -> Package:
        from trackstop.packaging import bundle  # Most models never need its imports.

        try:
            libraries = bundle.write_bundle(survey, folder, self._register)
            requirements = pins(libraries, self._register.requirements)
            manifest.write_manifest(folder, survey, "code", requirements)
            bundle.verify_bundle(survey, folder, loader_name, self._register)
        except Unfit as unfit:
            first = f"pt2 cannot represent the model: {note}. " if note else ""
            raise TrackstopError(
                f"{first}Bundling the model's code did not work: {unfit}. Make forward depend "
                "only on its inputs, the model's attributes and code that it names directly."
            ) from unfit
        return Package("code", note)


def _read(model: nn.Module, example: Any) -> Call:
    def tensor(value: Any) -> Any:
        is_array = hasattr(value, "__array__") and not isinstance(value, torch.Tensor)
        return torch.from_numpy(value.__array__().copy()) if is_array else value

    args = (
        ()
        if isinstance(example, Mapping)
        else example
        if isinstance(example, tuple)
        else (example,)
    )
    kwargs = example if isinstance(example, Mapping) else {}
    named = {name: tensor(value) for name, value in kwargs.items()}
    return capture(served(model).forward, tuple(map(tensor, args)), named)
