"""An alias and its history, which is one tag of the registered model per move."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from mlflow import MlflowClient
from mlflow.entities.model_registry import RegisteredModel
from mlflow.exceptions import MlflowException

from trackstop.errors import TrackstopError, require
from trackstop.registry.moves import Move
from trackstop.registry.versions import Version, Versions
from trackstop.store import unity
from trackstop.store.queries import finite
from trackstop.store.uris import redact

_HISTORY = re.compile(r"trackstop\.history\.([\w-]+)\.(\d+)\.v\d+")
# The move that is being made. Should its promoter die, it is not taken for a move by hand.
_PENDING = "trackstop.pending."
# The newest version that a promoter has seen while the alias was where the history has it.
_SEEN = "trackstop.seen."
_SPARE_TAGS = 8  # For the next moves, for promoters who wait their turn, and for users.


@dataclass(frozen=True)
class Alias:
    """An alias as it was when read.

    Attributes:
        model: The registered model.
        name: The alias.
        holder: The version that holds it.
        moves: The recorded moves by serial number, in order.
        stored: The registry's record of the model.
    """

    model: str
    name: str
    holder: int | None
    moves: list[tuple[int, Move]]
    stored: RegisteredModel

    @classmethod
    def read(cls, client: MlflowClient, model: str, name: str) -> "Alias":
        """Fetch the alias `name` of `model`."""
        in_any_case = isinstance(client, unity.UnityCatalogClient)
        return cls.of(read_model(client, model), name.lower() if in_any_case else name)

    @classmethod
    def of(cls, stored: RegisteredModel, name: str) -> "Alias":
        """The alias `name` in the registry's record of a model."""
        moves = [
            (int(match[2]), Move.parse(key, text))
            for key, text in stored.tags.items()
            if (match := _HISTORY.fullmatch(key)) and match[1] == name
        ]
        moves.sort(key=lambda item: (item[0], item[1].at or ""))
        holder = stored.aliases.get(name)
        return cls(stored.name, name, None if holder is None else int(holder), moves, stored)

    @classmethod
    def all_of(cls, stored: RegisteredModel) -> list["Alias"]:
        """Every alias that a model has or has had."""
        with_history = {match[1] for key in stored.tags if (match := _HISTORY.fullmatch(key))}
        return [cls.of(stored, name) for name in sorted({*stored.aliases, *with_history})]

    @property
    def newest(self) -> int | None:
        """The model's newest version; None if the registry does not tell."""
        return max((int(each.version) for each in self.stored.latest_versions or ()), default=None)

    @cached_property
    def unrecorded(self) -> Move | None:
        """The move that explains a holder which the history does not end with."""
        expected = self.moves[-1][1].version if self.moves else None
        if self.holder == expected:
            return None
        key = _PENDING + self.name
        if key in self.stored.tags:
            pending = Move.parse(key, self.stored.tags[key])
            if (pending.previous, pending.version) == (expected, self.holder):
                return pending
        return _by_hand(self.holder, expected)

    @cached_property
    def timeline(self) -> list[Move]:
        """Every move, with those by hand that show only as a gap in the record."""
        moves: list[Move] = []
        serials = {serial for serial, _ in self.moves}
        for serial, move in self.moves:
            expected = moves[-1].version if moves else None
            follows_dropped_move = serial > 1 and serial - 1 not in serials
            if move.previous != expected and not follows_dropped_move:
                moves.append(_by_hand(move.previous, expected))
            moves.append(move)
        return [*moves, self.unrecorded] if self.unrecorded else moves

    def completed(self, versions: Versions) -> "Alias":
        """This alias with its unrecorded move in `moves`, though not in the registry.

        MLflow keeps no time for a move by hand, so a version counts as older if anything shows it.
        """
        if (move := self.unrecorded) is None:
            return self
        if move.action == "by hand":
            older = [each.number for each in versions.all if self._predates_move_by_hand(each)]
            move = replace(move, newest=max([move.newest or 0, self._seen, *older]))
        return replace(self, moves=[*self.moves, (self._next_serial, move)])

    def announce(self, client: MlflowClient, move: Move) -> None:
        """Say which move is about to be made."""
        if isinstance(client, unity.UnityCatalogClient):
            self._make_room(client)
        client.set_registered_model_tag(self.model, _PENDING + self.name, _as_tag(client, move))

    def record(self, client: MlflowClient, move: Move) -> None:
        """Append `move` to the history."""
        key = _history_key(self.name, self._next_serial, move)
        client.set_registered_model_tag(self.model, key, _as_tag(client, move))
        with suppress(MlflowException):  # There may be none, and one that stays does no harm.
            client.delete_registered_model_tag(self.model, _PENDING + self.name)

    def note_seen(self, client: MlflowClient, version: Version) -> None:
        """Remember that `version` is older than any move by hand that is yet to come."""
        if self.moves and version.aliases_then is None and not self._has_seen(version):
            with suppress(MlflowException):  # A refusal needs no right to write.
                client.set_registered_model_tag(self.model, _SEEN + self.name, str(version.number))

    @property
    def earlier(self) -> list[int]:
        """The versions that rollbacks lead to, in turn.

        A move by hand can be undone like a promotion, unless it carries a rollback further back.
        """
        holders: list[int] = []
        going_back = False
        for move in self.timeline:
            if move.version is None:
                continue
            goes_on_back = going_back and move.action == "by hand" and move.version in holders
            going_back = move.action == "rollback" or goes_on_back
            if going_back and move.version in holders:
                while holders[-1] != move.version:
                    holders.pop()
            else:
                holders.append(move.version)
        return [version for version in reversed(holders) if version != self.holder]

    @property
    def rolled_back(self) -> set[int]:
        """The versions that lost the alias in a rollback, and have not had it since."""
        lost: set[int | None] = set()
        for move in self.timeline:
            if move.action == "rollback":
                lost.add(move.previous)
            lost.discard(move.version)
        return {version for version in lost if version is not None}

    def overruled(self, version: Version) -> Move | None:
        """The latest rollback or move by hand that was made after `version` was registered."""
        return next((move for move in self._overrulings if move.came_after(version)), None)

    def _make_room(self, client: MlflowClient) -> None:
        """Drop the oldest moves where tags are few: promotions first, since they veto nothing."""
        old = [
            (move.action != "promote", move.at or "", _history_key(each.name, serial, move))
            for each in self.all_of(self.stored)
            for serial, move in each.moves[:-1]
        ]
        excess = len(self.stored.tags) + _SPARE_TAGS - unity.MOST_TAGS
        for _, _, key in sorted(old)[: max(excess, 0)]:
            client.delete_registered_model_tag(self.model, key)

    @cached_property
    def _overrulings(self) -> list[Move]:
        return [move for move in reversed(self.timeline) if move.action != "promote"]

    @property
    def _next_serial(self) -> int:
        return self.moves[-1][0] + 1 if self.moves else 1

    @cached_property
    def _seen(self) -> int:
        return int(finite(self.stored.tags.get(_SEEN + self.name)) or 0)

    def _has_seen(self, version: Version) -> bool:
        at_last_move = bool(self.moves) and self.moves[-1][1].came_after(version)
        return at_last_move or version.number <= self._seen

    def _predates_move_by_hand(self, version: Version) -> bool:
        then = version.aliases_then
        return self._has_seen(version) or (then is not None and then.get(self.name) != self.holder)


