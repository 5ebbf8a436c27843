"""Following one journal into MLflow."""

import shutil
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cached_property
from itertools import islice

from mlflow.entities import Metric

from trackstop.checkpoints import files as saves
from trackstop.checkpoints.download import download_from_run
from trackstop.errors import TrackstopError
from trackstop.journal import records
from trackstop.journal.folder import RunFolder
from trackstop.journal.history import History
from trackstop.journal.receipt import Receipt
from trackstop.journal.records import Record
from trackstop.reports import figure
from trackstop.shipper.worker import ending
from trackstop.shipper.worker.curves import Curves
from trackstop.shipper.worker.heartbeat import Pulse
from trackstop.shipper.worker.remote_run import Remote, Step
from trackstop.shipper.worker.siblings import Siblings
from trackstop.shipper.worker.translate import Entity, Translator
from trackstop.store import names
from trackstop.system.priority import give_way

# MLflow's limits on one request: 1000 entities, of which 100 params and 100 tags, in 1 MB.
_BATCH = 1000
_BATCH_TEXTS = 100
_BATCH_BYTES = 700_000
_CHECKS_KEPT_IN_RECEIPT = 100

# Batches of this size take real processor time. When no core is idle they get 3% of one, and the
# rest waits for the end of training.
_BULK = 500
_bulk = ThreadPoolExecutor(64, initializer=give_way, initargs=(15,))


