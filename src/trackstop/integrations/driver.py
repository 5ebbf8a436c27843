"""A run that a framework's hooks open, feed and close, in place of a `with` block."""

import inspect
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from trackstop.controllers.combined import as_list
from trackstop.controllers.stopping import leaves, require_rules
from trackstop.errors import TrackstopError, require, require_choice
from trackstop.events import Result
from trackstop.run.params import flatten
from trackstop.run.run import Run
from trackstop.run.track import track
from trackstop.store.uris import resolve_uri

# These are judged against the model, the optimizer and the params, which arrive with training.
_LATER = ("stop", "decay", "regularize")


class Driver:
    """What the callbacks share. It serves one training after another, each as a run of its own.

    Attributes:
        options: Those of `track`.
        run: The run in progress.
        loaded: The `state` out of the checkpoint that training is about to resume from.
        watched: The metrics that it judges, the monitor first.
        held: During a validation, its metrics so far.
        outcome: The result of the latest training, once it is over.
    """

    def __init__(self, options: Mapping[str, Any], resume: bool) -> None:
        expected = "True or False; the framework's checkpoint names the run, so no key is needed"
        require(isinstance(resume, bool), "resume", resume, expected)
        known = inspect.signature(track).parameters.keys() - {"model", "optimizer", "state"}
        for option in options:
            require_choice("option", option, sorted(known))
        track(torch.nn.Identity(), **{k: v for k, v in options.items() if k not in _LATER})
        require_rules("stop", as_list(options.get("stop")))
        self.options = dict(options)
        self.run: Run | None = None
        self.watched: list[str] = []
        self.loaded: Mapping[str, Any] | None = None
        self.held: dict[str, Any] | None = None
        self._resume = resume
        self._state: dict[str, Any] = {}
        self.outcome: Result | None = None
        self._host: str | None = None

    @property
    def result(self) -> Result:
        """What happened in the latest training."""
        if self.outcome is None:
            raise TrackstopError(
                "The callback's result is there after training, in the processes that trained. "
                "If the framework spawned those, read the outcome with ts.compare(experiment)."
            )
        return self.outcome

    def may_share(self, uri: str) -> bool:
        """Whether the options leave the run's place to a logger whose store is `uri`."""
        given = self.options.get("tracking_uri")
        placed = self.options.get("run_id") or self.options.get("nested")
        return not placed and (given is None or resolve_uri(given) == resolve_uri(uri))

    def load(self, state: Mapping[str, Any] | None) -> None:
        """Prepare for a training, which resumes if `state` is given."""
        self.loaded, self.outcome = state if self._resume else None, None
        self._state = dict(self.loaded or {})

    def state(self) -> dict[str, Any]:
        """Plain data for the framework's checkpoint. `host` is the run of its MLflow logger."""
        return {"run": self.run.state_dict(), "host": self._host} if self.run else self._state

    def begin(
        self,
        model: torch.nn.Module,
        optimizer: Any,
        *,
        params: Mapping[str, Any],
        handles_sigterm: bool,
        **options: Any,
    ) -> None:
        """Open the run.

        Args:
            model: As for `track`.
            optimizer: As for `track`.
            params: The framework's, to which the user's are added.
            handles_sigterm: Whether the framework winds down by itself on SIGTERM.
            **options: They replace the user's. `run_id` is the run of the framework's logger.
        """
        merged = self.options | options
        merged["params"] = flatten("params", params) | flatten("params", merged.get("params"))
        run = track(model, optimizer, **merged)
        if self.loaded:
            run.load_state_dict(self.loaded["run"])
        handler = signal.getsignal(signal.SIGTERM)
        try:
            self.run = run.__enter__()
        except TrackstopError as error:
            if self.loaded:
                error.add_note("To start a new run from this checkpoint, pass resume=False.")
            raise
        if handles_sigterm and callable(handler) and _in_main_thread():
            signal.signal(signal.SIGTERM, handler)
        rules = (getattr(rule, "monitor", None) for rule in leaves(as_list(merged.get("stop"))))
        self.watched = [merged["monitor"], *filter(None, rules)]
        self._host, self.loaded = options.get("run_id"), None

    def reach(self, epoch: int, limit: int | None) -> bool:
        """Follow the framework into an epoch, and return whether training should stop."""
        return bool(self.run and self.run._reach(epoch, limit).should_stop)

    def record(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Take what the framework hands its loggers, for the next check or as points at `step`."""
        numbers = numeric(metrics)
        if self.held is not None:
            self.held |= numbers
        elif self.run:
            self.run.log({k: v for k, v in numbers.items() if k not in self.watched}, step=step)

    def check(self, metrics: Mapping[str, Any]) -> bool:
        """Judge a validation, and return whether training should stop."""
        return bool(self.run and self.run.check(metrics).should_stop)

    def end(self, error: BaseException | None = None) -> None:
        """Close the run, if one is open."""
        if run := self.run:
            self._state, self.run, self.held = self.state(), None, None
            try:
                run.__exit__(type(error) if error else None, error, None)
            finally:
                self.outcome = run.result


def numeric(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """The single numbers among a framework's metrics, without `epoch`, which the run keeps."""
    return {
        key: value
        for key, value in metrics.items()
        if key != "epoch"
        and hasattr(value, "__float__")
        and set(getattr(value, "shape", ())) <= {1}
    }


@contextmanager
def overridden(owner: object, method: str, replacement: Any) -> Iterator[None]:
    """Replace a method of one object for the length of the block."""
    own = vars(owner).get(method)
    setattr(owner, method, replacement)
    try:
        yield
    finally:
        delattr(owner, method)
        if own is not None:
            setattr(owner, method, own)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
