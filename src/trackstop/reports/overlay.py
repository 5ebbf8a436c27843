"""The curves of a comparison's best runs, or the mean curves of its best configurations."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from mlflow import MlflowClient

from trackstop.errors import TrackstopError
from trackstop.reports import figure
from trackstop.reports.configurations import Configuration
from trackstop.reports.params import differing_params, without_twins
from trackstop.reports.ranking import Entry
from trackstop.store import names
from trackstop.store.queries import Basis, read_checks

_Line = tuple[str, float, Sequence[Entry]]
"""A label, a best value, and the runs whose curves are averaged."""
_Points = Sequence[tuple[int, float]]

_MAX_CURVES = 10  # There are no more distinct colours.
_MAX_PANELS = 12


def plot_runs(client: MlflowClient, groups: Mapping[Basis, list[Entry]], file: Path) -> None:
    """Draw the monitor of each group's best runs to `file`."""
    lines: dict[Basis, list[_Line]] = {
        basis: [(run.name, run.best_value, [run]) for run in runs if run.best_value is not None]
        for basis, runs in groups.items()
    }
    _plot(client, lines, file)


def plot_configurations(
    client: MlflowClient, groups: Mapping[Basis, list[Configuration]], file: Path
) -> None:
    """Draw the mean and the spread of the monitor for each group's best configurations."""
    lines: dict[Basis, list[_Line]] = {}
    for basis, configurations in groups.items():
        shown = configurations[:_MAX_CURVES]
        params = [each.params for each in shown]
        keys = without_twins(differing_params(params), params)
        labels = [" ".join(f"{key}={each[key]}" for key in keys if key in each) for each in params]
        lines[basis] = [
            (label or "all runs", each.best_value, each.runs)
            for label, each in zip(labels, shown, strict=True)
        ]
    _plot(client, lines, file)


def _plot(client: MlflowClient, groups: Mapping[Basis, list[_Line]], file: Path) -> None:
    panels: dict[str, list[figure.Curve]] = {}
    for basis, lines in list(groups.items())[:_MAX_PANELS]:
        shown, key = lines[:_MAX_CURVES], names.mlflow_key(basis.monitor)
        every = [run for _, _, runs in shown for run in runs]
        checks = {run.run_id: read_checks(client, run.run_id, run.tags, key) for run in every}
        # Steps and checks cannot share an axis, but every run has checks.
        by_step = all(run.counts_steps and _never_goes_back(checks[run.run_id]) for run in every)
        for run in every:
            if run.counts_steps and not by_step:
                checks[run.run_id] = list(enumerate(value for _, value in checks[run.run_id]))
        for label, best_value, runs in shown:
            curves = [checks[run.run_id] for run in runs]
            x, mean, spread = _average(curves)
            curve = figure.Curve(label, x, mean, best_value, "step" if by_step else "check", spread)
            panels.setdefault(str(basis), []).append(curve)
    if not panels:
        raise TrackstopError("There is nothing to plot: no run has a finite check yet.")
    figure.draw_overlay(panels, file)


def _never_goes_back(points: _Points) -> bool:
    return all(before <= after for (before, _), (after, _) in pairwise(points))


def _average(curves: Sequence[_Points]) -> tuple[list[int], list[float], list[float] | None]:
    """The x, mean and standard deviation, as far as all runs reach: a mean of fewer would jump."""
    curves = [points for points in curves if points] or [[]]
    places = [[place for place, _ in points] for points in curves]
    series = [[value for _, value in points] for points in curves]
    if len(curves) == 1:
        return places[0], series[0], None
    first, last = max(each[0] for each in places), min(each[-1] for each in places)
    x = sorted({place for each in places for place in each if first <= place <= last})
    with np.errstate(all="ignore"):
        values = np.array([np.interp(x, *run) for run in zip(places, series, strict=True)])
        return x, values.mean(0).tolist(), values.std(0, ddof=1).tolist()
