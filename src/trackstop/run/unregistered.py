"""What is known of models that were refused, so that `register_model` holds them to the same."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from trackstop.controllers.combined import Best
from trackstop.model.unwrap import unwrap
from trackstop.packaging.call import Call
from trackstop.packaging.outline import CallOutline
from trackstop.packaging.witness import Witness

Evidence = tuple[Call | CallOutline | None, Witness | None]
"""The call to serve, and the witness."""

_refused: WeakKeyDictionary[nn.Module, tuple[str, Evidence]] = WeakKeyDictionary()


def remember(model: nn.Module, best: Best, weights: Mapping[str, Any], evidence: Evidence) -> None:
    """Keep the evidence in memory for as long as `model` lives."""
    _refused[unwrap(model)] = _identity(best, weights), evidence


def evidence_of(best: Best, weights: Mapping[str, Any]) -> Evidence:
    """That of the check `best` with these weights, as far as this process has it."""
    return dict(_refused.values()).get(_identity(best, weights), (None, None))


def _identity(best: Best, weights: Mapping[str, Any]) -> str:
    """Two runs may have the same score at the same check, but hardly the same weights too."""
    dense = [
        each
        for each in weights.values()
        if isinstance(each, Tensor) and each.layout == torch.strided
    ]
    return repr((best, [each.flatten()[:4].tolist() for each in dense]))
