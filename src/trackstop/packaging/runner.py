"""Running a model repeatably, in the same way for the original and for its package.

This is also the script that verifies a package in a process that cannot import trackstop or the
training source. So it imports nothing of trackstop's, and uses only public names of torch:
``python runner.py <model folder> <loader module> <job file> <report file>``.
"""

import copy
import importlib
import json
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch
from torch import nn

Tensors = dict[str, torch.Tensor]
Outcome = Tensors | str
"""A model's named outputs, or its error in words."""


class Job(TypedDict):
    """What the script is to do with the package, without the `hidden_modules`.

    Attributes:
        inputs: Those to run the model on, each with its own template or None.
        requests: Raw input to answer.
        methods: Those that the model must have.
    """

    inputs: list[tuple[dict[str, Any] | None, Tensors]]
    requests: list[Any]
    methods: list[str]
    hidden_modules: list[str]


class Report(TypedDict):
    """What came of a job, up to the `failure` that ended it, if one did."""

    outcomes: list[Outcome]
    answers: list[Any]
    failure: str | None


def run_repeatably(
    run: Callable[[Tensors], Tensors], model: nn.Module, inputs: Tensors, seed: int | None = None
) -> Outcome:
    """Call `run`, and leave `model` as it was. The same inputs draw the same random numbers."""
    seed_generators(seed_for(inputs) if seed is None else seed)
    try:
        with torch.no_grad(), state_restored(model):
            outputs = run({name: tensor.clone() for name, tensor in inputs.items()})
            return {name: tensor.detach().clone() for name, tensor in outputs.items()}
    except Exception as error:  # A model may refuse an input with any error.
        return describe_error(error)


def seed_for(inputs: Tensors) -> int:
    """A seed that differs between probes, so that a graph cannot pass with a frozen draw."""
    return sum(tensor.numel() for tensor in inputs.values()) % 2**32


def seed_generators(seed: int) -> None:
    """Seed torch on the CPU, NumPy and Python."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def state_restored(model: nn.Module) -> Iterator[None]:
    """Take back what a forward pass writes to attributes and buffers."""
    states = [_ModuleState(module) for module in model.modules()]
    dense = [buffer for buffer in model.buffers() if buffer.layout == torch.strided]
    values = [buffer.clone() for buffer in dense]
    try:
        yield
    finally:
        for state in states:
            state.restore()
        for buffer, before in zip(dense, values, strict=True):
            if not torch.equal(buffer, before):
                buffer.detach().copy_(before)


def describe_error(error: BaseException) -> str:
    """The type and first line of an error."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line:.200}".rstrip(". ")


class _ModuleState:
    """Which objects the attributes and buffers of one module refer to."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._attributes = dict(vars(module))
        self._buffers = _own_buffers(module)
        self._names = dir(module)  # Only this lists a buffer that is None.

    def restore(self) -> None:
        vars(self._module).clear()
        vars(self._module).update(self._attributes)
        now = _own_buffers(self._module)
        for name in now.keys() | self._buffers.keys():
            before = self._buffers.get(name)
            existed = name in self._buffers or name in self._names
            if existed and now.get(name) is not before:
                setattr(self._module, name, before)


def _own_buffers(module: nn.Module) -> Tensors:
    return dict(module.named_buffers(recurse=False, remove_duplicate=False))


class _ModuleHider:
    """An import finder that hides what the serving machine will not have."""

    def __init__(self, names: set[str]) -> None:
        self._names = names

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in self._names:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def _work(job: Job, data: Path, loader_name: str, report: Report) -> None:
    if job["inputs"] or job["methods"]:
        model = importlib.import_module(loader_name).Model(data)
        served_template = model.manifest["call"]
        for template, inputs in job["inputs"]:
            model.manifest["call"] = template or served_template
            report["outcomes"].append(run_repeatably(model.run, model.module, inputs))
        for method in job["methods"]:
            attrgetter(method)(model.module)
    if job["requests"]:
        manifest = json.loads((data / "manifest.json").read_text(encoding="utf-8"))
        model = importlib.import_module(manifest["raw"]["loader"]).Model(data)
        for request in job["requests"]:
            seed_generators(0)
            with state_restored(model.module):
                report["answers"].append(copy.deepcopy(model.predict(request)))


def _main(folder: str, loader_name: str, job_file: str, report_file: str) -> None:
    job: Job = torch.load(job_file, weights_only=False)
    code = Path(folder, "code")
    bundled = {path.stem for path in code.iterdir()}
    sys.path.insert(0, str(code))
    sys.meta_path.insert(0, _ModuleHider(set(job["hidden_modules"]) - bundled))
    report = Report(outcomes=[], answers=[], failure=None)
    try:
        _work(job, Path(folder, "data"), loader_name, report)
    except Exception as error:  # Loading runs the user's code.
        report["failure"] = describe_error(error)
    torch.save(report, report_file)


if __name__ == "__main__":
    _main(*sys.argv[1:])
