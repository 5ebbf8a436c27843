"""Getting hold of stored best weights, with what a journal must say to add a model to their run."""

import html
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trackstop.checkpoints.files import Checkpoint, read_header
from trackstop.checkpoints.sources import Store, local_files
from trackstop.controllers.combined import Best
from trackstop.errors import TrackstopError
from trackstop.events import Result
from trackstop.journal import records
from trackstop.journal.folder import RunFolder
from trackstop.run import provenance
from trackstop.run.host import default_experiment
from trackstop.shipper.sync import sync
from trackstop.store import names
from trackstop.store.masking import mask_text
from trackstop.store.uris import redact, resolve_uri, with_credentials
from trackstop.system.imports import environment_with_import_paths

_AMONG_ARTIFACTS = re.compile(r"/([0-9a-f]{32})/artifacts/checkpoint/[^/]+$")


@dataclass(frozen=True)
class StoredBest:
    """Best weights on this disk, and their run.

    Attributes:
        uri: The store, with its credentials.
        start: A start record that changes nothing of the run.
        tags: The run's tags.
        ended: When it ended.
    """

    files: list[Path]
    uri: str
    start: records.Start
    tags: dict[str, str] = field(default_factory=dict)
    ended: int | None = None

    @property
    def best(self) -> Best:
        """The check that the weights belong to."""
        return Best(**read_header(self.files[0])["about"])

    def end(self, model: records.ModelToRegister, note: str | None) -> records.End:
        """The run's ending as it was, but with `model`."""
        description = self.tags.get("mlflow.note.content", "")
        message, found, _ = re.sub(r"\\(.)", r"\1", description).partition(" The best ")
        return records.End(
            reason=self.tags.get(names.STOP_REASON, "completed"),
            message=html.unescape(message) if found else "Stored weights were registered.",
            best=self.best,
            model=model,
            note=note and mask_text(note),
            fingerprint=self.tags.get(names.FINGERPRINT),
            time=self.ended or records.now(),
        )


def fetch(source: str, tracking_uri: Store, scratch: Path, timeout: float) -> StoredBest:
    """Find the run behind `source`, and download its best weights into `scratch`.

    Raises:
        TrackstopError: They cannot be had, or the run has not ended.
    """
    if files := local_files(source):
        path = files[0].absolute()
        folder = RunFolder(path.parent.parent)
        if match := _AMONG_ARTIFACTS.search(path.as_posix()):
            source = match[1]
        elif run_id := _run_of_model(path.parent.parent):
            source = run_id
        elif folder.start():
            source, tracking_uri = _delivered(folder, tracking_uri, timeout)
        else:
            return _without_run(files, resolve_uri(tracking_uri))
    uri = resolve_uri(tracking_uri)
    run = _download(source, uri, scratch)
    tags = run["tags"]
    if names.STOP_REASON not in tags:
        raise TrackstopError(f"The run {run['run_id']} has not ended. Register it once it has.")
    start = records.Start(
        token=tags[names.TOKEN],
        monitor=tags[names.MONITOR],
        mode=tags[names.MODE],
        dataset=tags.get(names.DATASET),
        tracking_uri=redact(uri),
        # As an adopted run, it keeps its status.
        continues=records.Address(redact(uri), run["experiment_id"], run["run_id"], adopted=True),
    )
    return StoredBest(
        Checkpoint("best", 0, Path(run["path"])).files(), uri, start, tags, run["ended"]
    )


def with_later_version(result: Result, uri: str) -> Result:
    """`result` with the version that `register_model` has given its run since, if any."""
    if result.run_id is None:
        return result
    try:
        with tempfile.TemporaryDirectory(prefix="trackstop-") as scratch:
            tags = _download(result.run_id, uri, Path(scratch))["tags"]
    except TrackstopError:
        return result
    if names.MODEL_VERSION not in tags:
        return result
    version = int(tags[names.MODEL_VERSION])
    model_uri = f"models:/{tags[names.MODEL_NAME]}/{version}"
    return replace(result, version=version, model_uri=model_uri, note=None)


def _run_of_model(folder: Path) -> str | None:
    """The run of the logged model in `folder`, if it is one."""
    if not (folder / "MLmodel").is_file():
        return None
    found = re.search(r"^run_id: '?(\w+)", (folder / "MLmodel").read_text("utf-8"), re.MULTILINE)
    return found[1] if found else None


def _delivered(folder: RunFolder, tracking_uri: Store, timeout: float) -> tuple[str, Store]:
    """Deliver the run in `folder` if that is still due, and return its id and store."""
    for run in sync(folder.path, tracking_uri=tracking_uri, timeout=timeout):
        if run.state != "delivered":
            why = run.problem or "It is still training."
            raise TrackstopError(f"The run in {folder.path} must be delivered first. {why}")
    address = folder.address()
    return str(address.run_id), tracking_uri or with_credentials(address.tracking_uri)


def _without_run(files: list[Path], uri: str) -> StoredBest:
    details = read_header(files[0]).get("details", {})
    if "monitor" not in details:
        raise TrackstopError(f"{files[0]} does not say what its score is: pass its run's id.")
    experiment, experiment_id = default_experiment()
    start = records.Start(
        monitor=details["monitor"],
        mode=details["mode"],
        tracking_uri=redact(uri),
        experiment=experiment,
        experiment_id=experiment_id,
        tags=provenance.source_tags(),
    )
    return StoredBest(files, uri, start)


def _download(source: str, uri: str, scratch: Path) -> dict[str, Any]:
    """In a process of its own, since this one never imports MLflow."""
    answer = scratch / "run.json"
    process = subprocess.run(
        [sys.executable, "-P", "-m", "trackstop.checkpoints.download", answer],
        input=json.dumps({"source": source, "uri": uri}).encode(),  # It may hold a password.
        env=environment_with_import_paths(),
        capture_output=True,
        check=False,
    )
    if not answer.exists():
        last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise TrackstopError(f"Cannot fetch {source} from {redact(uri)}: {redact(last_line)}")
    run: dict[str, Any] = json.loads(answer.read_text(encoding="utf-8"))
    if "error" in run:
        raise TrackstopError(run["error"])
    return run
