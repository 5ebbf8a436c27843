"""Lightning's logged metrics on their way to the run, with or without an MLFlowLogger."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import Logger, MLFlowLogger

from trackstop.compat.lightning import logging_step, metric_dispatcher, metric_prefix, switch_run
from trackstop.integrations import logger_runs
from trackstop.integrations.driver import Driver, overridden
from trackstop.run.mlflow_calls.routing import scripts_active_run
from trackstop.run.params import flatten
from trackstop.store import names
from trackstop.store.names import LONGEST_VALUE

_LONGEST_PARAM = LONGEST_VALUE["params"]


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """The live list, which Lightning sets but does not declare."""
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    return callbacks


def lend_logger(trainer: Trainer, driver: Driver, undo: ExitStack) -> None:
    """Give a trainer without loggers one, if a callback would refuse to run otherwise."""
    needs_one = any(isinstance(each, LearningRateMonitor) for each in callbacks_of(trainer))
    if needs_one and not trainer.loggers:
        _add_logger(trainer, driver, undo)


def listen_to_logs(trainer: Trainer, driver: Driver, undo: ExitStack) -> None:
    """Have metrics reach the run as `log_every_n_steps` and `self.log` say, until `undo` closes.

    It adds no logger, since scripts test `self.logger`, and use the `experiment` of each.
    """
    if any(isinstance(logger, RunLogger) for logger in trainer.loggers):
        return
    owner: Any = trainer.loggers[0] if trainer.loggers else metric_dispatcher(trainer)
    if owner is None:
        _add_logger(trainer, driver, undo)
        return
    original = owner.log_metrics

    def log_metrics(metrics: Mapping[str, Any], step: int | None = None) -> None:
        values, at = dict(metrics), step
        if at is None:
            at = int(values.pop("step", logging_step(trainer)))
        driver.record(values, at)
        original(metrics, step)

    undo.enter_context(overridden(owner, "log_metrics", log_metrics))


def _add_logger(trainer: Trainer, driver: Driver, undo: ExitStack) -> None:
    logger = RunLogger(driver, trainer)
    trainer.loggers.append(logger)
    undo.callback(trainer.loggers.remove, logger)


class RunLogger(Logger):
    """A logger that writes to the run."""

    name = version = ""

    def __init__(self, driver: Driver, trainer: Trainer) -> None:
        self._driver, self._root = driver, trainer.default_root_dir

    @property
    def save_dir(self) -> str:
        """What `trainer.log_dir` is without any logger."""
        return self._root

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Pass the metrics on."""
        self._driver.record(metrics, step)

    def log_hyperparams(self, *args: object, **kwargs: object) -> None:
        """The run has them from its start."""


class SharedLogger:
    """An MLFlowLogger whose run is trackstop's too. Each key in it gets one writer.

    Left alone, the logger would add a second `val_loss` and `epoch` at other steps, and write
    params that differ from trackstop's by being cut short or unmasked, which MLflow refuses.
    """

    def __init__(self, logger: MLFlowLogger, driver: Driver, stage: str, undo: ExitStack) -> None:
        self._logger, self._driver, self._stage = logger, driver, stage
        self._client = logger.experiment
        self._original_log_metrics = logger.log_metrics
        undo.enter_context(overridden(logger, "log_metrics", self._log_metrics))
        undo.enter_context(overridden(logger, "log_hyperparams", self._log_hyperparams))

    @classmethod
    def find(
        cls, trainer: Trainer, driver: Driver, stage: str, undo: ExitStack
    ) -> "SharedLogger | None":
        """Share the run of the trainer's MLFlowLogger until `undo` is closed. Rank 0 has it."""
        if not trainer.is_global_zero:
            return None
        for logger in trainer.loggers:
            if (
                isinstance(logger, MLFlowLogger)
                and driver.may_share(logger.experiment.tracking_uri)
                and driver.allows_experiment(logger.experiment, str(logger.run_id))
            ):
                return cls(logger, driver, stage, undo)
        return None

    def options(self) -> dict[str, object]:
        """The options of `track` that name the logger's run."""
        return {"run_id": self._logger.run_id, "tracking_uri": self._client.tracking_uri}

    def return_to(self, earlier: str | None) -> None:
        """Point the logger, which has opened a run before the checkpoint was read, at its run."""
        opened = str(self._logger.run_id)
        can_return = earlier and logger_runs.can_return(self._client, opened, earlier)
        if earlier and can_return and switch_run(self._logger, earlier):
            active = scripts_active_run()
            if active is None or active.info.run_id != opened:
                logger_runs.discard(self._client, opened, has_default_params=False)
        self._client.update_run(self._logger.run_id, status="RUNNING")

    def correct_final_status(self) -> None:
        """Have the logger, which knows only success and failure, end the run as it did end."""
        status = logger_runs.status_of(self._driver.result)
        original_finalize = self._logger.finalize
        undo = ExitStack()

        def finalize(_: str) -> None:
            undo.close()
            original_finalize(status)

        undo.enter_context(overridden(self._logger, "finalize", finalize))

    def _log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self._driver.run is None:
            prefix = "validate/" if self._stage == "validate" else ""
            self._original_log_metrics(_prefixed(prefix, metrics), step)
        elif self._driver.validation is None:
            self._driver.record(_prefixed(metric_prefix(self._logger), metrics), step)
        else:  # Checks keep the names that the rules know.
            self._driver.record(metrics, step)

    def _log_hyperparams(self, params: object) -> None:
        from mlflow.entities import Param

        run_id = str(self._logger.run_id)
        known = self._client.get_run(run_id).data.params
        flat = {names.mlflow_key(key): text for key, text in flatten("params", params).items()}
        new = [Param(key, text[:_LONGEST_PARAM]) for key, text in flat.items() if key not in known]
        self._client.log_batch(run_id, params=new)


def _prefixed(prefix: str, metrics: Mapping[str, float]) -> dict[str, float]:
    """Without `epoch`, which the run writes at each check."""
    return {prefix + key: value for key, value in metrics.items() if key != "epoch"}
