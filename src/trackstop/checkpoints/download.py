"""Getting a run's weights back from MLflow.

As a script, ``python -m trackstop.checkpoints.download <answer file>``, it does so for a process
that must not import MLflow. It reads the source and the store as JSON from standard input.
"""

import json
import os
import posixpath
import re
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.exceptions import MlflowException

from trackstop.checkpoints import in_model
from trackstop.checkpoints.files import Checkpoint, frozen_file
from trackstop.checkpoints.integrity import DamagedFileError, is_sound
from trackstop.checkpoints.saved_copy import read_saved_copy
from trackstop.checkpoints.which import Which, absence, kind_of, place_of
from trackstop.compat.mlflow import artifact_address
from trackstop.errors import TrackstopError
from trackstop.store import names
from trackstop.store.connection import connect
from trackstop.store.failures import brief
from trackstop.store.holders import current_claim
from trackstop.store.registries import versions_of
from trackstop.store.uris import redact


def download_weights(
    source: str, folder: Path, tracking_uri: str | os.PathLike[str] | None, which: Which = "best"
) -> Checkpoint:
    """Download the weights behind a run id, a ``runs:/`` URI or a ``models:/`` URI."""
    if not re.match(r"(runs|models):/|\w+$", source):
        raise TrackstopError(f"{source!r} is no file, run id or models:/ URI: pass one of these.")
    if which == "best" and source.startswith("runs:/") and f"/{place_of('last')}/" in source:
        which = "last"  # It is a result's `last_checkpoint`.
    client = connect(tracking_uri)
    try:
        run_id, tags = _resolve(client, source)
        checkpoint = download_from_run(
            client, run_id, Checkpoint.at(folder, kind_of(which), 0), which
        )
    except MlflowException as error:
        raise TrackstopError(
            f"Cannot load {source} from {redact(client.tracking_uri)}: "
            f"{brief(error, client.tracking_uri)}. Check the name and the store."
        ) from None
    if which == "best" and tags.get(names.BEST_VALUE) not in (None, repr(checkpoint.best().value)):
        raise TrackstopError(
            f"The run of {source} was trained on and now holds other weights. Load those by the "
            f"run id {run_id}, or load this version with mlflow.pyfunc.load_model."
        )
    return checkpoint


def download_from_run(
    client: MlflowClient, run_id: str, target: Checkpoint, which: Which = "best"
) -> Checkpoint:
    """Download a run's weights as the checkpoint `target`, and their frozen files beside it."""
    place = present_place(client, run_id, which)
    is_found = False
    try:
        is_found = download_checkpoint(client, run_id, place, target)
    except MlflowException:
        if present_place(client, run_id, which) == place:
            raise
    if not is_found and present_place(client, run_id, which) != place:
        return download_from_run(client, run_id, target, which)  # Training has replaced them.
    if not is_found and place == place_of("best"):
        is_found = _download_from_model(client, run_id, target)
    if not is_found:
        raise TrackstopError(
            f"In MLflow, the run {run_id} has {absence(which)} It may not have uploaded them yet "
            "(run `trackstop sync` if it has ended), or may not be trackstop's. A run without a "
            'check has only which="last".'
        )
    return target


def present_place(client: MlflowClient, run_id: str, which: Which) -> str:
    """Where a run has these weights among its artifacts, if it has them."""
    return _place_while_training(client, run_id, which) or place_of(which)


def _place_while_training(client: MlflowClient, run_id: str, which: Which) -> str | None:
    """Where the newest saved copy has these weights, if the run has not ended."""
    tags = client.get_run(run_id).data.tags
    claim = current_claim(tags)
    if claim is None or names.STOP_REASON in tags or which == "last":
        return None
    copy, rank = read_saved_copy(client, run_id, claim.saved), 1 if which == "best" else which
    return copy.ranked[rank - 1] if copy and rank <= len(copy.ranked) else None


def download_checkpoint(client: MlflowClient, run_id: str, place: str, target: Checkpoint) -> bool:
    """Download the checkpoint at a place among the artifacts; return False if there is none.

    Raises:
        DamagedFileError: One of its files fails its checksum.
    """
    for stored in client.list_artifacts(run_id, place):
        name = posixpath.basename(stored.path)
        if not stored.is_dir and Checkpoint.of_file(Path(name)):
            _download_file(client, run_id, stored.path, target.path / name)
    for name in target.frozen_names():
        if not (file := frozen_file(target.path.parent, name)).exists():
            _download_file(client, run_id, f"{names.CHECKPOINTS}/{name}/{file.name}", file)
    return bool(target.files())


def _download_from_model(client: MlflowClient, run_id: str, target: Checkpoint) -> bool:
    """Download best weights that only the run's model holds; return False if there are none."""
    uri = client.get_run(run_id).data.tags.get(names.WEIGHTS)
    if uri is None:
        return False

    def download(uri: str, file: Path) -> None:
        store = client.tracking_uri
        address = artifact_address(uri, store)
        _download(
            uri, lambda draft: download_artifacts(address, dst_path=draft, tracking_uri=store), file
        )

    download(uri, target.file())
    for name in target.frozen_names():
        if not (file := frozen_file(target.path.parent, name)).exists():
            download(f"{posixpath.dirname(uri)}/{name}/{file.name}", file)
    return True


def _download_file(client: MlflowClient, run_id: str, path: str, target: Path) -> None:
    _download(f"runs:/{run_id}/{path}", partial(client.download_artifacts, run_id, path), target)


def _download(name: str, into: Callable[[str], str], target: Path) -> None:
    """`into` downloads the file `name` into a folder, and returns its path there."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent.parent) as draft:
        file = Path(into(draft))
        if not is_sound(file):
            raise DamagedFileError(name)
        file.replace(target)


def _resolve(client: MlflowClient, source: str) -> tuple[str, dict[str, str]]:
    """The run behind a source, and the tags of the model that it names."""
    scheme, _, path = source.rpartition(":/")
    if scheme != "models":
        return path.partition("/")[0], {}
    name, slash, number = path.partition("/")
    if slash and number == "latest":
        latest = client.get_registered_model(name).latest_versions or versions_of(client, name)
        number = str(max((int(each.version) for each in latest), default=1))
    if number.startswith(f"{in_model.FOLDER}/"):  # It is a result's `checkpoint`.
        path, slash = name, ""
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
