"""The Trainer's own MLflow callback, when its run is trackstop's too."""

import time
from collections.abc import Mapping
from typing import Any

from transformers import Trainer
from transformers.integrations.integration_utils import MLflowCallback

from trackstop.integrations import logger_runs
from trackstop.integrations.driver import Driver, numeric
from trackstop.store import names
from trackstop.store.uris import resolve_uri


class SharedLogger:
    """Gives each key of the shared run one writer, and the run a truthful status.

    Left alone, the logger would add a second `eval_loss` and `epoch` at other steps, end a failed
    run as finished, and open another run for an `evaluate` after training.
    """

    def __init__(self, logger: Any, driver: Driver) -> None:
        self._logger, self._driver = logger, driver
        self._ours_to_end = False
        self._own_on_log, logger.on_log = logger.on_log, self._on_log

    @classmethod
    def find(cls, trainer: Trainer, driver: Driver) -> "SharedLogger | None":
        """Take up the logger of `report_to="mlflow"`, for good. Only rank 0's has a run."""
        for each in trainer.callback_handler.callbacks if trainer.is_world_process_zero() else ():
            if isinstance(each, MLflowCallback) and driver.may_share(resolve_uri()):
                earlier = getattr(each.on_log, "__self__", None)
                known = isinstance(earlier, cls) and earlier._driver is driver
                return earlier if known else cls(each, driver)
        return None

    def begin(self) -> dict[str, Any]:
        """Go back to a checkpoint's run, and return the options of `track` that name the run."""
        import mlflow  # Here and below, because training without the logger never needs it.

        if (active := mlflow.active_run()) is None:  # The logger opens one for the first training.
            return {}
        run_id, client = active.info.run_id, mlflow.MlflowClient()
        self._ours_to_end, self._logger._auto_end_run = self._logger._auto_end_run, False
        earlier = self._driver.loaded["host"] if self._driver.loaded else None
        if self._ours_to_end and logger_runs.can_return(client, run_id, earlier):
            mlflow.end_run()
            logger_runs.retire(client, run_id, own_params=True)
            run_id = mlflow.start_run(earlier, nested=self._logger._nested_run).info.run_id
        return {"run_id": run_id}

    def end(self) -> None:
        """End the run if the logger had opened it."""
        import mlflow

        if self._ours_to_end:
            self._ours_to_end = False
            result = self._driver.outcome
            mlflow.end_run(logger_runs.status_of(result) if result else "FAILED")

    def _on_log(
        self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **kwargs: Any
    ) -> None:
        import mlflow
        from mlflow.entities import Metric

        if self._driver.run:
            return
        apart = {"evaluate/" * k.startswith("eval_") + k: v for k, v in numeric(logs).items()}
        result = self._driver.outcome
        if result and result.run_id and mlflow.active_run() is None:
            now, step = int(time.time() * 1000), state.global_step
            points = [Metric(names.mlflow_key(k), float(v), now, step) for k, v in apart.items()]
            mlflow.MlflowClient().log_batch(result.run_id, points)
        else:
            self._own_on_log(args, state, control, apart, **kwargs)
