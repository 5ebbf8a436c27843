"""Following the example from raw input to its answer, as the package will."""

import copy
import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import nn

from trackstop.errors import TrackstopError
from trackstop.packaging import loader, manifest
from trackstop.packaging.call import Call, capture, dtype_name
from trackstop.packaging.comparison import same_tensor
from trackstop.packaging.options import Register
from trackstop.packaging.raw import forms, reading, serving
from trackstop.packaging.runner import describe_error, seed_generators, state_restored

_STORED_ROWS = 3


class Exchange(NamedTuple):
    """A request as a client sends it, and the answer that it is due."""

    request: Any
    answer: Any

    def is_answered_by(self, answer: Any) -> bool:
        """Whether `answer` is that one, up to rounding."""
        return _same_answer(answer, self.answer)


@dataclass(frozen=True)
class RawPath:
    """What a package needs to serve raw input, and what it must then answer.

    Attributes:
        entry: The manifest's entry.
        exchanges: The example, and its first rows alone where the model takes them.
    """

    entry: manifest.RawEntry
    exchanges: list[Exchange]

    def libraries(self) -> set[str]:
        """Those that reading a request needs."""
        takes_images = '"type": "image"' in json.dumps(self.entry["input"])
        return {"pandas", "PIL"} if takes_images else {"pandas"}

    def write(self, folder: Path, register: Register) -> None:
        """Add the code that serves it to a started package, and the example if that is wanted."""
        for module in (manifest.READING, manifest.SERVING):
            manifest.copy_module(module, folder)
        if register.store_example and self.entry["input"]:
            small = [each for each in self.exchanges if len(each.request) <= _STORED_ROWS]
            manifest.store_example((small or self.exchanges)[0].request, folder)


def prepared_call(module: nn.Module, register: Register, raw: Any, seed: int = 0) -> Call:
    """The call of `module` that `preprocess` makes of `raw`. It seeds the global generators."""
    prepared = _prepared(register, raw, seed)
    with _blaming("What preprocess returns cannot be made into tensors"):
        args, kwargs = serving.as_arguments(prepared, spread=_is_spread(module, prepared))
        call = capture(module.forward, args, kwargs, keeps_objects=True)
    return replace(call, from_example=True)


def follow(module: nn.Module, call: Call, register: Register, device: torch.device) -> RawPath:
    """Answer the example with `module`, which accepts `call`. It seeds the global generators.

    Raises:
        TrackstopError: A step fails, or its input or answer cannot travel as JSON.
    """
    form = input_form(register)
    floats = {dtype_name(each) for each in call.tensors.values() if each.is_floating_point()}
    entry = manifest.RawEntry(
        loader=manifest.module_name(manifest.SERVING),
        reader=manifest.module_name(manifest.READING),
        input=form,
        output={},
        spread=form is not None and _is_spread(module, _prepared(register, register.example)),
        floats=floats.pop() if len(floats) == 1 else None,
    )
    known = {
        "raw": entry,
        "call": call.template,
        "inputs": manifest.input_specs(call, free=set()),
        "gradients": call.gradients,
        "redirected": call.redirected,
    }
    postprocess = register.postprocess and _named_postprocess(register.postprocess)
    pipeline = serving.Pipeline(loader, known, module, register.preprocess, postprocess, device)
    raw = register.example if form else {k: loader.to_numpy(t) for k, t in call.tensors.items()}
    with _blaming("The model fails on what preprocess returns"):
        exchanges = [_exchange(pipeline, module, raw)]
    for count in (_STORED_ROWS, 1):
        if (forms.row_count(raw) or 0) > count:
            try:
                exchanges.append(_exchange(pipeline, module, forms.first_rows(raw, count)))
            except Exception:  # The rows may be one input together, as those of a time series are.
                break
    try:
        entry["output"] = forms.describe(exchanges[0].answer)
    except TypeError as error:
        raise TrackstopError(
            f"postprocess returns {error}, which cannot be sent as JSON. Return lists, dicts, "
            "strings, numbers, arrays or a DataFrame."
        ) from None
    return RawPath(entry, exchanges)


