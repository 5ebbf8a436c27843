"""A run that a framework's hooks open, feed and close, in place of a `with` block."""

import inspect
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, SupportsFloat

import torch

from trackstop.controllers.combined import as_list
from trackstop.controllers.stopping import leaves, require_rules
from trackstop.errors import TrackstopError, require, require_choice
from trackstop.events import Result
from trackstop.optim.averaging import require_average
from trackstop.run.lifecycle import Lifecycle
from trackstop.run.params import flatten
from trackstop.run.run import Run
from trackstop.run.track import track
from trackstop.store.uris import resolve_uri

if TYPE_CHECKING:
    from mlflow import MlflowClient

# These are checked against the model, the optimizer and the params, which arrive with training.
_CHECKED_AT_START = ("stop", "decay", "regularize", "average")


class Driver:
    """What the callbacks share. It serves one training after another, each as a run of its own.

    Attributes:
        options: Those of `track`.
        run: The run in progress.
        loaded: The `state` out of the checkpoint that training is about to resume from.
        watched: The metrics that the run judges, the monitor first.
        validation: During a validation, its metrics so far.
        last_run: The run of the latest training, once it is over.
        last_result: The result of the latest training, once it is over.
    """

    def __init__(self, options: Mapping[str, Any], resume: bool) -> None:
        expected = "True or False; the framework's checkpoint names the run, so no key is needed"
        require(isinstance(resume, bool), "resume", resume, expected)
        _validate(options)
        self.options = dict(options)
        self.run: Run | None = None
        self.loaded: Mapping[str, Any] | None = None
        self.watched: list[str] = []
        self.validation: dict[str, SupportsFloat] | None = None
        self.last_run: Run | None = None
        self.last_result: Result | None = None
        self._resume = resume
        self._state_between_runs: dict[str, Any] = {}
        self._logger_run: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A framework may pickle its callbacks for new processes, where an old run is of no use."""
        return vars(self) | {"last_run": None}

    @property
    def latest_run(self) -> Run:
        """The run in progress, or that of the latest training."""
        if (run := self.run or self.last_run) is None:
            raise TrackstopError(
                "The callback's run is there from the start of training, in the processes that "
                "train. Before that, pass params= and tags= to the callback."
            )
        return run

    @property
    def result(self) -> Result:
        """What happened in the latest training."""
        if self.last_result is None:
            raise TrackstopError(
                "The callback's result is there after training, in the processes that trained. "
                "If the framework spawned those, read the outcome with ts.compare(experiment)."
            )
        return self.last_result

    def may_share(self, uri: str) -> bool:
        """Whether the options allow using the run of a logger whose store is `uri`."""
        given = self.options.get("tracking_uri")
        if self.options.get("run_id") or self.options.get("nested"):
            return False
        return given is None or resolve_uri(given) == resolve_uri(uri)

    def allows_experiment(self, client: "MlflowClient", run_id: str) -> bool:
        """Whether the options allow using a logger's run, as far as its experiment goes."""
        if (wanted := self.options.get("experiment")) is None:
            return True
        return bool(client.get_experiment(client.get_run(run_id).info.experiment_id).name == wanted)

    def load(self, state: Mapping[str, Any] | None) -> None:
        """Prepare for a training, which resumes if `state` is given. It may have an "average"."""
        self.loaded = state if self._resume else None
        self.last_run = self.last_result = None
        self._state_between_runs = dict(self.loaded or {})

    def state(self) -> dict[str, Any]:
        """Plain data for the framework's checkpoint. "host" is the run of its MLflow logger."""
        if self.run is None:
            return self._state_between_runs
        return {"run": _lifecycle(self.run).state_dict(), "host": self._logger_run}

    def average(self) -> Mapping[str, Any] | None:
        """What the checkpoint needs beside `state`, with `average=`. Every rank calls it."""
        if self.run:
            return _lifecycle(self.run).loop.portable_average(gather=True)
        if self.last_run:  # It may have ended by an error of this rank's alone.
            return _lifecycle(self.last_run).loop.portable_average()
        return None

    def return_to_average(self, average: Mapping[str, Any] | None) -> None:
        """Undo `average` while the run goes on, once the model has its checkpoint's weights."""
        if self.run and average and (averager := _lifecycle(self.run).loop.options.averager):
            averager.load_state_dict(average)

    def averaged(self) -> AbstractContextManager[None]:
        """A block for a validation or a checkpoint: with `average=`, the model holds it in here."""
        return self.run.averaged() if self.run and self.options.get("average") else nullcontext()

    @property
    def checkpoint_logger_run(self) -> str | None:
        """The run that the framework's MLflow logger had when the loaded checkpoint was saved."""
        return self.loaded["host"] if self.loaded else None

    def begin(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        *,
        params: Mapping[str, object],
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
            state = self.loaded["run"]
            if average := self.loaded.get("average"):
                state = {**state, "average": average}
            run.load_state_dict(state)
        handler = signal.getsignal(signal.SIGTERM)
        try:
            self.run = run._enter(has_block=False)
        except TrackstopError as error:
            if self.loaded:
                error.add_note("To start a new run from this checkpoint, pass resume=False.")
            raise
        if handles_sigterm and callable(handler) and _in_main_thread():
            signal.signal(signal.SIGTERM, handler)
        self.watched = [merged["monitor"]]
        for rule in leaves(as_list(merged.get("stop"))):
            if own_monitor := getattr(rule, "monitor", None):
                self.watched.append(own_monitor)
        self._logger_run = options.get("run_id")
        self.loaded, self._state_between_runs = None, {}

    def reach(self, epoch: int, limit: int | None) -> bool:
        """Follow the framework into an epoch, and return whether training should stop."""
        return self.run is not None and self.run._follow_epoch(epoch, limit).should_stop

    def record(self, metrics: Mapping[str, object], step: int | None = None) -> None:
        """Take what the framework hands its loggers, for the next check or as points at `step`."""
        numbers = numeric(metrics)
        if self.validation is not None:
            self.validation |= numbers
        elif self.run:
            unwatched = {key: value for key, value in numbers.items() if key not in self.watched}
            self.run.log(unwatched, step=step)

    def record_afterwards(self, metrics: Mapping[str, object], step: int) -> None:
        """Add the metrics of a test that follows the training to its run."""
        if self.last_run and (numbers := numeric(metrics)):
            self.last_run._log_afterwards(numbers, step)

    def begin_validation(self) -> None:
        """Collect what is recorded from now on, instead of logging it."""
        self.validation = {}

    def end_validation(self) -> dict[str, SupportsFloat] | None:
        """Return what was collected; None if no validation had begun."""
        metrics, self.validation = self.validation, None
        return metrics

    def check(self, metrics: Mapping[str, Any]) -> bool:
        """Judge a validation, and return whether training should stop."""
        with self.averaged():  # The monitor may have been logged only after the validation.
            return self.run is not None and self.run.check(metrics).should_stop

    def end(self, error: BaseException | None = None) -> None:
        """Close the run, if one is open."""
        run = self.run
        if run is None:
            return
        self._state_between_runs = self.state()
        self.run = self.validation = None
        try:
            run.__exit__(type(error) if error else None, error, None)
        finally:
            self.last_run, self.last_result = run, run.result


def _lifecycle(run: Run) -> Lifecycle:
    return run._entered("state_dict")  # noqa: SLF001


def _validate(options: Mapping[str, Any]) -> None:
    """Raise now for whatever can be known without the model. Building a run starts nothing."""
    known = inspect.signature(track).parameters.keys() - {"model", "optimizer", "state"}
    for option in options:
        require_choice("option", option, sorted(known))
    checkable = {key: value for key, value in options.items() if key not in _CHECKED_AT_START}
    track(torch.nn.Identity(), **checkable)
    require_rules("stop", as_list(options.get("stop")))
    require_average(options.get("average"))


def numeric(metrics: Mapping[str, Any]) -> dict[str, SupportsFloat]:
    """The single numbers among a framework's metrics, without `epoch`, which the run keeps."""
    return {key: value for key, value in metrics.items() if key != "epoch" and _is_number(value)}


def _is_number(value: object) -> bool:
    shape = getattr(value, "shape", ())
    return hasattr(value, "__float__") and all(size == 1 for size in shape)


@contextmanager
def overridden(owner: object, method: str, replacement: Callable[..., object]) -> Iterator[None]:
    """Replace a method of one object for the length of the block."""
    earlier_override = vars(owner).get(method)
    setattr(owner, method, replacement)
    try:
        yield
    finally:
        delattr(owner, method)
        if earlier_override is not None:
            setattr(owner, method, earlier_override)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
