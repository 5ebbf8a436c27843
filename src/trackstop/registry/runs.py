"""The runs behind versions: which of them rule a version out, and the metrics that they stored."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice

from mlflow import MlflowClient
from mlflow.entities import Run, ViewType
from mlflow.exceptions import MlflowException

from trackstop.errors import TrackstopError
from trackstop.registry.versions import Version
from trackstop.store import failures, names
from trackstop.store.connection import every
from trackstop.store.queries import (
    MOST_EXPERIMENTS,
    at_best_key,
    finite,
    metric_at_best,
    read_points,
)
from trackstop.store.uris import is_databricks

_RUNS_PER_REQUEST = 250
_RUN_ID = re.compile(r"[\w-]+")  # It goes into a filter.


class Runs:
    """Fetches the runs of versions in bulk, and once.

    Args:
        client: The store.
        needs_score: Whether a version that trackstop did not register is ruled out.
    """

    def __init__(self, client: MlflowClient, *, needs_score: bool) -> None:
        self._client, self._needs_score = client, needs_score
        self._searched: set[str] = set()
        self._runs: dict[str, Run | None] = {}  # None for one that is gone.

    def why_ineligible(self, version: Version) -> str | None:
        """Why `version` may not be promoted, even by force; None if it may."""
        if version.score is None and self._needs_score:
            return "it has no score, as trackstop did not register it; pass evaluate= to score it"
        if (reason := version.tags.get(names.STOP_REASON)) in names.INELIGIBLE:
            return f"its run ended as {reason!r}"
        if version.status != "READY":
            return f"its status is {version.status}"
        if not _RUN_ID.fullmatch(version.run_id):
            return "it names no run" if version.score else None
        run = self._run(version)
        if run is None or run.info.lifecycle_stage != "active":
            return "its run was deleted"
        if run.info.status in ("FAILED", "KILLED"):
            return f"its run is {run.info.status}"
        reason = run.data.tags.get(names.STOP_REASON)
        return f"its run ended as {reason!r}" if reason in names.INELIGIBLE else None

    def eligible(self, versions: Iterable[Version]) -> Iterator[Version]:
        """Those of `versions` that are eligible, in their order."""
        remaining = iter(versions)
        while batch := list(islice(remaining, _RUNS_PER_REQUEST)):
            self._search(batch)
            yield from (version for version in batch if self.why_ineligible(version) is None)

    def stored_metric(self, version: Version, metric: str) -> float | None:
        """The value of `metric` for the weights of `version`; None if there is no finite one."""
        if version.score and metric == version.score.basis.monitor:
            return version.score.value
        run = self._run(version) if _RUN_ID.fullmatch(version.run_id) else None
        is_current = run and run.data.tags.get(names.BEST_VALUE) == version.tags.get(
            names.BEST_VALUE
        )
        if run and is_current:
            return None if self._is_curve(run, metric) else metric_at_best(run.data.metrics, metric)
        # The run is gone or was trained on, but the logged model has its check's metrics.
        if version.model_id is None:
            return None
        try:
            points = self._client.get_logged_model(version.model_id).metrics or []
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return finite({point.key: point.value for point in points}.get(names.mlflow_key(metric)))

    def _is_curve(self, run: Run, metric: str) -> bool:
        """Whether `metric` changed outside the checks: its last value is of other weights."""
        if at_best_key(metric) in run.data.metrics:
            return False
        points = read_points(self._client, run.info.run_id, names.mlflow_key(metric))
        return len(set(points.values())) > 1

    @cached_property
    def _experiments(self) -> list[str]:
        """Those to search. Where a search could not name them all, each run is fetched alone."""
        found = every(self._client.search_experiments, view_type=ViewType.ALL)
        if not is_databricks(self._client.tracking_uri):
            return [each.experiment_id for each in found]
        ids = [each.experiment_id for each in islice(found, MOST_EXPERIMENTS + 1)]
        return ids if len(ids) <= MOST_EXPERIMENTS else []

    def _search(self, versions: Iterable[Version]) -> None:
        ids = {each.run_id for each in versions if _RUN_ID.fullmatch(each.run_id)} - self._searched
        self._searched |= ids
        if ids and self._experiments:
            found = every(
                self._client.search_runs,
                experiment_ids=self._experiments,
                filter_string=f"attributes.run_id IN ({','.join(map(repr, ids))})",
                run_view_type=ViewType.ALL,
            )
            self._runs |= {run.info.run_id: run for run in found}

    def _run(self, version: Version) -> Run | None:
        self._search([version])
        if version.run_id not in self._runs:
            # A search leaves out what the user may not read, as it does what is gone.
            try:
                self._runs[version.run_id] = self._client.get_run(version.run_id)
            except MlflowException as error:
                if failures.is_denied(error):
                    raise no_permission(version) from None
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                self._runs[version.run_id] = None
        return self._runs[version.run_id]


def no_permission(version: Version) -> TrackstopError:
    """The error for a version whose run the user may not read."""
    return TrackstopError(
        f"Permission denied: you may not read the run of version {version.number}, so it cannot "
        "be judged. Get the READ permission on that run's experiment."
    )
