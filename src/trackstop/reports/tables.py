"""The tables of a comparison: one row for each run, or for each configuration."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from statistics import fmean, stdev
from typing import Any

import pandas as pd

from trackstop.reports.configurations import Configuration
from trackstop.reports.params import differing_params
from trackstop.reports.ranking import Entry
from trackstop.store.queries import Basis

# Each column's dtype; None leaves it to pandas.
_GROUP = {"rank": "Int64", "monitor": None, "mode": None, "dataset": None}
_OF_A_RUN = {
    "run_id": None,
    "name": None,
    "best_value": "float64",
    "best_epoch": "Int64",
    "best_step": "Int64",
    "reason": None,
    "version": "Int64",
    "model": None,
    **_GROUP,
    "fingerprint": None,
}
_OF_A_CONFIGURATION = {"best_value": "float64", "std": "float64", "n": "Int64", **_GROUP}


@dataclass
class Comparison:
    """A table of runs or configurations, with what is needed to show it.

    Attributes:
        columns: Each column by its name.
        of_runs: Whether a row is a run, rather than a configuration.
        params: The column of each param that differs.
        metrics: The columns of the metrics that were asked for.
        left_out: How many of the experiment's runs are in no row.
        notes: Sentences on those, and on what limits the ranking.
    """

    columns: dict[str, "pd.Series[Any]"]
    of_runs: bool
    params: dict[str, str] = field(default_factory=dict)
    metrics: list[str] = field(default_factory=list)
    left_out: int = 0
    notes: list[str] = field(default_factory=list)

    @property
    def table(self) -> pd.DataFrame:
        """What `compare` returns."""
        table = pd.DataFrame(self.columns)
        table.attrs.update(left_out=self.left_out, notes=self.notes)
        return table

    def add_metric(self, name: str, values: list[float | None]) -> None:
        """Add a column of numbers."""
        self.metrics.append(self._add(name, "metrics.", pd.Series(values, dtype="float64")))

    def add_params(self, rows: Sequence[Mapping[str, str]]) -> None:
        """Add a column of text for each param that differs."""
        for key in differing_params(rows):
            self.params[key] = self._add(key, "params.", pd.Series([row.get(key) for row in rows]))

    def leave_out(self, count: int, why: str) -> None:
        """Count runs that are in no row."""
        if count:
            self.left_out += count
            self.notes.append(f"Left out {count:,} {'run' if count == 1 else 'runs'} {why}.")

    def _add(self, name: str, prefix: str, values: "pd.Series[Any]") -> str:
        while name in self.columns:
            name = prefix + name
        self.columns[name] = values
        return name


def of_runs(groups: Mapping[Basis, list[Entry]], metrics: Sequence[str]) -> Comparison:
    """One row for each run, with a column for each of `metrics`."""
    entries = [entry for group in groups.values() for entry in group]
    rows = [
        {**vars(entry), **vars(basis), "rank": None if entry.best_value is None else rank}
        for basis, group in groups.items()
        for rank, entry in enumerate(group, 1)
    ]
    notes = [
        f"The runs of {basis} were validated on {count} different sets of data, so their values "
        "may not be comparable: see the column fingerprint."
        for basis, group in groups.items()
        if (count := len({entry.fingerprint for entry in group} - {None})) > 1
    ]
    dtypes = dict(_OF_A_RUN)
    if all(entry.best_step is None for entry in entries):
        del dtypes["best_step"]
    if not notes:
        del dtypes["fingerprint"]
    comparison = Comparison(_columns(rows, dtypes), of_runs=True, notes=notes)
    for metric in metrics:
        comparison.add_metric(metric, [entry.metric(metric) for entry in entries])
    comparison.add_params([entry.params for entry in entries])
    return comparison


def of_configurations(
    groups: Mapping[Basis, list[Configuration]], metrics: Sequence[str]
) -> Comparison:
    """One row for each configuration, with the mean and the spread of each of `metrics`."""
    every = [each for group in groups.values() for each in group]
    rows = [
        {
            **vars(basis),
            "best_value": each.best_value,
            "std": _std([run.best_value for run in each.runs if run.best_value is not None]),
            "n": len(each.runs),
            "rank": rank,
        }
        for basis, group in groups.items()
        for rank, each in enumerate(group, 1)
    ]
    comparison = Comparison(_columns(rows, _OF_A_CONFIGURATION), of_runs=False)
    for metric in metrics:
        samples = [[v for r in each.runs if (v := r.metric(metric)) is not None] for each in every]
        comparison.add_metric(metric, [fmean(values) if values else None for values in samples])
        comparison.add_metric(f"{metric}_std", [_std(values) for values in samples])
        if lacking := sum(len(each.runs) for each in every) - sum(map(len, samples)):
            comparison.notes.append(f"The means of {metric!r} lack {lacking:,} of the runs.")
    comparison.add_params([each.params for each in every])
    comparison.notes += [
        f"The configurations of {basis} were validated on different data, so their values may not "
        "be comparable: compare without `over` to see the fingerprints."
        for basis, group in groups.items()
        if _data_differs(group)
    ]
    if len(every) > 1 and all(len(each.runs) == 1 for each in every):
        comparison.notes.append(
            "No two runs share a configuration. If another param changes with each run, such as "
            "an output folder, average over that too."
        )
    return comparison


def _data_differs(group: Sequence[Configuration]) -> bool:
    """Whether two configurations share no fingerprint. Folds differ, but alike in each of them."""
    known = {frozenset(run.fingerprint for run in each.runs if run.fingerprint) for each in group}
    return any(one.isdisjoint(other) for one, other in combinations(known - {frozenset()}, 2))


def _columns(
    rows: Sequence[Mapping[str, Any]], dtypes: Mapping[str, str | None]
) -> dict[str, "pd.Series[Any]"]:
    return {key: pd.Series([row[key] for row in rows], dtype=dtypes[key]) for key in dtypes}


def _std(values: list[float]) -> float | None:
    return stdev(values) if len(values) > 1 else None
