"""Turning journal records into the metrics, params and tags that MLflow will take."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache

from mlflow.entities import Metric, Param, RunTag

from trackstop.controllers.combined import position_on_axis
from trackstop.journal import records
from trackstop.store import names
from trackstop.store.changes import Changes

Entity = Metric | Param | RunTag

_mlflow_key = lru_cache(maxsize=1 << 14)(names.mlflow_key)


class Translator:
    """Translates the records of one journal, which it must see in order from the start.

    Attributes:
        originals: For "metrics", "params" and "tags", what had to be stored under another key or
            with another value: by stored key, the original `key` and, if it differs, `value`.
    """

    def __init__(self, *, ignores_case: bool = False) -> None:
        """If the store `ignores_case`, keys that differ only in case or accents are told apart."""
        self._compared: Callable[[str], str] = _folded if ignores_case else str
        self._first_keys: dict[tuple[str, str], str] = {}
        self.originals: dict[str, dict[str, dict[str, str]]] = {}
        self._monitor = ""
        self._series: dict[tuple[str, str], str] = {}
        self._taken: set[str] = set()
        self._logged: set[str] = set()

    def entities(self, record: records.Record) -> list[Entity]:
        """What a record adds to the run."""
        match record:
            case records.Points():
                return [
                    Metric(self._name("log", key), value, time, step)
                    for key, step, time, value in record.points
                ]
            case records.Check():
                return [*self.check_metrics(record)]
            case records.Start():
                return list(self._start(record))
            case records.Resume():
                tags = {names.RESUMES: str(record.resumes), **_change_tags(record.changed)}
                return [*self.tags(tags)]
            case records.Params():
                return [*self.params(record.params), *self.tags(_change_tags(record.changed))]
            case records.Tags():
                return [*self.tags(record.tags)]
            case records.EpochLimit():
                tags = {names.STEPS if record.unit == "steps" else names.EPOCHS: str(record.limit)}
                if record.before is not None:
                    tags[names.CHANGED + record.unit] = f"{record.before} -> {record.limit}"
                return [*self.tags(tags)]
            case records.Summary():
                return [
                    Metric(self._name("summary", key), value, record.time, 0)
                    for key, value in record.metrics.items()
                ]
        return []

    def check_metrics(self, check: records.Check, model_id: str | None = None) -> list[Metric]:
        """The points of a check; with `model_id`, as a logged model's."""
        own: dict[str, float] = {"epoch": check.epoch, "patience_counter": check.patience_counter}
        own |= {f"lr/{group}" if group else "lr": rate for group, rate in enumerate(check.rates)}
        own |= check.regularization
        if check.best_value is not None and check.best_epoch is not None:
            own |= {f"best_{self._monitor}": check.best_value, "best_epoch": check.best_epoch}
            if check.step is not None:
                own["best_step"] = check.best_step or 0  # A baseline before the loop has none.
            for key, value in check.best_metrics.items():
                if key != self._monitor:
                    own[f"at_best/{key}"] = value
        step = position_on_axis(check.index, check.step)
        return [
            Metric(self._name(origin, key), float(value), check.time, step, model_id)
            for origin, values in (("trackstop", own), ("check", check.metrics))
            for key, value in values.items()
        ]

    def tags(self, tags: Mapping[str, str]) -> list[RunTag]:
        """Tags within MLflow's limits."""
        return [RunTag(*self._fit("tags", key, value)) for key, value in tags.items()]

    def params(self, params: Mapping[str, str]) -> list[Param]:
        """Params within MLflow's limits."""
        return [Param(*self._fit("params", key, value)) for key, value in params.items()]

    def is_logged(self, name: str) -> bool:
        """Whether a stored name is that of a key of `log`."""
        return name in self._logged

    def stored_names(self) -> list[tuple[str, str, str]]:
        """The origin, the key and the stored name of each series so far."""
        return [(origin, key, name) for (origin, key), name in self._series.items()]

    def restore_names(self, stored: Iterable[tuple[str, str, str]]) -> None:
        """Undo `stored_names`, for a journal that follows a deleted one."""
        for origin, key, name in stored:
            self._note(origin, key, name)

    def notice(self) -> str:
        """A sentence about the originals."""
        changes = []
        for kind in self.originals.values():
            for name, original in kind.items():
                remark = " (value cut)" if "value" in original else ""
                changes.append(f"{original['key']!r:.40} as {name!r:.40}{remark}")
        if len(changes) > 5:
            changes[5:] = ["..."]
        return (
            "Some keys or values break MLflow's rules, or clash with another metric of the run, so "
            f"they are stored differently: {', '.join(changes)}. "
            f"The run's artifact {names.NOTES}/originals.json has every original."
        )

    def _start(self, start: records.Start) -> Iterator[Entity]:
        self._monitor = start.monitor
        # These keys are claimed first, so that a key of `log` is the one to be renamed.
        self._name("check", self._monitor)
        for key in ("epoch", "patience_counter", f"best_{self._monitor}", "best_epoch"):
            self._name("trackstop", key)
        if start.has_rates:
            self._name("trackstop", "lr")
        yield from self.tags({**start.tags, **identity_tags(start)})
        yield from self.params(start.params)

    def _name(self, origin: str, key: str) -> str:
        """A series' key in MLflow. `log` and `check` count steps apart, so cannot share one."""
        if (origin, key) not in self._series:
            wanted = key
            while self._compared(name := _mlflow_key(wanted)) in self._taken:
                wanted += f".{origin}"
            self._note(origin, key, name)
            if name != key and (origin != "trackstop" or wanted != key):
                self.originals.setdefault("metrics", {})[name] = {"key": key}
        return self._series[origin, key]

    def _note(self, origin: str, key: str, name: str) -> None:
        self._series[origin, key] = name
        self._taken.add(self._compared(name))
        if origin == "log":
            self._logged.add(name)

    def _fit(self, kind: str, key: str, value: str) -> tuple[str, str]:
        wanted = key
        while self._first_keys.setdefault((kind, self._compared(_mlflow_key(wanted))), key) != key:
            wanted += f".{kind}"
        name = _mlflow_key(wanted)
        # PostgreSQL stores no NUL, and no store takes half of a surrogate pair.
        stored = (
            value.encode(errors="replace").decode().replace("\0", " ")[: names.LONGEST_VALUE[kind]]
        )
        if (name, stored) != (key, value):
            original = {"key": key} | ({"value": value} if stored != value else {})
            self.originals.setdefault(kind, {})[name] = original
        return name, stored


def _folded(key: str) -> str:
    letters = unicodedata.normalize("NFKD", key.casefold().rstrip())
    return "".join(each for each in letters if not unicodedata.combining(each))


def _change_tags(changed: Changes) -> dict[str, str]:
    return {names.CHANGED + key: f"{old} -> {new}" for key, (old, new) in changed.items()}


def identity_tags(start: records.Start) -> dict[str, str]:
    """The tags by which a run is found again, and matched with the runs that it is ranked among."""
    tags = {
        names.TOKEN: start.token,
        names.MONITOR: start.monitor,
        names.MODE: start.mode,
        names.DATASET: start.dataset,
        names.RESUME_KEY: start.resume_key,
    }
    return {key: value for key, value in tags.items() if value is not None}
