"""The files that describe a package to its loader and to the shipper."""

import hashlib
import json
import platform
from functools import cache
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch

from trackstop.packaging import loader
from trackstop.packaging.call import Call, Template, dtype_name
from trackstop.packaging.options import FormatName, Register
from trackstop.packaging.sizes import ProbedModel

VERSION = 1


class TensorSpec(TypedDict):
    """An input or an output. A size of -1 may vary, and `dtype` is NumPy's."""

    name: str
    shape: list[int]
    dtype: str
    torch_dtype: str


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


def start_package(folder: Path, probed: ProbedModel, register: Register) -> None:
    """Make ``code/`` with the loader, and ``data/`` with the example if it is to be stored."""
    (folder / "code").mkdir()
    (folder / "code" / f"{loader_name()}.py").write_bytes(_loader_source())
    (folder / "data").mkdir()
    if register.store_example:
        arrays = [loader.to_numpy(tensor) for tensor in probed.call.tensors.values()]
        np.savez(folder / "data" / "example.npz", *arrays)


def write_manifest(
    folder: Path, probed: ProbedModel, *, format: FormatName, call: Call, requirements: list[str]
) -> None:
    """Write what the model takes, returns and needs. The loader makes `call` of what is stored."""
    free = probed.free_axes()
    manifest = Manifest(
        version=VERSION,
        format=format,
        loader=loader_name(),
        call=call.template,
        gradients=call.gradients,
        redirected=call.redirected,
        inputs=[
            _spec(name, tensor, [(name, dim) in free for dim in range(tensor.ndim)])
            for name, tensor in call.tensors.items()
        ],
        named_inputs=not probed.call.takes_one_array(),
        outputs=_output_specs(probed),
        requirements=requirements,
        python=platform.python_version(),
        torch=str(torch.__version__),
    )
    (folder / "data" / "manifest.json").write_text(json.dumps(manifest), encoding="utf-8")


def loader_name() -> str:
    """The loader's module name in a package."""
    # Named after its content, so that models from different releases can share a process.
    return f"torch_model_loader_{hashlib.sha256(_loader_source()).hexdigest()[:12]}"


@cache
def _loader_source() -> bytes:
    return Path(loader.__file__).read_bytes()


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
        dtype=loader.to_numpy(tensor.new_empty(0)).dtype.name,
        torch_dtype=dtype_name(tensor),
    )
