"""A run: the object of the `with` block."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral
from types import TracebackType
from typing import Any, Self

from trackstop.controllers.combined import Decision
from trackstop.errors import TrackstopError, require, require_choice, require_int
from trackstop.events import Event, Result
from trackstop.journal.records import FORMAT
from trackstop.model.ranks import Weighted
from trackstop.run.lifecycle import Training
from trackstop.run.listeners import Audience
from trackstop.run.scalars import merged, scalar
from trackstop.run.store_options import Destination
from trackstop.run.training_options import Setup

_STEPS = range(2**63 - 1)


class Run:
    """One training, as `track` returns it. Under torch.distributed, every rank has one."""

    def __init__(
        self, setup: Setup, to: Destination, audience: Audience, distributed: bool
    ) -> None:
        require_choice("distributed", distributed, (True, False))
        self._setup, self._to, self._audience = setup, to, audience
        self._distributed = distributed
        self._loaded: Mapping[str, Any] | None = None
        self._training: Training | None = None
        self._open = False

    def log(
        self,
        mapping: Mapping[str, Any] | None = None,
        /,
        *,
        step: int | None = None,
        **metrics: Any,
    ) -> None:
        """Record metrics, without judging them. Each key counts its own steps from 0.

        Values are numbers or one-element tensors on any device; a GPU is not waited for. After
        `step`, a key counts on from there. Under torch.distributed, rank 0's values are recorded.
        """
        logbook = self._inside("log").logbook
        if mapping is not None:
            metrics = merged(mapping, metrics)
        for key, value in metrics.items():
            if type(value) is not float:
                metrics[key] = scalar(key, value)
        if step is not None:
            whole = type(step) is int or isinstance(step, Integral)
            require(whole and int(step) in _STEPS, "step", step, "a whole number of at least 0")
            step = int(step)
        if logbook and logbook.points:
            logbook.points.add(step, metrics)

    def check(self, mapping: Mapping[str, Any] | None = None, /, **metrics: Any) -> Decision:
        """Report one validation, which must include the monitor, and get the verdict on it.

        Outside `epochs`, each check also ends an epoch. Under torch.distributed every rank must
        call it, and the metrics are averaged; see `Weighted`.
        """
        return self._check(merged({} if mapping is None else mapping, metrics))

    def epochs(self, n: int) -> Iterator[int]:
        """Yield 0 to ``n - 1``, from the resumed epoch on, until a rule says stop."""
        require_int("n", n, 0)
        return self._inside("epochs").loop.epochs(int(n))

    def restore_best(self) -> None:
        """Put the best weights into the model now, as leaving the block will. All ranks call it."""
        training = self._inside("restore_best")
        if training.loop.standing.best is None:
            raise TrackstopError("There is no best to restore yet: no check has counted as one.")
        with training.signals.held():
            training.trainee.restore_best()

    def summary(self, mapping: Mapping[str, Any] | None = None, /, **metrics: Any) -> None:
        """Record final figures, such as a test score after `restore_best`."""
        logbook = self._inside("summary").logbook
        given = merged({} if mapping is None else mapping, metrics)
        figures = {key: float(scalar(key, value)) for key, value in given.items()}
        if logbook:
            logbook.summary(figures)

    @property
    def epoch(self) -> int:
        """The epoch in progress. After a resume, a plain loop starts from it."""
        return (self._training or self._inside("epoch")).loop.epoch

    @property
    def result(self) -> Result:
        """What happened. It is there once the block has been left, also by an exception."""
        if self._training is None or self._training.result is None:
            raise TrackstopError("run.result is there after the `with` block; read it outside.")
        return self._training.result

    def state_dict(self) -> dict[str, Any]:
        """The run's identity and counters as plain data, for a checkpoint that is not trackstop's.

        It can be taken after the block too. Only rank 0's can be loaded. It holds no weights.
        """
        return (self._training or self._inside("state_dict")).state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Before the block is entered: go on with the run of `state_dict`, even if it had ended."""
        if self._training or self._to.resume is not None:
            raise TrackstopError("Load the state before the `with` block, and leave resume= out.")
        require(state["format"] <= FORMAT, "state", state["format"], "it to a later trackstop")
        self._loaded = state

    def __enter__(self) -> Self:
        if self._training:
            raise TrackstopError("A run can be entered once: call ts.track(...) again for another.")
        self._pid = os.getpid()
        self._training = training = Training(
            self._setup, self._to, self._audience, self._loaded, distributed=self._distributed
        )
        self._open = True
        try:
            training.open()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if os.getpid() == self._pid:  # Not so in a forked child that leaves its parent's block.
            training, self._open = self._inside("__exit__"), False
            training.close(error)

    def _inside(self, method: str) -> Training:
        if self._open and self._training:
            return self._training
        hint = " For a test score, call run.restore_best() there first." * (method == "summary")
        raise TrackstopError(f"Use run.{method} inside `with ts.track(...) as run:`.{hint}")

    def _check(self, metrics: Mapping[str, Any], verdict: Sequence[Event] = ()) -> Decision:
        training, shares = self._inside("check"), {}
        for key, value in metrics.items():
            number, weight = (value.value, value.weight) if type(value) is Weighted else (value, 1)
            shares[key] = float(scalar(key, number)), weight
        if training.finished_before:
            return training.loop.standing.decision
        return training.loop.check(shares, verdict)

    def _check_judged(
        self, loss: float, judge: Callable[[dict[str, Any]], Sequence[Event]]
    ) -> Decision:
        """`check` for the classic stopper, whose `judge` may keep its state in the dict it gets."""
        training, controllers = self._inside("check"), self._setup.controllers
        require(
            controllers.mode == "min", "mode", controllers.mode, "a run that minimises its monitor"
        )
        verdict = () if training.finished_before else judge(training.loop.memo)
        return self._check({controllers.monitor: loss}, verdict)

    def _reach(self, epoch: int, limit: int | None) -> Decision:
        """`epochs` for the framework adapters, whose loops may have no limit or outlast a stop."""
        loop = self._inside("epochs").loop
        loop.reach(epoch, limit)
        return loop.standing.decision
