"""What the training process and the shipper say to each other, as JSON lines in two pipes.

Each message concerns the shipment with its `id`. Credentials travel only here and in the
environment.
"""

import json
from typing import Literal

import msgspec
from msgspec import Struct

from trackstop.controllers.siblings import SiblingCurve
from trackstop.journal.records import Resume, Start

Task = Literal["follow", "deliver", "fetch", "take over"]
"""Follow a run of this process to its end, deliver what another process left, fetch the best
weights of a delivered run back into its folder, or find the run of a resume key and claim it."""


class Takeover(Struct, frozen=True):
    """What a training with a resume key is about to write, unless its run is alive elsewhere.

    Attributes:
        start: Its first record, if it starts afresh.
        resume: The record with which it goes on otherwise.
        ignore: The params that may differ.
        extend: Whether it goes on even with a run that has finished.
        needs_state: Whether the folder's own resume state is damaged or gone.
    """

    start: Start
    resume: Resume
    ignore: tuple[str, ...]
    extend: bool
    needs_state: bool


class _Message(Struct, tag=True, tag_field="message", frozen=True):
    id: int


class Begin(_Message, frozen=True):
    """Start on a task.

    Attributes:
        folder: The run's folder.
        uri: The store, with its credentials.
        timeout: Seconds without progress after which nobody waits for it.
        trainer_pid: The process that gives the order.
        run_id: For "fetch", the MLflow run.
        takeover: For "take over".
    """

    task: Task
    folder: str
    uri: str
    timeout: float
    trainer_pid: int
    run_id: str | None = None
    takeover: Takeover | None = None


class Hurry(_Message, frozen=True):
    """Training is over: look at the journal now, and stop giving way."""


class Drop(_Message, frozen=True):
    """Let go of the run."""


class Working(_Message, frozen=True):
    """Work goes on, although nothing has arrived for good."""


class Delivered(_Message, frozen=True):
    """Something has arrived that need not be sent again."""


class CaughtUp(_Message, frozen=True):
    """MLflow has all that the journal holds."""


class Failing(_Message, frozen=True):
    """An attempt failed and will be repeated. If `stalled`, that is worth a warning."""

    problem: str
    stalled: bool


class Blocked(_Message, frozen=True):
    """Only the user can put this right, so waiting is of no use."""

    problem: str


class Notice(_Message, frozen=True):
    """Something that the user should know."""

    text: str


class SiblingCurves(_Message, frozen=True):
    """The curves of comparable runs that are new or changed, by run id."""

    curves: dict[str, SiblingCurve]


class Found(_Message, frozen=True):
    """The resume key has this run, resumed so often. Training must await the outcome."""

    run_id: str
    resumes: int


class Superseded(_Message, frozen=True):
    """The run has gone on without this folder, and the shipper gives it up."""

    problem: str


class Over(_Message, frozen=True):
    """The shipper has finished with the run."""


Order = Begin | Hurry | Drop
Report = (
    Working
    | Delivered
    | CaughtUp
    | Failing
    | Blocked
    | Notice
    | SiblingCurves
    | Found
    | Superseded
    | Over
)


def read_order(line: bytes) -> Order:
    """Decode a line of the shipper's standard input."""
    order: Order = msgspec.convert(json.loads(line), Order)
    return order


def read_report(line: bytes) -> Report | None:
    """Decode a line of the shipper's standard output; None if a sitecustomize printed it."""
    if not line.startswith(b'{"message":'):
        return None
    report: Report = msgspec.convert(json.loads(line), Report)
    return report
