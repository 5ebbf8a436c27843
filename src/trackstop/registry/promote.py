"""`promote` and `rollback`: who should hold an alias, and moving it there safely."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from mlflow import MlflowClient

from trackstop.controllers.comparison import beats
from trackstop.errors import require, require_int, require_number
from trackstop.registry.aliases import Action, Alias, Move, require_alias
from trackstop.registry.claims import claim
from trackstop.registry.versions import Version, Versions
from trackstop.store import names
from trackstop.store.connection import connect
from trackstop.store.queries import plain_errors

# The version that is to take the alias, if any, and why.
_Verdict = tuple[Version | None, str]


@dataclass(frozen=True)
class Promotion:
    """The outcome of `promote` or `rollback`; for a dry run, what it would have been.

    Attributes:
        promoted: Whether the alias moved.
        version: The version that holds the alias now; None if none does.
        previous: The version that held it before; the same as `version` if it did not move.
        reason: Why, as a sentence.
    """

    promoted: bool
    version: int | None
    previous: int | None
    reason: str


def promote(
    name: str,
    *,
    alias: str = "champion",
    version: int | None = None,
    min_gain: float = 0,
    force: bool = False,
    dry_run: bool = False,
    tracking_uri: str | os.PathLike[str] | None = None,
) -> Promotion:
    """Give `alias` to the best eligible version, if it beats the holder by more than `min_gain`.

    Only versions with the holder's monitor, mode and dataset label compete. A version is not
    eligible if its run failed or was interrupted, pruned or deleted. One that was rolled back is
    passed over unless `version` names it. Concurrent calls take turns, across machines too.

    Args:
        name: The registered model.
        alias: The alias to move.
        version: Consider only this version. It has to be eligible and beat the holder too.
        min_gain: The margin, in the monitor's units.
        force: With `version`, do not compare it with the holder.
        dry_run: Change nothing, and return what would happen.
        tracking_uri: The store; None for the one that MLflow would use.

    Raises:
        TrackstopError: If the store, the model or the version does not exist.
    """
    names.require_model_name("name", name)
    require_alias(alias)
    require_number("min_gain", min_gain, 0)
    if version is not None:
        require_int("version", version, 1)
    require(not force or version is not None, "force", force, "a version to force as well")
    with plain_errors():
        client = connect(tracking_uri)
        judge = partial(_judge, Versions(client, name), version, min_gain, force)
        return _settle(client, Alias.read(client, name, alias), "promote", judge, dry_run)


def rollback(
    name: str,
    *,
    alias: str = "champion",
    dry_run: bool = False,
    tracking_uri: str | os.PathLike[str] | None = None,
) -> Promotion:
    """Give `alias` back to the version that held it before; each call goes one step further.

    Versions that have been deleted are skipped. At the start of the history nothing changes.
    The arguments are those of `promote`.

    Raises:
        TrackstopError: If the store or the model does not exist.
    """
    names.require_model_name("name", name)
    require_alias(alias)
    with plain_errors():
        client = connect(tracking_uri)
        judge = partial(_step_back, Versions(client, name))
        return _settle(client, Alias.read(client, name, alias), "rollback", judge, dry_run)


def _settle(
    client: MlflowClient,
    alias: Alias,
    action: Action,
    judge: Callable[[Alias], _Verdict],
    dry_run: bool,
) -> Promotion:
    """Carry out a verdict. The first, slow one is reached before the lock is taken."""
    target, reason = judge(alias)
    unrecorded: Move | None = None
    while target and not dry_run:
        with claim(client, alias.model) as still_held:
            before, alias = alias, Alias.read(client, alias.model, alias.name)
            if unrecorded and alias.holder == unrecorded.version:
                if alias.moves == before.moves:
                    alias.record(client, unrecorded)
                    return Promotion(True, unrecorded.version, unrecorded.previous, reason)
                # We stalled, lost the lock and then overwrote the move of whoever took it.
                _point(client, alias, alias.moves[-1][1].version)
                alias = Alias.read(client, alias.model, alias.name)
            target, reason = judge(alias)
            if target:
                unrecorded = Move.now(action, target, alias.holder)
                _point(client, alias, target.number)
                if still_held():
                    alias.record(client, unrecorded)
                    break
    if target is None:
        return Promotion(False, alias.holder, alias.holder, reason)
    return Promotion(True, target.number, alias.holder, f"Dry run: {reason}" if dry_run else reason)


def _point(client: MlflowClient, alias: Alias, version: int) -> None:
    client.set_registered_model_alias(alias.model, alias.name, str(version))


def _step_back(versions: Versions, alias: Alias) -> _Verdict:
    for number in alias.earlier:
        if target := versions.find(number):
            return target, f"@{alias.name} goes back to {target}, which held it before."
    return None, f"No version that still exists held @{alias.name} earlier."


def _judge(
    versions: Versions, number: int | None, min_gain: float, force: bool, alias: Alias
) -> _Verdict:
    holder = None if alias.holder is None else versions.get(alias.holder)
    if number is None:
        return _judge_all(versions, holder, min_gain, alias)
    candidate = versions.get(number)
    if number == alias.holder:
        return None, f"@{alias.name} is already {candidate}."
    if flaw := versions.flaw(candidate):
        return None, f"Version {number} is not eligible: {flaw}."
    if force:
        return candidate, f"@{alias.name} goes to {candidate}, by force."
    return _duel(candidate, holder, min_gain, alias.name)


def _judge_all(
    versions: Versions, holder: Version | None, min_gain: float, alias: Alias
) -> _Verdict:
    """Send the best eligible version against the holder, and name any that was passed over."""
    others = [version for version in versions.ranked if version.number != alias.holder]
    rivals = [version for version in others if holder is None or version.basis == holder.basis]
    rolled_back = alias.rolled_back
    allowed = [version for version in rivals if version.number not in rolled_back]
    best = versions.first_eligible(allowed)
    if best is None:
        stays = f"stays with {holder}: no comparable" if holder else "has no holder, and no"
        target, reason = None, f"@{alias.name} {stays} version is eligible."
    elif other := versions.first_eligible(v for v in allowed if v.basis != best.basis):
        return None, (
            f"@{alias.name} has no holder, and the versions cannot be ranked: version "
            f"{best.number} is scored by {best.basis}, version {other.number} by {other.basis}. "
            "Name the version to start with."
        )
    else:
        target, reason = _duel(best, holder, min_gain, alias.name)
    if rivals and (top := rivals[0]) != best:
        why = "it was rolled back" if top.number in rolled_back else versions.flaw(top)
        reason += f" Passed over {top}: {why}."
    if holder and not target and len(rivals) < len(others):
        newest = max((v for v in others if v.basis != holder.basis), key=lambda v: v.number)
        reason += f" {_incomparable(newest, holder)}"
    return target, reason


def _duel(candidate: Version, holder: Version | None, min_gain: float, alias: str) -> _Verdict:
    if holder is None:
        return candidate, f"@{alias} goes to {candidate}; it had no holder."
    new, old = candidate.score, holder.score
    if new is None or old is None or new.basis != old.basis:
        return None, f"@{alias} stays with {holder}. {_incomparable(candidate, holder)}"
    gain = new.basis.order(old.value) - new.basis.order(new.value)
    # A gain of exactly the margin, as from 0.7 to 0.8 with 0.1, must not pass by a rounding error.
    if beats(new.value, old.value, new.basis.mode, min_delta=min_gain * (1 + 1e-9)):
        return candidate, f"@{alias} goes to {candidate}, which beats {holder}."
    shortfall = "is no better"
    if gain > 0:
        shortfall = f"gains {gain:.6g}, not more than min_gain {min_gain:g}"
    return None, f"@{alias} stays with {holder}: {candidate} {shortfall}."


def _incomparable(candidate: Version, holder: Version) -> str:
    held = f"by {holder.basis}" if holder.basis else "not at all, as trackstop did not register it"
    return (
        f"Version {candidate.number} cannot be compared: it is scored by {candidate.basis}, and "
        f"the holder {held}. To replace the holder anyway, name a version and force it."
    )
