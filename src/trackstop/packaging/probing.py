"""Holding a copy of the model to the witness, and settling what its package must reproduce."""

from dataclasses import replace

import torch
from torch import nn

from trackstop.errors import TrackstopError
from trackstop.packaging.arguments import without_secrets
from trackstop.packaging.call import Call
from trackstop.packaging.comparison import Probe, in_model_precision, run_model
from trackstop.packaging.loader import Tensors
from trackstop.packaging.options import Register
from trackstop.packaging.outline import CallOutline
from trackstop.packaging.raw.evidence import require_like_validation, require_same_arguments
from trackstop.packaging.replay import keep_validated_modes, require_reproduced
from trackstop.packaging.served_call import (
    accepted_call,
    drop_labels,
    require_settled,
)
from trackstop.packaging.sizes import ProbedModel, probe_sizes
from trackstop.packaging.witness import Witness

_CPU = torch.device("cpu")


def probe(
    replica: nn.Module, inputs: Call | CallOutline, witness: Witness | None, register: Register
) -> ProbedModel:
    """What `replica` accepts and answers. Raises `TrackstopError` if it is not as validated."""
    if witness:
        keep_validated_modes(replica, witness)
    if isinstance(inputs, Call):
        inputs = without_secrets(inputs.to(_CPU))
        if witness and register.takes_raw_input and not register.preprocess:
            inputs = _typed_like(inputs, witness.call)
    call, outputs = accepted_call(replica, inputs)
    validated = None
    if witness:
        validated = require_reproduced(
            replica, replace(witness, call=without_secrets(witness.call))
        )
        if validated.gradients and not call.gradients:
            call = replace(call, gradients=True)
            outputs = _outputs(replica, call)
    require_settled(replica, call, outputs)
    if not register.preprocess and (unlabelled := drop_labels(replica, call, outputs)) is not call:
        call, outputs = unlabelled, _outputs(replica, unlabelled)
    if _calls_model_directly(register):
        probed = ProbedModel(replica, call, probes=[Probe(call.tensors, outputs)])
    else:
        probed = probe_sizes(replica, call, outputs)
    if validated and call.from_example and not validated.from_example:
        probed.probes += _compare_with_example(probed, call, validated, register)
    if not register.serves_tensors:
        from trackstop.packaging.raw import path

        probed.raw = path.follow(replica, call, register, _CPU)
    return probed


def _calls_model_directly(register: Register) -> bool:
    """Whether `forward` gets whatever `preprocess` returns, so that nothing fixes its sizes."""
    return register.preprocess is not None and register.format != "pt2"


def _compare_with_example(
    probed: ProbedModel, example: Call, validated: Call, register: Register
) -> list[Probe]:
    """Raise if raw input is prepared otherwise than in validation; return the witness to probe."""
    if register.takes_raw_input:
        require_like_validation(example, validated)
    if register.preprocess:
        require_same_arguments(probed.model, example, validated)
    if not _calls_model_directly(register):
        return _validated_rows(probed, validated)
    call = in_model_precision(probed.model, validated)
    return [Probe(call.tensors, _outputs(probed.model, call), call.template)]


def _typed_like(call: Call, validated: Call) -> Call:
    """`call` with the types that validation gave the same inputs."""
    types = {name: tensor.dtype for name, tensor in validated.tensors.items()}
    return call.using({k: t.to(types.get(k, t.dtype)) for k, t in call.tensors.items()})


def _outputs(model: nn.Module, call: Call) -> Tensors:
    outcome = run_model(model, call)
    if isinstance(outcome, str):
        raise TrackstopError(f"The model fails on inputs that it had accepted ({outcome}).")
    return outcome


def _validated_rows(probed: ProbedModel, validated: Call) -> list[Probe]:
    """The witness's inputs as a probe, if the call of the user's example can take them."""
    tensors = probed.call.tensors
    if not tensors.keys() <= validated.tensors.keys():
        return []
    inputs = {name: validated.tensors[name].to(each.dtype) for name, each in tensors.items()}
    outputs = run_model(probed.model, probed.call.using(inputs))
    return [] if isinstance(outputs, str) else [Probe(inputs, outputs)]
