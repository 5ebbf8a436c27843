"""What happens in a run, as listeners receive it, and the `Result` that it ends with.

In every event, `index` counts checks from 0.

Example:
    >>> def report(event):
    ...     if isinstance(event, Improved):
    ...         print(f"New best at epoch {event.epoch}: {event.value}")
    >>> report(Improved(index=4, epoch=4, value=0.31, previous=0.35))
    New best at epoch 4: 0.31

Pass such a function to `track` as ``listeners=report``.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Result:
    """The outcome of a run.

    Attributes:
        reason: Why training ended, such as "patience" or "completed".
        message: The same as a sentence.
        best_value: The monitor at the best check; None if no check was finite.
        best_epoch: The epoch of that check.
        best_metrics: Every metric of that check.
        run_id: The MLflow run; None until MLflow has been reached.
        model_uri: ``models:/<name>/<version>``; None if nothing was registered.
        version: The registered version.
        checkpoint: The best weights as safetensors: a path if the file is on this machine,
            else an MLflow artifact URI.
        synced: Whether MLflow has everything. If not, ``trackstop sync`` delivers the rest.
        tracking_uri: The store that holds the run, without credentials.
        note: How the model was packaged if not as pt2, or why it was not registered.
        best_step: The step of the best check, if the run counts steps.
        served_call: The call of `forward` that the package makes, with the arguments it fixes.
        last_checkpoint: As `checkpoint`, for the last weights, if they were kept.

    Example:
        >>> print(run.result.best_epoch, run.result.model_uri)  # doctest: +SKIP
        12 models:/digits-mlp/3
    """

    reason: str
    message: str
    best_value: float | None = None
    best_epoch: int | None = None
    best_metrics: Mapping[str, float] = field(default_factory=dict)
    run_id: str | None = None
    model_uri: str | None = None
    version: int | None = None
    checkpoint: str | None = None
    synced: bool = False
    tracking_uri: str | None = None
    note: str | None = None
    served_call: str | None = None
    best_step: int | None = None
    last_checkpoint: str | None = None


@dataclass(frozen=True)
class Event:
    """The base of every event."""


@dataclass(frozen=True)
class Started(Event):
    """The block was entered. `epoch` is the first one to train, above 0 after a resume.

    `step` is where a resumed run that counts steps goes on.
    """

    name: str | None
    monitor: str
    mode: str
    epoch: int
    step: int | None = None


@dataclass(frozen=True)
class EpochStarted(Event):
    """An epoch begins. `total` is None if a framework's loop has no limit."""

    epoch: int
    total: int | None


@dataclass(frozen=True)
class StepsStarted(Event):
    """`run.steps(total)` begins, at `step`."""

    step: int
    total: int


@dataclass(frozen=True)
class Checked(Event):
    """One validation, and where the run stands after it. It is the first event of a check.

    `value` is the monitor's. `rates` are those that the epoch trained with, one per parameter
    group. The `best_` fields are None until a check has been best, and the steps unless the run
    counts them.
    """

    index: int
    epoch: int
    value: float
    metrics: Mapping[str, float]
    rates: tuple[float, ...]
    patience_counter: int
    best_value: float | None
    best_epoch: int | None
    best_metrics: Mapping[str, float]
    step: int | None = None
    best_step: int | None = None


@dataclass(frozen=True)
class Improved(Event):
    """This check is the best so far."""

    index: int
    epoch: int
    value: float
    previous: float | None


@dataclass(frozen=True)
class PatienceCounted(Event):
    """A stop rule has seen `counter` misses in a row of `monitor`, and allows `patience`."""

    monitor: str
    counter: int
    patience: int


@dataclass(frozen=True)
class RateChanged(Event):
    """Learning rates changed, one per parameter group.

    `cause` is "exponential", "plateau", "warmup", "scheduler" or, for a change made by the
    training script, "user".
    """

    old: tuple[float, ...]
    new: tuple[float, ...]
    cause: str


@dataclass(frozen=True)
class Stopped(Event):
    """A rule ends training: `reason` is for programs, `message` a sentence for people."""

    reason: str
    message: str


@dataclass(frozen=True)
class Finished(Event):
    """The block was left and delivery is over."""

    result: Result
