"""A run: the object of the `with` block."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Self

from trackstop.controllers.combined import Decision
from trackstop.errors import TrackstopError, require, require_choice, require_int
from trackstop.events import Event, Result
from trackstop.journal.records import FORMAT
from trackstop.run.lifecycle import Lifecycle
from trackstop.run.listeners import Listeners
from trackstop.run.progress import RunState
from trackstop.run.store_options import StoreOptions
from trackstop.run.tracker import Tracker
from trackstop.run.training_options import TrainingOptions
from trackstop.run.values import Metrics, Value, merged, numbers, weighted_numbers, whole_step

_USUAL_STEPS = 2**62


class Run(Tracker):
    """One training, as `track` returns it. Under torch.distributed, every rank has one.

    Enter it with `with`. Leaving the block puts the best weights back into the model, registers
    it if that was asked for, and waits for MLflow to have everything.

    Example:
        >>> with ts.track(model, optimizer, stop=ts.EarlyStopping(7)) as run:  # doctest: +SKIP
        ...     for epoch in run.epochs(100):
        ...         run.log(train_loss=train_one_epoch())
        ...         run.check(val_loss=evaluate(model))
        >>> run.result.reason  # doctest: +SKIP
        'patience'
    """

    def __init__(
        self,
        training: TrainingOptions,
        store: StoreOptions,
        listeners: Listeners,
        distributed: bool,
    ) -> None:
        require_choice("distributed", distributed, (True, False))
        self._training, self._store, self._listeners = training, store, listeners
        self._distributed = distributed
        self._restored: RunState | None = None
        self._in_block = False

    def log(
        self,
        mapping: Metrics | None = None,
        /,
        *,
        step: int | None = None,
        **metrics: Value,
    ) -> None:
        """Record metrics, without judging them. Under torch.distributed, rank 0's are recorded.

        Args:
            mapping: Metrics whose names are no Python identifiers.
            step: Their place on the x axis. By default it is the step of `steps`; without that
                loop each key counts its own, from 0 or on from the last that it was given.
            **metrics: Numbers, tensors on any device, or torchmetrics objects. A GPU is not waited
                for. A mapping or a vector of up to 100 is stored as `key/name` or `key/0`.

        Example:
            >>> run.log({"loss/box": box_loss}, train_loss=loss)  # doctest: +SKIP
        """
        lifecycle = self._inside("log")
        lifecycle.require_own_process()
        loop = lifecycle.loop
        values = numbers(metrics if mapping is None else merged(mapping, metrics))
        if step is None:
            step = loop.loop_step
        elif not (type(step) is int and 0 <= step < _USUAL_STEPS):
            step = whole_step(step)
        if loop.recorder:
            loop.recorder.points.add(step, values)

    def check(
        self, mapping: Metrics | None = None, /, *, step: int | None = None, **metrics: Value
    ) -> Decision:
        """Report one validation. The rules judge it, and the weights are kept if it is the best.

        Outside `epochs`, each check also ends an epoch. Under torch.distributed every rank must
        call it, and the metrics are averaged; see `Weighted`.

        Args:
            mapping: Metrics whose names are no Python identifiers.
            step: The check's place on the x axis. By default it is the step of `steps`; in a run
                that counts no steps, checks are numbered from 0.
            **metrics: As for `log`. The monitor must be among them.

        Returns:
            Whether to stop, and whether this was the best.

        Example:
            >>> run.check(val_loss=0.31, val_accuracy=0.92).is_best  # doctest: +SKIP
            True
        """
        return self._check(merged(mapping, metrics), None if step is None else whole_step(step))

    def epochs(self, n: int) -> Iterator[int]:
        """Yield 0 to ``n - 1``, from the resumed epoch on, until a rule says stop.

        Rates decay between the epochs. A later call counts on from the earlier one.

        Example:
            >>> for epoch in run.epochs(100):  # doctest: +SKIP
            ...     train_one_epoch()
            ...     run.check(val_loss=evaluate(model))
        """
        require_int("n", n, 0)
        return self._inside("epochs").loop.epochs(int(n))

    def steps(self, n: int) -> Iterator[int]:
        """Yield 0 to ``n - 1``, from the resumed step on, until a rule says stop.

        The step is the x axis of `log` and `check`. A step that makes a check ends an epoch: rates
        decay after it, and a resume goes on from there. A later call counts on from the earlier.

        Example:
            >>> for step in run.steps(5000):  # doctest: +SKIP
            ...     run.log(train_loss=train_one_batch())
            ...     if step % 250 == 0:
            ...         run.check(val_loss=evaluate(model))
        """
        require_int("n", n, 0)
        return self._inside("steps").loop.steps(int(n))

    def averaged(self) -> AbstractContextManager[None]:
        """A block in which the model holds the average of `average=`. Validate and check in it.

        However the block is left, the model gets its training weights back, bit for bit.

        Example:
            >>> with run.averaged():  # doctest: +SKIP
            ...     run.check(val_loss=evaluate(model))
        """
        return self._inside("averaged").loop.averaged()

    def restore_best(self) -> None:
        """Put the best weights into the model now, as leaving the block will. All ranks call it.

        Example:
            >>> run.restore_best()  # doctest: +SKIP
            >>> run.summary(test_loss=test(model))  # doctest: +SKIP
        """
        loop = self._inside("restore_best").loop
        if loop.state.best is None:
            raise TrackstopError("There is no best to restore yet: no check has counted as one.")
        loop.restore_best()

    @property
    def epoch(self) -> int:
        """The epoch in progress. After a resume, a plain loop starts from it.

        Example:
            >>> for epoch in range(run.epoch, 100):  # doctest: +SKIP
            ...     ...
        """
        return self._entered("epoch").loop.position.epoch

    @property
    def step(self) -> int:
        """The step in progress, or that of the latest check; after a resume, the first to train.

        Example:
            >>> rate = cosine(run.step)  # doctest: +SKIP
        """
        return self._entered("step").loop.axis.step or 0

    @property
    def result(self) -> Result:
        """What happened. It is there once the block has been left, also by an exception.

        Example:
            >>> run.result.model_uri  # doctest: +SKIP
            'models:/digits-mlp/3'
        """
        if self._lifecycle is None or self._lifecycle.result is None:
            raise TrackstopError("run.result is there after the `with` block; read it outside.")
        return self._lifecycle.result

    def state_dict(self) -> RunState:
        """The run's identity and counters as plain data, for a checkpoint that is not trackstop's.

        It can be taken after the block too. Only rank 0's can be loaded. It holds no weights, but
        with `average=` a copy of their average, unless that is sharded. Inside `averaged` it also
        has the training weights, which the model gets back when the loaded run is entered.

        Example:
            >>> torch.save(run.state_dict(), "run.pt")  # doctest: +SKIP
        """
        lifecycle = self._entered("state_dict")
        state = lifecycle.state_dict()
        if average := lifecycle.loop.portable_average():
            state["average"] = average
        return state

    def load_state_dict(self, state: RunState) -> None:
        """Before the block is entered: go on with the run of `state_dict`, even if it had ended.

        Example:
            >>> run = ts.track(model, optimizer)  # doctest: +SKIP
            >>> run.load_state_dict(torch.load("run.pt"))  # doctest: +SKIP
        """
        if self._lifecycle or self._store.resume is not None:
            raise TrackstopError("Load the state before the `with` block, and leave resume= out.")
        require(state["format"] <= FORMAT, "state", state["format"], "it to a later trackstop")
        self._restored = state

    def __enter__(self) -> Self:
        return self._enter(has_block=True)

    def _enter(self, *, has_block: bool) -> Self:
        if self._lifecycle:
            raise TrackstopError("A run can be entered once: call ts.track(...) again for another.")
        self._lifecycle = Lifecycle(
            self._training,
            self._store,
            self._listeners,
            self._restored,
            distributed=self._distributed,
        )
        self._in_block = True
        try:
            if self._training.averager and self._restored and "average" in self._restored:
                self._training.averager.load_state_dict(self._restored["average"])
            self._lifecycle.start(has_block=has_block)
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
        lifecycle = self._inside("__exit__")
        if os.getpid() == lifecycle.pid:  # Not so in a forked child that leaves its parent's block.
            self._in_block = False
            lifecycle.close(error)
            if self._training.averager and error is None and lifecycle.loop.state.best:
                self._training.averager.release()  # The model has gone back to its best.

    def _inside(self, method: str) -> Lifecycle:
        if self._in_block and self._lifecycle:
            return self._lifecycle
        raise TrackstopError(f"Use run.{method} inside `with ts.track(...) as run:`.")

    def _check(
        self, metrics: Mapping[str, object], step: int | None, outside_events: Sequence[Event] = ()
    ) -> Decision:
        lifecycle = self._inside("check")
        lifecycle.require_own_process()
        weighted = weighted_numbers(metrics, self._training.controllers.monitor)
        if lifecycle.finished_before:
            return lifecycle.loop.state.decision
        return lifecycle.loop.check(weighted, step, outside_events)

    def _check_classic(
        self, loss: float, judge: Callable[[dict[str, Any]], Sequence[Event]]
    ) -> Decision:
        """`check` for the classic stopper, whose `judge` keeps its counters in the dict it gets."""
        lifecycle, controllers = self._inside("check"), self._training.controllers
        mode = controllers.mode
        require(mode == "min", "mode", mode, "a run that minimises its monitor")
        events = () if lifecycle.finished_before else judge(lifecycle.loop.classic_state)
        return self._check({controllers.monitor: loss}, None, events)

    def _log_afterwards(self, metrics: Mapping[str, object], step: int) -> None:
        """`log` for the framework adapters, whose tests come after the run's ending."""
        self._entered("log").logbook.add_points(step, numbers(dict(metrics)))

    def _follow_epoch(self, epoch: int, limit: int | None) -> Decision:
        """`epochs` for the framework adapters, whose loops may have no limit or outlast a stop."""
        loop = self._inside("epochs").loop
        loop.follow(epoch, limit)
        return loop.state.decision
