"""The files that describe a package to its loader and to the shipper."""

import hashlib
import json
import platform
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trackstop.packaging import loader
from trackstop.packaging.call import dtype_name
from trackstop.packaging.sizes import Survey

VERSION = 1


def write_loader(folder: Path) -> str:
    """Copy the loader into `folder`, and return its module name."""
    name, source = _loader()
    (folder / "code").mkdir()
    (folder / "code" / f"{name}.py").write_bytes(source)
    return name


def write_manifest(folder: Path, survey: Survey, format: str, requirements: list[str]) -> None:
    """Write what the model takes, returns and needs."""
    call = survey.call.flat() if format == "pt2" else survey.call
    free = {axis for axes in survey.free for axis in axes}
    inputs = [
        _spec(name, tensor, [(name, dim) in free for dim in range(tensor.ndim)])
        for name, tensor in call.tensors.items()
    ]
    manifest = {
        "version": VERSION,
        "format": format,
        "loader": _loader()[0],
        "call": call.template,
        "inputs": inputs,
        "named_inputs": not survey.call.takes_one_array(),
        "outputs": _output_specs(survey),
        "requirements": requirements,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    (folder / "data" / "manifest.json").write_text(json.dumps(manifest), encoding="utf-8")


def write_example(folder: Path, survey: Survey) -> None:
    """Store the few rows that the model was verified with, in the order of the inputs."""
    arrays = map(loader.to_numpy, survey.call.tensors.values())
    np.savez(folder / "data" / "example.npz", *arrays)


@cache
def _loader() -> tuple[str, bytes]:
    source = Path(loader.__file__).read_bytes()
    # Named after its content, so that models from different releases can share a process.
    return f"torch_model_loader_{hashlib.sha256(source).hexdigest()[:12]}", source


def _output_specs(survey: Survey) -> list[dict[str, Any]]:
    specs = []
    for name, tensor in survey.probes[0].outputs.items():
        shapes = [probe.outputs.get(name, tensor).shape for probe in survey.probes]
        shapes = [shape for shape in shapes if len(shape) == tensor.ndim]
        specs.append(
            _spec(name, tensor, [len(set(sizes)) > 1 for sizes in zip(*shapes, strict=True)])
        )
    return specs


def _spec(name: str, tensor: torch.Tensor, free: list[bool]) -> dict[str, Any]:
    return {
        "name": name,
        "shape": [-1 if varies else size for size, varies in zip(tensor.shape, free, strict=True)],
        "dtype": loader.to_numpy(tensor.new_empty(0)).dtype.name,
        "torch_dtype": dtype_name(tensor),
    }
