"""Runs and model versions as the shipper stores them, made without training."""

import json
from dataclasses import dataclass

import numpy as np
import yaml
from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from trackstop.store import names


@dataclass
class Shelf:
    """An experiment and a registered model, both called `name`, and made if they are new."""

    client: MlflowClient
    name: str

    def __post_init__(self):
        if existing := self.client.get_experiment_by_name(self.name):
            self.experiment_id = existing.experiment_id
            return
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
        fingerprint=None,
        metrics=None,
        stride=None,
        source=None,
    ):
        """Store a run with this curve, and return its id. With no reason it is unfinished.

        `metrics` are further ones, `stride` the steps between checks if the run counts steps, and
        `source` the model's files.
        """
        client, best = self.client, (min if mode == "min" else max)(values, default=None)
        tags = {names.MONITOR: monitor, names.MODE: mode}
        if dataset:
            tags[names.DATASET] = dataset
        if reason:
            tags[names.STOP_REASON] = reason
        if reason and values:
            tags |= {names.BEST_VALUE: repr(best), names.BEST_EPOCH: str(values.index(best))}
        if fingerprint:
            tags[names.FINGERPRINT] = fingerprint
        steps = [(i + 1) * stride if stride else i for i in range(len(values))]
        if stride and reason:
            tags[names.BEST_STEP] = str(steps[values.index(best)])
        run_id = client.create_run(self.experiment_id, tags=tags, run_name=name).info.run_id
        points = [Metric(names.mlflow_key(monitor), v, 0, steps[i]) for i, v in enumerate(values)]
        if values:
            last = {f"best_{monitor}": best, "best_epoch": values.index(best), **(metrics or {})}
            last |= {"best_step": steps[values.index(best)]} if stride else {}
            points += [Metric(names.mlflow_key(k), v, 0, steps[-1]) for k, v in last.items()]
        params = {"monitor": monitor, "mode": mode, **(params or {})}
        client.log_batch(run_id, points, [Param(k, str(v)) for k, v in params.items()])
        if register and reason and values:
            source = source or f"runs:/{run_id}/m"
            version = client.create_model_version(self.name, source, run_id, tags)
            client.set_tag(run_id, names.MODEL_NAME, self.name)
            client.set_tag(run_id, names.MODEL_VERSION, version.version)
        if reason or status != "FINISHED":
            client.update_run(run_id, status)
        return run_id

    def holder(self, alias="champion"):
        version = self.client.get_registered_model(self.name).aliases.get(alias)
        return version and int(version)


_LOADER = """
import numpy as np

class Model:
    def predict(self, data, params=None):
        return np.array({output})

def _load_pyfunc(path):
    return Model()
"""


def model_files(folder, output=(0.0,), signature=None):
    """Write a pyfunc model that always predicts `output`, and return its URI.

    Every such model has its own code under the same module name.
    """
    (folder / "code").mkdir(parents=True)
    values = json.dumps(np.asarray(output, float).tolist()).replace("NaN", "np.nan")
    (folder / "code" / "shelf_model.py").write_text(_LOADER.format(output=values))
    fields = {"flavors": {"python_function": {"loader_module": "shelf_model", "code": "code"}}}
    fields |= {"signature": signature.to_dict()} if signature else {}
    (folder / "MLmodel").write_text(yaml.safe_dump(fields))
    return folder.as_uri()
