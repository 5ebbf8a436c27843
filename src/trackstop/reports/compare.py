"""`compare`: an experiment's runs, or its configurations, as a table and as overlaid curves."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from trackstop.errors import TrackstopError, require
from trackstop.reports import tables
from trackstop.reports.configurations import is_complete, pool
from trackstop.reports.ranking import Ranking, rank_runs
from trackstop.store import names
from trackstop.store.connection import connect
from trackstop.store.queries import choose_experiment, plain_errors

_log = logging.getLogger("trackstop")


def compare(
    experiment: str | None = None,
    *,
    over: str | Sequence[str] | None = None,
    metrics: str | Sequence[str] | None = None,
    plot: str | os.PathLike[str] | None = None,
    tracking_uri: str | os.PathLike[str] | None = None,
) -> pd.DataFrame:
    """Rank an experiment's runs by their best value, best first.

    Runs with different monitors, modes or dataset labels form separate groups, the largest
    first, and `rank` starts at 1 in each. Runs that trackstop did not make are left out. The
    table's ``attrs["left_out"]`` counts them, and ``attrs["notes"]``, which are logged too, say so.

    Args:
        experiment: Its name; None for the experiment of the newest run.
        over: One or more params to average over, such as "seed"; "dataset" pools the labels.
            Runs that are unfinished, were cut short or have no finite check are left out then.
        metrics: Further metrics to show: as at the best check, or else their last value.
        plot: An image file for the overlaid curves of each group's ten best rows.
        tracking_uri: The store; None for the one that MLflow would use.

    Returns:
        One row per run: `run_id`, `name`, `best_value`, `best_epoch`, `best_step` (if a run has
        one), `reason` ("running" for an unfinished run, which has its best so far), `version`,
        `model`, `rank`, `monitor`, `mode`, `dataset` and `fingerprint` (if they differ within a
        group); the metrics; then, as text, the params that differ. A metric or param that is
        named like another column gets the prefix ``metrics.`` or ``params.``.

        With `over`, one row per configuration: `best_value` (the mean), `std`, `n`, `rank`,
        `monitor`, `mode` and `dataset`; each metric's mean, and its ``_std``; and the params.

    Raises:
        TrackstopError: If the store or the experiment does not exist, or no run has a param of
            `over` or one of the `metrics`.

    Example:
        >>> import trackstop as ts
        >>> ts.compare("digits")[["name", "best_value", "reason"]]  # doctest: +SKIP
             name  best_value    reason
        0    wide       0.071  patience
        1  narrow       0.094  patience
        >>> ts.compare("digits", over="seed")[["hidden", "best_value", "n"]]  # doctest: +SKIP
          hidden  best_value  n
        0    256       0.074  5
        1     16       0.092  5
    """
    comparison = make_comparison(experiment, over, metrics, plot, tracking_uri)
    for note in comparison.notes:
        _log.warning("trackstop: %s", note)
    return comparison.table


def make_comparison(
    experiment: str | None,
    over: str | Sequence[str] | None = None,
    metrics: str | Sequence[str] | None = None,
    plot: str | os.PathLike[str] | None = None,
    tracking_uri: str | os.PathLike[str] | None = None,
) -> tables.Comparison:
    """The work of `compare`, which describes the arguments."""
    over, metrics = _names("over", over), _names("metrics", metrics)
    with plain_errors():
        client = connect(tracking_uri)
        found = choose_experiment(client, experiment)
        ranking = rank_runs(client, found.experiment_id) if found else Ranking({})
        _require_logged(metrics, ranking)
        pooled = pool(ranking.groups, over) if over else None
        if plot is not None:
            from trackstop.reports import overlay  # matplotlib is slow to import.

            if pooled is None:
                overlay.plot_runs(client, ranking.groups, Path(plot))
            else:
                overlay.plot_configurations(client, pooled, Path(plot))
    if pooled is None:
        comparison = tables.of_runs(ranking.groups, metrics)
    else:
        comparison = tables.of_configurations(pooled, metrics)
        incomplete = sum(not is_complete(e) for group in ranking.groups.values() for e in group)
        comparison.leave_out(incomplete, "without a final best value: running, cut short or failed")
    comparison.leave_out(ranking.foreign, "that trackstop did not make")
    return comparison


def _require_logged(metrics: Sequence[str], ranking: Ranking) -> None:
    entries = [entry for group in ranking.groups.values() for entry in group]
    logged = {key for entry in entries for key in entry.metrics} if metrics else set()
    for metric in metrics:
        if entries and names.mlflow_key(metric) not in logged:
            raise TrackstopError(f"No run logged {metric!r}: name one of {sorted(logged)!r:.600}.")


def _names(option: str, given: str | Sequence[str] | None) -> list[str]:
    listed = [] if given is None else [given] if isinstance(given, str) else given
    ok = isinstance(listed, Sequence) and all(isinstance(name, str) and name for name in listed)
    require(ok, option, given, "a name, or a list of names")
    return list(dict.fromkeys(listed))
