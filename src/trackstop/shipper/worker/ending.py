"""Delivering a run's ending: weights, model, figure and tags, and only then its status."""

import json
import shutil
import traceback
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

from mlflow.entities import Metric
from mlflow.exceptions import MlflowException

from trackstop.checkpoints import in_model
from trackstop.checkpoints.which import Which, place_of
from trackstop.controllers.combined import position_on_axis
from trackstop.journal.receipt import Outcome
from trackstop.journal.records import End, FileReady
from trackstop.reports.figure import draw_run
from trackstop.shipper.worker import batches, descriptions
from trackstop.shipper.worker.mlmodel import write_mlmodel
from trackstop.shipper.worker.publish import Publication
from trackstop.shipper.worker.reader import JournalReader
from trackstop.shipper.worker.remote_run import RemoteRun
from trackstop.shipper.worker.translate import identity_tags
from trackstop.shipper.worker.uploads import Upload, UploadQueue
from trackstop.store import failures, names
from trackstop.store.uris import local_path

_DESCRIPTION = "mlflow.note.content"
_END_TAGS = (
    names.STOP_REASON,
    names.BEST_VALUE,
    names.BEST_EPOCH,
    names.BEST_STEP,
    names.FINGERPRINT,
    names.MODEL_NAME,
    names.MODEL_VERSION,
    names.MODEL_ID,
    names.FORMAT,
    names.NOT_REGISTERED,
)


def reopen(run: RemoteRun) -> None:
    """Undo an ending, because the run has been resumed."""
    tags = run.client.get_run(run.run_id).data.tags
    for key in tags:
        if key in _END_TAGS or (key == _DESCRIPTION and descriptions.is_replaceable(tags[key])):
            run.client.delete_tag(run.run_id, key)
    if not run.receipt.address.adopted:
        run.client.update_run(run.run_id, status="RUNNING")
    run.receipt.ended = None
    run.receipt.uploaded.clear()  # A copy of the folder may have uploaded others meanwhile.


