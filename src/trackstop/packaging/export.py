"""The pt2 format: a graph from `torch.export`, which needs none of the user's code."""

from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.fx.experimental import _config as shape_config

from trackstop.packaging import guards, loader
from trackstop.packaging.call import Call, is_parameter_name
from trackstop.packaging.reference import Unfit, require_same
from trackstop.packaging.sizes import Survey
from trackstop.packaging.trial import attempt, brief, undone

_BUILT_IN = {"aten", "prims", "higher_order", "export", "quantized", "profiler"}


def write_graph(survey: Survey, data: Path) -> None:
    """Export the model to `data`, with zeros in place of the example.

    Raises:
        Unfit: Export failed, or the graph would need another library.
    """
    flat = survey.call.flat()
    try:
        program = _export(survey, flat.using({k: t.clone() for k, t in flat.tensors.items()}))
        _tidy(program)
        guards.allow_size_one(program, flat.tensors, survey)
        # The archive keeps the example, and without one the loaded graph checks no guard.
        zeros = {name: t.new_zeros(()).expand(t.shape) for name, t in flat.tensors.items()}
        program.example_inputs = loader.fill(flat.template, zeros)
        with (data / "model.pt2").open("wb") as file:  # Through Python, a full disk is an OSError.
            torch.export.save(program, file)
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
    inputs = survey.call.flat().tensors
    suspects = (
        survey.probe(axes, size)
        for axes in survey.free
        for size in guards.refused_sizes(served.module, inputs, survey, axes)
    )
    for probes in (survey.probes, filter(None, suspects)):
        for probe in probes:
            actual = attempt(served.run, served.module, probe.inputs)
            if isinstance(actual, str) and "Guard failed: " in actual:
                condition = actual.partition("Guard failed: ")[2]
                raise Unfit(
                    f"the model takes sizes that its graph, which needs {condition}, would not"
                )
            require_same("the exported graph", actual, probe)


def _export(survey: Survey, flat: Call) -> torch.export.ExportedProgram:
    sizes = tuple(
        {dim: torch.export.Dim.AUTO for axes in survey.free for owner, dim in axes if owner == name}
        for name in flat.tensors
    )
    facade = _facade(survey.model, survey.call, list(flat.tensors))
    args, kwargs = loader.fill(flat.template, flat.tensors)
    # Otherwise a graph refuses each image that some layer reduces to one pixel, or all the others.
    oblivious = shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    with torch.no_grad(), undone(survey.model), oblivious:
        return torch.export.export(facade, args, kwargs, dynamic_shapes=sizes, strict=False)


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
