"""Turning journal records into the metrics, params and tags that MLflow will take."""

from collections.abc import Iterator, Mapping
from functools import lru_cache

from mlflow.entities import Metric, Param, RunTag

from trackstop.journal.records import Record
from trackstop.store import names

Entity = Metric | Param | RunTag

_mlflow_key = lru_cache(maxsize=1 << 14)(names.mlflow_key)


class Translator:
    """Translates the records of one journal, which it must see in order from the start.

    Attributes:
        originals: For "metrics", "params" and "tags", what had to be stored under another key or
            with another value: by stored key, the original `key` and, if it differs, `value`.
    """

    def __init__(self) -> None:
        self.originals: dict[str, dict[str, dict[str, str]]] = {}
        self._monitor = ""
        self._series: dict[tuple[str, str], str] = {}
        self._taken: set[str] = set()

    def entities(self, record: Record) -> list[Entity]:
        """What a record adds to the run."""
        match record["kind"]:
            case "start":
                return list(self._start(record))
            case "resume":
                changes = record["changed"].items()
                tags = {names.CHANGED + key: f"{old} -> {new}" for key, (old, new) in changes}
                return [*self.tags({names.RESUMES: str(record["resumes"]), **tags})]
            case "epochs":
                tags = {names.EPOCHS: str(record["limit"])}
                if record["before"] is not None:
                    tags[f"{names.CHANGED}epochs"] = f"{record['before']} -> {record['limit']}"
                return [*self.tags(tags)]
            case "points":
                return [
                    Metric(self._name("log", key), value, time, step)
                    for key, step, time, value in record["points"]
                ]
            case "check":
                return [*self.check_metrics(record)]
            case "summary":
                return [
                    Metric(self._name("summary", key), value, record["time"], 0)
                    for key, value in record["metrics"].items()
                ]
        return []

    def check_metrics(self, record: Record, **link: str) -> list[Metric]:
        """The points of a check; with `model_id`, as a logged model's."""
        own = {"epoch": record["epoch"], "patience_counter": record["patience_counter"]}
        own |= {f"lr/{i}" if i else "lr": rate for i, rate in enumerate(record["rates"])}
        own |= record["regularization"]
        if record["best_value"] is not None:
            own |= {
                f"best_{self._monitor}": record["best_value"],
                "best_epoch": record["best_epoch"],
            }
            others = (item for item in record["best_metrics"].items() if item[0] != self._monitor)
            own |= {f"at_best/{key}": value for key, value in others}
        return [
            Metric(self._name(origin, key), float(value), record["time"], record["index"], **link)
            for origin, values in (("trackstop", own), ("check", record["metrics"]))
            for key, value in values.items()
        ]

    def tags(self, tags: Mapping[str, str]) -> list[RunTag]:
        """Tags within MLflow's limits."""
        return [RunTag(*self._fit("tags", key, value)) for key, value in tags.items()]

    def notice(self) -> str:
        """A sentence about the originals."""
        changes = [
            f"{original['key']!r:.40} as {name!r:.40}" + " (value cut)" * ("value" in original)
            for kind in self.originals.values()
            for name, original in kind.items()
        ]
        return (
            "Some keys or values break MLflow's rules, or clash with another metric of the run, so "
            f"they are stored differently: {', '.join(changes[:5])}{', ...' * (len(changes) > 5)}. "
            f"The run's artifact {names.NOTES}/originals.json has every original."
        )

    def _start(self, record: Record) -> Iterator[Entity]:
        self._monitor = record["monitor"]
        self._name("check", self._monitor)
        own = ["epoch", "patience_counter", f"best_{self._monitor}", "best_epoch"]
        for key in own + ["lr"] * record["has_rates"]:
            self._name("trackstop", key)
        yield from self.tags({**record["tags"], **identity_tags(record)})
        yield from (Param(*self._fit("params", *item)) for item in record["params"].items())

    def _name(self, origin: str, key: str) -> str:
        """A series' key in MLflow. `log` and `check` count steps apart, so cannot share one."""
        if (origin, key) not in self._series:
            wanted = key
            while (name := _mlflow_key(wanted)) in self._taken:
                wanted += f".{origin}"
            self._series[origin, key] = name
            self._taken.add(name)
            if name != key and (origin != "trackstop" or wanted != key):
                self.originals.setdefault("metrics", {})[name] = {"key": key}
        return self._series[origin, key]

    def _fit(self, kind: str, key: str, value: str) -> tuple[str, str]:
        name = _mlflow_key(key)
        # PostgreSQL stores no NUL, and no store takes half of a surrogate pair.
        stored = (
            value.encode(errors="replace").decode().replace("\0", " ")[: names.LONGEST_VALUE[kind]]
        )
        if (name, stored) != (key, value):
            original = {"key": key} | ({"value": value} if stored != value else {})
            self.originals.setdefault(kind, {})[name] = original
        return name, stored


def identity_tags(start: Record) -> dict[str, str]:
    """The tags by which a run is found again, and matched with the runs that it is ranked among."""
    tags = {
        names.TOKEN: start["token"],
        names.MONITOR: start["monitor"],
        names.MODE: start["mode"],
        names.DATASET: start["dataset"],
        names.RESUME_KEY: start["resume_key"],
    }
    return {key: value for key, value in tags.items() if value is not None}
