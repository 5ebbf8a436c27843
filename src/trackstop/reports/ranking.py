"""An experiment's runs, best first, from one paged search."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from mlflow import MlflowClient
from mlflow.entities import Run

from trackstop.store import names
from trackstop.store.connection import every
from trackstop.store.queries import Basis, counts_steps, finite, metric_at_best

_PAGE = 1000


@dataclass(frozen=True)
class Entry:
    """One run in a ranking. An unfinished run has its status as its reason."""

    run_id: str
    name: str
    best_value: float | None
    best_epoch: int | None
    best_step: int | None
    counts_steps: bool
    reason: str
    model: str | None
    version: int | None
    fingerprint: str | None
    params: Mapping[str, str]
    metrics: Mapping[str, float]
    tags: Mapping[str, str]
    started: int

    def metric(self, key: str) -> float | None:
        """A metric as at the best check, or else its last value."""
        is_monitor = key == self.tags[names.MONITOR]
        return self.best_value if is_monitor else metric_at_best(self.metrics, key)


@dataclass(frozen=True)
class Ranking:
    """The runs of an experiment.

    Attributes:
        groups: trackstop's runs by basis, the largest group first and each group best first.
        foreign: How many runs trackstop did not make.
    """

    groups: dict[Basis, list[Entry]]
    foreign: int = 0


def rank_runs(client: MlflowClient, experiment_id: str) -> Ranking:
    """Rank an experiment's runs. Of equal runs the earlier one is ahead, as in a promotion."""
    # By id, because a run that starts meanwhile shifts the pages, and one then appears twice.
    found: dict[Basis, dict[str, Entry]] = defaultdict(dict)
    foreign: set[str] = set()
    for run in every(client.search_runs, experiment_ids=[experiment_id], max_results=_PAGE):
        if basis := Basis.of(run.data.tags):
            found[basis][run.info.run_id] = _entry(run, basis)
        else:
            foreign.add(run.info.run_id)
    ranked = {}
    for basis in sorted(found, key=lambda basis: len(found[basis]), reverse=True):
        runs = found[basis].values()
        ranked[basis] = sorted(runs, key=lambda run: (basis.order(run.best_value), run.started))
    return Ranking(ranked, len(foreign))


def _entry(run: Run, basis: Basis) -> Entry:
    tags, metrics = run.data.tags, run.data.metrics
    if names.STOP_REASON in tags:
        # These describe the stored weights, which the metrics may be ahead of.
        value, epoch = finite(tags.get(names.BEST_VALUE)), _whole(tags.get(names.BEST_EPOCH))
        step = _whole(tags.get(names.BEST_STEP))
    else:
        value = finite(metrics.get(names.best_key(basis.monitor)))
        epoch, step = _whole(metrics.get("best_epoch")), _whole(metrics.get("best_step"))
    has_own_column = {("monitor", basis.monitor), ("mode", basis.mode)}
    return Entry(
        run_id=run.info.run_id,
        name=run.info.run_name,
        best_value=value,
        best_epoch=epoch,
        best_step=step,
        counts_steps=counts_steps(run),
        reason=tags.get(names.STOP_REASON) or run.info.status.lower(),
        model=tags.get(names.MODEL_NAME),
        version=_whole(tags.get(names.MODEL_VERSION)),
        fingerprint=tags.get(names.FINGERPRINT) or None,
        params=dict(param for param in run.data.params.items() if param not in has_own_column),
        metrics=metrics,
        tags=tags,
        started=run.info.start_time or 0,
    )


def _whole(stored: str | float | None) -> int | None:
    number = None if stored is None else finite(stored)
    return None if number is None else int(number)
