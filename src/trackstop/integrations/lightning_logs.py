"""Lightning's logged metrics on their way to the run, with or without an MLFlowLogger."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, MLFlowLogger

from trackstop.integrations import logger_runs
from trackstop.integrations.driver import Driver, overridden
from trackstop.run.params import flatten
from trackstop.store import names
from trackstop.store.names import LONGEST_VALUE

_LONGEST_PARAM = LONGEST_VALUE["params"]


class Relay(Logger):
    """A logger, so that metrics reach the run as `log_every_n_steps` and `self.log` say."""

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

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """The run has them from its start."""


class SharedLogger:
    """An MLFlowLogger whose run is trackstop's too. Each key in it gets one writer.

    Left alone, the logger would add a second `val_loss` and `epoch` at other steps, and write
    params that differ from trackstop's by being cut short or unmasked, which MLflow refuses.
    """

    def __init__(self, logger: MLFlowLogger, driver: Driver, stage: str, undo: ExitStack) -> None:
        self._logger, self._driver, self._stage = logger, driver, stage
        self._client, self._own_log_metrics = logger.experiment, logger.log_metrics
        undo.enter_context(overridden(logger, "log_metrics", self._log_metrics))
        undo.enter_context(overridden(logger, "log_hyperparams", self._log_hyperparams))

    @classmethod
    def find(
        cls, trainer: Trainer, driver: Driver, stage: str, undo: ExitStack
    ) -> "SharedLogger | None":
        """Take up the trainer's MLFlowLogger until `undo` is closed. Only rank 0's has a run."""
        for logger in trainer.loggers if trainer.is_global_zero else ():
            if isinstance(logger, MLFlowLogger) and driver.may_share(logger._tracking_uri):
                return cls(logger, driver, stage, undo)
        return None

    def options(self) -> dict[str, Any]:
        """The options of `track` that name the logger's run."""
        return {"run_id": self._logger.run_id, "tracking_uri": self._logger._tracking_uri}

    def return_to(self, earlier: str | None) -> None:
        """Point the logger, which has opened a run before the checkpoint was read, at its run."""
        import mlflow

        logger, fresh = self._logger, str(self._logger.run_id)
        if logger_runs.can_return(self._client, fresh, earlier):
            if (active := mlflow.active_run()) is None or active.info.run_id != fresh:
                logger_runs.retire(self._client, fresh, own_params=False)
            logger._run_id, logger._initialized = earlier, False
        self._client.update_run(logger.run_id, status="RUNNING")

    def end_truthfully(self) -> None:
        """Have the logger, which knows only success and failure, end the run as it did end."""
        logger, own, once = self._logger, self._logger.finalize, ExitStack()
        status = logger_runs.status_of(self._driver.result)

        def finalize(_: str) -> None:
            with once:
                own(status)

        once.enter_context(overridden(logger, "finalize", finalize))

    def _log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self._driver.run:
            start = f"{self._logger._prefix}-" if self._logger._prefix else ""
            start *= self._driver.held is None  # Checks keep the names that the rules know.
            self._driver.record({start + k: v for k, v in metrics.items() if k != "epoch"}, step)
        else:
            start = "validate/" if self._stage == "validate" else ""
            self._own_log_metrics({start + k: v for k, v in metrics.items() if k != "epoch"}, step)

    def _log_hyperparams(self, params: Any) -> None:
        from mlflow.entities import Param

        run_id = str(self._logger.run_id)
        known = self._client.get_run(run_id).data.params
        flat = {names.mlflow_key(key): text for key, text in flatten("params", params).items()}
        new = [Param(key, text[:_LONGEST_PARAM]) for key, text in flat.items() if key not in known]
        self._client.log_batch(run_id, params=new)
