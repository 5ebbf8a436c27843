"""The Trainer's own MLflow callback, when its run is trackstop's too."""

from collections.abc import Callable, Mapping
from typing import Any

from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations.integration_utils import MLflowCallback

from trackstop.compat.transformers import take_over_ending
from trackstop.integrations import logger_runs
from trackstop.integrations.driver import Driver, numeric
from trackstop.run.mlflow_calls.routing import scripts_active_run
from trackstop.store.uris import resolve_uri


class SharedLogger:
    """Gives each key of the shared run one writer, and the run the right status.

    Left alone, the logger would add a second `eval_loss` and `epoch` at other steps, end a failed
    run as finished, and open another run for an `evaluate` after training.
    """

    def __init__(self, logger: MLflowCallback, driver: Driver) -> None:
        self._logger, self.driver = logger, driver
        self._must_end_run, self._is_shared = False, True
        self._original_on_log: Callable[..., None] = logger.on_log
        logger.on_log = self._on_log  # type: ignore[method-assign, assignment]

    @classmethod
    def find(cls, trainer: Trainer, driver: Driver) -> "SharedLogger | None":
        """Share the run of `report_to="mlflow"`, also between trainings. Only rank 0 has one."""
        if not trainer.is_world_process_zero():
            return None
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, MLflowCallback) and driver.may_share(resolve_uri()):
                existing = getattr(callback.on_log, "__self__", None)
                if isinstance(existing, cls) and existing.driver is driver:
                    return existing
                return cls(callback, driver)
        return None

    def begin(self) -> str | None:
        """Go back to a checkpoint's run, and return the id of the run to share, if any."""
        import mlflow  # Here and below, because training without the logger never needs it.

        active = scripts_active_run()
        if active is None:  # The logger opens one only for the first training.
            return None
        opened: str = active.info.run_id
        client, earlier = mlflow.MlflowClient(), self.driver.checkpoint_logger_run
        self._is_shared = self.driver.allows_experiment(client, opened)
        if not self._is_shared:
            return None
        self._must_end_run = take_over_ending(self._logger)
        if not (self._must_end_run and earlier and logger_runs.can_return(client, opened, earlier)):
            return opened
        mlflow.end_run()
        logger_runs.discard(client, opened, has_default_params=True)
        mlflow.start_run(earlier, nested=scripts_active_run() is not None)
        return earlier

    def end(self) -> None:
        """End the run if the logger had opened it."""
        import mlflow

        if self._must_end_run:
            self._must_end_run = False
            result = self.driver.last_result
            mlflow.end_run(logger_runs.status_of(result) if result else "FAILED")

    def _on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: Mapping[str, object],
        **objects: Any,
    ) -> None:
        """Leave the shared run to trackstop, during the training and after it."""
        if not self._is_shared:
            self._original_on_log(args, state, control, logs, **objects)
            return
        active, result = scripts_active_run(), self.driver.last_result
        is_afterwards = result and (active is None or active.info.run_id == result.run_id)
        if not (self.driver.run or is_afterwards):
            self._original_on_log(args, state, control, outside_training(logs), **objects)


def outside_training(logs: Mapping[str, object]) -> dict[str, object]:
    """The numbers of an evaluation that is no check, under other names than the checks have."""
    return {
        f"evaluate/{key}" if key.startswith("eval_") else key: value
        for key, value in numeric(logs).items()
    }
