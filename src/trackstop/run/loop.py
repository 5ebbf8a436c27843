"""What a run does at each check and at each end of an epoch, on one rank."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from trackstop.checkpoints.manager import CheckpointManager
from trackstop.controllers import siblings
from trackstop.controllers.combined import Decision
from trackstop.errors import TrackstopError
from trackstop.events import Checked, EpochStarted, Event, RateChanged, StepsStarted, Stopped
from trackstop.journal.points import SeriesState
from trackstop.journal.records import Unit
from trackstop.model.observer import CallObserver
from trackstop.model.ranks import Ranks, average
from trackstop.optim.rates import Rates
from trackstop.run import resume_warnings, settings
from trackstop.run.best_model import BestModel
from trackstop.run.listeners import Listeners
from trackstop.run.logbook import Logbook
from trackstop.run.position import Position
from trackstop.run.progress import Progress, read_progress
from trackstop.run.recorder import Recorder
from trackstop.run.signals import Signals, Terminated
from trackstop.run.step_axis import StepAxis
from trackstop.run.training_options import TrainingOptions
from trackstop.shipper.client import ShipperClient

_log = logging.getLogger("trackstop")

WeightedMetrics = Mapping[str, tuple[float, float]]
"""One rank's value and weight for each metric of a check."""


@dataclass(slots=True)
class _CheckInput:
    """What one rank brings to a check. The metrics are averaged; of the rest, rank 0's counts."""

    metrics: WeightedMetrics
    step: int | None
    outside_events: Sequence[Event]
    rates: tuple[float, ...]
    drops_left: int
    elapsed: float
    new_siblings: Mapping[str, siblings.SiblingCurve]


