"""Delivering a run's ending: weights, model, figure and tags, and only then its status."""

import json
import posixpath
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from mlflow.entities import Metric
from mlflow.utils.file_utils import local_file_uri_to_path
from mlflow.utils.uri import is_local_uri

from trackstop.checkpoints import files as saves
from trackstop.journal.records import Record
from trackstop.reports.figure import RunCurves, draw_run
from trackstop.shipper.worker.publish import Publication
from trackstop.shipper.worker.remote_run import Remote, Step
from trackstop.shipper.worker.translate import Translator, identity_tags
from trackstop.store import failures, names

_DESCRIPTION = "mlflow.note.content"
_SIGNATURE = "*Written by trackstop.*"
_END_TAGS = (
    names.STOP_REASON,
    names.BEST_VALUE,
    names.BEST_EPOCH,
    names.MODEL_NAME,
    names.MODEL_VERSION,
    names.MODEL_ID,
    names.FORMAT,
    names.NOT_REGISTERED,
)


def reopen(remote: Remote) -> None:
    """Undo an ending, because the run has been resumed."""
    tags = remote.client.get_run(remote.run_id).data.tags
    for key in tags.keys() & {*_END_TAGS, *[_DESCRIPTION] * _is_ours(tags.get(_DESCRIPTION))}:
        remote.client.delete_tag(remote.run_id, key)
    if not remote.receipt.adopted:
        remote.client.update_run(remote.run_id, status="RUNNING")


def close(
    remote: Remote,
    start: Record,
    end: Record,
    translator: Translator,
    curves: RunCurves | None,
    best_metrics: Callable[..., list[Metric]],
) -> Iterator[Step]:
    """Yield the steps that deliver an ending. Each can be repeated until it succeeds."""
    client, best = remote.client, end["best"]
    tags = {names.STOP_REASON: end["reason"]}
    outcome: dict[str, Any] = {"note": end.get("note")}
    found = []
    yield lambda: found.append(client.get_run(remote.run_id))
    run = found[0]
    if best:
        tags |= {names.BEST_VALUE: repr(best["value"]), names.BEST_EPOCH: str(best["epoch"])}
        yield from _upload_weights(remote, run.info.artifact_uri, outcome)
    model = None
    if end.get("model"):
        tags[names.FORMAT] = end["model"]["format"]
        labels = identity_tags(start) | tags | {names.TOKEN: end["token"]}
        model = Publication(remote, end, labels, best_metrics)
        yield from model.steps()
        tags[names.MODEL_ID] = model.model_id
        outcome |= {"version": model.version, "note": model.refusal or outcome["note"]}
    if outcome.get("version"):
        tags |= {
            names.MODEL_NAME: end["model"]["name"],
            names.MODEL_VERSION: str(outcome["version"]),
        }
    elif outcome["note"]:
        tags[names.NOT_REGISTERED] = outcome["note"]
    if _is_ours(run.data.tags.get(_DESCRIPTION)):
        tags[_DESCRIPTION] = _describe(start, end, outcome)
    yield partial(_write_notes, remote, translator, curves)
    yield from remote.uploads(run.info.artifact_uri, remote.folder.notes, names.NOTES)
    if remote.refused.exists():
        tags[names.REFUSED] = str(len(set(remote.refused.read_text().splitlines())))
    if model:
        yield model.remove_twins
    yield partial(remote.remove_twin_runs, start)
    yield lambda: remote.send(translator.tags(tags))
    status = names.run_status(end["reason"], has_best=best is not None)
    # The user's own run is theirs to end, unless their process has died.
    if not remote.receipt.adopted or end["reason"] == "killed":
        yield lambda: client.set_terminated(remote.run_id, status, end["time"])
    remote.receipt.outcome = outcome


def _upload_weights(remote: Remote, artifacts: str, outcome: dict[str, Any]) -> Iterator[Step]:
    place = posixpath.dirname(names.CHECKPOINT)
    save = saves.newest(remote.folder.path, "best")
    if save is None:  # A resume has just gone back to before it; that run will upload its own.
        return
    files = save.files()
    yield from remote.uploads(artifacts, save.path, place)
    uri = f"{artifacts}/{place}/{files[0].name}"
    local = is_local_uri(uri, is_tracking_or_registry_uri=False)
    outcome["checkpoint"] = (
        local_file_uri_to_path(uri) if local else f"runs:/{remote.run_id}/{place}/{files[0].name}"
    )


def _write_notes(remote: Remote, translator: Translator, curves: RunCurves | None) -> None:
    notes = remote.folder.notes
    notes.mkdir(exist_ok=True)
    if translator.originals:
        (notes / "originals.json").write_text(json.dumps(translator.originals, indent=1))
    if curves:
        try:
            with remote.pulse.computing():
                name, content = draw_run(curves)
        except Exception as error:  # The picture must not hold up the run's status.
            remote.notify(f"The run's figure could not be drawn ({failures.brief(error)}).")
        else:
            (notes / name).write_bytes(content)


def _describe(start: Record, end: Record, outcome: dict[str, Any]) -> str:
    said = [end["message"]]
    if best := end["best"]:
        said.append(
            f"The best {start['monitor']} was {best['value']:.6g}, at epoch {best['epoch']}."
        )
    if outcome.get("version"):
        said.append(f"Registered as version {outcome['version']} of {end['model']['name']}.")
    text = " ".join(filter(None, [*said, outcome["note"]]))[:3000]
    # The UI reads Markdown and HTML. An underscore inside a word means nothing there.
    text = re.sub(r"[\\`*\[\]#|~!]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))
    return f"{text.replace('&', '&amp;').replace('<', '&lt;')}\n\n{_SIGNATURE}"


def _is_ours(description: str | None) -> bool:
    return not description or description.endswith(_SIGNATURE)
