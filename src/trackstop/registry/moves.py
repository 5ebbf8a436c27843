"""One move of an alias, and the text that it is stored as."""

import getpass
import json
import os
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import Literal

import msgspec

from trackstop.errors import TrackstopError
from trackstop.registry.versions import Version

Action = Literal["promote", "rollback", "by hand"]
Scores = dict[int, dict[str, float]]
"""By version, the value of each metric."""

LONGEST_TAG = 5000  # The column in MLflow's database.
_USER_VARIABLES = ("MLFLOW_TRACKING_USERNAME", "GITHUB_ACTOR", "GITLAB_USER_LOGIN")


@dataclass(frozen=True)
class Move:
    """`version` took the alias from `previous`. The first release stored the first five fields.

    Attributes:
        action: What kind of move it was.
        version: None if the alias was removed.
        previous: None if it had no holder.
        at: When it was made, or noticed if it was made by hand; None if it is not recorded.
        score: The monitor of `version`, as evaluated or else as stored.
        newest: The newest version that is known to have existed by then.
        forced: Whether `force` made it.
        who: The user who made it.
        why: The sentence that `promote` or `rollback` gave.
        reason: What the user gave as `reason`.
        scores: Those of `version` and `previous`, with the monitor first.
        interval: The confidence interval of the gain, if it was tested.
    """

    action: Action
    version: int | None
    previous: int | None
    at: str | None
    score: float | None
    newest: int | None = None
    forced: bool = False
    who: str | None = None
    why: str | None = None
    reason: str | None = None
    scores: Scores = field(default_factory=dict)
    interval: tuple[float, float] | None = None

    @classmethod
    def parse(cls, key: str, text: str) -> "Move":
        """Read the model's tag `key`."""
        try:
            return msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError:
            raise TrackstopError(f"The model's tag {key} is damaged: mend or delete it.") from None

    def as_tag(self, longest: int = LONGEST_TAG) -> str:
        """JSON that fits a tag: the last metrics go first, and then the ends of the sentences."""
        move = self
        while len(text := json.dumps(asdict(move), ensure_ascii=False)) > longest:
            if most := max(map(len, move.scores.values()), default=0):
                fewer = {v: dict([*each.items()][: most // 2]) for v, each in move.scores.items()}
                move = replace(move, scores=fewer)
            elif move.why:
                move = replace(move, why=move.why[: len(move.why) // 2])
            elif move.reason:
                move = replace(move, reason=move.reason[: len(move.reason) // 2])
            else:
                break
        return text

    def came_after(self, version: Version) -> bool:
        """Whether `version` had been registered when this move was made."""
        if self.newest is not None:
            return version.number <= self.newest
        if self.at is None:
            return False
        return version.created <= datetime.fromisoformat(self.at).timestamp() * 1000


def now() -> str:
    """This moment, as a move stores it."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def current_user() -> str | None:
    """The login for MLflow, else who started the CI job, else the system's user."""
    for variable in _USER_VARIABLES:
        if user := os.environ.get(variable):
            return user[:100]
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return None
