"""Runs that differ only in their seed or fold, taken together as one configuration."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from trackstop.errors import TrackstopError
from trackstop.reports.params import copies_of
from trackstop.reports.ranking import Entry
from trackstop.store import names
from trackstop.store.queries import Basis

_DATASET = "dataset"


@dataclass(frozen=True)
class Configuration:
    """The runs that share `params`, and the mean of their best values."""

    params: Mapping[str, str]
    runs: list[Entry]
    best_value: float


def is_complete(entry: Entry) -> bool:
    """Whether a run's best value is final. One that was cut short would spoil a mean."""
    ended = names.STOP_REASON in entry.tags and entry.reason not in names.INELIGIBLE
    return ended and entry.best_value is not None


def pool(
    groups: Mapping[Basis, list[Entry]], over: Sequence[str]
) -> dict[Basis, list[Configuration]]:
    """The complete runs of each group by configuration, the best mean first.

    Args:
        groups: The runs by basis.
        over: The params to average over. "dataset" stands for the label too.
    """
    every = [entry.params for entries in groups.values() for entry in entries]
    keys = [names.mlflow_key(key) for key in over]
    _require_known(keys, every, has_labels=any(basis.dataset is not None for basis in groups))
    ignored = copies_of(keys, every) | set(keys)
    found: dict[Basis, dict[Hashable, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for basis, entries in groups.items():
        pooled = replace(basis, dataset=None) if _DATASET in over else basis
        for entry in filter(is_complete, entries):
            settings = frozenset(item for item in entry.params.items() if item[0] not in ignored)
            found[pooled][settings].append(entry)
    return {basis: _ranked(basis, list(each.values()), ignored) for basis, each in found.items()}


def _ranked(basis: Basis, pools: list[list[Entry]], ignored: set[str]) -> list[Configuration]:
    configurations = [
        Configuration(
            params={key: value for key, value in runs[0].params.items() if key not in ignored},
            runs=runs,
            best_value=fmean(run.best_value for run in runs if run.best_value is not None),
        )
        for runs in pools
    ]
    return sorted(
        configurations,
        key=lambda each: (basis.order(each.best_value), min(run.started for run in each.runs)),
    )


def _require_known(keys: list[str], runs: list[Mapping[str, str]], *, has_labels: bool) -> None:
    known = {key for params in runs for key in params} | ({_DATASET} if has_labels else set())
    for key in keys:
        if runs and key not in known:
            raise TrackstopError(
                f"No run has the param {key!r} to average over. Pass it in `params` when you "
                f"train, or name one of {sorted(known)!r:.600}."
            )
