"""`history`: the moves of an alias as a table."""

import os

import pandas as pd

from trackstop.registry.aliases import Alias, require_alias
from trackstop.registry.moves import Move
from trackstop.store import names
from trackstop.store.connection import connect
from trackstop.store.queries import plain_errors

_COLUMNS = {
    "when": "datetime64[ms, UTC]",
    "who": "object",
    "what": "object",
    "version": "Int64",
    "previous": "Int64",
    "why": "object",
    "reason": "object",
    "score": "float64",
    "previous_score": "float64",
    "gain_low": "float64",
    "gain_high": "float64",
    "scores": "object",
}


def history(
    name: str, alias: str = "champion", *, tracking_uri: str | os.PathLike[str] | None = None
) -> pd.DataFrame:
    """List the moves of an alias, oldest first, including those made outside trackstop.

    Args:
        name: The registered model.
        alias: The alias.
        tracking_uri: The store; None for the one that MLflow would use.

    Returns:
        One row per move: `when` (UTC), `who`, `what` ("promote", "force", "rollback" or "by
        hand"), the new holder `version`, the `previous` one, `why` (the verdict's sentences),
        your own `reason`, the monitor's `score` and `previous_score`, the tested gain's interval
        from `gain_low` to `gain_high`, and `scores`, every metric of the two by version. A move
        by hand has no `who`, and its `when` is when a promotion or rollback first noticed it.

    Raises:
        TrackstopError: If the store or the model does not exist.

    Example:
        >>> import trackstop as ts
        >>> ts.history("digits")[["what", "version", "previous", "score"]]  # doctest: +SKIP
               what  version  previous  score
        0   promote        1      <NA>  0.094
        1   promote        3         1  0.071
        2  rollback        1         3  0.094
    """
    names.require_model_name("name", name)
    require_alias(alias)
    with plain_errors():
        rows = [_row(move) for move in Alias.read(connect(tracking_uri), name, alias).timeline]
    return pd.DataFrame(rows, columns=list(_COLUMNS), dtype=object).astype(_COLUMNS)


def _row(move: Move) -> dict[str, object]:
    low, high = move.interval or (None, None)
    return {
        "when": pd.Timestamp(move.at) if move.at else None,
        "who": move.who,
        "what": "force" if move.forced else move.action,
        "version": move.version,
        "previous": move.previous,
        "why": move.why,
        "reason": move.reason,
        "score": move.score,
        "previous_score": next(iter(move.scores.get(move.previous or 0, {}).values()), None),
        "gain_low": low,
        "gain_high": high,
        "scores": move.scores,
    }
