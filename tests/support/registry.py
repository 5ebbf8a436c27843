"""Runs and model versions as the shipper stores them, made without training."""

from dataclasses import dataclass

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from trackstop.store import names


@dataclass
class Shelf:
    """An experiment and a registered model, both called `name`."""

    client: MlflowClient
    name: str

    def __post_init__(self):
        self.experiment_id = self.client.create_experiment(self.name)
        self.client.create_registered_model(self.name)

    def add(
        self,
        *values,
        name=None,
        monitor="val_loss",
        mode="min",
        dataset=None,
        reason="patience",
        status="FINISHED",
        params=None,
        register=True,
    ):
        """Store a run with this curve, and return its id. With no reason it is unfinished."""
        client, best = self.client, (min if mode == "min" else max)(values, default=None)
        tags = {names.MONITOR: monitor, names.MODE: mode}
        if dataset:
            tags[names.DATASET] = dataset
        if reason:
            tags[names.STOP_REASON] = reason
        if reason and values:
            tags |= {names.BEST_VALUE: repr(best), names.BEST_EPOCH: str(values.index(best))}
        run_id = client.create_run(self.experiment_id, tags=tags, run_name=name).info.run_id
        metrics = [Metric(names.mlflow_key(monitor), v, 0, i) for i, v in enumerate(values)]
        if values:
            metrics.append(Metric(names.best_key(monitor), best, 0, len(values) - 1))
            metrics.append(Metric("best_epoch", values.index(best), 0, len(values) - 1))
        params = {"monitor": monitor, "mode": mode, **(params or {})}
        client.log_batch(run_id, metrics, [Param(k, str(v)) for k, v in params.items()])
        if register and reason and values:
            version = client.create_model_version(self.name, f"runs:/{run_id}/m", run_id, tags)
            client.set_tag(run_id, names.MODEL_NAME, self.name)
            client.set_tag(run_id, names.MODEL_VERSION, version.version)
        if reason or status != "FINISHED":
            client.update_run(run_id, status)
        return run_id

    def holder(self, alias="champion"):
        version = self.client.get_registered_model(self.name).aliases.get(alias)
        return version and int(version)