class Ending:
    """The steps that deliver an end record, with its `weights` by place and its `package`.

    Attributes:
        journal_size: Where in the journal the run ended.
        steps: What is left to do. A step that fails can be repeated, and none may start until
            the files that earlier ones have queued are uploaded.
    """

    def __init__(
        self,
        run: RemoteRun,
        reader: JournalReader,
        uploads: UploadQueue,
        end: End,
        weights: Mapping[str, FileReady],
        package: FileReady | None,
    ) -> None:
        self.end, self.journal_size = end, reader.read_to
        self._run, self._reader, self._uploads = run, reader, uploads
        self._weights, self._package = weights, package
        self._folder = run.context.folder
        self._artifacts = ""
        self._in_model: str | None = None  # The place of best weights that only the model holds.
        self._may_describe = self._was_unregistered = False
        self._publication: Publication | None = None
        self.steps: deque[Callable[[], None]] = deque([self._read_run, self._queue_weights])
        if end.model and end.best:
            tags = identity_tags(run.start) | self._result_tags() | {names.TOKEN: end.token}
            publication = Publication(run, end.model.name, end.token, tags)
            self._publication = publication
            self.steps += [publication.create, self._queue_package, publication.model.finalize]
            self.steps += [self._link_model, publication.register, publication.link_version]
        self.steps += [self._queue_notes, self._remove_duplicates, self._set_tags, self._set_status]

    @property
    def outcome(self) -> Outcome:
        """What the steps so far have made of the run."""
        model, best, last = self._publication, self._address_of("best"), self._address_of("last")
        if model is None:
            return Outcome(None, best, self.end.note, last)
        return Outcome(model.version, best, model.refusal or self.end.note, last)

    def _read_run(self) -> None:
        stored = self._run.client.get_run(self._run.run_id)
        self._artifacts = stored.info.artifact_uri
        self._may_describe = descriptions.is_replaceable(stored.data.tags.get(_DESCRIPTION))
        self._was_unregistered = names.NOT_REGISTERED in stored.data.tags
        if self._publication:
            line = descriptions.of_version(self._run.start, self.end, stored.info.run_name)
            self._publication.take_from_run(stored.data.params, stored.data.tags, line)

    def _to_run(self, source: Path, place: str, announced: FileReady | None = None) -> None:
        self._queue(self._run.upload_of(source, place, announced))

    def _queue(self, upload: Upload) -> None:
        """Queue an upload, unless MLflow is known to hold that very file."""
        uploaded = self._run.receipt.uploaded
        if not upload.announced or uploaded.get(upload.destination) != upload.announced.checksum:
            self._uploads.add(upload)

    def _queue_weights(self) -> None:
        self._in_model = self._place_in_model()
        own = dict(self._weights)
        if self._in_model:
            del own[place_of("best")]
        if all(weights.role == "frozen" for weights in own.values()):
            return
        for place, weights in own.items():
            if not (weights.role == "frozen" and self._run.has_frozen(weights.path)):
                self._to_run(self._folder.path / weights.path, place, weights)

    def _place_in_model(self) -> str | None:
        """Where the package has the best weights, unless the run has some that must be replaced."""
        best, root = self._weights.get(place_of("best")), self._folder.path
        if not (best and self._package and self._publication):
            return None
        place = in_model.place_in(root / self._package.path, root / best.path / best.names[0])
        stored = (
            self._run.client.list_artifacts(self._run.run_id, place_of("best")) if place else []
        )
        return None if any(not each.is_dir for each in stored) else place

    def _address_of(self, which: Which) -> str | None:
        """The path or the URI of uploaded weights."""
        if (weights := self._weights.get(place_of(which))) is None:
            return None
        if which == "best" and self._in_model and self._publication:
            model = self._publication.model
            if local := local_path(model.location):
                return str(local / self._in_model)
            return f"{model.uri}/{self._in_model}"
        artifact = f"{place_of(which)}/{weights.names[0]}"
        if local := local_path(self._artifacts):
            return str(local / artifact)
        return f"runs:/{self._run.run_id}/{artifact}"

    def _queue_package(self) -> None:
        assert self._publication and self._package
        model, folder = self._publication.model, self._folder
        shutil.rmtree(folder.mlmodel, ignore_errors=True)
        with self._run.context.heartbeat.computing():
            package = folder.path / self._package.path
            write_mlmodel(package, folder.mlmodel, model_id=model.model_id, run_id=self._run.run_id)
        self._queue(model.upload_of(package, self._package))
        self._queue(model.upload_of(folder.mlmodel))

    def _link_model(self) -> None:
        """Make the model the run's output, and give it the best check's metrics."""
        assert self._publication and self.end.best
        run, model, best = self._run, self._publication.model, self.end.best
        if model.model_id is None:
            return
        step = position_on_axis(best.index, best.step)
        model.link_to_run(step)
        # Sent again with a model's id, the check's own points are linked to that model.
        metrics = self._reader.best_check_metrics(best.index, model.model_id)
        may_be_another_holders = step <= run.receipt.stored_steps.get("epoch", -1)
        if metrics is None or may_be_another_holders:  # Or its journal has been deleted.
            metrics = [
                Metric(point.key, point.value, point.timestamp, point.step, model.model_id)
                for key in best.metrics
                for point in run.client.get_metric_history(run.run_id, names.mlflow_key(key))
                if point.step == step
            ]
        batches.send_all(run, metrics)

    def _queue_notes(self) -> None:
        context, notes = self._run.context, self._folder.notes
        notes.mkdir(exist_ok=True)
        if originals := self._reader.translator.originals:
            (notes / "originals.json").write_text(json.dumps(originals, indent=1))
        if curves := self._reader.curves.for_figure(self._run.start, self.end):
            try:
                with context.heartbeat.computing():
                    name, content = draw_run(curves)
            except Exception as error:  # The picture must not hold up the run's status.
                context.log.error(traceback.format_exc())
                problem = f"The run's figure could not be drawn ({failures.brief(error)})."
                context.notify(context.log.pointing_here(problem))
            else:
                (notes / name).write_bytes(content)
        self._to_run(notes, names.NOTES)

    def _remove_duplicates(self) -> None:
        try:
            if self._publication:
                self._publication.remove_duplicates()
            self._run.remove_duplicate_runs()
        except MlflowException as error:
            if not (failures.is_denied(error) or failures.is_final(error)):
                raise
            self._run.require_writable()
            self._run.context.notify(
                "A request that had timed out has left a duplicate of this run or its model, "
                f"which could not be deleted ({failures.brief(error, self._run.context.uri)})."
            )

    def _result_tags(self) -> dict[str, str]:
        """The tags that the run shares with its model."""
        end = self.end
        tags = {names.STOP_REASON: end.reason}
        if end.best:
            tags |= {names.BEST_VALUE: repr(end.best.value), names.BEST_EPOCH: str(end.best.epoch)}
            if self._reader.history.counts_steps or end.best.step is not None:
                tags[names.BEST_STEP] = str(position_on_axis(end.best.index, end.best.step))
        if end.fingerprint:
            tags[names.FINGERPRINT] = end.fingerprint
        if end.model:
            tags[names.FORMAT] = end.model.format
        return tags

    def _set_tags(self) -> None:
        tags, outcome, publication = self._result_tags(), self.outcome, self._publication
        if publication and publication.model.model_id:
            tags[names.MODEL_ID] = publication.model.model_id
        if publication and self._in_model:
            tags[names.WEIGHTS] = f"{publication.model.location}/{self._in_model}"
        if publication and outcome.version:
            tags |= {names.MODEL_NAME: publication.name, names.MODEL_VERSION: str(outcome.version)}
            if self._was_unregistered:  # `register_model` has mended that.
                self._run.client.delete_tag(self._run.run_id, names.NOT_REGISTERED)
                self._was_unregistered = False
        elif outcome.note:
            tags[names.NOT_REGISTERED] = outcome.note
        if self._may_describe:
            tags[_DESCRIPTION] = descriptions.of_run(self._run.start.monitor, self.end, outcome)
        if self._folder.refused.exists():
            tags[names.REFUSED] = str(len(set(self._folder.refused.read_text().splitlines())))
        batches.send(self._run, self._reader.translator.tags(tags))

    def _set_status(self) -> None:
        run, end = self._run, self.end
        # The user's own run is theirs to end, unless their process has died.
        if not run.receipt.address.adopted or end.reason == "killed":
            status = names.run_status(end.reason, has_best=end.best is not None)
            run.client.set_terminated(run.run_id, status, end.time)
