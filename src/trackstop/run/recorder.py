"""Rank 0's writing of a run's journal."""

from collections.abc import Callable, Mapping

from trackstop.errors import TrackstopError
from trackstop.events import Checked, RateChanged
from trackstop.journal import records
from trackstop.journal.file import JournalWriter
from trackstop.journal.folder import RunFolder
from trackstop.journal.history import History
from trackstop.journal.points import PointBuffer
from trackstop.journal.repeats import recorded_series


class Recorder:
    """Appends to the journal, leaving out what a resume has only repeated.

    Attributes:
        history: The summary of the journal, kept up to date.
        points: The buffer of `log`. If the journal is opened `for_training`, it knows repeats.
        before_progress: Is called before an epoch begins or a check is recorded.
    """

    def __init__(self, folder: RunFolder, history: History, *, for_training: bool = True) -> None:
        self.history = history
        self.before_progress: Callable[[], None] = lambda: None
        self._folder = folder
        self._rate_changes: dict[str, records.RateChange] = {}
        self._writer = JournalWriter(folder.journal)
        recorded = recorded_series(folder.journal, history.points) if for_training else {}
        self.points = PointBuffer(self._writer, recorded)

    @property
    def files(self) -> Mapping[str, records.FileReady]:
        """What has been announced and not removed, by path."""
        return self.history.files

    @property
    def is_written(self) -> bool:
        """False while a full disk holds records back."""
        return self._writer.error is None

    def append(self, record: records.Record) -> None:
        """Write a record."""
        self._writer.append(record)
        self.history.add(record)

    def limit(self, limit: int, unit: records.Unit) -> None:
        """Record the loop's limit, and any change of it."""
        if limit != self.history.epochs:
            self.append(records.EpochLimit(limit, self.history.epochs, unit))

    def rate_changed(self, event: RateChanged) -> None:
        """Note a change of the first group's rate, for the next check's record."""
        old, new = event.old[0], event.new[0]
        if old != new:
            earlier = self._rate_changes.get(event.cause)
            first, count = (earlier.old, earlier.count + 1) if earlier else (old, 1)
            self._rate_changes[event.cause] = records.RateChange(event.cause, first, new, count)

    def check(self, checked: Checked, is_best: bool, regularization: dict[str, float]) -> None:
        """Record a check, after all that was logged before it."""
        self.before_progress()
        self.points.flush()
        changes, self._rate_changes = list(self._rate_changes.values()), {}
        if not self.history.has_check(checked.index, checked.value):
            fields = vars(checked)
            self.append(
                records.Check(
                    **fields, is_best=is_best, regularization=regularization, rate_changes=changes
                )
            )

    def summary(self, metrics: Mapping[str, float]) -> None:
        """Record final figures."""
        known = self.history.summary
        if new := {key: value for key, value in metrics.items() if known.get(key) != value}:
            self.append(records.Summary(new))

    def end(self, end: records.End) -> None:
        """Record the ending, after the last points.

        Raises:
            TrackstopError: The disk is full.
        """
        self.points.close()
        self.append(end)
        if error := self._writer.error:
            raise TrackstopError(
                f"The run's last records could not be written to {self._folder.journal} "
                f"({error.strerror}), so MLflow will show it as killed. Free some space, or "
                "pass directory= with a folder on another disk."
            )

    def write_again(self) -> None:
        """Make the journal anew, after its folder has been deleted with all its checkpoints."""
        self._writer.write_again()
        for path in list(self.files):
            self.append(records.FileRemoved(path))

    def require_written(self) -> None:
        """Raise if a full disk holds records back."""
        if error := self._writer.error:
            raise TrackstopError(
                f"This could not be written to {self._folder.journal} ({error.strerror}). Free "
                "some space, and log it again."
            )

    def close(self) -> None:
        """Write the last points, and close the journal."""
        self.points.close()
        self._writer.close()
