"""What a run's loop holds on one rank, and how that is saved and restored."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from trackstop.checkpoints.manager import CheckpointManager
from trackstop.controllers import siblings
from trackstop.events import Event, RateChanged, Stopped
from trackstop.journal.points import SeriesState
from trackstop.model.observer import CallObserver
from trackstop.model.ranks import Ranks
from trackstop.model.shards import runs_on_all_ranks
from trackstop.optim.horizons import horizons_of
from trackstop.optim.rates import Rates
from trackstop.optim.steps import StepObserver
from trackstop.run import settings
from trackstop.run.best_model import BestModel
from trackstop.run.listeners import Listeners
from trackstop.run.logbook import Logbook
from trackstop.run.position import Position
from trackstop.run.progress import Progress, read_progress
from trackstop.run.recorder import Recorder
from trackstop.run.signals import Signals
from trackstop.run.step_axis import StepAxis
from trackstop.run.training_options import TrainingOptions
from trackstop.shipper.client import ShipperClient


@dataclass(eq=False)
class LoopState:
    """The base of `Loop`: its parts and counters, which are saved and restored together.

    Attributes:
        recorder: On rank 0, unless the run had finished before.
        shipper: On rank 0.
        resumable: Whether the run has a resume key.
        position: Where the loop is.
        axis: Its step, if it counts steps.
        loop_step: The step of `run.steps`, from its first on.
        state: What the controllers remember, with the best check and the stop.
        classic_state: The counters of the classic stopper, which are saved with the run's.
        best_model: Keeps and restores the model of the best check.
    """

    options: TrainingOptions
    ranks: Ranks
    signals: Signals
    listeners: Listeners
    checkpoints: CheckpointManager
    recorder: Recorder | None
    logbook: Logbook
    shipper: ShipperClient | None
    resumable: bool

    def __post_init__(self) -> None:
        self.position, self.axis = Position(), StepAxis()
        self.loop_step: int | None = None
        self.state = self.options.controllers.start()
        self.classic_state: dict[str, Any] = {}
        self.best_model = BestModel(self.options, self.ranks, self.checkpoints)
        self._optimizer_steps = StepObserver(self.options.optimizers)
        self._rates = Rates(self.options.optimizers, self.options.decay, self._on_rate_event)
        self._horizons = horizons_of([*self.options.decay, *self.options.objects.extras.values()])
        self._rates_before_first_check: Mapping[str, Any] | None = None
        self._resumed_points: SeriesState | None = None
        self._began = time.monotonic()
        self._siblings: dict[str, siblings.SiblingCurve] = {}
        self._optimizer_steps_before: int | None = None  # During a step: the count at its start.
        self._any_rank_terminating = False

    def attach(self, hooks: ExitStack) -> None:
        """Install the hooks on model and optimizers; closing `hooks` removes them."""
        options = self.options
        observer = CallObserver(options.model)
        hooks.callback(observer.close)
        self.best_model.attach(observer)
        for optimizer in options.optimizers:
            hooks.enter_context(settings.remembering_initial(optimizer))
        hooks.callback(self._optimizer_steps.detach)
        self._optimizer_steps.attach()
        hooks.callback(self._rates.detach)
        self._rates.attach(self._optimizer_steps)
        hooks.callback(options.regularization.detach)
        options.regularization.attach(observer, self._optimizer_steps)
        options.regularization.set_epoch(0)
        if options.averager:
            options.averager.attach(self._optimizer_steps, hooks)
        self._optimizer_steps.note_weights()
        if self.resumable and self.ranks.lead:
            options.warn_of_unsaved(self._rates.unmanaged_schedulers)

    def progress(self) -> Progress:
        """The counters so far."""
        before = self._optimizer_steps_before
        is_trained = before is not None and self._optimizer_steps.count > before
        return Progress(
            position=self.position.saved(),
            steps=self.axis.saved(step_is_trained=is_trained),
            controllers=self.options.controllers.dump(self.state),
            stop_params=self.options.stop_params,
            classic=dict(self.classic_state),
            elapsed=time.monotonic() - self._began,
            points=self.recorder.points.state_dict() if self.recorder else None,
            tables=dict(self.logbook.table_rows),
            rates=self._rates.state_dict(),
            inputs=self.best_model.state_dict(),
        )

    def restore(self, progress: Progress) -> None:
        """Go on from a checkpoint of the user's. The rules judge anew, even if they had stopped."""
        self.position.restore(progress["position"])
        self._load(progress, keep_stop=False)
        self._continue_logging()

    def resume(self) -> None:
        """Go on from the newest resume state, if there is one."""
        self.checkpoints.find_resume_point()
        self._load_resume_state(provisional=True)
        if not self.position.is_catching_up:
            self._continue_logging()

    def take_result_of(self, ending: Stopped) -> None:
        """The run had finished before: train nothing, and put its best weights into the model."""
        self.state = replace(self.state, best=self.checkpoints.stored_best(), stopped=ending)
        if self.state.best:
            self.best_model.restore()

    def restore_best(self) -> None:
        """Put the best weights into the model. Training and the average both go on from them."""
        with self._training_weights():
            self.best_model.restore()
            if self.options.averager:
                self.options.averager.restart()

    def portable_average(self, *, gather: bool = False) -> dict[str, Any] | None:
        """The average for a checkpoint of the user's. Shards need every rank to `gather` them."""
        averager = self.options.averager
        with self.signals.deferred():
            return averager.portable_state(gather=gather) if averager else None

    @contextmanager
    def _training_weights(self) -> Iterator[None]:
        """Have those in the model for the block, also inside `run.averaged()`."""
        averager = self.options.averager
        with self.signals.deferred(), averager.set_aside() if averager else nullcontext():
            yield

    def _on_rate_event(self, event: Event) -> None:
        if self.recorder and isinstance(event, RateChanged):
            self.recorder.rate_changed(event)
        self.listeners.notify(event)

    def _save_resume_state(self) -> None:
        stop = self.state.stopped
        # With this stop in its state, a folder that took the run back would end at once.
        if not self.resumable or (stop and stop.reason == "superseded"):
            return
        with self._training_weights():
            progress, averager = dict(self.progress()), self.options.averager
            if averager and (self.ranks.lead or runs_on_all_ranks(self.options.model)):
                progress["average"] = averager.state_dict()  # Saved wherever the weights are.
            self.checkpoints.save_state(progress)

    def _load_resume_state(self, *, provisional: bool) -> None:
        """Load the user's objects and the counters, if an epoch had been saved."""
        if (stored := self.checkpoints.read_state()) is None:
            return
        progress = read_progress(stored.progress, stored.format)
        had_loop = bool(progress["position"]["limits"])
        with self._training_weights():
            self.options.objects.restore(stored, provisional=provisional and had_loop)
            average = stored.common["progress"].get("average")
            if self.options.averager and average:
                self.options.averager.load_state_dict(average)
        keep_stop = progress["stop_params"] == self.options.stop_params
        stopped = keep_stop and progress["controllers"]["stopped"] is not None
        self.position.resume(progress["position"], stopped=stopped)
        self._load(progress, keep_stop=keep_stop)

    def _load(self, progress: Progress, *, keep_stop: bool) -> None:
        state = self.options.controllers.load(progress["controllers"])
        # The best is the one whose weights are at hand.
        best = self.checkpoints.stored_best()
        self.state = replace(state, best=best, stopped=state.stopped if keep_stop else None)
        self.axis = StepAxis.restored(progress["steps"])
        self.classic_state = dict(progress["classic"])
        self._began = time.monotonic() - progress["elapsed"]
        self._resumed_points = progress["points"]
        self.logbook.table_rows.update(progress["tables"])
        self.logbook.repeated_tables = frozenset(progress["tables"])
        self._rates.load_state_dict(progress["rates"], self._horizons)
        self.best_model.load_state_dict(progress["inputs"])
        self.options.regularization.set_epoch(self.position.epoch)
        self._optimizer_steps.note_weights()

    def _stop_catching_up(self) -> None:
        self.position.stop_catching_up()
        self._continue_logging()

    def _continue_logging(self) -> None:
        """What the script logs from here on follows what it logged before the resume."""
        self.logbook.repeated_tables = frozenset()
        if self.recorder and self._resumed_points:
            self.recorder.points.load_state_dict(self._resumed_points)
