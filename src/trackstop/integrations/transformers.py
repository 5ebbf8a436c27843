"""A callback that tracks `train` of a Transformers `Trainer`."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, SupportsFloat, Unpack, cast

from trackstop.controllers.combined import as_list
from trackstop.errors import TrackstopError, require
from trackstop.events import Result
from trackstop.integrations.driver import Driver, numeric, overridden
from trackstop.integrations.extras import needs
from trackstop.integrations.missing_monitor import MissingMonitor
from trackstop.integrations.options import CallbackOptions
from trackstop.model.shards import require_unflattened
from trackstop.packaging.options import with_default_processor
from trackstop.run.run import Run
from trackstop.run.signals import Terminated

with needs("transformers"):
    from transformers import Trainer, TrainerCallback
    from transformers import TrainerControl as Control
    from transformers import TrainerState as State
    from transformers import TrainingArguments as Arguments

    from trackstop.compat.transformers import calling_trainer, loop_methods
    from trackstop.integrations.transformers_average import keep_in_checkpoints
    from trackstop.integrations.transformers_logs import SharedLogger, outside_training
    from trackstop.integrations.transformers_schedule import with_trainers_schedule

# The callback's entry in a checkpoint. It is not an ExportableState, which the Trainer loads only
# on request, and then by building a new callback without its options. With that request, the
# Trainer lists this key among those that it has ignored.
_STATE_KEY = "trackstop (restores itself)"
# Only these become params: TrainingArguments also holds tokens, and paths that differ at a resume.
_PARAMS = (
    "learning_rate",
    "lr_scheduler_type",
    "warmup_steps",
    "optim",
    "weight_decay",
    "seed",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "max_grad_norm",
    "label_smoothing_factor",
    "num_train_epochs",
    "max_steps",
)


class TrackstopCallback(TrainerCallback):
    """Track a Transformers Trainer: each `train` is a run, and each scheduled evaluation a check.

    Afterwards the model holds the best weights, and `result` says what happened. With `register`,
    the Trainer's tokenizer or processor is stored too, so that the served model takes raw input.

    Args:
        resume: False starts a new run even if `resume_from_checkpoint` holds one.
        **options: The keyword options of `trackstop.track`, whose help describes each, except
            `state`. `monitor` gets the prefix "eval_" if it lacks it, and defaults to
            `metric_for_best_model` with `greater_is_better`, else "eval_loss". `decay` multiplies
            the Trainer's own schedule.

    Raises:
        ValueError: An option is wrong.

    Example:
        >>> import trackstop as ts
        >>> callback = TrackstopCallback(stop=ts.EarlyStopping(3), register="reviews")
        >>> Trainer(model, args, callbacks=[callback], **datasets).train()  # doctest: +SKIP
        >>> callback.result.model_uri  # doctest: +SKIP
        'models:/reviews/1'
    """

    def __init__(self, *, resume: bool = True, **options: Unpack[CallbackOptions]) -> None:
        self._driver = Driver(options, resume)
        self._missing_monitor = MissingMonitor(options)
        self._undo = ExitStack()
        self._logger: SharedLogger | None = None
        self._first_step = 0
        self._next_epoch = 0
        self._epochs_forgotten = 0  # By a Trainer that resumes on data without a length.
        self._stopped = False
        self._loop_is_wrapped = False
        self._unchecked: dict[str, SupportsFloat] = {}  # Only while the loop is not wrapped.

    @property
    def run(self) -> Run:
        """The run in progress or of the latest `train`, to log figures and the like to."""
        return self._driver.latest_run

    @property
    def result(self) -> Result:
        """What happened in the latest `train`, also if it raised."""
        return self._driver.result

    def on_init_end(self, args: Arguments, state: State, control: Control, **_: object) -> None:
        """Share the logger's run from now on, since `evaluate` may come before `train`."""
        if trainer := calling_trainer():
            SharedLogger.find(trainer, self._driver)

    def on_train_begin(
        self, args: Arguments, state: State, control: Control, **objects: Any
    ) -> None:
        """Open the run, or go on with the checkpoint's."""
        self._end(TrackstopError("The previous training was left without an ending."))
        trainer = calling_trainer()
        self._driver.load(_checkpointed(state).pop(_STATE_KEY, None))
        if self._driver.options.get("average"):
            keep_in_checkpoints(self._driver, trainer, self._undo)
        self._first_step, self._next_epoch = state.global_step, int(state.epoch or 0)
        self._stopped, self._unchecked = False, {}
        self._logger = SharedLogger.find(trainer, self._driver) if trainer else None
        with self._ending_on_error():
            require_unflattened(trainer.model_wrapped if trainer else objects["model"])
            is_resumed = self._driver.loaded is not None
            settings = args.to_dict()
            if args.auto_find_batch_size and state.train_batch_size:
                per_device = state.train_batch_size // max(1, args.n_gpu)
                settings["per_device_train_batch_size"] = per_device
            options = self._run_options(args, trainer)
            if register := self._driver.options.get("register"):
                collator = getattr(trainer, "data_collator", None)
                processor = objects.get("processing_class") or getattr(collator, "tokenizer", None)
                options["register"] = with_default_processor(register, processor)
            self._driver.begin(
                objects["model"],
                objects["optimizer"],
                params={key: settings[key] for key in _PARAMS},
                handles_sigterm=args.enable_jit_checkpoint,
                **options,
            )
        self._epochs_forgotten = 0
        if is_resumed and state.num_train_epochs == sys.maxsize:
            # The Trainer counts from 0 again. Its first pass ends the checkpoint's, if it skips.
            self._next_epoch = 0
            self._epochs_forgotten = self.run.epoch + (1 if args.ignore_data_skip else 0)
        self._wrap_loop(trainer)

    def on_epoch_begin(self, args: Arguments, state: State, control: Control, **_: object) -> None:
        """Where the loop could not be wrapped: tell the run of the epoch, by counting them."""
        if not self._loop_is_wrapped:
            self._begin_epoch(self._next_epoch, state, control)

    def on_log(self, args: Arguments, state: State, control: Control, **objects: Any) -> None:
        """Record what the Trainer logs: at its step, also after training."""
        if self._driver.run:
            self._driver.record(objects["logs"], state.global_step)
        else:
            self._driver.record_afterwards(outside_training(objects["logs"]), state.global_step)

    def on_predict(
        self, args: Arguments, state: State, control: Control, metrics: Any, **_: object
    ) -> None:
        """Record the metrics of a `predict` after training, which the Trainer does not log."""
        if not self._driver.run:
            self._driver.record_afterwards(outside_training(metrics or {}), state.global_step)

    def on_evaluate(self, args: Arguments, state: State, control: Control, **objects: Any) -> None:
        """Where the loop could not be wrapped: check once each monitored metric has come in."""
        if self._loop_is_wrapped or not self._driver.run:
            return
        metrics, watched = numeric(objects["metrics"]), self._driver.watched
        is_next_evaluation = bool(metrics.keys() & self._unchecked.keys())
        self._unchecked |= metrics
        with self._ending_on_error():
            if all(key in self._unchecked for key in watched):
                self._check({key: self._unchecked[key] for key in watched}, state, control)
                self._unchecked = {}
            elif is_next_evaluation:
                self._driver.check(self._unchecked)  # Raises, and lists the keys.

    def on_step_end(self, args: Arguments, state: State, control: Control, **_: object) -> None:
        """Put the run's state into the checkpoint that is about to be saved."""
        if control.should_save:
            self._store_state(state)

    on_epoch_end = on_step_end

    def on_train_end(self, args: Arguments, state: State, control: Control, **_: object) -> None:
        """Close the run. Its best weights replace those of `load_best_model_at_end`."""
        if self._driver.validation is not None:
            return  # `hyperparameter_search` is about to raise a prune, which ends the run.
        cut_short = state.global_step < state.max_steps and not self._stopped
        self._end(Terminated() if args.enable_jit_checkpoint and cut_short else None)

    def _run_options(self, args: Arguments, trainer: Trainer | None) -> dict[str, Any]:
        """The options of `track` that follow from the Trainer's settings."""
        given = self._driver.options
        options: dict[str, Any] = {}
        if self._logger and (run_id := self._logger.begin()):
            options["run_id"] = run_id
        if given.get("stop") or given.get("register") or given.get("average"):
            expected = "'epoch' or 'steps', so that there are checks"
            require(args.eval_strategy != "no", "eval_strategy", "no", expected)
        monitor = given.get("monitor", args.metric_for_best_model or "loss")
        options["monitor"] = f"eval_{monitor.removeprefix('eval_')}"
        if args.metric_for_best_model and "monitor" not in given and "mode" not in given:
            options["mode"] = "max" if args.greater_is_better else "min"
        if trainer and (decay := as_list(given.get("decay"))):
            options["decay"] = with_trainers_schedule(decay, trainer, self._undo)
        return options

    def _wrap_loop(self, trainer: Trainer | None) -> None:
        """Callbacks hear of no exception, and of an evaluation only data set by data set."""
        methods = loop_methods(trainer)
        self._loop_is_wrapped = methods is not None
        if trainer is None or methods is None:
            return
        wrappers: dict[str, Callable[..., object]] = {
            methods.epoch: partial(self._run_epoch, trainer),
            methods.evaluation: partial(self._run_evaluation, trainer),
            methods.ending: self._run_ending,
        }
        for name, wrapper in wrappers.items():
            original = getattr(trainer, name)
            self._undo.enter_context(overridden(trainer, name, partial(wrapper, original)))

    def _begin_epoch(self, epoch: int, state: State, control: Control) -> None:
        limit = None if state.num_train_epochs == sys.maxsize else state.num_train_epochs
        with self._ending_on_error():
            if self._driver.reach(self._epochs_forgotten + epoch, limit):
                self._stopped = control.should_training_stop = True
            self._store_state(state)
        self._next_epoch = epoch + 1

    def _run_epoch(
        self, trainer: Trainer, original: Callable[..., None], *args: object, **kwargs: Any
    ) -> None:
        self._begin_epoch(kwargs.get("epoch", self._next_epoch), trainer.state, trainer.control)
        if not self._stopped:  # The Trainer looks for a stop only after the epoch's first step.
            with self._ending_on_error():
                original(*args, **kwargs)

    def _run_evaluation(
        self,
        trainer: Trainer,
        original: Callable[..., Mapping[str, float]],
        *args: object,
        **kwargs: object,
    ) -> Mapping[str, float]:
        with self._ending_on_error(), self._driver.averaged():
            self._driver.begin_validation()
            metrics = original(*args, **kwargs)
            logged = self._driver.end_validation() or {}
            self._check(logged | numeric(metrics), trainer.state, trainer.control)
        return metrics

    def _run_ending(
        self, original: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        with self._ending_on_error():
            return original(*args, **kwargs)

    def _check(self, metrics: Mapping[str, object], state: State, control: Control) -> None:
        # After a resume, `eval_on_start` would count the checkpoint's own check a second time.
        if state.global_step == self._first_step:
            renamed = {f"evaluate/{key}": value for key, value in metrics.items()}
            self._driver.record(renamed, state.global_step)
        elif self._missing_monitor.is_excused(self._driver.watched[0], metrics):
            self._driver.record(metrics, state.global_step)
        elif self._driver.check(metrics):
            self._stopped = control.should_training_stop = True
        self._store_state(state)

    def _store_state(self, state: State) -> None:
        _checkpointed(state)[_STATE_KEY] = self._driver.state()

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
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


def _checkpointed(state: State) -> dict[str, Any]:
    """The callbacks' entries in a checkpoint. Transformers declares a list, but keeps a dict."""
    return cast("dict[str, Any]", state.stateful_callbacks)
