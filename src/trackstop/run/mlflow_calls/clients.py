"""The clients that MLflow's functions get in place of their own while a block is open."""

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from trackstop.journal import records
from trackstop.run.artifacts import contents
from trackstop.run.mlflow_calls.target import Target
from trackstop.run.values import numbers

_SAME_IN_CLIENT = (
    *("log_metric", "log_param", "set_tag", "log_inputs", "log_artifact", "log_artifacts"),
    *("log_text", "log_dict", "log_stream", "log_figure", "log_image", "log_table"),
)
_METHODS = frozenset([*_SAME_IN_CLIENT, "log_batch"])


class RoutingClient:
    """Passes a call on to the journal if it names a tracked run's placeholder, else to MLflow.

    Args:
        find: Gives the tracked run that a run id stands for, if any.
        make_client: Gives MLflow's own client. It opens the store, so it is called when needed.
    """

    CALLERS = frozenset([*_SAME_IN_CLIENT, "log_metrics", "log_params", "set_tags", "log_input"])
    """The functions of MLflow's that use a run's id for nothing but one of these methods."""

    def __init__(
        self, find: Callable[[object], Target | None], make_client: Callable[[], Any]
    ) -> None:
        self._find, self._make_client = find, make_client

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return partial(self._call, name)
        return getattr(self._make_client(), name)

    def _call(self, name: str, /, run_id: str, *args: object, **kwargs: Any) -> Any:
        target = self._find(run_id)
        if target and not _names_a_model(kwargs):
            return getattr(_journal_client_class()(target), name)(run_id, *args, **kwargs)
        if target:
            run_id = target.known_run().info.run_id
        return getattr(self._make_client(), name)(run_id, *args, **kwargs)


def _names_a_model(arguments: dict[str, Any]) -> bool:
    """A logged model is in the store, so what refers to one goes there directly."""
    of_metrics = any(metric.model_id for metric in arguments.get("metrics", ()))
    return bool(of_metrics or arguments.get("model_id") or arguments.get("models"))


class _Done:
    """What an asynchronous call returns. The journal has the data by then."""

    def wait(self) -> None:
        """Return at once."""


class _JournalCalls:
    """The methods of MLflow's client that reach a store, as writes to the journal."""

    def __init__(self, target: Target) -> None:
        self._logbook = target.logbook

    def log_metric(
        self, _run_id: str, key: str, value: object, _time: int, step: int, **options: object
    ) -> _Done | None:
        value = float(value) if isinstance(value, str) else value
        self._logbook.add_points(int(step), numbers({key: value}))
        return _outcome(options.get("synchronous"))

    def log_param(self, _run_id: str, key: str, value: object, synchronous: object) -> object:
        self._logbook.add_params({key: str(value)})
        return _outcome(synchronous) or value

    def set_tag(
        self, _run_id: str, key: str, value: object, synchronous: object = True
    ) -> _Done | None:
        self._logbook.add_tags({key: str(value)})
        return _outcome(synchronous)

    def log_batch(
        self,
        run_id: str,
        metrics: Sequence[Any],
        params: Sequence[Any],
        tags: Sequence[Any],
        synchronous: object,
    ) -> _Done | None:
        for metric in metrics:
            self.log_metric(run_id, metric.key, metric.value, metric.timestamp, metric.step)
        if params:
            self._logbook.add_params({param.key: param.value for param in params})
        if tags:
            self._logbook.add_tags({tag.key: tag.value for tag in tags})
        return _outcome(synchronous)

    def log_inputs(self, _run_id: str, datasets: Sequence[Any] | None, models: object) -> None:
        for each in datasets or ():
            tags = {tag.key: tag.value for tag in each.tags}
            self._logbook.add_dataset(records.Dataset(**each.dataset.to_dictionary(), tags=tags))

    def log_artifact(self, _run_id: str, path: str, artifact_path: str | None = None) -> None:
        self._logbook.add_copy(path, artifact_path)

    def log_artifacts(self, _run_id: str, folder: str, artifact_path: str | None = None) -> None:
        self._logbook.add_copy(folder, artifact_path, under_own_name=False)

    def log_table(self, _run_id: str, data: object, file: str) -> None:
        self._logbook.add_rows(data, file)

    def log_text(self, _run_id: str, text: str, file: str) -> None:
        self._logbook.add_file(file, partial(contents.write_text, text))

    def log_dict(self, _run_id: str, data: object, file: str) -> None:
        self._logbook.add_file(file, partial(contents.write_mapping, data))

    def log_image(self, run_id: str, image: object, file: str | None, *args: Any) -> None:
        *key_step_time, _synchronous = args  # MLflow's background thread would go past the journal.
        if file is not None and key_step_time == [None, None, None]:
            self._logbook.add_file(file, partial(contents.write_image, image))
        else:
            super().log_image(run_id, image, file, *key_step_time, True)  # type: ignore[misc]


def _outcome(synchronous: object) -> _Done | None:
    return _Done() if synchronous is False else None


@cache
def _journal_client_class() -> type[_JournalCalls]:
    """MLflow's own code writes figures, streams and image series, for `log_artifact`."""
    return type("JournalClient", (_JournalCalls, sys.modules["mlflow"].MlflowClient), {})