def read_model(client: MlflowClient, name: str) -> RegisteredModel:
    """The registry's record of the model `name`, which has to exist."""
    try:
        return client.get_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        raise TrackstopError(
            f"There is no registered model {name!r} in {redact(client.tracking_uri)}. "
            "Pass the name that you gave to `register`."
        ) from None


def require_alias(alias: str) -> None:
    """Refuse an alias that MLflow would, or that leaves no room for its history's keys."""
    ok = isinstance(alias, str) and re.fullmatch(r"(?!(?i:latest|v\d+)$)[\w-]{1,200}", alias)
    expected = "up to 200 letters, digits, '_' and '-', other than 'latest' and 'v<number>'"
    require(bool(ok), "alias", alias, expected)


def _history_key(alias: str, serial: int, move: Move) -> str:
    return f"trackstop.history.{alias}.{serial:04}.v{move.version or 0}"


def _as_tag(client: MlflowClient, move: Move) -> str:
    is_short = isinstance(client, unity.UnityCatalogClient)
    return move.as_tag(unity.LONGEST_TAG) if is_short else move.as_tag()


def _by_hand(version: int | None, previous: int | None) -> Move:
    what = "moved" if version else "removed, or its version deleted,"
    why = f"The alias was {what} outside trackstop."
    newest = max(version or 0, previous or 0)
    return Move("by hand", version, previous, at=None, score=None, newest=newest, why=why)
