"""Getting a run's best weights back from MLflow.

As a script, ``python -m trackstop.checkpoints.download <answer file>``, it does so for a process
that must not import MLflow. It reads the source and the store as JSON from standard input.
"""

import json
import os
import posixpath
import re
import sys
from pathlib import Path

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from trackstop.checkpoints.files import Checkpoint
from trackstop.errors import TrackstopError
from trackstop.store import names
from trackstop.store.connection import connect
from trackstop.store.failures import brief
from trackstop.store.uris import redact


def download_weights(
    source: str, folder: Path, tracking_uri: str | os.PathLike[str] | None
) -> Checkpoint:
    """Download the best weights behind a run id, a ``runs:/`` URI or a ``models:/`` URI."""
    if not re.match(r"(runs|models):/|\w+$", source):
        raise TrackstopError(f"{source!r} is no file, run id or models:/ URI: pass one of these.")
    client = connect(tracking_uri)
    try:
        run_id, tags = _resolve(client, source)
        checkpoint = download_from_run(client, run_id, folder)
    except MlflowException as error:
        raise TrackstopError(
            f"Cannot load {source} from {redact(client.tracking_uri)}: "
            f"{brief(error, client.tracking_uri)}. Check the name and the store."
        ) from None
    stored = repr(checkpoint.best().value)
    if tags.get(names.BEST_VALUE, stored) != stored:
        raise TrackstopError(
            f"The run of {source} was trained on and now holds other weights. Load those by the "
            f"run id {run_id}, or load this version with mlflow.pyfunc.load_model."
        )
    return checkpoint


def download_from_run(client: MlflowClient, run_id: str, folder: Path) -> Checkpoint:
    """Download a run's best weights to a new folder inside `folder`."""
    place = posixpath.dirname(names.CHECKPOINT)
    checkpoint = Checkpoint("best", 0, folder / place)
    if client.list_artifacts(run_id, place):
        client.download_artifacts(run_id, place, str(folder))
    if not checkpoint.files():
        raise TrackstopError(
            f"The run {run_id} has no best weights in MLflow: it has not ended, has not been "
            "delivered (run `trackstop sync`), had no finite check, or is not trackstop's."
        )
    return checkpoint


def _resolve(client: MlflowClient, source: str) -> tuple[str, dict[str, str]]:
    """The run behind a source, and the tags of the model that it names."""
    scheme, _, path = source.rpartition(":/")
    if scheme != "models":
        return path.partition("/")[0], {}
    name, slash, number = path.partition("/")
    if slash and number == "latest":
        latest = client.get_registered_model(name).latest_versions or []
        number = str(max((int(each.version) for each in latest), default=1))
    if slash:
        version = client.get_model_version(name, number)
    elif "@" in path:
        version = client.get_model_version_by_alias(*path.rsplit("@", 1))
    else:
        model = client.get_logged_model(path)
        return model.source_run_id or "", model.tags
    return version.run_id or "", version.tags


def _main(answer: Path) -> None:
    request = json.load(sys.stdin)
    source, uri = request["source"], request["uri"]
    try:
        checkpoint = download_weights(source, answer.parent, uri)
        client = connect(uri)
        run = client.get_run(_resolve(client, source)[0])
    except TrackstopError as error:
        answer.write_text(json.dumps({"error": str(error)}), encoding="utf-8")
        return
    facts = {
        "path": str(checkpoint.path),
        "run_id": run.info.run_id,
        "experiment_id": run.info.experiment_id,
        "ended": run.info.end_time,
        "tags": run.data.tags,
    }
    answer.write_text(json.dumps(facts), encoding="utf-8")


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
