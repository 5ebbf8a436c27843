"""A summary of a journal, small enough to keep once the journal itself has been delivered."""

from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from trackstop.journal import records
from trackstop.journal.file import read_records
from trackstop.store import names

# A resume repeats the checks since the last saved state, which are far fewer than this.
_RECENT_CHECKS = 10_000


class Position(Struct, frozen=True):
    """How far a run's journals have got: the latest start or resume, and the count of records."""

    attempt: str
    records: int

    def has_reached(self, other: "Position") -> bool:
        """Whether this is `other`, or later in the same attempt."""
        return self.attempt == other.attempt and self.records >= other.records


class History(Struct):
    """What a run has recorded so far.

    Attributes:
        start: The start record, if it has been written.
        end: The end record, unless the run is going or has been resumed since.
        changed: The params that resumes have changed, with their latest values.
        resumes: How often the run has been resumed.
        points: How many points each key of `log` has.
        checks: The monitor's value at the latest checks, by index, both as text.
        summary: The figures of `summary`.
        epochs: The latest limit given to `epochs` or `steps`.
        counts_steps: Whether any check had a step.
        files: What has been announced and not removed, by path, oldest first; not artifacts.
        last_artifact: The number of the latest artifact.
        table_rows: How many rows each table has.
        late_params: The params of `log_params`, with their latest values.
        late_tags: The tags of `set_tags`.
        series: The origin, the key and the stored name of each metric, once the run is delivered.
        count: How many records there have been. The trainer does not count its own points.
        attempts: The name of the start and of each resume, with the count of records before it.
        saving: The latest attempt's setting.
    """

    start: records.Start | None = None
    end: records.End | None = None
    changed: dict[str, str | None] = field(default_factory=dict)
    resumes: int = 0
    points: dict[str, int] = field(default_factory=dict)
    checks: dict[str, str] = field(default_factory=dict)
    summary: dict[str, float] = field(default_factory=dict)
    epochs: int | None = None
    counts_steps: bool = False
    files: dict[str, records.FileReady] = field(default_factory=dict)
    last_artifact: int = 0
    table_rows: dict[str, int] = field(default_factory=dict)
    late_params: dict[str, str] = field(default_factory=dict)
    late_tags: dict[str, str] = field(default_factory=dict)
    series: list[tuple[str, str, str]] = field(default_factory=list)
    count: int = 0
    attempts: dict[str, int] = field(default_factory=dict)
    saving: records.Saving | None = None

    @classmethod
    def of(cls, journal: Path) -> Self:
        """Read a whole journal."""
        history = cls()
        for record, _ in read_records(journal):
            history.add(record)
        return history

    @property
    def resumable(self) -> bool:
        """Whether rerunning the script with this run's key goes on training."""
        has_key = self.start is not None and self.start.resume_key is not None
        return has_key and (self.end is None or self.end.reason in names.CUT_SHORT)

    @property
    def params(self) -> dict[str, str]:
        """The params as they stand after the latest resume."""
        first = self.start.params if self.start else {}
        return {key: value for key, value in (first | self.changed).items() if value is not None}

    @property
    def can_be_extended(self) -> bool:
        """Whether a run that has finished keeps its last state, to go on to a higher limit."""
        if self.start is None or self.start.resume_key is None or self.end is None:
            return False
        return self.end.reason == "completed" or bool(self.saving and self.saving.extend)

    @property
    def position(self) -> Position | None:
        """How far it has got."""
        return Position(next(reversed(self.attempts)), self.count) if self.attempts else None

    def has_reached(self, other: Position) -> bool:
        """Whether it has all that a journal at `other` has."""
        if other.attempt not in self.attempts:
            return False
        begins = self.attempts[other.attempt]
        later = (count for count in self.attempts.values() if count > begins)
        return other.records <= min(later, default=self.count)

    def was_resumed_after(self, attempt: str) -> bool:
        """Whether its latest attempt is a resume, and began later than that one."""
        return self.resumes > 0 and any(each > attempt for each in list(self.attempts)[-1:])

    def has_check(self, index: int, value: float) -> bool:
        """Whether the check `index` has been recorded with this value of the monitor."""
        return self.checks.get(str(index)) == repr(value)

    def become(self, other: "History") -> None:
        """Take over all that another summary says."""
        for name in self.__struct_fields__:
            setattr(self, name, getattr(other, name))

    def start_of_next_journal(self) -> records.Start:
        """The record that lets a new journal go on from this one, which has been deleted."""
        assert self.start
        carried = msgspec.to_builtins(replace(self, start=None))
        tags = self.start.tags | self.late_tags
        return replace(self.start, format=records.FORMAT, tags=tags, carried=carried)

    def add(self, record: records.Record) -> None:
        """Take the next record into account."""
        match record:
            case records.Check():
                self.checks[str(record.index)] = repr(record.value)
                self.checks.pop(str(record.index - _RECENT_CHECKS), None)
                self.counts_steps |= record.step is not None
            case records.Points():
                for key, _, _, _ in record.points:
                    self.points[key] = self.points.get(key, 0) + 1
            case records.Start():
                if record.carried:
                    self.become(msgspec.convert(record.carried, History))
                self.start = replace(record, carried=None)
                if not self.attempts:
                    self.attempts[record.attempt], self.saving = self.count, record.saving
            case records.Resume():
                self.end, self.resumes = None, record.resumes
                self.attempts[record.attempt], self.saving = self.count, record.saving
                self.changed.update({key: new for key, (_, new) in record.changed.items()})
            case records.EpochLimit():
                self.epochs = record.limit
            case records.Summary():
                self.summary.update(record.metrics)
            case records.Params():
                self.late_params.update(record.params)
                self.late_params.update({k: str(new) for k, (_, new) in record.changed.items()})
            case records.Tags():
                self.late_tags.update(record.tags)
            case records.FileReady(artifact=records.Artifact() as artifact):
                self.last_artifact = max(self.last_artifact, artifact.number)
                if artifact.first_row is not None:
                    self.table_rows[record.names[0]] = artifact.first_row + artifact.rows
            case records.FileReady():
                self.files[record.path] = record
            case records.FileRemoved():
                self.files.pop(record.path, None)
            case records.End():
                self.end = record
        self.count += 1
