"""Computing at export what the graph would compute from constants alone.

``x - X.mean(0)`` makes all of `X` a constant of the graph. Only the mean must be stored.
"""

import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node

from trackstop.compat.torch import is_operator_without_writes


def fold_constants(program: ExportedProgram) -> None:
    """Replace what is derived from constants by its value, wherever that is smaller."""
    graph, specs = program.graph, program.graph_signature.input_specs
    placeholders = {node.name: node for node in graph.find_nodes(op="placeholder")}
    constants = [spec for spec in specs if spec.kind == InputKind.CONSTANT_TENSOR]
    values = {placeholders[spec.arg.name]: program.constants[spec.target] for spec in constants}
    # The size of the largest constant that each value is derived from.
    origins = {node: value.numel() for node, value in values.items()}
    for node in list(graph.nodes):
        sources = node.all_input_nodes
        if not (sources and all(each in values for each in sources) and _is_pure(node)):
            continue
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        with torch.no_grad():
            values[node] = node.target(*args, **kwargs)
        origins[node] = max(origins[each] for each in sources)
    for node, value in values.items():
        is_needed = any(user not in values for user in node.users)
        is_smaller = isinstance(value, torch.Tensor) and value.numel() < origins[node]
        was_moved = any(_is_off_cpu(values[each]) for each in node.all_input_nodes)
        if is_needed and isinstance(value, torch.Tensor) and (is_smaller or was_moved):
            _replace_by_constant(program, node, value)
    _remove_unused(program, values)
    program.graph_module.recompile()


def _is_off_cpu(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cpu


def _is_pure(node: Node) -> bool:
    if node.op != "call_function":
        return False
    if node.target is operator.getitem:
        return True
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_operator_without_writes(node.target) and not is_random


def _replace_by_constant(program: ExportedProgram, node: Node, value: torch.Tensor) -> None:
    specs = program.graph_signature.input_specs
    place = next(at for at, spec in enumerate(specs) if spec.kind == InputKind.CONSTANT_TENSOR)
    with program.graph.inserting_before(program.graph.find_nodes(op="placeholder")[place]):
        constant = program.graph.placeholder(f"c_folded_{node.name}")
    constant.meta["val"] = node.meta["val"]
    target = f"folded_{node.name}"
    specs.insert(place, InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(constant.name), target))
    program.constants[target] = value.detach().clone()
    node.replace_all_uses_with(constant)
    for spec in program.graph_signature.output_specs:
        if spec.arg.name == node.name:
            spec.arg.name = constant.name


def _remove_unused(program: ExportedProgram, values: dict[Node, Any]) -> None:
    specs = program.graph_signature.input_specs
    for node in reversed(values):
        if node.users:
            continue
        if node.op == "placeholder":
            spec = next(spec for spec in specs if spec.arg.name == node.name)
            specs.remove(spec)
            program.constants.pop(str(spec.target), None)
        program.graph.erase_node(node)
