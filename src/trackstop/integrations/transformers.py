"""A callback that tracks `train` of a Transformers `Trainer`."""

import copy
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from trackstop.controllers.combined import as_list
from trackstop.controllers.decay import Schedule
from trackstop.errors import TrackstopError, require
from trackstop.events import Result
from trackstop.integrations.driver import Driver, numeric, overridden
from trackstop.integrations.extras import needs
from trackstop.optim import schedulers
from trackstop.optim.optimizers import bare
from trackstop.run.signals import Terminated

with needs("transformers"):
    from transformers import Trainer, TrainerCallback

    from trackstop.integrations.transformers_logs import SharedLogger

# Not an ExportableState, which the Trainer loads only on request, and then by building a new
# callback without its options. With that request it lists this key among those it has ignored.
_KEY = "trackstop (restores itself)"
# A choice, since TrainingArguments also holds tokens, and paths that differ at each resume.
_PARAMS = (
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "optim", "weight_decay", "seed"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "max_grad_norm"),
    *("label_smoothing_factor", "num_train_epochs", "max_steps"),
)


class TrackstopCallback(TrainerCallback):
    """Makes each `train` a run, and each evaluation that it schedules a check.

    Args:
        resume: False starts a new run even if `resume_from_checkpoint` holds one.
        **options: Those of `track`, except `state`. `monitor` gets the prefix "eval_" if it lacks
            it, and defaults to `metric_for_best_model` with `greater_is_better`, else "eval_loss".

    Raises:
        ValueError: An option is wrong.
    """

    def __init__(self, *, resume: bool = True, **options: Any) -> None:
        self._driver = Driver(options, resume)
        self._undo = ExitStack()
        self._logger: SharedLogger | None = None
        self._first_step = 0
        self._stopped = False

    @property
    def result(self) -> Result:
        """What happened in the latest `train`, also if it raised."""
        return self._driver.result

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Take up the logger now, since `evaluate` may come before `train`."""
        SharedLogger.find(_calling_trainer(), self._driver)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Open the run, or go on with the checkpoint's."""
        self._end(TrackstopError("The previous training was left without an ending."))
        trainer, driver = _calling_trainer(), self._driver
        driver.load(state.stateful_callbacks.pop(_KEY, None))
        self._first_step, self._stopped = state.global_step, False
        self._logger = SharedLogger.find(trainer, driver)
        self._guarded(self._begin, trainer)
        # Callbacks hear of no exception, and of an evaluation only data set by data set.
        for name, step in [
            ("_run_epoch", partial(self._run_epoch, trainer, trainer._run_epoch)),
            ("_evaluate", partial(self._evaluate, trainer, trainer._evaluate)),
            ("_finalize_training", trainer._finalize_training),
        ]:
            self._undo.enter_context(overridden(trainer, name, partial(self._guarded, step)))

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        """Record what the Trainer logs, at its step."""
        self._driver.record(logs, state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Put the run's state into the checkpoint that is about to be saved."""
        if control.should_save:
            state.stateful_callbacks[_KEY] = self._driver.state()

    on_epoch_end = on_step_end

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Close the run. Its best weights replace those of `load_best_model_at_end`."""
        if self._driver.held is not None:  # `hyperparameter_search` is about to raise a prune.
            return
        early = state.global_step < state.max_steps and not self._stopped
        self._end(Terminated() if args.enable_jit_checkpoint and early else None)

    def _begin(self, trainer: Trainer) -> None:
        args, given = trainer.args, self._driver.options
        options = self._logger.begin() if self._logger else {}
        judged = args.eval_strategy != "no" or not (given.get("stop") or given.get("register"))
        require(judged, "eval_strategy", "no", "'epoch' or 'steps', so that there are checks")
        monitor = given.get("monitor", args.metric_for_best_model or "loss")
        options["monitor"] = f"eval_{monitor.removeprefix('eval_')}"
        if not given.keys() & {"monitor", "mode"} and args.metric_for_best_model:
            options["mode"] = "max" if args.greater_is_better else "min"
        if _undoes(trainer.lr_scheduler, decay := as_list(given.get("decay"))):
            options["decay"] = [*decay, _take_over(trainer.lr_scheduler, self._undo)]
        settings = args.to_dict()
        self._driver.begin(
            trainer.model,  # type: ignore[arg-type]
            trainer.optimizer,
            params={key: settings[key] for key in _PARAMS},
            handles_sigterm=args.enable_jit_checkpoint,
            **options,
        )

    def _run_epoch(self, trainer: Any, own: Callable[..., Any], **kwargs: Any) -> None:
        limit = trainer.state.num_train_epochs
        if self._driver.reach(kwargs["epoch"], None if limit == sys.maxsize else limit):
            self._stopped = trainer.control.should_training_stop = True
        else:
            trainer.state.stateful_callbacks[_KEY] = self._driver.state()
            own(**kwargs)

    def _evaluate(self, trainer: Any, own: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        driver, state = self._driver, trainer.state
        held: dict[str, Any] = {}
        driver.held = held
        metrics = own(*args, **kw)
        held, driver.held = held | numeric(metrics), None
        # After a resume, `eval_on_start` would count the checkpoint's own check a second time.
        if state.global_step == self._first_step:
            driver.record({f"evaluate/{k}": v for k, v in held.items()}, state.global_step)
        elif driver.check(held):
            self._stopped = trainer.control.should_training_stop = True
        state.stateful_callbacks[_KEY] = driver.state()
        return metrics

    def _guarded(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return step(*args, **kwargs)
        except BaseException as error:
            self._end(error)
            raise

    def _end(self, error: BaseException | None) -> None:
        logger, self._logger = self._logger, None
        self._undo.close()
        try:
            self._driver.end(error)
        finally:
            if logger:
                logger.end()


def _take_over(scheduler: Any, undo: ExitStack) -> Schedule:
    """Have the run step a twin of the Trainer's scheduler, which would overwrite every cut."""
    twin = copy.copy(scheduler)
    twin.optimizer = bare(scheduler.optimizer)

    def rates(*_: object) -> list[Any]:
        return [group["lr"] for group in twin.optimizer.param_groups]

    def note_for_logs(*_: object) -> None:
        scheduler._last_lr = rates()

    undo.callback(twin.optimizer.register_step_pre_hook(note_for_logs).remove)
    # By its class, because a scheduler's own attributes go into checkpoints.
    kind = type(scheduler)
    scheduler.__class__ = type(kind.__name__, (kind,), {"get_lr": rates})
    undo.callback(setattr, scheduler, "__class__", kind)
    return Schedule(twin, every="step")


def _undoes(scheduler: Any, decay: list[Any]) -> bool:
    given = [getattr(item, "scheduler", item) for item in decay]
    foreign = bool(decay) and isinstance(scheduler, LRScheduler) and scheduler not in given
    return foreign and schedulers.overwrites(scheduler)


def _calling_trainer() -> Any:
    """The Trainer whose hook is running. It hands its callbacks everything but itself."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(caller := frame.f_locals.get("self"), Trainer):
            return caller
    raise TrackstopError("TrackstopCallback works only among the callbacks of a Trainer.")
