"""Leaving out the points that an earlier holder of a run delivered after its last saved copy."""

import sys
from collections.abc import Callable, Sequence

from mlflow.entities import Metric, Run

from trackstop.shipper.worker.remote_run import RemoteRun
from trackstop.shipper.worker.translate import Entity


def latest_steps(run: Run) -> dict[str, int]:
    """The highest step of each of a run's metrics."""
    return {metric.key: metric.step for metric in run.data.to_proto().metrics}


class StoredPoints:
    """Asks MLflow for the points of a key when a new one may repeat them.

    Args:
        run: The run, whose receipt has the steps that it had when it was taken over.
        is_logged: Whether a key is one of `log`, whose repeats count whatever their value.
    """

    def __init__(self, run: RemoteRun, is_logged: Callable[[str], bool]) -> None:
        self._run, self._is_logged = run, is_logged
        self._values: dict[str, dict[int, list[str]]] = {}
        self._keys_with_several_a_step: set[str] = set()

    def new_among(self, entities: Sequence[Entity]) -> Sequence[Entity]:
        """The entities without the repeats."""
        if not self._run.receipt.stored_steps:
            return entities
        return [each for each in entities if not (isinstance(each, Metric) and self._has(each))]

    def _has(self, point: Metric) -> bool:
        if point.step > self._run.receipt.stored_steps.get(point.key, -sys.maxsize):
            return False
        if point.key not in self._values:
            self._read(point.key, point.step)
        values = self._values[point.key].get(point.step, [])
        if self._is_logged(point.key) and point.key not in self._keys_with_several_a_step:
            return bool(values)
        return _as_stored(point.value) in values

    def _read(self, key: str, first_step: int) -> None:
        values: dict[int, list[str]] = {}
        for point in self._run.client.get_metric_history(self._run.run_id, key):
            if point.step >= first_step - 1:  # The step before shows how many points one has.
                values.setdefault(point.step, []).append(_as_stored(point.value))
        if any(len(each) > 1 for each in values.values()):
            self._keys_with_several_a_step.add(key)
        self._values[key] = values


def _as_stored(value: float) -> str:
    """As text, so that NaN equals itself. SQL stores keep infinity as the largest float."""
    largest = sys.float_info.max
    return "nan" if value != value else repr(max(-largest, min(float(value), largest)) + 0.0)
