"""An experiment's runs, best first, from one paged search."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mlflow import MlflowClient
from mlflow.entities import Run

from trackstop.store import names
from trackstop.store.connection import every
from trackstop.store.queries import Basis, finite

_PAGE = 1000


@dataclass(frozen=True)
class Entry:
    """One run in a ranking. An unfinished run has its status as its reason."""

    run_id: str
    name: str
    best_value: float | None
    best_epoch: int | None
    reason: str
    model: str | None
    version: int | None
    params: Mapping[str, str]
    started: int


def rank_runs(client: MlflowClient, experiment_id: str) -> dict[Basis, list[Entry]]:
    """Group trackstop's runs by basis, the largest group first and each group best first.

    Of equal runs the earlier one is ahead, as in a promotion.
    """
    # By id, because a run that starts meanwhile shifts the pages, and one then appears twice.
    found: dict[Basis, dict[str, Entry]] = defaultdict(dict)
    for run in every(client.search_runs, experiment_ids=[experiment_id], max_results=_PAGE):
        if basis := Basis.of(run.data.tags):
            found[basis][run.info.run_id] = _entry(run, basis)
    ranked = {}
    for basis in sorted(found, key=lambda basis: len(found[basis]), reverse=True):
        runs = found[basis].values()
        ranked[basis] = sorted(runs, key=lambda run: (basis.order(run.best_value), run.started))
    return ranked


def differing_params(entries: Sequence[Entry]) -> list[str]:
    """The params that the runs do not all share, those that every run has first."""
    values: dict[str, list[str]] = defaultdict(list)
    for entry in entries:
        for key, value in entry.params.items():
            values[key].append(value)
    in_all = [key for key, seen in values.items() if len(seen) == len(entries)]
    in_some = values.keys() - in_all
    differing = [key for key in in_all if len(set(values[key])) > 1]
    return sorted(differing) + sorted(in_some)


def _entry(run: Run, basis: Basis) -> Entry:
    tags, metrics = run.data.tags, run.data.metrics
    if names.STOP_REASON in tags:
        # These describe the stored weights, which the metrics may be ahead of.
        value, epoch = finite(tags.get(names.BEST_VALUE)), finite(tags.get(names.BEST_EPOCH))
    else:
        value = finite(metrics.get(names.best_key(basis.monitor)))
        epoch = finite(metrics.get("best_epoch"))
    version = finite(tags.get(names.MODEL_VERSION))
    has_own_column = {("monitor", basis.monitor), ("mode", basis.mode)}
    return Entry(
        run_id=run.info.run_id,
        name=run.info.run_name,
        best_value=value,
        best_epoch=None if epoch is None else int(epoch),
        reason=tags.get(names.STOP_REASON) or run.info.status.lower(),
        model=tags.get(names.MODEL_NAME),
        version=None if version is None else int(version),
        params=dict(param for param in run.data.params.items() if param not in has_own_column),
        started=run.info.start_time or 0,
    )
