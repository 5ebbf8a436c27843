"""Running a model on the probes, the same way for the original and for its package.

Also a script, for a process that cannot import trackstop or the training source:
``python trial.py <model folder> <loader module> <job file> <result file>``.
"""

import importlib
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

Tensors = dict[str, torch.Tensor]


@contextmanager
def undone(model: nn.Module) -> Iterator[None]:
    """Take back what a forward pass writes to attributes and buffers."""
    modules = [(m, dict(vars(m)), dict(m._buffers)) for m in model.modules()]
    buffers = [
        (buffer, buffer.clone()) for buffer in model.buffers() if buffer.layout == torch.strided
    ]
    try:
        yield
    finally:
        for module, attributes, registered in modules:
            vars(module).clear()
            vars(module).update(attributes)
            module._buffers.update(registered)
        for buffer, before in buffers:
            if not torch.equal(buffer, before):
                buffer.detach().copy_(before)


def attempt(run: Callable[[Tensors], Tensors], model: nn.Module, inputs: Tensors) -> Tensors | str:
    """The outputs, or the error in words. The same inputs draw the same random numbers."""
    seed = sum(tensor.numel() for tensor in inputs.values()) % 2**32
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    try:
        with torch.no_grad(), undone(model):
            outputs = run({name: tensor.clone() for name, tensor in inputs.items()})
            return {name: tensor.detach().clone() for name, tensor in outputs.items()}
    except Exception as error:
        return brief(error)


def brief(error: BaseException) -> str:
    """The type and first line of an error."""
    line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {line:.200}".rstrip(". ")


class _Absent:
    """An import finder that hides what the serving machine will not have."""

    def __init__(self, names: list[str], bundled: Path) -> None:
        self._names = set(names) - {path.stem for path in bundled.iterdir()}

    def find_spec(self, name: str, *_: Any) -> None:
        if name in self._names:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def _main(folder: str, loader: str, job_file: str, result_file: str) -> None:
    job = torch.load(job_file)
    sys.path.insert(0, str(Path(folder, "code")))
    sys.meta_path.insert(0, _Absent(job["absent"], Path(folder, "code")))
    try:
        model = importlib.import_module(loader).Model(Path(folder, "data"))
        results = [attempt(model.run, model.module, inputs) for inputs in job["inputs"]]
    except Exception as error:
        results = [brief(error)] * len(job["inputs"])
    torch.save(results, result_file)


if __name__ == "__main__":
    _main(*sys.argv[1:])