def input_form(register: Register) -> reading.Form | None:
    """That of the example; None if the served model takes tensors."""
    if not register.takes_raw_input:
        return None
    try:
        return forms.describe(_in_colour(register) or register.example)
    except TypeError as error:
        raise TrackstopError(
            f"The example holds {error}, which a client cannot send. Give it as a DataFrame, or as "
            "lists and dicts of strings, numbers, arrays, bytes or PIL images, and build anything "
            "else in preprocess."
        ) from None


def _in_colour(register: Register) -> Any:
    """An example of images in RGB, if `preprocess` makes the same inputs of that; else None.

    Requests are converted to the example's mode, and it may be grey only by chance.
    """
    example = register.example
    images: list[Any] = example if isinstance(example, list) else [example]
    if not all(map(forms.is_image, images)) or all(image.mode == "RGB" for image in images):
        return None
    converted = [image.convert("RGB") for image in images]
    coloured = converted if isinstance(example, list) else converted[0]
    try:
        one, other = (
            serving.map_tensors(_prepared(register, each), loader.to_numpy)
            for each in (coloured, example)
        )
    except TrackstopError:
        return None
    return coloured if _same_answer(one, other) else None


def _same_answer(actual: Any, expected: Any) -> bool:
    if isinstance(expected, pd.DataFrame):
        return isinstance(actual, pd.DataFrame) and _same_answer(dict(actual), dict(expected))
    if isinstance(expected, Mapping):
        has_keys = isinstance(actual, Mapping) and list(actual) == list(expected)
        return has_keys and all(_same_answer(actual[key], expected[key]) for key in expected)
    if isinstance(expected, float | np.floating | np.ndarray):
        one, other = np.array(actual), np.array(expected)
        if one.dtype.kind == other.dtype.kind == "f":
            return same_tensor(torch.from_numpy(one), torch.from_numpy(other))
        if other.dtype != object:
            return np.array_equal(one, other)
    if hasattr(expected, "__len__") and not isinstance(expected, str | bytes):
        has_length = hasattr(actual, "__len__") and len(actual) == len(expected)
        return has_length and all(map(_same_answer, actual, expected))
    return bool(actual is expected or np.all(actual == expected))


def _exchange(pipeline: serving.Pipeline, module: nn.Module, raw: Any) -> Exchange:
    form = pipeline.manifest["raw"]["input"]
    seed_generators(0)
    with state_restored(module):
        answer = copy.deepcopy(pipeline.answer(copy.deepcopy(raw)))
    if form and form["type"] in reading.SINGLE_ITEMS:
        return Exchange([forms.as_request(raw)], [serving.as_item(answer)])
    return Exchange(forms.as_request(raw), answer)


def _prepared(register: Register, raw: Any, seed: int = 0) -> Any:
    if register.preprocess is None:
        return raw
    seed_generators(seed)
    with _blaming("preprocess fails on the example"), torch.no_grad():
        return register.preprocess(copy.deepcopy(raw))  # It may write to its input.


def _is_spread(module: nn.Module, prepared: Any) -> bool:
    """Whether a tuple or dict holds the arguments of `forward`, and is not itself the only one."""
    if not isinstance(prepared, tuple | Mapping):
        return False
    signature = inspect.signature(module.forward)

    def binds(*args: object, **kwargs: object) -> bool:
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    fits = binds(*prepared) if isinstance(prepared, tuple) else binds(**prepared)
    return fits or not binds(prepared)


def _named_postprocess(postprocess: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def named(outputs: Any) -> Any:
        with _blaming("postprocess fails on the model's outputs"):
            return postprocess(outputs)

    return named


@contextmanager
def _blaming(problem: str) -> Iterator[None]:
    try:
        yield
    except TrackstopError:
        raise
    except Exception as error:  # The user's code may raise anything.
        raise TrackstopError(f"{problem} ({describe_error(error)}).") from error
