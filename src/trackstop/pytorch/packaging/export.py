"""The pt2 format: a graph from `torch.export`, which needs none of the user's code."""

from collections.abc import Iterator
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trackstop.pytorch.packaging import loader
from trackstop.pytorch.packaging.call import Call, is_parameter_name
from trackstop.pytorch.packaging.reference import Unfit, require_same
from trackstop.pytorch.packaging.sizes import Axes, Survey
from trackstop.pytorch.packaging.trial import attempt, brief, undone

_BUILT_IN = {"aten", "prims", "higher_order", "export", "quantized", "profiler"}
_SWEEP = [*range(1, 34), *(2**power + step for power in range(6, 17) for step in (0, 1))]
_MAX_ELEMENTS = 2**22  # Of an input tried only because the graph refuses it.
_MAX_TRIES = 6


def write_graph(survey: Survey, data: Path) -> None:
    """Export the model to `data`, with zeros in place of the example.

    Raises:
        Unfit: Export failed, or the graph would need another library.
    """
    flat = survey.call.flat()
    args, kwargs = loader.fill(flat.template, {k: t.clone() for k, t in flat.tensors.items()})
    inputs = dict(zip([k for k in flat.tensors if k not in kwargs], args, strict=True)) | kwargs
    sizes = torch.export.ShapesCollection()
    for name, tensor in inputs.items():
        free = [dim for axes in survey.free for owner, dim in axes if owner == name]
        sizes[tensor] = dict.fromkeys(free, torch.export.Dim.AUTO)
    try:
        with torch.no_grad(), undone(survey.model):
            facade = _facade(survey.model, survey.call, list(inputs))
            program = torch.export.export(facade, args, kwargs, dynamic_shapes=sizes, strict=False)
        _tidy(program)
        # The archive keeps the example, and without one the loaded graph checks no guard.
        zeros = {name: tensor.new_zeros(()).expand(tensor.shape) for name, tensor in inputs.items()}
        program.example_inputs = loader.fill(flat.template, zeros)
        torch.export.save(program, data / "model.pt2")
    except (Unfit, OSError):
        raise
    except Exception as error:
        if "DataDependent" in type(error).__name__ or "data-dependent" in str(error):
            raise Unfit("forward branches on the values of a tensor") from error
        raise Unfit(f"torch.export failed ({brief(error)})") from error


def verify_graph(survey: Survey, data: Path) -> None:
    """Reload the graph and compare it with the model.

    Raises:
        Unfit: The graph answers otherwise, or refuses a size that the model accepts.
    """
    try:
        served = loader.Model(data)
    except Exception as error:
        raise Unfit(f"the exported graph does not load ({brief(error)})") from error
    suspects = (
        survey.probe(axes, size)
        for axes in survey.free
        for size in _refused_sizes(served.module, survey, axes)
    )
    for probes in (survey.probes, filter(None, suspects)):
        for probe in probes:
            actual = attempt(served.run, served.module, probe.inputs)
            require_same("the exported graph", actual, probe)


def _facade(model: nn.Module, call: Call, names: list[str]) -> nn.Module:
    """A module that takes and returns only tensors, yet has the model's state-dict keys."""

    def forward(_: nn.Module, /, *args: torch.Tensor, **kwargs: torch.Tensor) -> Any:
        return loader.call(model, call.template, dict(zip(names, args, strict=False)) | kwargs)

    labels = [name if is_parameter_name(name) else f"input_{i}_" for i, name in enumerate(names)]
    parameters = [Parameter(label, Parameter.POSITIONAL_OR_KEYWORD) for label in ("self", *labels)]
    vars(forward)["__signature__"] = Signature(parameters)
    facade: nn.Module = type(type(model).__name__, (nn.Module,), {"forward": forward})().eval()
    shared = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
    vars(facade).update({name: vars(model)[name] for name in shared})
    return facade


def _tidy(program: torch.export.ExportedProgram) -> None:
    """Refuse foreign operators, and remove what the archive would give away."""
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes if isinstance(graph, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # Paths and lines of the user's source.
            if getattr(node.target, "namespace", "aten") not in _BUILT_IN:
                raise Unfit(f"it uses the operator {node.target}, which torch alone lacks")
    for name, constant in program.constants.items():
        if isinstance(constant, torch.Tensor):  # A view would bring its whole storage.
            program.constants[name] = constant.detach().clone()


def _refused_sizes(graph: Any, survey: Survey, axes: Axes) -> Iterator[int]:
    """Sizes at which the graph's guards start to fail, as they do behind a branch on a size."""
    flat = survey.call.flat()
    refused: list[int] = []
    previous = True
    for size in _SWEEP:
        shells = {}
        for name, tensor in flat.tensors.items():
            shape = [size if (name, dim) in axes else n for dim, n in enumerate(tensor.shape)]
            shells[name] = torch.empty(shape, dtype=tensor.dtype, device="meta")
        args, kwargs = loader.fill(flat.template, shells)
        try:
            graph._guards_fn.forward(*args, *kwargs.values())
            previous = True
        except AssertionError:
            if sum(shell.numel() for shell in shells.values()) <= _MAX_ELEMENTS:
                refused.append(size)
    del previous
    yield from refused[:: max(1, len(refused) // _MAX_TRIES)]
