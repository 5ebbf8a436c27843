"""Telling the points that a resumed run logs a second time from those that are new."""

from array import array
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from trackstop.journal.file import read_records
from trackstop.journal.records import Points


class RecordedSeries:
    """The points that one key of `log` had before a resume.

    Args:
        count: How many there were.
        steps: The steps of the latest of them; a journal that was delivered has taken the rest.
    """

    def __init__(self, count: int, steps: "array[int]") -> None:
        self._steps, self._unknown = steps, count - len(steps)
        self._ahead: set[int] | None = None

    def rewind(self) -> None:
        """The key's count has been set to that of the resume point."""
        self._ahead = None

    def has(self, ordinal: int, step: int) -> bool:
        """Whether the key's point number `ordinal`, from 0, repeats one at the same `step`."""
        if self._ahead is None:
            place = ordinal - self._unknown
            if place < 0 or (place < len(self._steps) and self._steps[place] == step):
                return True
            # The script now logs at other steps than before, or has overtaken its old self.
            self._ahead = set(self._steps[place:])
        return step in self._ahead


def recorded_series(journal: Path, counts: Mapping[str, int]) -> dict[str, RecordedSeries]:
    """What has been recorded of each key, given the `counts` of the run's history."""
    steps: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))
    if counts:
        for record, _ in read_records(journal):
            if isinstance(record, Points):
                for key, step, _, _ in record.points:
                    steps[key].append(step)
    return {key: RecordedSeries(count, steps[key]) for key, count in counts.items()}
