"""One task for the shipper, as the training process sees it, and what the user is told of it."""

import itertools
import logging
import os
from dataclasses import dataclass, field
from typing import Literal

from trackstop.controllers.siblings import SiblingCurve
from trackstop.journal.folder import RunFolder
from trackstop.shipper import messages

_log = logging.getLogger("trackstop")

_ids = itertools.count()


@dataclass(eq=False)
class Shipment:
    """A task, and what has been heard of it.

    Attributes:
        folder: The run.
        uri: The store, with its credentials.
        timeout: Seconds without progress after which nobody waits for it.
        task: What is to be done.
        run_id: For "fetch", the MLflow run.
        anonymous: Whether the environment's login is for another store, and is held back.
        quiet: Whether the caller reports `problem` itself.
        over: Whether the shipper has finished with it.
        blocked: Whether it needs the user, so that waiting is of no use.
        problem: What holds it up, if anything.
        siblings: Curves of comparable runs that have arrived and not been taken, by run id.
        progressed: When it last progressed, on the monotonic clock.
        takeover: For "take over".
        found: The run that this has come upon.
        superseded: Whether the run has gone on without the folder.
        warned_of: What the user has been warned of, until delivery has caught up.
    """

    folder: RunFolder
    uri: str = field(repr=False)
    timeout: float
    task: messages.Task
    run_id: str | None = None
    anonymous: bool = False
    quiet: bool = False
    over: bool = False
    blocked: bool = False
    problem: str | None = None
    siblings: dict[str, SiblingCurve] = field(default_factory=dict)
    progressed: float = 0.0
    warned_of: Literal["stalled", "blocked"] | None = None
    takeover: messages.Takeover | None = None
    found: messages.Found | None = None
    superseded: bool = False
    id: int = field(default_factory=lambda: next(_ids))

    def order(self) -> messages.Begin:
        """The message that starts it."""
        folder = str(self.folder.path)
        return messages.Begin(
            self.id,
            self.task,
            folder,
            self.uri,
            self.timeout,
            os.getpid(),
            self.run_id,
            self.takeover,
        )

    def receive(self, report: messages.Report) -> None:
        """Take in a report, and warn the user where that is due."""
        match report:
            case messages.Delivered():
                self.blocked = False
            case messages.CaughtUp():
                if self.warned_of and self.task == "follow":
                    _log.warning("trackstop: delivery has recovered, and MLflow is up to date.")
                self.warned_of, self.problem, self.blocked = None, None, False
            case messages.Failing():
                if report.stalled and self.warned_of is None and self.task == "follow":
                    self._warn_of_stall(report.problem)
                self.problem, self.blocked = report.problem, False
            case messages.Blocked():
                if self.warned_of != "blocked" and not self.quiet:
                    self._warn_of_block(report.problem)
                self.warned_of, self.problem, self.blocked = "blocked", report.problem, True
            case messages.Notice():
                _log.warning("trackstop: %s", report.text)
            case messages.SiblingCurves():
                self.siblings.update(report.curves)
            case messages.Found():
                self.found = report
            case messages.Superseded():
                self.superseded, self.problem = True, report.problem
                if not self.quiet:
                    _log.warning("trackstop: %s", report.problem)
            case messages.Over():
                self.over = True

    def _warn_of_stall(self, problem: str) -> None:
        self.warned_of = "stalled"
        _log.warning(
            "trackstop: delivery has stalled. %s Training goes on; the run is kept on disk.",
            problem,
        )

    def _warn_of_block(self, problem: str) -> None:
        if self.task == "follow":
            fate = "The run is kept on disk meanwhile."
        else:
            path = self.folder.path
            fate = f"An earlier run waits for this in {path}; delete that to give it up."
        _log.warning("trackstop: %s %s", problem, fate)
