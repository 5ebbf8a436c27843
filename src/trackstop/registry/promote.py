"""`promote` and `rollback`: moving an alias safely to the version that was chosen."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from mlflow import MlflowClient

from trackstop.errors import require, require_int, require_number
from trackstop.registry.aliases import Action, Alias, Move, require_alias
from trackstop.registry.choice import Choice, choose_best, choose_earlier, choose_named
from trackstop.registry.claims import claim
from trackstop.registry.versions import Versions
from trackstop.store import names
from trackstop.store.connection import connect
from trackstop.store.queries import plain_errors


@dataclass(frozen=True)
class Promotion:
    """The outcome of `promote` or `rollback`; for a dry run, what it would have been.

    Attributes:
        promoted: Whether the alias moved.
        version: The version that holds the alias now; None if none does.
        previous: The version that held it before; the same as `version` if it did not move.
        reason: Why, as a sentence.

    Example:
        >>> outcome = Promotion(True, 3, 1, "@champion goes to version 3, which beats version 1.")
        >>> if outcome.promoted:
        ...     print(f"Deploy version {outcome.version}.")
        Deploy version 3.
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

    Example:
        >>> import trackstop as ts
        >>> ts.promote("digits", min_gain=0.005).reason  # doctest: +SKIP
        '@champion goes to version 3 (val_loss 0.071), which beats version 1 (val_loss 0.094).'
    """
    names.require_model_name("name", name)
    require_alias(alias)
    require_number("min_gain", min_gain, 0)
    if version is not None:
        require_int("version", version, 1)
    require(not force or version is not None, "force", force, "a version to force as well")
    with plain_errors():
        client = connect(tracking_uri)
        versions = Versions(client, name)
        if version is None:
            choose = partial(choose_best, versions, min_gain=min_gain)
        else:
            choose = partial(choose_named, versions, number=version, min_gain=min_gain, force=force)
        return _move(client, Alias.read(client, name, alias), "promote", choose, dry_run)


def rollback(
    name: str,
    *,
    alias: str = "champion",
    dry_run: bool = False,
    tracking_uri: str | os.PathLike[str] | None = None,
) -> Promotion:
    """Give `alias` back to the version that held it before; each call goes one step further.

    Versions that have been deleted are skipped. At the start of the history nothing changes.

    Args:
        name: The registered model.
        alias: The alias to move.
        dry_run: Change nothing, and return what would happen.
        tracking_uri: The store; None for the one that MLflow would use.

    Raises:
        TrackstopError: If the store or the model does not exist.

    Example:
        >>> import trackstop as ts
        >>> outcome = ts.rollback("digits")  # doctest: +SKIP
        >>> outcome.previous, outcome.version  # doctest: +SKIP
        (3, 1)
    """
    names.require_model_name("name", name)
    require_alias(alias)
    with plain_errors():
        client = connect(tracking_uri)
        choose = partial(choose_earlier, Versions(client, name))
        return _move(client, Alias.read(client, name, alias), "rollback", choose, dry_run)


def _move(
    client: MlflowClient,
    alias: Alias,
    action: Action,
    choose: Callable[[Alias], Choice],
    dry_run: bool,
) -> Promotion:
    """Move the alias to the chosen version, under the model's lock.

    The first choice fetches all versions, so it is made before the lock is taken. It is made
    again under the lock, against the holder of that moment.
    """
    choice = choose(alias)
    if choice.version and dry_run:
        return Promotion(True, choice.version.number, alias.holder, f"Dry run: {choice.reason}")
    unrecorded: Move | None = None  # A move during which this process stalled and lost the lock.
    while choice.version:
        with claim(client, alias.model) as still_held:
            moves_before = alias.moves
            alias = Alias.read(client, alias.model, alias.name)
            if unrecorded and alias.holder == unrecorded.version:
                if alias.moves == moves_before:  # Nobody else moved it, so the move stands.
                    alias.record(client, unrecorded)
                    return Promotion(True, unrecorded.version, unrecorded.previous, choice.reason)
                # It overwrote the move of whoever took the lock: put that one back.
                _, their_move = alias.moves[-1]
                _set_alias(client, alias, their_move.version)
                alias = Alias.read(client, alias.model, alias.name)
            choice = choose(alias)
            if choice.version:
                move = Move.now(action, choice.version, alias.holder)
                _set_alias(client, alias, move.version)
                if still_held():
                    alias.record(client, move)
                    return Promotion(True, move.version, move.previous, choice.reason)
                unrecorded = move
    return Promotion(False, alias.holder, alias.holder, choice.reason)


def _set_alias(client: MlflowClient, alias: Alias, version: int) -> None:
    client.set_registered_model_alias(alias.model, alias.name, str(version))
