"""Datasets as the inputs of a run."""

import hashlib

from mlflow.entities import Dataset, DatasetInput, InputTag
from mlflow.exceptions import MlflowException

from trackstop.journal import records
from trackstop.shipper.worker.remote_run import RemoteRun
from trackstop.store import failures


def of_label(label: str) -> records.Dataset:
    """The validation data, of which `dataset=` gives nothing but a name."""
    digest = hashlib.sha256(label.encode()).hexdigest()[:8]
    tags = {"mlflow.data.context": "validation"}
    return records.Dataset(label, digest, "code", '{"tags": {}}', tags=tags)


def send(run: RemoteRun, record: records.Dataset) -> None:
    """Add the input. MLflow takes no notice of one that the run has already."""
    dataset = Dataset(
        record.name, record.digest, record.source_type, record.source, record.schema, record.profile
    )
    tags = [InputTag(key, value) for key, value in record.tags.items()]
    try:
        run.client.log_inputs(run.run_id, [DatasetInput(dataset, tags)])
    except MlflowException as error:
        if not failures.is_refusal(error):
            raise
        run.require_writable()
        why = failures.brief(error, run.context.uri)
        run.context.notify(f"MLflow refused the dataset {record.name!r} as an input ({why}).")
