"""Reading a journal for delivery, in bounded memory."""

from collections import deque
from itertools import islice

from mlflow.entities import Metric
from msgspec.structs import replace

from trackstop.journal import records
from trackstop.journal.file import read_records
from trackstop.journal.history import History
from trackstop.journal.receipt import Receipt
from trackstop.shipper.worker import datasets
from trackstop.shipper.worker.batches import BATCH_SIZE, first_batch
from trackstop.shipper.worker.context import JobContext
from trackstop.shipper.worker.curves import Curves
from trackstop.shipper.worker.translate import Entity, Translator

Request = records.Resume | records.Dataset
"""What goes in no batch, but has a request of its own."""


class JournalReader:
    """Reads a little ahead of what has been sent.

    It starts at the beginning even if some records have been delivered, for the names and curves
    that they hold.

    Attributes:
        history: The summary of what has been read.
        translator: Knows the keys under which the run's series are stored.
        curves: What the run's figure shows.
        read_to: The byte before which every record has been read.
        last_time: The time of the last record.
        outbox: What has been read and not sent, each with the offset of its record.
        artifacts: The artifacts that have been read, and that MLflow lacks.
    """

    def __init__(self, context: JobContext, receipt: Receipt) -> None:
        """What the receipt has by now is not sent again."""
        self._earlier = replace(receipt)
        self.artifacts: deque[records.FileReady] = deque()
        self.history, self.curves = History(), Curves()
        self.translator = Translator(ignores_case=receipt.ignores_case)
        self.last_time = 0
        self.outbox: deque[tuple[int, Entity | Request]] = deque()
        self._context, self._journal = context, context.folder.journal
        self._delivered = receipt.delivered(self._journal)
        self.read_to = 0
        self._best_check_offsets: dict[int, int] = {}
        self._told_of_originals = False

    @property
    def sent_to(self) -> int:
        """The byte before which every record has been sent."""
        return self.outbox[0][0] if self.outbox else self.read_to

    def has_unread(self) -> bool:
        """Whether the journal holds a whole record that has not been read."""
        return any(read_records(self._journal, self.read_to))

    def read(self) -> bool:
        """Fill the outbox to more than a batch, and return whether the journal may hold more."""
        if len(self.outbox) <= BATCH_SIZE:
            for record, after in read_records(self._journal, self.read_to):
                self._take(record, after)
                if len(self.outbox) > BATCH_SIZE:
                    break
        if self.translator.originals and not self._told_of_originals:
            self._told_of_originals = True
            self._context.notify(self.translator.notice())
        return len(self.outbox) > BATCH_SIZE

    def next_batch(self) -> list[Entity]:
        """The entities at the front of the outbox that go in one batch, if any."""
        entities = []
        for _, item in islice(self.outbox, BATCH_SIZE):
            if isinstance(item, Request):
                break
            entities.append(item)
        return first_batch(entities)

    def mark_sent(self, count: int) -> None:
        """Take the first `count` items out of the outbox."""
        for _ in range(count):
            self.outbox.popleft()

    def best_check_metrics(self, index: int, model_id: str) -> list[Metric] | None:
        """The points of a best check, as a logged model's; None if the journal lacks it."""
        if index not in self._best_check_offsets:
            return None
        check, _ = next(read_records(self._journal, self._best_check_offsets[index]))
        assert isinstance(check, records.Check)
        return self.translator.check_metrics(check, model_id)

    def _take(self, record: records.Record, after: int) -> None:
        offset, self.read_to, self.last_time = self.read_to, after, record.time
        self.history.add(record)
        self.curves.add(record)
        match record:
            case records.Check(is_best=True):
                self._best_check_offsets[record.index] = offset
            case records.Start():
                self.translator.restore_names(self.history.series)
            case records.FileReady(artifact=records.Artifact(number=number)):
                if not self._earlier.has_artifact(number):
                    self.artifacts.append(record)
        entities = self.translator.entities(record)
        if after <= self._delivered:
            self._told_of_originals = bool(self.translator.originals)
            self._context.heartbeat.beat()
            return
        if isinstance(record, Request):
            self.outbox.append((offset, record))
        self.outbox.extend((offset, entity) for entity in entities)
        if isinstance(record, records.Start) and record.dataset is not None:
            self.outbox.append((offset, datasets.of_label(record.dataset)))
