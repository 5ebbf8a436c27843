"""What a run does at each check and at each end of an epoch, on one rank."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from trackstop.controllers import siblings
from trackstop.controllers.combined import Best, Decision
from trackstop.errors import TrackstopError
from trackstop.events import Checked, EpochStarted, Event, StepsStarted, Stopped
from trackstop.journal.records import Unit
from trackstop.model.ranks import average
from trackstop.run import resume_warnings
from trackstop.run.loop_state import LoopState
from trackstop.run.signals import Terminated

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


class Loop(LoopState):
    """Takes each check through the controllers, and acts on what they decide."""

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
            self._optimizer_steps_before = self._optimizer_steps.count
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

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Have the average in the model for the block. Blocks may be nested."""
        averager = self.options.averager
        if averager is None:
            raise TrackstopError("There is no average: pass average=ts.Average() to ts.track.")
        if averager.is_in_model:
            yield
            return
        try:
            with self.signals.deferred():
                averager.swap_in()
            self.best_model.note_average()
            yield
        finally:
            with self.signals.deferred():
                averager.swap_out()

    def check(
        self, metrics: WeightedMetrics, step: int | None, outside_events: Sequence[Event]
    ) -> Decision:
        """Judge one validation, record it, and keep the weights if they are the best."""
        if self._any_rank_terminating:
            raise Terminated
        if self.options.averager and not self.options.averager.is_in_model:
            raise TrackstopError(
                "With average=, the average is what is validated and kept. Validate and call "
                "run.check inside `with run.averaged():`. Record other scores with run.log."
            )
        # A resume state is that of an epoch's end, unlike a checkpoint of the user's.
        is_new_epoch = self.resumable and self.position.in_epoch and not self.axis.has_loop
        if self.position.skip_check() or self.axis.repeats_check(step, is_new_epoch=is_new_epoch):
            return self.state.decision
        if self.position.is_catching_up:
            self._stop_catching_up()
        if not self.position.has_loop:
            self._warn_of_plain_step_loop(step)
        is_first_outside_loop = not self.position.has_loop and self.state.checks == 0
        self._optimizer_steps.require_seen(may_be_baseline=is_first_outside_loop)
        with self.signals.deferred():
            self._judge(metrics, self.axis.step if step is None else step, outside_events)
            self.position.count_check()
            if self.position.has_loop:
                self.axis.epoch_is_over = self.axis.has_loop and self.position.in_epoch
                self._agree_on_stop()
            else:
                self._end_epoch_of_plain_loop()
        return self.state.decision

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
        if self.options.averager:
            self.options.averager.count_check()
        checked, best = events[0], self.state.best
        assert isinstance(checked, Checked)
        if self.recorder:
            self.recorder.check(checked, self.state.is_best, regularization)
        self.best_model.on_check(best if self.state.is_best else None, self._runner_up(checked))
        self.listeners.notify(*events)
        if best and any(cut.rewind for cut in cuts):
            self.restore_best()
        self._rates.after_check(checked.value, cuts)

    def _runner_up(self, checked: Checked) -> Best | None:
        """The check, if it is not the best, but among those whose weights are kept."""
        controllers = self.options.controllers
        counts = checked.index >= controllers.ignore_first and not self.state.is_best
        if counts and self.checkpoints.is_among_best(checked.value, controllers.mode):
            return Best(checked.index, checked.epoch, checked.value, checked.metrics, checked.step)
        return None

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

    def _agree_on_stop(self) -> None:
        """Stop every rank if a listener asked to, another holds the run, or any got SIGTERM."""
        stop = self.listeners.take_stop_request()
        if self.resumable and self.shipper and self.shipper.is_superseded:
            stop = Stopped("superseded", "The run has gone on elsewhere.")
        own = stop, self.signals.terminating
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
                done = self.axis.next_step if unit == "steps" else position.next_epoch
                for horizon in self._horizons:
                    horizon.require_long_enough(done, position.resumed_limits[-1], limit)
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
            if self._optimizer_steps.count == 0:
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
        if self.recorder:
            self.recorder.before_progress()
        self.position.begin_epoch(epoch)
        self._optimizer_steps.note_weights()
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
