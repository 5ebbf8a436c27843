"""What comparing, promoting and the UI share when they question a store."""

import math
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

from mlflow import MlflowClient
from mlflow.entities import Experiment, Run
from mlflow.exceptions import MlflowException

from trackstop.controllers.comparison import Mode
from trackstop.errors import TrackstopError
from trackstop.store import failures, names
from trackstop.store.connection import every
from trackstop.store.uris import redact

MOST_EXPERIMENTS = 100
"""How many one search for runs may name on Databricks."""


@dataclass(frozen=True)
class Basis:
    """What a best value measures. Values are only ever compared on the same basis."""

    monitor: str
    mode: Mode
    dataset: str | None

    @classmethod
    def of(cls, tags: Mapping[str, str]) -> "Basis | None":
        """The basis of a run or model version; None if trackstop did not make it."""
        if names.MONITOR not in tags or tags.get(names.MODE) not in ("min", "max"):
            return None
        return cls(tags[names.MONITOR], cast(Mode, tags[names.MODE]), tags.get(names.DATASET))

    def order(self, value: float | None) -> float:
        """A sort key that puts the best value first and a missing one last."""
        if value is None:
            return math.inf
        return value if self.mode == "min" else -value

    def __str__(self) -> str:
        label = "" if self.dataset is None else f" on {self.dataset!r}"
        return f"{self.monitor} ({self.mode}){label}"


def finite(stored: str | float | None) -> float | None:
    """The number in a tag or metric; None if it is absent, not a number or not finite."""
    try:
        value = math.nan if stored is None else float(stored)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def at_best_key(key: str) -> str:
    """The metric that holds what a check's metric `key` was at the best check."""
    return names.mlflow_key(f"at_best/{key}")


def metric_at_best(metrics: Mapping[str, float], key: str) -> float | None:
    """A run's metric at its best check; if it is no check's metric, its last value."""
    at_best = at_best_key(key)
    return finite(metrics.get(at_best if at_best in metrics else names.mlflow_key(key)))


def counts_steps(run: Run) -> bool:
    """Whether a run's checks are stored at their steps, rather than numbered from 0."""
    return names.BEST_STEP in run.data.tags or (
        names.MONITOR in run.data.tags and "best_step" in run.data.metrics
    )


def matching(field: str, text: str) -> str:
    """A filter that finds `text` in `field`, whatever it contains.

    MLflow's filters have no escapes, so a character that no quoting can hold becomes a wildcard,
    and the caller has to expect near matches too.

    >>> print(matching("name", "Ann's"))
    name = "Ann's"
    """
    for quote in "'\"":
        if quote not in text and "\\" not in text:
            return f"{field} = {quote}{text}{quote}"
    pattern = re.sub(r"['\\]", "_", text)
    return f"{field} LIKE '{pattern}'"


@contextmanager
def plain_errors() -> Iterator[None]:
    """Report MLflow's failures as TrackstopError, without the store's credentials."""
    try:
        yield
    except MlflowException as error:
        message = f"The request to MLflow failed: {redact(error.message)}"
        if failures.is_denied(error):
            message += (
                "\nYour login lacks a permission, or is missing or wrong. Set "
                "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN."
            )
        raise TrackstopError(message) from None


def choose_experiment(client: MlflowClient, name: str | None) -> Experiment | None:
    """The experiment called `name`; without a name, that of trackstop's newest run, if any."""
    if name is None:
        ours = f"tags.`{names.MONITOR}` LIKE '%'"
        ids = experiment_ids(client)
        groups = (ids[at : at + MOST_EXPERIMENTS] for at in range(0, len(ids), MOST_EXPERIMENTS))
        runs = [run for group in groups for run in client.search_runs(group, ours, max_results=1)]
        newest = max(runs, key=lambda run: run.info.start_time, default=None)
        return client.get_experiment(newest.info.experiment_id) if newest else None
    names.require_experiment_name(name)
    experiment: Experiment | None = client.get_experiment_by_name(name)
    if experiment is None or experiment.lifecycle_stage != "active":
        known = ", ".join(repr(each.name) for each in client.search_experiments(max_results=10))
        problem = "There is no" if experiment is None else "Someone has deleted the"
        where = redact(client.tracking_uri)
        raise TrackstopError(f"{problem} experiment {name!r} in {where}. Name one of: {known}.")
    return experiment


def experiment_ids(client: MlflowClient) -> list[str]:
    """The ids of all active experiments."""
    return [each.experiment_id for each in every(client.search_experiments)]


def read_points(client: MlflowClient, run_id: str, key: str) -> dict[int, float]:
    """A metric's values in order of step. Of two points at one step, the later one holds."""
    points = sorted(client.get_metric_history(run_id, key), key=lambda p: (p.step, p.timestamp))
    return {point.step: _as_logged(point.value) for point in points}


def read_checks(
    client: MlflowClient, run_id: str, tags: Mapping[str, str], key: str
) -> list[tuple[int, float]]:
    """The step and value of each check of a run with these `tags`, in the order of training.

    Two checks may share a step, as one after the loop does with the last one in it, and a `step=`
    may start again with each epoch. But in a resumed run, a repeated step is a repeated check.
    """
    if names.BEST_STEP not in tags or tags.get(names.RESUMES, "0") != "0":
        return list(read_points(client, run_id, key).items())
    # The best check is stored once more for its logged model. NaN equals itself only as text.
    points = {(p.timestamp, p.step, str(p.value)) for p in client.get_metric_history(run_id, key)}
    return [(step, _as_logged(float(value))) for _, step, value in sorted(points)]


def _as_logged(value: float) -> float:
    """SQL stores keep infinity as the largest float."""
    return value * math.inf if abs(value) == sys.float_info.max else value
