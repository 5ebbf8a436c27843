"""The files that describe a package to its loader and to the shipper."""

import hashlib
import json
import platform
from functools import cache
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch

from trackstop.compat.torch import save_unzipped
from trackstop.packaging import loader
from trackstop.packaging.call import Call, Template, dtype_name
from trackstop.packaging.options import FormatName, Register
from trackstop.packaging.sizes import Axis, ProbedModel

VERSION = 2
_VERSION_FOR_TENSORS = 1  # An older shipper can still deliver these.

# The modules that packages carry.
LOADER, READING, SERVING = "loader.py", "raw/reading.py", "raw/serving.py"
PRETRAINED, TASKS = "huggingface/pretrained.py", "huggingface/tasks.py"

Form = dict[str, Any]
"""Describes raw input or an answer; see `raw.forms`."""


class TensorSpec(TypedDict):
    """An input or an output. A size of -1 may vary, and `dtype` is NumPy's."""

    name: str
    shape: list[int]
    dtype: str
    torch_dtype: str


class RawEntry(TypedDict):
    """How a package serves raw input.

    Attributes:
        loader: The module that does so.
        reader: The module that reads requests.
        input: The example's form; None if the model takes tensors, and only has `postprocess`.
        output: The form of its answer.
        spread: Whether `preprocess` returns a tuple or dict of arguments, and not the only one.
        floats: The type that the model takes them in, if it is one for all.
    """

    loader: str
    reader: str
    input: Form | None
    output: Form
    spread: bool
    floats: str | None


class Manifest(TypedDict):
    """The content of ``data/manifest.json``."""

    version: int
    format: FormatName
    loader: str
    call: Template
    gradients: bool
    redirected: bool
    inputs: list[TensorSpec]
    named_inputs: bool
    outputs: list[TensorSpec]
    requirements: list[str]
    python: str
    torch: str
    raw: NotRequired[RawEntry]


def start_package(folder: Path, probed: ProbedModel, register: Register) -> None:
    """Make ``code/`` with the loader, and ``data/`` with the example if it is to be stored."""
    copy_module(LOADER, folder)
    (folder / "data").mkdir()
    if probed.raw:
        probed.raw.write(folder, register)
    if register.store_example and not register.takes_raw_input:
        arrays = [loader.to_numpy(tensor) for tensor in probed.call.tensors.values()]
        np.savez(folder / "data" / "example.npz", *arrays)


def write_manifest(
    folder: Path, probed: ProbedModel, *, format: FormatName, call: Call, requirements: list[str]
) -> None:
    """Write what the model takes, returns and needs. The loader makes `call` of what is stored."""
    manifest = Manifest(
        version=VERSION if probed.raw else _VERSION_FOR_TENSORS,
        format=format,
        loader=module_name(LOADER),
        call=call.stored_template(),
        gradients=call.gradients,
        redirected=call.redirected,
        inputs=input_specs(call, probed.free_axes()),
        named_inputs=not probed.call.takes_one_array(),
        outputs=_output_specs(probed),
        requirements=requirements,
        python=platform.python_version(),
        torch=str(torch.__version__),
    )
    if probed.raw:
        manifest["raw"] = probed.raw.entry
    (folder / "data" / "manifest.json").write_text(json.dumps(manifest), encoding="utf-8")


def store_example(request: object, folder: Path) -> None:
    """Write a request for the shipper, which makes MLflow's input example of it."""
    text = json.dumps(request, default=np.ndarray.tolist)
    (folder / "data" / "example.json").write_text(text, encoding="utf-8")


def input_specs(call: Call, free: set[Axis]) -> list[TensorSpec]:
    """The tensors of `call`, whose `free` sizes may vary."""
    return [
        _spec(name, tensor, [(name, dim) in free for dim in range(tensor.ndim)])
        for name, tensor in call.tensors.items()
    ]


def write_native_entry(folder: Path) -> None:
    """Have `mlflow.pytorch` load a model that is no pickle, through `loader.Unpickler`."""
    native = folder / "data" / "native"
    native.mkdir()
    save_unzipped(_AnyCall(), native / "model.pth")
    (native / "pickle_module_info.txt").write_text(module_name(LOADER))


class _AnyCall:
    def __reduce__(self) -> tuple[type, tuple[()]]:
        return object, ()


def copy_module(module: str, folder: Path) -> None:
    """Put one of trackstop's self-contained modules into a package's ``code/``."""
    (folder / "code").mkdir(exist_ok=True)
    (folder / "code" / f"{module_name(module)}.py").write_bytes(_source(module))


def module_name(module: str) -> str:
    """The name in a package of a module of `trackstop.packaging`, such as `LOADER`."""
    # Named after its content, so that models from different releases can share a process.
    digest = hashlib.sha256(_source(module)).hexdigest()[:12]
    return f"torch_model_{Path(module).stem}_{digest}"


@cache
def _source(module: str) -> bytes:
    return (Path(__file__).parent / module).read_bytes()


def _output_specs(probed: ProbedModel) -> list[TensorSpec]:
    specs = []
    for name, tensor in probed.probes[0].outputs.items():
        shapes = [probe.outputs.get(name, tensor).shape for probe in probed.probes]
        shapes = [shape for shape in shapes if len(shape) == tensor.ndim]
        varies = [len(set(sizes)) > 1 for sizes in zip(*shapes, strict=True)]
        specs.append(_spec(name, tensor, varies))
    return specs


def _spec(name: str, tensor: torch.Tensor, free: list[bool]) -> TensorSpec:
    return TensorSpec(
        name=name,
        shape=[-1 if varies else size for size, varies in zip(tensor.shape, free, strict=True)],
        dtype=loader.to_numpy(torch.empty(0, dtype=tensor.dtype)).dtype.name,
        torch_dtype=dtype_name(tensor),
    )
