"""Curves from an MLflow experiment or run, whether or not trackstop logged it."""

import re
from collections.abc import Sequence
from typing import TypeVar

from mlflow import MlflowClient
from mlflow.entities import Run

from trackstop.controllers.comparison import Mode, resolve_mode
from trackstop.errors import TrackstopError
from trackstop.reports.replay.recording import Curve, Recording
from trackstop.store import names
from trackstop.store.connection import connect, every
from trackstop.store.queries import (
    Basis,
    choose_experiment,
    counts_steps,
    plain_errors,
    read_checks,
)

T = TypeVar("T")


def read_mlflow(
    source: str | None,
    *,
    monitor: str | None = None,
    mode: Mode | None = None,
    dataset: str | None = None,
    tracking_uri: str | None = None,
) -> Recording:
    """Read the curves of an experiment or of one run.

    Args:
        source: An experiment's name or a run's id; None for the experiment last tracked to.
        monitor: The metric. Default: the one that the runs monitored, else "val_loss".
        mode: Its direction. Default: the runs' own.
        dataset: Keep only runs with this label; "" keeps those without one.
        tracking_uri: The store.
    """
    with plain_errors():
        client = connect(tracking_uri)
        runs = _find_runs(client, source)
        if dataset is not None:
            runs = _with_label(runs, dataset)
        if monitor is None:
            monitored = {run.data.tags.get(names.MONITOR) for run in runs} - {None}
            monitor = _only("--monitor", monitored) or "val_loss"
        runs = _with_metric(runs, monitor)
        _only("--dataset", {run.data.tags.get(names.DATASET, "") for run in runs})
        if mode is None:
            bases = (Basis.of(run.data.tags) for run in runs)
            mode = _only("--mode", {b.mode for b in bases if b and b.monitor == monitor})
        return Recording(
            monitor, resolve_mode(monitor, mode), [_curve(client, run, monitor) for run in runs]
        )


def _find_runs(client: MlflowClient, source: str | None) -> list[Run]:
    is_id = source is not None and re.fullmatch("[0-9a-f]{32}", source)
    if source and is_id and client.get_experiment_by_name(source) is None:
        return [client.get_run(source)]
    experiment = choose_experiment(client, source)
    if experiment is None:
        raise TrackstopError("Nothing has been tracked here: name an experiment, run id or CSV.")
    found = every(client.search_runs, experiment_ids=[experiment.experiment_id])
    runs = {run.info.run_id: run for run in found}  # Pages overlap if a run starts meanwhile.
    if not runs:
        raise TrackstopError(f"The experiment {experiment.name!r} has no runs to replay.")
    return sorted(runs.values(), key=lambda run: run.info.start_time or 0)


def _with_label(runs: Sequence[Run], dataset: str) -> list[Run]:
    labels = [run.data.tags.get(names.DATASET, "") for run in runs]
    if dataset not in labels:
        known = sorted(set(labels))
        raise TrackstopError(f"No run has the label {dataset!r}: set --dataset to one of {known}.")
    return [run for run, label in zip(runs, labels, strict=True) if label == dataset]


def _with_metric(runs: Sequence[Run], monitor: str) -> list[Run]:
    if found := [run for run in runs if names.mlflow_key(monitor) in run.data.metrics]:
        return found
    logged = sorted({key for run in runs for key in run.data.metrics})[:30]
    raise TrackstopError(f"No run logged {monitor!r}: set --monitor to one of {logged}.")


def _only(option: str, values: set[T]) -> T | None:
    if len(values) > 1:
        listed = sorted(map(str, values))
        raise TrackstopError(f"The runs are not comparable: set {option} to one of {listed}.")
    return next(iter(values), None)


def _curve(client: MlflowClient, run: Run, monitor: str) -> Curve:
    run_id, key = run.info.run_id, names.mlflow_key(monitor)
    points = read_checks(client, run_id, run.data.tags, key)
    steps, values = [step for step, _ in points], [value for _, value in points]
    if len(points) == 1 and names.MONITOR not in run.data.tags:
        # `mlflow.log_metric` without a step puts a whole curve at step 0, in order of time.
        values = [point.value for point in client.get_metric_history(run_id, key)]
    complete = run.data.tags.get(names.STOP_REASON) == "completed"
    has_axis = counts_steps(run) and steps == sorted(steps)
    return Curve(run.info.run_name, values, complete, steps if has_axis else None)
