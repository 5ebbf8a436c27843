"""A run's own counters as plain data, for a resume state or a checkpoint of the user's."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict, cast

from trackstop.journal.points import SeriesState
from trackstop.run.position import SavedPosition
from trackstop.run.step_axis import SavedSteps, StepAxis


class Progress(TypedDict):
    """Everything but tensors that a run needs to go on.

    Attributes:
        position: Where the loop is.
        steps: Where it is on the step axis.
        controllers: What the rules remember.
        stop_params: The stop rules' settings. A stop holds only for as long as they are the same.
        classic: The counters of the classic stopper.
        elapsed: Seconds of training.
        points: Where the keys of `log` stand; on rank 0 only.
        tables: How many rows each table has.
        rates: The state of `decay`.
        inputs: What is known of the model's inputs, with `register=`.
    """

    position: SavedPosition
    steps: SavedSteps
    controllers: dict[str, Any]
    stop_params: dict[str, str]
    classic: dict[str, Any]
    elapsed: float
    points: SeriesState | None
    tables: dict[str, int]
    rates: Mapping[str, Any]
    inputs: Mapping[str, Any] | None


class Bookmark(TypedDict):
    """What finds a run again, also on a machine that lacks its folder.

    Attributes:
        folder: The name of its folder.
        attempt: The start or resume that it was taken in.
        token: That of its start record. The other fields are its `Address`.
    """

    folder: str
    attempt: NotRequired[str]
    token: str
    tracking_uri: str | None
    experiment_id: str | None
    run_id: str | None
    adopted: bool


class RunState(TypedDict):
    """What `run.state_dict()` returns: plain data to store in a checkpoint of your own.

    Attributes:
        format: The version of this layout.
        bookmark: The run's identity; on rank 0 only.
        progress: Its counters.
        average: With `average=`, the average of the weights.

    Example:
        >>> torch.save({"model": model.state_dict(), "run": run.state_dict()}, "last.pt")
        ... # doctest: +SKIP
    """

    format: int
    bookmark: Bookmark | None
    progress: Progress
    average: NotRequired[Mapping[str, Any]]


def read_progress(stored: Mapping[str, Any], format: int) -> Progress:
    """The progress that was stored in this or an earlier format."""
    if format > 1:
        return cast(Progress, stored)
    position = SavedPosition(
        epoch=stored["epoch"],
        next_epoch=stored["looped"],
        in_epoch=False,
        limits=stored["limits"],
        checks_outside_epochs=stored["outside"],
    )
    return Progress(
        position=position,
        steps=StepAxis().saved(step_is_trained=False),
        controllers=stored["standing"],
        stop_params=stored["stop"],
        classic=stored["memo"],
        elapsed=stored["elapsed"],
        points=stored["points"],
        tables={},
        rates=stored["rates"],
        inputs=stored["inputs"],
    )
