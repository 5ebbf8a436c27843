"""`compare`: an experiment's runs as a table, or as overlaid curves."""

import os
from pathlib import Path

import pandas as pd
from mlflow import MlflowClient

from trackstop.errors import TrackstopError
from trackstop.reports.ranking import Entry, differing_params, rank_runs
from trackstop.store import names
from trackstop.store.connection import connect
from trackstop.store.queries import Basis, choose_experiment, plain_errors, read_points

# Each column's dtype; None leaves it to pandas.
COLUMNS = {
    "run_id": None,
    "name": None,
    "best_value": "float64",
    "best_epoch": "Int64",
    "reason": None,
    "version": "Int64",
    "model": None,
    "rank": "Int64",
    "monitor": None,
    "mode": None,
    "dataset": None,
}
_MAX_CURVES = 10  # There are no more distinct colours.
_MAX_PANELS = 12


def compare(
    experiment: str | None = None,
    *,
    plot: str | os.PathLike[str] | None = None,
    tracking_uri: str | os.PathLike[str] | None = None,
) -> pd.DataFrame:
    """Rank an experiment's runs by their best value, best first.

    Runs with different monitors, modes or dataset labels form separate groups, the largest
    first, and `rank` starts at 1 in each. Runs that trackstop did not make are left out.

    Args:
        experiment: Its name; None for the experiment of the newest run.
        plot: An image file for the overlaid curves of each group's ten best runs.
        tracking_uri: The store; None for the one that MLflow would use.

    Returns:
        One row per run: `run_id`, `name`, `best_value`, `best_epoch`, `reason` ("running" for
        an unfinished run, which has its best so far), `version`, `model`, `rank`, `monitor`,
        `mode` and `dataset`; then, as text, the params that differ. A param named like another
        column gets the prefix ``params.``.

    Raises:
        TrackstopError: If the store or the experiment does not exist.

    Example:
        >>> import trackstop as ts
        >>> ts.compare("digits")[["name", "best_value", "reason"]]  # doctest: +SKIP
             name  best_value    reason
        0    wide       0.071  patience
        1  narrow       0.094  patience
    """
    with plain_errors():
        client = connect(tracking_uri)
        found = choose_experiment(client, experiment)
        groups = rank_runs(client, found.experiment_id) if found else {}
        if plot is not None:
            _plot(client, groups, Path(plot))
    return _table(groups)


def _table(groups: dict[Basis, list[Entry]]) -> pd.DataFrame:
    entries = [entry for group in groups.values() for entry in group]
    rows = [
        {**vars(entry), **vars(basis), "rank": None if entry.best_value is None else rank}
        for basis, group in groups.items()
        for rank, entry in enumerate(group, 1)
    ]
    columns = {key: pd.Series([row[key] for row in rows], dtype=COLUMNS[key]) for key in COLUMNS}
    for key in differing_params(entries):
        column = key
        while column in columns:
            column = f"params.{column}"
        columns[column] = pd.Series([entry.params.get(key) for entry in entries])
    return pd.DataFrame(columns)


def _plot(client: MlflowClient, groups: dict[Basis, list[Entry]], file: Path) -> None:
    from trackstop.reports.figure import Curve, draw_overlay  # matplotlib is slow to import.

    panels: dict[str, list[Curve]] = {}
    for basis, entries in list(groups.items())[:_MAX_PANELS]:
        key = names.mlflow_key(basis.monitor)
        for entry in entries[:_MAX_CURVES]:
            if entry.best_value is not None:
                points = read_points(client, entry.run_id, key)
                curve = Curve(entry.name, [*points], [*points.values()], entry.best_value)
                panels.setdefault(str(basis), []).append(curve)
    if not panels:
        raise TrackstopError("There is nothing to plot: no run has a finite check yet.")
    draw_overlay(panels, file)
