"""A summary of a journal, small enough to keep once the journal itself has been delivered."""

from dataclasses import dataclass, field
from pathlib import Path

from trackstop.journal import records
from trackstop.journal.records import Record
from trackstop.store import names

# A resume repeats the checks since the last saved state, which are far fewer than this.
_RECENT_CHECKS = 10_000


@dataclass
class History:
    """What a run has recorded so far.

    Attributes:
        start: The start record; empty if there is none.
        end: The end record, unless the run is going or has been resumed since.
        changed: The settings that resumes have changed, with their latest values.
        resumes: How often the run has been resumed.
        points: How many points each key of `log` has.
        checks: The monitor's value at the latest checks, by index, both as text.
        summary: The figures of `summary`.
        epochs: The latest limit given to `epochs`.
    """

    start: Record = field(default_factory=dict)
    end: Record | None = None
    changed: dict[str, str | None] = field(default_factory=dict)
    resumes: int = 0
    points: dict[str, int] = field(default_factory=dict)
    checks: dict[str, str] = field(default_factory=dict)
    summary: dict[str, float] = field(default_factory=dict)
    epochs: int | None = None

    @classmethod
    def of(cls, journal: Path) -> "History":
        """Read a whole journal."""
        history = cls()
        for record, _ in records.read(journal):
            history.add(record)
        return history

    @property
    def resumable(self) -> bool:
        """Whether rerunning the script with this run's key goes on training."""
        cut_short = self.end is None or self.end["reason"] in names.CUT_SHORT
        return cut_short and self.start.get("resume_key") is not None

    @property
    def params(self) -> dict[str, str]:
        """The params as they stand after the latest resume."""
        merged = {**self.start["params"], **self.changed}
        return {key: value for key, value in merged.items() if value is not None}

    def add(self, record: Record) -> None:
        """Take the next record into account."""
        match record["kind"]:
            case "start":
                self.start = record
            case "resume":
                self.end, self.resumes = None, record["resumes"]
                self.changed.update({key: new for key, (_, new) in record["changed"].items()})
            case "epochs":
                self.epochs = record["limit"]
            case "points":
                for key, _, _, _ in record["points"]:
                    self.points[key] = self.points.get(key, 0) + 1
            case "check":
                self.checks[str(record["index"])] = repr(record["value"])
                self.checks.pop(str(record["index"] - _RECENT_CHECKS), None)
            case "summary":
                self.summary.update(record["metrics"])
            case "end":
                self.end = record
