"""Agreement between the ranks of `torch.distributed`. A lone process is a world of one."""

import logging
import threading
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, SupportsFloat, TypeVar

import torch
import torch.distributed as dist

from trackstop.errors import TrackstopError, require_number

T = TypeVar("T")

# The others wait while rank 0 packages and uploads. A rank that dies is noticed at once.
_LONGEST_WAIT = timedelta(days=1)
_REMINDER_SECONDS = 20
_WAITING = (
    "trackstop: rank %d is waiting for the others to enter ts.track. Every rank must; to track on "
    "one alone, pass distributed=False."
)

_log = logging.getLogger("trackstop")


@dataclass(frozen=True)
class Weighted:
    """A value for `run.check` when the ranks validate on different numbers of samples.

    The ranks' values are then averaged by weight instead of equally.

    Args:
        value: This rank's mean: a number or a one-element tensor.
        weight: How many samples it is the mean of.

    Example:
        >>> run.check(val_loss=Weighted(loss_sum / samples, samples))  # doctest: +SKIP
    """

    value: SupportsFloat
    weight: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "weight", float(self.weight))
        require_number("weight", self.weight, 0)

    def __float__(self) -> float:
        return float(self.value)


class Ranks:
    """This process's place among the ranks, with a gloo group of its own for small messages."""

    def __init__(self, distributed: bool) -> None:
        joined = distributed and dist.is_available() and dist.is_initialized()
        self.world = dist.get_world_size() if joined else 1
        self.rank = dist.get_rank() if joined else 0
        self.lead = self.rank == 0
        self._group: dist.ProcessGroup | None = None
        if self.world > 1:
            reminder = threading.Timer(_REMINDER_SECONDS, _log.warning, [_WAITING, self.rank])
            reminder.daemon = True
            reminder.start()
            try:
                self._group = dist.new_group(backend="gloo", timeout=_LONGEST_WAIT)
            finally:
                reminder.cancel()

    def gather(self, occasion: str, mine: T) -> list[T]:
        """Every rank's value, on every rank. All must be at the same `occasion`."""
        everyone = [(occasion, mine)] * self.world
        if self.world > 1:
            dist.all_gather_object(everyone, (occasion, mine), group=self._group)
        if any(at != occasion for at, _ in everyone):
            places = ", ".join(f"rank {rank} at {at}" for rank, (at, _) in enumerate(everyone))
            raise TrackstopError(
                f"The ranks are out of step ({places}). Every rank must call run.check, "
                "run.epochs and run.restore_best alike, and leave the loop together."
            )
        return [value for _, value in everyone]

    def from_lead(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0 alone; every rank gets its result, or raises its error."""
        if self.world == 1:
            return work()
        outcome: tuple[Any, Exception | None] = None, None
        if self.lead:
            try:
                outcome = work(), None
            except Exception as error:
                outcome = None, error
        value, failure = self.gather("the start or end of the block", outcome)[0]
        if failure is not None:
            raise outcome[1] or failure
        return value  # type: ignore[no-any-return]

    def to_lead(self, occasion: str, mine: T) -> list[T]:
        """Every rank's value on rank 0 alone, for values too large for `gather`."""
        self.gather(occasion, None)
        everyone = [mine] * self.world
        dist.gather_object(mine, everyone if self.lead else None, dst=0, group=self._group)
        return everyone

    def spread(self, value: T) -> T:
        """Rank 0's value on every rank, for a value too large for `from_lead`."""
        carrier = [value]
        dist.broadcast_object_list(carrier, src=0, group=self._group)
        return carrier[0]

    def all_see(self, folder: Path) -> bool:
        """Whether rank 0's `folder` is the very folder that each rank has under this path."""
        probe = folder / self.gather("ts.track", f".{uuid.uuid4().hex}.tmp")[0]
        self.from_lead(probe.touch)
        seen = all(self.gather("ts.track", probe.exists()))
        self.from_lead(probe.unlink)
        return seen

    @torch.no_grad()
    def copy_from_lead(self, values: Iterable[object]) -> None:
        """Give each tensor, in place, the content that it has on rank 0."""
        self.gather("the restoring of the best weights", None)
        for tensor in values:
            if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided:
                content = tensor.detach().cpu().contiguous()
                dist.broadcast(content.reshape(-1).view(torch.uint8), src=0, group=self._group)
                tensor.copy_(content)

    def close(self) -> None:
        """Leave the group, so that a rank which waits for this one fails instead of hanging."""
        group, self._group = self._group, None
        if group is not None and dist.is_initialized():
            dist.destroy_process_group(group)


def average(shares: Sequence[Mapping[str, tuple[float, float]]]) -> dict[str, float]:
    """Each key's weighted mean over the ranks that gave it, from pairs of value and weight."""
    means = {}
    for key in dict.fromkeys(key for share in shares for key in share):
        pairs = [share[key] for share in shares if key in share and share[key][1] > 0]
        if len({value for value, _ in pairs}) == 1:  # Rounding must not change an agreed value.
            means[key] = pairs[0][0]
        elif total := sum(weight for _, weight in pairs):
            means[key] = sum(value * weight for value, weight in pairs) / total
        else:
            means[key] = float("nan")
    return means
