"""A Lightning callback that tracks `Trainer.fit`."""

from contextlib import ExitStack
from typing import Any

from trackstop.errors import require
from trackstop.events import Result
from trackstop.integrations.driver import Driver
from trackstop.integrations.extras import needs
from trackstop.run.signals import Terminated

with needs("lightning"):
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.callbacks import EarlyStopping, WeightAveraging
    from lightning.pytorch.utilities.exceptions import SIGTERMException

    from trackstop.integrations.lightning_inputs import Rehearsal, servable
    from trackstop.integrations.lightning_logs import Relay, SharedLogger


class TrackstopCallback(EarlyStopping):
    """Makes each `fit` a run, and each of its validations a check.

    It derives from Lightning's stopper only for its turn: at the end of an epoch, stoppers run
    after the module's hook has logged and before checkpoints are saved.

    Args:
        resume: False starts a new run even if `ckpt_path` holds one.
        **options: Those of `track`, except `state`. The module's hyperparameters join `params`.

    Raises:
        ValueError: An option is wrong.
    """

    stopped_epoch = 0  # MLflow's autolog reads it from every stopper.

    def __init__(self, *, resume: bool = True, **options: Any) -> None:
        self._driver = Driver({"monitor": "val_loss", **options}, resume)
        self.monitor = self._driver.options["monitor"]
        self._undo = ExitStack()
        self._logger: SharedLogger | None = None
        self._rehearsal: Rehearsal | None = None
        self._stale: Any = None  # The monitor's tensor that has had its turn.
        self._waiting: dict[str, Any] | None = None  # A validation that lacked the monitor.

    @property
    def result(self) -> Result:
        """What happened in the latest `fit`, also if it raised."""
        return self._driver.result

    @property
    def state_key(self) -> str:
        """The callback's entry in a checkpoint."""
        return "trackstop"

    def state_dict(self) -> dict[str, Any]:
        """The run's identity and counters, without weights."""
        return self._driver.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Have this `fit` go on with the checkpoint's run."""
        if not self._driver.run:  # Lightning's tuners put back a checkpoint of the run itself.
            self._driver.load(state_dict)
        if self._logger and self._driver.loaded:
            self._logger.return_to(state_dict["host"])

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Forget the previous fit, and take up an MLFlowLogger."""
        expected = "a Trainer of `lightning`, and import from it instead of `pytorch_lightning`"
        require(isinstance(trainer, Trainer), "trainer", type(trainer), expected)
        self._release()  # A tuner leaves a fit without its closing hooks.
        if stage == "fit":
            self._driver.load(None)
        self._logger = SharedLogger.find(trainer, self._driver, stage, self._undo)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Open the run, now that the optimizers and any checkpoint are loaded."""
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        options = self._logger.options() if self._logger else {}
        model: Any = pl_module
        if register := self._driver.options.get("register"):
            model, options["register"] = servable(pl_module, register)
        params = _hyperparameters(trainer)
        self._driver.begin(
            model, trainer.optimizers, params=params, handles_sigterm=True, **options
        )
        if register and model is pl_module and options["register"].example is None:
            self._rehearsal = Rehearsal(pl_module, wrapped=trainer.model is not pl_module)
            self._undo.callback(self._rehearsal.close)
        if not self._logger:
            trainer.loggers.append(relay := Relay(self._driver, trainer))
            self._undo.callback(trainer.loggers.remove, relay)
        self.on_train_epoch_start(trainer, pl_module)  # A resume within an epoch skips it.

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Tell the run of the epoch."""
        limit = None if trainer.max_epochs == -1 else trainer.max_epochs
        trainer.should_stop |= self._driver.reach(trainer.current_epoch, limit)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        """After the first step, show the packager the module's inputs."""
        if rehearsal := self._rehearsal:
            self._rehearsal = None
            rehearsal.perform()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Note the monitor's value from before, since Lightning never drops a metric."""
        self._stale = trainer.callback_metrics.get(self.monitor)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """What is logged from here on belongs to the check."""
        if self._driver.run:
            self._driver.held = {}

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check, unless the monitor is only logged at the end of the epoch."""
        self._waiting, self._driver.held = self._driver.held, None
        if self._waiting is not None:
            self._check_if_fresh(trainer, pl_module, validated=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check if validation did not log the monitor, or if there is no validation."""
        if self._driver.run and (self._waiting is not None or not trainer.enable_validation):
            if self.monitor not in trainer.callback_metrics:
                self._driver.check(trainer.callback_metrics)  # Raises, and lists the keys.
            self._check_if_fresh(trainer, pl_module, validated=False)
        self._waiting = None

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Close the run, after Lightning's last checkpoint has saved the last weights."""
        if self._driver.loaded:  # The checkpoint had no epochs left.
            self.on_train_start(trainer, pl_module)
        self._end(None)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        """Close the run as failed or interrupted."""
        self._end(Terminated() if isinstance(exception, SIGTERMException) else exception)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Leave the trainer as it was."""
        self._release()

    def _check_if_fresh(self, trainer: Trainer, module: LightningModule, validated: bool) -> None:
        logged = trainer.callback_metrics
        if (value := logged.get(self.monitor)) is self._stale:
            return
        watched = {key: logged[key] for key in self._driver.watched if key in logged}
        metrics, self._stale, self._waiting = (self._waiting or {}) | watched, value, None
        with ExitStack() as averaged:
            # Validation has scored the averaged weights, so those are the ones to keep.
            for each in trainer.callbacks if validated else ():  # type: ignore[attr-defined]
                if isinstance(each, WeightAveraging):
                    each.on_validation_epoch_start(trainer, module)
                    averaged.callback(each.on_validation_epoch_end, trainer, module)
            trainer.should_stop |= self._driver.check(metrics)

    def _end(self, error: BaseException | None) -> None:
        logger = self._driver.run and self._logger
        self._release()
        try:
            self._driver.end(error)
        finally:
            if logger:
                logger.end_truthfully()

    def _release(self) -> None:
        self._undo.close()
        self._logger = self._rehearsal = self._stale = self._waiting = None


def _hyperparameters(trainer: Trainer) -> dict[str, Any]:
    """Those that Lightning would hand its loggers."""
    owners = [getattr(trainer, "datamodule", None), trainer.lightning_module]
    return {
        key: value
        for owner in owners
        if trainer.enable_autolog_hparams and owner is not None and owner._log_hyperparams
        for key, value in owner.hparams_initial.items()
        if key != "_class_path"
    }
