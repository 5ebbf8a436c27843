"""Exporting the graph, and checking it after a reload."""

from inspect import Parameter, Signature
from pathlib import Path

import torch
from torch import nn
from torch.export import ExportedProgram

from trackstop.compat.torch import graphs_have_guards, share_state, size_oblivious_export
from trackstop.packaging import loader, manifest
from trackstop.packaging.call import Call, is_parameter_name
from trackstop.packaging.comparison import describe_mismatch
from trackstop.packaging.formats.protocol import FormatError
from trackstop.packaging.formats.pt2.folding import fold_constants
from trackstop.packaging.formats.pt2.size_limits import allow_size_one, fixed_size, needless_limit
from trackstop.packaging.new_process import verify_in_new_process
from trackstop.packaging.options import Register
from trackstop.packaging.requirements import pins
from trackstop.packaging.runner import describe_error, run_repeatably, state_restored
from trackstop.packaging.sizes import ProbedModel

_TORCH_NAMESPACES = {"aten", "prims", "higher_order", "export", "quantized", "profiler"}


class Pt2Format:
    """Stores the graph as ``data/model.pt2``, with zeros in place of the example."""

    failure = "pt2 cannot represent the model"
    fix = "Pass format='auto' to bundle its code instead."

    def write(self, probed: ProbedModel, folder: Path, register: Register) -> None:
        """Export a graph that takes the sizes that the model takes, and needs only torch."""
        if not graphs_have_guards():
            raise FormatError("before torch 2.9, a graph may answer wrongly for other sizes")
        if probed.call.gradients:
            raise FormatError("forward needs gradients enabled")
        if register.preprocess and not probed.call.passes_only_tensors():
            raise FormatError("preprocess returns other arguments than tensors")
        manifest.start_package(folder, probed, register)
        call = probed.call.tensors_only()
        try:
            program = _export_for_all_sizes(probed, call)
            fold_constants(program)
            _remove_private_data(program, call)
            # Through a Python file, a full disk is an OSError.
            with (folder / "data" / "model.pt2").open("wb") as file:
                torch.export.save(program, file)
        except (FormatError, OSError):
            raise
        except Exception as error:  # Export has many kinds of error, and runs the user's code.
            if "DataDependent" in type(error).__name__ or "data-dependent" in str(error):
                raise FormatError("forward branches on the values of a tensor") from error
            raise FormatError(f"torch.export failed ({describe_error(error)})") from error
        manifest.write_native_entry(folder)
        requirements = pins(_write_steps(probed, folder, register), register.requirements)
        manifest.write_manifest(folder, probed, format="pt2", call=call, requirements=requirements)

    def verify(self, probed: ProbedModel, folder: Path, register: Register) -> None:
        """Reload the graph in this process, and run it on every probe."""
        try:
            served = loader.Model(folder / "data")
        except Exception as error:
            reason = describe_error(error)
            raise FormatError(f"the exported graph does not load ({reason})") from error
        for probe in probed.probes:
            actual = run_repeatably(served.run, served.module, probe.inputs)
            if mismatch := describe_mismatch("the exported graph", actual, probe):
                raise FormatError(mismatch)
        if register.has_steps:
            verify_in_new_process(folder, probed, [], register)


def _write_steps(probed: ProbedModel, folder: Path, register: Register) -> set[str]:
    """Pickle `preprocess` and `postprocess` beside the graph, and return what they need."""
    libraries = probed.raw.libraries() if probed.raw else set()
    if not register.has_steps:
        return libraries
    from trackstop.packaging.formats.code import bundle  # Most models never need cloudpickle.

    bundle.copy_code_paths(register, folder / "code")
    bundle.attach_steps(holder := nn.Module(), register)
    file = folder / "data" / "steps.pth"
    return libraries | bundle.write_bundle(
        holder, file, register, drops_unread=False, copies=probed.copies
    )


def _export_for_all_sizes(probed: ProbedModel, call: Call) -> ExportedProgram:
    """Export a graph that refuses no size that the model accepts."""
    with size_oblivious_export():
        program = _export(probed, call)
    _require_torch_operators(program)
    allow_size_one(program, probed, call)
    if limit := fixed_size(program, probed, call) or needless_limit(program, probed, call):
        raise FormatError(f"the model takes sizes that its graph, which needs {limit}, would not")
    return program


def _export(probed: ProbedModel, call: Call) -> ExportedProgram:
    free = probed.free_axes()
    dynamic_shapes = tuple(
        {dim: torch.export.Dim.AUTO for dim in range(tensor.ndim) if (name, dim) in free}
        for name, tensor in call.tensors.items()
    )
    adapter = _tensor_adapter(probed.model, probed.call, list(call.tensors))
    inputs = {name: tensor.clone() for name, tensor in call.tensors.items()}
    args, kwargs = loader.fill(call.template, inputs)
    with torch.no_grad(), state_restored(probed.model):
        return torch.export.export(
            adapter, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
        )


def _tensor_adapter(model: nn.Module, call: Call, names: list[str]) -> nn.Module:
    """A module that takes the tensors `names`, makes `call` of them, and returns only tensors.

    It shares the model's state instead of holding the model as a child, so that the loaded graph
    has the state-dict keys that users know.
    """

    def forward(_: nn.Module, /, *args: torch.Tensor, **kwargs: torch.Tensor) -> object:
        return call.make(model, dict(zip(names, args, strict=False)) | kwargs)

    # Export names the graph's inputs after the parameters of `forward`.
    labels = [name if is_parameter_name(name) else f"input_{i}_" for i, name in enumerate(names)]
    parameters = [Parameter(label, Parameter.POSITIONAL_OR_KEYWORD) for label in ("self", *labels)]
    vars(forward)["__signature__"] = Signature(parameters)
    adapter_class = type(type(model).__name__, (nn.Module,), {"forward": forward})
    adapter: nn.Module = adapter_class().eval()
    share_state(adapter, model)
    return adapter


def _require_torch_operators(program: ExportedProgram) -> None:
    for node in _nodes(program):
        if getattr(node.target, "namespace", "aten") not in _TORCH_NAMESPACES:
            raise FormatError(f"it uses the operator {node.target}, which torch alone lacks")


def _remove_private_data(program: ExportedProgram, call: Call) -> None:
    """Take out what the archive would give away of the user's source and data."""
    for node in _nodes(program):
        node.meta.pop("stack_trace", None)
    for name, constant in program.constants.items():
        if isinstance(constant, torch.Tensor):  # A view would bring its whole storage.
            program.constants[name] = constant.detach().clone()
    # The archive keeps the example, and without one the loaded graph checks no guard.
    zeros = {name: t.new_zeros(()).expand(t.shape) for name, t in call.tensors.items()}
    program.example_inputs = loader.fill(call.template, zeros)


def _nodes(program: ExportedProgram) -> list[torch.fx.Node]:
    graphs = [m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule)]
    return [node for graph in graphs for node in graph.graph.nodes]
