"""What is known of models that were refused, so that `register_model` holds them to the same."""

from weakref import WeakKeyDictionary

from torch import nn

from trackstop.controllers.combined import Best
from trackstop.model.unwrap import unwrap
from trackstop.packaging.call import Call
from trackstop.packaging.outline import CallOutline
from trackstop.packaging.witness import Witness

Evidence = tuple[Call | CallOutline | None, Witness | None]
"""The call to serve, and the witness."""

_refused: WeakKeyDictionary[nn.Module, tuple[Best, Evidence]] = WeakKeyDictionary()


def remember(model: nn.Module, best: Best, evidence: Evidence) -> None:
    """Keep the evidence in memory for as long as `model` lives."""
    _refused[unwrap(model)] = best, evidence


def evidence_of(best: Best) -> Evidence:
    """That of the check `best`, as far as this process has it."""
    for known, evidence in reversed(list(_refused.values())):
        if repr(known) == repr(best):  # A metric may be NaN.
            return evidence
    return None, None