class Delivery:
    """Delivers a journal in bounded memory. After a failure, `advance` goes on where it was."""

    def __init__(
        self, folder: RunFolder, uri: str, pulse: Pulse, notify: Callable[[str], None]
    ) -> None:
        self._folder = folder
        self._remote = Remote(folder, uri, pulse, notify)
        self._history = History()
        self._translator = Translator()
        self._curves = Curves()
        self._best_offsets: dict[int, int] = {}
        self._read_to = 0
        # What has been read and not sent, each with the offset of its record.
        self._outbox: deque[tuple[int, Entity | Record]] = deque()
        self._closing: tuple[Step, Iterator[Step]] | None = None
        self._told_of_originals = self._warm = False
        self._last_time = 0

    def is_overtaken(self) -> bool:
        """Whether another shipper has worked on the run since this one last did."""
        return Receipt.load(self._folder.receipt) != self._remote.receipt

    def advance(self, go_on: Callable[[], bool], unhurried: Callable[[], bool]) -> bool:
        """Deliver all that the journal holds, and return whether that includes the ending.

        Args:
            go_on: Is asked before each request, and says False to stop early.
            unhurried: Says whether training is still going, so that bulk work should give way.
        """
        remote = self._remote
        if not self._read_to:
            remote.open(self._start)
            remote.receipt.offset = remote.receipt.delivered(self._folder.journal)
        behind = True
        while go_on():
            # Once caught up, a live run's new points wait for the next round and a fuller batch.
            behind = (behind or bool(self._history.end)) and self._read()
            if self._outbox:
                self._send_next(unhurried() and not self._history.end)
            elif self._history.end:
                if not self._history.resumable:
                    self._folder.clear()
                return True
            elif not (behind := self._close_if_abandoned()):
                break
        return False

    def prepare(self) -> None:
        """Use idle time to load what the ending needs."""
        if self._history.checks and not self._warm:
            self._warm = True
            with self._remote.pulse.computing():
                figure.warm_up()

    def siblings(self) -> dict[str, list[float]]:
        """The curves of comparable runs that have changed, if a rule wants them."""
        wanted = self._start["siblings"] is not None
        return self._siblings.refresh(self._remote.run_id) if wanted else {}

    def fetch(self) -> None:
        """Bring a delivered run's best weights back into its folder."""
        remote, save = self._remote, saves.Save.at(self._folder.path, "best", 0)
        draft = self._folder.path / "download"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        with remote.pulse.moving(0):
            fetched = download_from_run(remote.client, remote.run_id, draft)
        save.remove()
        fetched.path.replace(save.path)
        shutil.rmtree(draft)

    @cached_property
    def _start(self) -> Record:
        return self._folder.start()

    @cached_property
    def _siblings(self) -> Siblings:
        start = self._start
        same = {names.mlflow_key(key): start["params"][key] for key in start["siblings"]}
        kin = {key: start[key] for key in ("monitor", "mode", "dataset")}
        return Siblings(self._remote.client, self._remote.experiment_id, same=same, **kin)

    def _read(self) -> bool:
        """Top the outbox up past a batch, and return whether the journal may hold more.

        Records that have been delivered are read too, for the names and curves that they hold.
        """
        if len(self._outbox) > _BATCH:
            return True
        for record, after in records.read(self._folder.journal, self._read_to):
            offset, self._read_to = self._read_to, after
            self._last_time = record["time"]
            self._history.add(record)
            self._curves.add(record)
            if record["kind"] == "check" and record["is_best"]:
                self._best_offsets[record["index"]] = offset
            entities = self._translator.entities(record)
            if after <= self._remote.receipt.offset:
                self._told_of_originals = bool(self._translator.originals)
                self._remote.pulse.beat()
                continue
            if record["kind"] in ("resume", "end"):
                self._outbox.append((offset, record))
            self._outbox.extend((offset, entity) for entity in entities)
            if len(self._outbox) > _BATCH:
                break
        if self._translator.originals and not self._told_of_originals:
            self._told_of_originals = True
            self._remote.notify(self._translator.notice())
        return len(self._outbox) > _BATCH

    def _close_if_abandoned(self) -> bool:
        """If the trainer has died, write its run's ending and return True."""
        if not (lock := self._folder.lock("trainer")):
            return False
        try:
            with closing(records.Writer(self._folder.journal)) as writer:
                if next(records.read(self._folder.journal, self._read_to), None) is None:
                    fields = self._folder.ending("killed", "The training process was killed.")
                    writer.append("end", time=self._last_time, **fields)
                if writer.error:
                    raise writer.error
        finally:
            lock.release()
        return True

    def _send_next(self, unhurried: bool) -> None:
        _, first = self._outbox[0]
        sent = 1
        if not isinstance(first, dict):
            batch = list(self._batch())
            if unhurried and len(batch) >= _BULK:
                _bulk.submit(self._remote.send, batch).result()
            else:
                self._remote.send(batch)
            sent = len(batch)
        elif first["kind"] == "resume":
            ending.reopen(self._remote)
        elif first is self._history.end:  # Not so if the run has been resumed since.
            self._close(first)
        for _ in range(sent):
            self._outbox.popleft()
        self._closing = None
        receipt, history = self._remote.receipt, self._history
        receipt.offset = self._outbox[0][0] if self._outbox else self._read_to
        receipt.seal, receipt.history = records.seal(self._folder.journal, receipt.offset), None
        if history.end and not self._outbox:
            recent = dict(list(history.checks.items())[-_CHECKS_KEPT_IN_RECEIPT:])
            receipt.history = {**vars(history), "checks": recent}
        self._remote.save()

    def _batch(self) -> Iterator[Entity]:
        size = texts = 0
        for _, entity in islice(self._outbox, _BATCH):
            if isinstance(entity, dict):
                return
            if not isinstance(entity, Metric):
                texts += 1
                size += len(ascii(entity.value))
            size += len(entity.key) + 120
            if texts > _BATCH_TEXTS or size > _BATCH_BYTES:
                return
            yield entity

    def _close(self, end: Record) -> None:
        if self._closing is None:
            start = self._history.start
            if not self._history.resumable:  # Else a resume may be replacing its files.
                self._require_files(end)
            steps = ending.close(
                self._remote,
                start,
                end,
                self._translator,
                self._curves.of(start, end),
                lambda **link: self._best_metrics(end, **link),
            )
            self._closing = next(steps), steps
        while self._closing:
            step, steps = self._closing
            try:
                step()
                self._remote.pulse.delivered()
            except FileNotFoundError:  # A resume has replaced the weights: look again.
                self._closing = None
                raise
            self._closing = None  # A generator that raises cannot go on.
            if following := next(steps, None):
                self._closing = following, steps

    def _require_files(self, end: Record) -> None:
        folder = self._folder
        no_weights = end["best"] and saves.newest(folder.path, "best") is None
        if no_weights or (end.get("model") and not folder.model.is_dir()):
            raise TrackstopError(
                f"{folder.path} lacks the run's {'best weights' if no_weights else 'model'}. "
                "If it is a copy, copy the whole folder again."
            )

    def _best_metrics(self, end: Record, model_id: str) -> list[Metric]:
        """The best check's own points: sent again with a model's id, they are linked to it."""
        remote, best = self._remote, end["best"]
        if (offset := self._best_offsets.get(best["index"])) is not None:
            record, _ = next(records.read(self._folder.journal, offset))
            return self._translator.check_metrics(record, model_id=model_id)
        # The run was reopened after the journal with that check had been delivered and deleted.
        return [
            Metric(point.key, point.value, point.timestamp, point.step, model_id=model_id)
            for key in best["metrics"]
            for point in remote.client.get_metric_history(remote.run_id, names.mlflow_key(key))
            if point.step == best["index"]
        ]
