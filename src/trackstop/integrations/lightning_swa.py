"""Living beside Lightning's `StochasticWeightAveraging`, whose average no validation has scored."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging

from trackstop.integrations.lightning_logs import callbacks_of

_log = logging.getLogger("trackstop")
_NOT_THE_BEST = (
    "trackstop: StochasticWeightAveraging (SWA) makes its average when training ends. If it gets "
    "there, the module keeps that average, but what is stored and registered is the best check's "
    "weights. To validate and register an average, use average=ts.Average() in its place."
)


def warn_of_swa(trainer: Trainer) -> None:
    """Say at the start which weights will end up where."""
    if _find(trainer) and trainer.is_global_zero:
        _log.warning(_NOT_THE_BEST)


def holds_swa_average(trainer: Trainer) -> bool:
    """After training: whether SWA has put its average into the module. An early stop has none."""
    swa = _find(trainer)
    return swa is not None and trainer.current_epoch > swa.swa_end


@contextmanager
def keeping_weights(trainer: Trainer) -> Iterator[None]:
    """Give the module its present weights back after the block."""
    module = trainer.lightning_module
    weights = copy.deepcopy(module.state_dict())
    try:
        yield
    finally:
        module.load_state_dict(weights)


def _find(trainer: Trainer) -> StochasticWeightAveraging | None:
    found = (each for each in callbacks_of(trainer) if isinstance(each, StochasticWeightAveraging))
    return next(found, None)
