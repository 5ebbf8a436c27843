"""The curves of the runs that `Prune` compares a run with."""

import math
import threading
from collections.abc import Hashable, Mapping

from cachetools import LRUCache
from mlflow import MlflowClient
from mlflow.entities import Run

from trackstop.controllers.siblings import SiblingCurve
from trackstop.errors import require_choice
from trackstop.store import names
from trackstop.store.connection import every
from trackstop.store.queries import counts_steps, read_points

_RUNS_PER_REFRESH = 100
_MAX_CHECKS = 1_000_000
# By run id and metric, for the whole process: each run of a sweep needs the runs before it.
_cache: "LRUCache[tuple[str, str], tuple[Hashable, SiblingCurve]]" = LRUCache(
    2 * _MAX_CHECKS, getsizeof=lambda entry: len(entry[1].values) + 100
)
_cache_lock = threading.Lock()


class Siblings:
    """Follows an experiment's runs that have this monitor, mode, dataset label and params.

    Args:
        client: The store.
        experiment_id: The experiment.
        monitor: The monitor's name, as the user wrote it.
        mode: Its direction.
        dataset: The label of the validation data. None matches only runs without a label.
        same: MLflow param keys, with the values that a sibling must have.
    """

    def __init__(
        self,
        client: MlflowClient,
        experiment_id: str,
        *,
        monitor: str,
        mode: str,
        dataset: str | None,
        same: Mapping[str, str],
    ) -> None:
        require_choice("mode", mode, ("min", "max"))
        self._client = client
        # Users' text is compared here, because MLflow's filters have no way to escape it.
        self._query = {
            "experiment_ids": [experiment_id],
            "filter_string": f"tags.`{names.MODE}` = '{mode}'",
        }
        self._tags = {names.MONITOR: monitor, names.DATASET: dataset}
        self._params = dict(same)
        self._key = names.mlflow_key(monitor)
        self._known: dict[str, Hashable] = {}
        self._calls_to_skip = 0
        self._lock = threading.Lock()

    def refresh(self, own_run_id: str) -> dict[str, SiblingCurve]:
        """Return, by run id, the curves that are new or changed; empty if the run has gone.

        Unless its run counts steps, a curve starts at check 0 and is NaN where a point is missing.
        Listing an experiment costs time for each run, so one call in ``1 + runs // 100`` looks.
        If a call raises, the next one returns what it would have.
        """
        with self._lock:
            if self._calls_to_skip:
                self._calls_to_skip -= 1
                return {}
            runs = list(every(self._client.search_runs, **self._query))
            others = {
                run.info.run_id: run
                for run in runs
                if run.info.run_id != own_run_id and self._matches(run)
            }
            stamps = {run_id: self._stamp(run) for run_id, run in others.items()}
            news = {gone: SiblingCurve([]) for gone in self._known if gone not in stamps}
            for run_id, stamp in stamps.items():
                if self._known.get(run_id) != stamp:
                    news[run_id] = self._curve(others[run_id], stamp)
            self._known, self._calls_to_skip = stamps, len(runs) // _RUNS_PER_REFRESH
            return news

    def _matches(self, run: Run) -> bool:
        return (
            self._key in run.data.metrics
            and all(run.data.tags.get(key) == value for key, value in self._tags.items())
            and all(run.data.params.get(key) == value for key, value in self._params.items())
        )

    def _stamp(self, run: Run) -> Hashable:
        """What changes with the curve. A resume can rewrite steps below the latest one."""
        latest = next(m for m in run.data.to_proto().metrics if m.key == self._key)
        return latest.step, latest.timestamp, run.data.tags.get(names.RESUMES), run.info.end_time

    def _curve(self, run: Run, stamp: Hashable) -> SiblingCurve:
        run_id = run.info.run_id
        with _cache_lock:
            cached = _cache.get((run_id, self._key))
        if cached and cached[0] == stamp:
            return cached[1]
        points = read_points(self._client, run_id, self._key)
        if counts_steps(run):
            steps = list(points)[:_MAX_CHECKS]
            curve = SiblingCurve([points[step] for step in steps], steps)
        else:  # Other code may log under the same key, at steps that are no check's index.
            length = max((step + 1 for step in points if step < _MAX_CHECKS), default=0)
            curve = SiblingCurve([points.get(step, math.nan) for step in range(length)])
        with _cache_lock:
            _cache[run_id, self._key] = stamp, curve
        return curve
