"""Moving an alias to the chosen version, in turn with other promoters."""

from collections.abc import Callable
from dataclasses import replace

from trackstop.registry.aliases import Alias
from trackstop.registry.choice import Choice
from trackstop.registry.claims import claim
from trackstop.registry.gates import Vetoes
from trackstop.registry.moves import Move, current_user, now
from trackstop.registry.versions import Version, Versions


def move_alias(
    versions: Versions, alias: Alias, choose: Callable[[Alias], Choice], reason: str | None
) -> tuple[Choice, int | None]:
    """Act on what `choose` says. Return its last choice, and the holder that this was made for.

    Choosing may take long, so it is done outside the model's lock. The choice stands if the alias
    is as it was once the lock is held, and is made again if not.
    """
    client = versions.client
    while True:
        if alias.unrecorded:
            alias = _record_outside_move(versions, alias)
        choice = choose(alias)
        if choice.version is None:
            return choice, alias.holder
        with claim(client, alias.model) as still_held:
            chosen_for, alias = alias, Alias.read(client, alias.model, alias.name)
            same = (alias.holder, alias.moves) == (chosen_for.holder, chosen_for.moves)
            same = same and _veto(alias, choice.version) == _veto(chosen_for, choice.version)
            if not same or not versions.is_unchanged(choice.version):
                continue
            move = _as_move(choice, alias, reason)
            alias.announce(client, move)
            client.set_registered_model_alias(alias.model, alias.name, str(move.version))
            if still_held():
                alias.record(client, move)
                return choice, move.previous
        if _mend(versions, alias, move):
            return choice, move.previous
        alias = Alias.read(client, alias.model, alias.name)


def _veto(alias: Alias, version: Version) -> str | None:
    """What stands against `version`. The model's other aliases have a say in that."""
    return Vetoes(alias).against(version)


def _record_outside_move(versions: Versions, alias: Alias) -> Alias:
    """Put a move by hand, or a dead promoter's, into the history. A live promoter's is awaited."""
    client = versions.client
    alias.completed(versions)  # This lists the versions, which is too slow to do under the lock.
    with claim(client, alias.model):
        alias = Alias.read(client, alias.model, alias.name)
        if alias.unrecorded:
            _, move = alias.completed(versions).moves[-1]
            alias.record(client, replace(move, at=move.at or now()))
            alias = Alias.read(client, alias.model, alias.name)
    return alias


def _mend(versions: Versions, before: Alias, move: Move) -> bool:
    """This process stalled and lost the lock during `move`. Return whether the move stands."""
    client = versions.client
    with claim(client, before.model):
        alias = Alias.read(client, before.model, before.name)
        if alias.holder != move.version:
            return False
        if alias.moves == before.moves:
            alias.record(client, move)
            return True
        _, latest = alias.moves[-1]
        if latest.version == move.version:
            return latest.at == move.at  # Another promoter may have recorded it.
        # It overwrote the move of whoever took the lock: put that one back.
        if latest.version is None:
            client.delete_registered_model_alias(alias.model, alias.name)
        else:
            client.set_registered_model_alias(alias.model, alias.name, str(latest.version))
        return False


def _as_move(choice: Choice, alias: Alias, reason: str | None) -> Move:
    assert choice.version
    number = choice.version.number
    scores = {v: values for v, values in choice.scores.items() if v in (number, alias.holder)}
    return Move(
        action="rollback" if choice.verdict == "rolled back" else "promote",
        version=number,
        previous=alias.holder,
        at=now(),
        score=next(iter(scores.get(number, {}).values()), None),
        newest=alias.newest,
        forced=choice.verdict == "forced",
        who=current_user(),
        why=choice.reason,
        reason=reason,
        scores=scores,
        interval=choice.interval,
    )
