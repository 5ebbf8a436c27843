"""An alias and its history, which is one tag of the registered model per move."""

import json
import re
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Literal

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from trackstop.errors import TrackstopError, require
from trackstop.registry.versions import Version
from trackstop.store.uris import redact

Action = Literal["promote", "rollback"]


@dataclass(frozen=True)
class Move:
    """`version` took the alias from `previous`, at a UTC time, with this best value."""

    action: Action
    version: int
    previous: int | None
    at: str
    score: float | None

    @classmethod
    def now(cls, action: Action, version: Version, previous: int | None) -> "Move":
        """A move that is made at this moment."""
        at = datetime.now(UTC).isoformat(timespec="milliseconds")
        score = version.score.value if version.score else None
        return cls(action, version.number, previous, at, score)


@dataclass(frozen=True)
class Alias:
    """An alias as it was when read: who holds it, and its moves by serial number, in order."""

    model: str
    name: str
    holder: int | None
    moves: list[tuple[int, Move]]

    @classmethod
    def read(cls, client: MlflowClient, model: str, name: str) -> "Alias":
        """Fetch the alias `name` of `model`."""
        try:
            stored = client.get_registered_model(model)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            raise TrackstopError(
                f"There is no registered model {model!r} in {redact(client.tracking_uri)}. "
                "Pass the name that you gave to `register`."
            ) from None
        pattern = re.compile(rf"{re.escape(_prefix(name))}(\d+)\.v\d+")
        moves = [
            (int(match[1]), _parse(key, text))
            for key, text in stored.tags.items()
            if (match := pattern.fullmatch(key))
        ]
        moves.sort(key=lambda item: (item[0], item[1].at))
        holder = stored.aliases.get(name)
        return cls(model, name, None if holder is None else int(holder), moves)

    def record(self, client: MlflowClient, move: Move) -> None:
        """Append `move` to the history."""
        serial = self.moves[-1][0] + 1 if self.moves else 1
        key = f"{_prefix(self.name)}{serial:04}.v{move.version}"
        client.set_registered_model_tag(self.model, key, json.dumps(asdict(move)))

    @property
    def earlier(self) -> list[int]:
        """The versions that rollbacks lead to, in turn.

        The alias may have been moved by hand too, which shows as a holder that the last move did
        not name. Going to a version that is already in the list counts as going back to it.
        """
        holders: list[int] = []

        def go_to(version: int | None) -> None:
            if version in holders:
                while holders[-1] != version:
                    holders.pop()
            elif version is not None:
                holders.append(version)

        for _, move in self.moves:
            go_to(move.previous)
            if move.action == "promote":
                holders.append(move.version)
            else:
                go_to(move.version)
        go_to(self.holder)
        return [version for version in reversed(holders) if version != self.holder]

    @property
    def rolled_back(self) -> set[int]:
        """The versions that lost the alias in a rollback, and have not had it since."""
        lost: set[int] = set()
        for _, move in self.moves:
            if move.action == "rollback" and move.previous is not None:
                lost.add(move.previous)
            lost.discard(move.version)
        return lost - {self.holder}


def require_alias(alias: str) -> None:
    """Refuse an alias that MLflow would, or that leaves no room for its history's keys."""
    ok = isinstance(alias, str) and re.fullmatch(r"(?!(?i:latest|v\d+)$)[\w-]{1,200}", alias)
    expected = "up to 200 letters, digits, '_' and '-', other than 'latest' and 'v<number>'"
    require(bool(ok), "alias", alias, expected)


def _prefix(alias: str) -> str:
    return f"trackstop.history.{alias}."


def _parse(key: str, text: str) -> Move:
    try:
        fields = json.loads(text)
        return Move(**{name: fields[name] for name in Move.__annotations__})
    except (ValueError, TypeError, KeyError):
        raise TrackstopError(f"The model's tag {key} is damaged: mend or delete it.") from None
