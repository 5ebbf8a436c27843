"""A Lightning callback that tracks `Trainer.fit`."""

from contextlib import ExitStack, nullcontext
from typing import Any, SupportsFloat, Unpack

from torch import Tensor, nn

from trackstop.compat.lightning import logged_hyperparameters
from trackstop.errors import require
from trackstop.events import Result
from trackstop.integrations.driver import Driver, overridden
from trackstop.integrations.extras import needs
from trackstop.integrations.missing_monitor import MissingMonitor
from trackstop.integrations.options import CallbackOptions
from trackstop.model.shards import require_unflattened
from trackstop.run.best_model import BestModel
from trackstop.run.run import Run
from trackstop.run.signals import Terminated

with needs("lightning"):
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.callbacks import EarlyStopping
    from lightning.pytorch.utilities.exceptions import SIGTERMException

    from trackstop.integrations.lightning_inputs import InputProbe, servable
    from trackstop.integrations.lightning_logs import (
        SharedLogger,
        callbacks_of,
        lend_logger,
        listen_to_logs,
    )
    from trackstop.integrations.lightning_swa import holds_swa_average, keeping_weights, warn_of_swa


class TrackstopCallback(EarlyStopping):
    """Track a Lightning Trainer: each `fit` is a run, and each of its validations a check.

    Afterwards the module holds the best weights, and `result` says what happened.

    Args:
        resume: False starts a new run even if `ckpt_path` holds one.
        **options: The keyword options of `trackstop.track`, whose help describes each, except
            `state`. `monitor` is a name given to `self.log`. The saved hyperparameters of the
            module and the data module join `params`.

    Raises:
        ValueError: An option is wrong.

    Example:
        >>> import trackstop as ts
        >>> callback = TrackstopCallback(stop=ts.EarlyStopping(7), register="digits")
        >>> Trainer(callbacks=[callback]).fit(module, train_loader, val_loader)  # doctest: +SKIP
        >>> callback.result.model_uri  # doctest: +SKIP
        'models:/digits/1'
    """

    # The base class only sets the order of calls: at the end of an epoch, Lightning calls stoppers
    # after the module's hook has logged, and before checkpoints are saved.

    stopped_epoch = 0  # MLflow's autolog reads it from every stopper.

    def __init__(self, *, resume: bool = True, **options: Unpack[CallbackOptions]) -> None:
        self._driver = Driver({"monitor": "val_loss", **options}, resume)
        self.monitor = self._driver.options["monitor"]
        self._missing_monitor = MissingMonitor(options)
        self._holds_swa_average = self._in_training_step = False
        self._undo = ExitStack()
        self._validation = ExitStack()  # Open while the module holds its average.
        self._logger: SharedLogger | None = None
        self._probe: InputProbe | None = None
        # Lightning never drops a metric, so a new value is known by being another tensor.
        self._old_monitor: Tensor | None = None
        # The metrics of a validation that has not been checked, because it lacked the monitor.
        self._unchecked: dict[str, SupportsFloat] | None = None

    @property
    def run(self) -> Run:
        """The run in progress or of the latest `fit`, to log figures and the like to."""
        return self._driver.latest_run

    @property
    def result(self) -> Result:
        """What happened in the latest `fit`, also if it raised."""
        return self._driver.result

    @property
    def state_key(self) -> str:
        """The callback's entry in a checkpoint."""
        return "trackstop"

    def state_dict(self) -> dict[str, Any]:
        """The run's identity and counters, and with `average=` the average of the weights."""
        average = self._driver.average()
        return self._driver.state() | ({"average": average} if average else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Have this `fit` go on with the checkpoint's run."""
        if self._driver.run:  # Lightning's tuners put back a checkpoint of the run itself.
            self._driver.return_to_average(state_dict.get("average"))
        else:
            self._driver.load(state_dict)
        if self._logger and self._driver.loaded:
            self._logger.return_to(self._driver.checkpoint_logger_run)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Forget the previous fit, and share the run of an MLFlowLogger."""
        expected = "a Trainer of `lightning`, and import from it instead of `pytorch_lightning`"
        require(isinstance(trainer, Trainer), "trainer", type(trainer), expected)
        self._release()  # A tuner leaves a fit without its closing hooks.
        if stage == "fit":
            self._driver.load(None)
        self._logger = SharedLogger.find(trainer, self._driver, stage, self._undo)
        if stage == "fit":
            self._holds_swa_average = False
            lend_logger(trainer, self._driver, self._undo)
            self._follow_other_stoppers(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Open the run, now that the optimizers and any checkpoint are loaded."""
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        if self._driver.options.get("average") and not trainer.enable_validation:
            raise ValueError(
                "average= keeps the average that validation has scored, and this fit has no "
                "validation. Give it a validation_step and a validation loader."
            )
        require_unflattened(trainer.model or pl_module)
        warn_of_swa(trainer)
        options: dict[str, Any] = self._logger.options() if self._logger else {}
        model: nn.Module = pl_module
        if register := self._driver.options.get("register"):
            model, options["register"] = servable(pl_module, register)
        params = _hyperparameters(trainer)
        self._driver.begin(
            model, trainer.optimizers, params=params, handles_sigterm=True, **options
        )
        if register and model is pl_module and options["register"].example is None:
            self._probe = InputProbe(pl_module, wrapped=trainer.model is not pl_module)
            self._undo.callback(self._probe.close)
        if self._driver.options.get("average"):
            self._save_average_in_checkpoints(trainer)
        if not self._logger:
            listen_to_logs(trainer, self._driver, self._undo)
        self.on_train_epoch_start(trainer, pl_module)  # A resume within an epoch skips it.

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Tell the run of the epoch."""
        limit = None if trainer.max_epochs == -1 else trainer.max_epochs
        if self._driver.reach(trainer.current_epoch, limit):
            trainer.should_stop = True

    def on_train_batch_start(self, *_: object, **__: object) -> None:
        """Until the step ends, a backward pass may still need the weights as they are."""
        self._in_training_step = True

    def on_train_batch_end(self, *_: object, **__: object) -> None:
        """After the first step, show the packager the module's inputs."""
        self._in_training_step = False
        if probe := self._probe:
            self._probe = None
            if (inputs := probe.inputs()) and (best_model := self._best_model()):
                best_model.suggest_inputs(*inputs)

    def on_validation_batch_end(self, *_: object, **__: object) -> None:
        """The module holds the weights that are being scored, whichever callback put them in."""
        if best_model := self._best_model():
            best_model.note_validation()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Remember the monitor's value from before this validation, and put in the average."""
        self._in_training_step = False  # A step that the module skips has no end.
        self._old_monitor = trainer.callback_metrics.get(self.monitor)
        self._validation.enter_context(self._driver.averaged())

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """What is logged from here on belongs to the check."""
        if self._driver.run:
            self._driver.begin_validation()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check, unless the monitor is only logged at the end of the epoch."""
        if trainer.state.fn == "validate":
            self._record_afterwards(trainer, "validate/")
        self._unchecked = self._driver.end_validation()
        with self._validation:
            if self._unchecked is not None:
                self._check_if_new(trainer)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Add the metrics of a `test` after `fit` to its run."""
        self._record_afterwards(trainer, "")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check if validation did not log the monitor, or if there is no validation."""
        if self._driver.run and (self._unchecked is not None or not trainer.enable_validation):
            if self._missing_monitor.is_excused(self.monitor, trainer.callback_metrics):
                self._driver.record(self._unchecked or {}, trainer.global_step)
            elif self.monitor not in trainer.callback_metrics:
                self._driver.check(trainer.callback_metrics)  # Raises, and lists the keys.
            self._check_if_new(trainer)
        self._unchecked = None

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Close the run, after Lightning's last checkpoint has saved the last weights."""
        if self._driver.loaded:  # The checkpoint had no epochs left.
            self.on_train_start(trainer, pl_module)
        self._holds_swa_average = self._driver.run is not None and holds_swa_average(trainer)
        with keeping_weights(trainer) if self._holds_swa_average else nullcontext():
            self._end(None)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        """Close the run as failed or interrupted."""
        self._end(Terminated() if isinstance(exception, SIGTERMException) else exception)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Leave the trainer as it was."""
        self._release()

    def _follow_other_stoppers(self, trainer: Trainer) -> None:
        """`trainer.early_stopping_callback` is the first stopper, and must stay the user's."""
        others = [each for each in callbacks_of(trainer) if each is not self]
        places = [at for at, each in enumerate(others) if isinstance(each, EarlyStopping)]
        if places and trainer.early_stopping_callback is self:
            others.insert(places[0] + 1, self)
            trainer.callbacks = others  # type: ignore[attr-defined]  # The old list is in use.

    def _save_average_in_checkpoints(self, trainer: Trainer) -> None:
        """A checkpoint is ranked by the average's score, so it must load as the average."""
        save_checkpoint = trainer.save_checkpoint

        def save_average(*args: Any, **kwargs: Any) -> None:
            with nullcontext() if self._in_training_step else self._driver.averaged():
                save_checkpoint(*args, **kwargs)

        self._undo.enter_context(overridden(trainer, "save_checkpoint", save_average))

    def _check_if_new(self, trainer: Trainer) -> None:
        """Make a check if the monitor has been logged again."""
        logged = trainer.callback_metrics
        if logged.get(self.monitor) is self._old_monitor:
            return
        watched = {key: logged[key] for key in self._driver.watched if key in logged}
        metrics = {**(self._unchecked or {}), **watched}
        self._old_monitor, self._unchecked = logged.get(self.monitor), None
        if self._driver.check(metrics):
            trainer.should_stop = True

    def _record_afterwards(self, trainer: Trainer, prefix: str) -> None:
        if self._holds_swa_average:  # They do not describe the run's best.
            prefix = f"swa/{prefix}"
        if not self._logger:  # It writes them to the run itself.
            metrics = {prefix + key: value for key, value in trainer.callback_metrics.items()}
            self._driver.record_afterwards(metrics, trainer.global_step)

    def _best_model(self) -> BestModel | None:
        run = self._driver.run
        return run._inside("check").loop.best_model if run else None  # noqa: SLF001

    def _end(self, error: BaseException | None) -> None:
        logger = self._logger if self._driver.run else None
        self._release()
        try:
            self._driver.end(error)
        finally:
            if logger:
                logger.correct_final_status()

    def _release(self) -> None:
        self._validation.close()
        self._undo.close()
        self._logger = self._probe = self._old_monitor = self._unchecked = None


def _hyperparameters(trainer: Trainer) -> dict[str, object]:
    """Those that Lightning would hand its loggers."""
    params: dict[str, object] = {}
    if trainer.enable_autolog_hparams:
        for owner in (getattr(trainer, "datamodule", None), trainer.lightning_module):
            if owner is not None:
                params |= logged_hyperparameters(owner)
    return params