@dataclass(eq=False)
class Loop:
    """Takes each check through the controllers, and acts on what they decide.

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
        self._rates = Rates(self.options.optimizers, self.options.decay, self._on_rate_event)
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
        hooks.callback(self._rates.detach)
        self._rates.attach()
        hooks.callback(options.regularization.detach)
        options.regularization.attach(observer)
        options.regularization.set_epoch(0)
        if self.resumable and self.ranks.lead:
            options.warn_of_unsaved(self._rates.unmanaged_schedulers)

    def epochs(self, limit: int) -> Iterator[int]:
        """Yield the epochs that are left, and end each when the next is asked for."""
        position = self.position
        if position.skip_loop(limit):
            return
        self._enter_loop(limit, "epochs")
        while position.next_epoch < limit and self.state.stopped is None:
            self._begin_epoch(position.next_epoch, limit)
            yield position.epoch
            self._end_epoch()

    def steps(self, limit: int) -> Iterator[int]:
        """Yield the steps that are left. One that makes a check ends an epoch, as does the last."""
        position = self.position
        self.options.require_fit_for_steps()
        if position.skip_loop(limit):
            return
        self._enter_loop(limit, "steps")
        axis = self.axis
        self.listeners.notify(StepsStarted(axis.next_step, limit))
        while axis.next_step < limit and self.state.stopped is None:
            if not position.in_epoch:
                self._begin_epoch(position.next_epoch, None)
            self._optimizer_steps_before = self._rates.steps_taken
            self.loop_step = axis.begin_step()
            yield self.loop_step
            self._end_step()
            if axis.epoch_is_over and position.epoch == 0 and self.resumable and self.ranks.lead:
                resume_warnings.warn_if_batches_restart(self.options.objects.extras.values())
            if axis.epoch_is_over or axis.next_step == limit:
                self._end_epoch()

    def follow(self, epoch: int, limit: int | None) -> None:
        """Follow a loop that a framework owns into `epoch`, ending the one before."""
        self.position.follow_loop(limit)
        if self.recorder and limit is not None:
            self.recorder.limit(limit, "epochs")
        if epoch >= self.position.next_epoch:
            if self.position.next_epoch > 0:
                self._end_epoch()
            self._begin_epoch(epoch, limit)

    def check(
        self, metrics: WeightedMetrics, step: int | None, outside_events: Sequence[Event]
    ) -> Decision:
        """Judge one validation, record it, and keep the weights if they are the best."""
        if self._any_rank_terminating:
            raise Terminated
        # A resume state is that of an epoch's end, unlike a checkpoint of the user's.
        is_new_epoch = self.resumable and self.position.in_epoch and not self.axis.has_loop
        if self.position.skip_check() or self.axis.repeats_check(step, is_new_epoch=is_new_epoch):
            return self.state.decision
        if self.position.is_catching_up:
            self._stop_catching_up()
        if not self.position.has_loop:
            self._warn_of_plain_step_loop(step)
        with self.signals.deferred():
            self._judge(metrics, self.axis.step if step is None else step, outside_events)
            self.position.count_check()
            if self.position.has_loop:
                self.axis.epoch_is_over = self.axis.has_loop and self.position.in_epoch
                self._agree_on_stop()
            else:
                self._end_epoch_of_plain_loop()
        return self.state.decision

    def progress(self) -> Progress:
        """The counters so far."""
        before = self._optimizer_steps_before
        is_trained = before is not None and self._rates.steps_taken > before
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

    def _judge(
        self, metrics: WeightedMetrics, step: int | None, outside_events: Sequence[Event]
    ) -> None:
        regularization = self.options.regularization.metrics()
        own = _CheckInput(
            metrics,
            step,
            outside_events,
            self._rates.trained(),
            self._rates.drops_left(math.inf if self.axis.has_loop else self.position.epochs_left),
            time.monotonic() - self._began,
            self.shipper.new_siblings() if self.shipper else {},
        )
        inputs = self.ranks.gather("run.check", own)
        lead = inputs[0]
        self._siblings.update(lead.new_siblings)
        self.state, events, cuts = self.options.controllers.step(
            self.state,
            average([each.metrics for each in inputs]),
            self.position.epoch,
            rates=lead.rates,
            outside_events=lead.outside_events,
            elapsed=lead.elapsed,
            drops_left=lead.drops_left,
            siblings=self._sibling_curves(lead.step),
            step=lead.step,
        )
        self.axis.count_check(lead.step)
        checked, best = events[0], self.state.best
        assert isinstance(checked, Checked)
        if self.recorder:
            self.recorder.check(checked, self.state.is_best, regularization)
        self.best_model.on_check(best if self.state.is_best else None)
        self.listeners.notify(*events)
        if best and any(cut.rewind for cut in cuts):
            self.best_model.restore()
        self._rates.after_check(checked.value, cuts)

    def _sibling_curves(self, step: int | None) -> list[Sequence[float]]:
        if step is None:
            return siblings.by_check(self._siblings.values())
        first = step if self.axis.first_checked is None else self.axis.first_checked
        return siblings.by_step(self._siblings.values(), self.state.checks, first, step)

    def _warn_of_plain_step_loop(self, step: int | None) -> None:
        """At a check outside any loop of the run's, which a resume cannot send to its step."""
        if not (self.resumable and self.recorder):
            return
        if step and not self.axis.last_checked:
            resume_warnings.warn_of_own_steps()
        before, self._resumed_points = self._resumed_points, None
        if before:
            resume_warnings.warn_if_restarted(before, self.recorder.points.state_dict())

    def _on_rate_event(self, event: Event) -> None:
        if self.recorder and isinstance(event, RateChanged):
            self.recorder.rate_changed(event)
        self.listeners.notify(event)

    def _agree_on_stop(self) -> None:
        """Stop every rank if a listener asked to stop, or any rank got SIGTERM."""
        own = self.listeners.take_stop_request(), self.signals.terminating
        requests = self.ranks.gather("the end of a check or epoch", own)
        self._any_rank_terminating = any(terminating for _, terminating in requests)
        stop = next((stop for stop, _ in requests if stop), None)
        if stop and self.state.stopped is None:
            self.state = replace(self.state, stopped=stop)
            self.listeners.notify(stop)

    def _enter_loop(self, limit: int, unit: Unit) -> None:
        position = self.position
        first, resumed = not position.has_loop, position.is_catching_up
        if position.next_epoch > 0 and self.axis.has_loop != (unit == "steps"):
            raise TrackstopError(
                "A run loops with run.epochs or with run.steps, and this one has used the other. "
                "To count both, loop with run.epochs, and pass step= to run.log and run.check."
            )
        if resumed:  # Once more, since the script has run its preparations on the restored state.
            with self.signals.deferred():
                self._load_resume_state(provisional=False)
                self._stop_catching_up()
        if unit == "steps":
            self._enter_steps(limit)
        else:
            position.enter_loop(limit)
            if position.in_epoch:  # The last loop was left with `break`.
                self._end_epoch()
        if self.recorder:
            self.recorder.limit(limit, unit)
        if first and self._rates_before_first_check:  # The checks so far were only a baseline.
            if self._rates.steps_taken == 0:
                self._rates.load_state_dict(self._rates_before_first_check)
            with self.signals.deferred():
                self._save_resume_state()
        done = self.axis.next_step if unit == "steps" else position.next_epoch
        if not (first or resumed) and (limit <= done or self.state.stopped):
            _log.warning(
                "trackstop: %s(%d) yields nothing. A later call goes on from the %d %s that are "
                "done, and not at all after a stop: pass the total, or start a new run.",
                *(unit, limit, done, unit),
            )

    def _enter_steps(self, limit: int) -> None:
        axis = self.axis
        if self.resumable and self.recorder and not self.position.has_loop:
            history = self.recorder.history
            if history.resumes and history.points and not history.checks and axis.next_step == 0:
                resume_warnings.warn_of_nothing_saved()
        axis.has_loop = True
        self.position.enter_loop(limit, repeat_epoch=False)
        if self._optimizer_steps_before is not None:  # The last loop was left with `break`.
            self._end_step()
        if axis.epoch_is_over and not axis.repeats_checked_step:
            self._end_epoch()

    def _begin_epoch(self, epoch: int, limit: int | None) -> None:
        self.position.begin_epoch(epoch)
        self.options.regularization.set_epoch(epoch)
        self.listeners.notify(EpochStarted(epoch, limit))

    def _end_step(self) -> None:
        self._optimizer_steps_before = None
        self.axis.end_step()

    def _end_epoch_of_plain_loop(self) -> None:
        if self._rates_before_first_check is None:  # In case a loop follows after all.
            self._rates_before_first_check = self._rates.state_dict()
            if self.resumable and self.recorder and self.position.epoch > 0:
                # The resumed state was taken at a check, and lacks the rows that followed it.
                self.logbook.keep_rows(self.recorder.history.table_rows)
        self.options.regularization.set_epoch(self.position.epoch + 1)
        self._end_epoch()

    def _end_epoch(self) -> None:
        with self.signals.deferred():
            self.position.end_epoch()
            self.axis.epoch_is_over = False
            self._rates.after_epoch()
            self._agree_on_stop()
            self._save_resume_state()
            if self._any_rank_terminating:
                raise Terminated

    def _save_resume_state(self) -> None:
        if self.resumable:
            self.checkpoints.save_state(self.progress())

    def _load_resume_state(self, *, provisional: bool) -> None:
        """Load the user's objects and the counters, if an epoch had been saved."""
        if (stored := self.checkpoints.read_state()) is None:
            return
        progress = read_progress(stored.progress, stored.format)
        had_loop = bool(progress["position"]["limits"])
        self.options.objects.restore(stored, provisional=provisional and had_loop)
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
        self._rates.load_state_dict(progress["rates"])
        self.best_model.load_state_dict(progress["inputs"])
        self.options.regularization.set_epoch(self.position.epoch)

    def _stop_catching_up(self) -> None:
        self.position.stop_catching_up()
        self._continue_logging()

    def _continue_logging(self) -> None:
        """What the script logs from here on follows what it logged before the resume."""
        self.logbook.repeated_tables = frozenset()
        if self.recorder and self._resumed_points:
            self.recorder.points.load_state_dict(self._resumed_points)
