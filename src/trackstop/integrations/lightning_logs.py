"""Lightning's logged metrics on their way to the run, with or without an MLFlowLogger."""

from collections.abc import Mapping
from contextlib import ExitStack

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, MLFlowLogger

from trackstop.compat.lightning import metric_prefix, switch_run
from trackstop.integrations import logger_runs
from trackstop.integrations.driver import Driver, overridden
from trackstop.run.mlflow_calls.routing import scripts_active_run
from trackstop.run.params import flatten
from trackstop.store import names
from trackstop.store.names import LONGEST_VALUE

_LONGEST_PARAM = LONGEST_VALUE["params"]


class RunLogger(Logger):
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
