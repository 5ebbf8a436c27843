"""How MLflow's UI is to show a group of runs: its filter, order, columns, charts and colours."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trackstop.compat import mlflow_ui
from trackstop.reports.params import differing_params, without_twins
from trackstop.reports.ranking import Entry
from trackstop.store import names
from trackstop.store.queries import Basis, matching

_MAX_PARAMS = 12
_MAX_VIEW = 5000  # MLflow's limit for an experiment's tag.
_LONGEST_TEXT = 24  # Characters; a number has no more, so none is cut off.
# One for each of the ten runs that the charts show.
_COLORS = (
    *("#2272b4", "#e69f00", "#1a8a4a", "#c82d4c", "#9a6fc4"),
    *("#56b4e9", "#8c564b", "#e377c2", "#bcbd22", "#555555"),
)


@dataclass(frozen=True)
class View:
    """The UI's view of the runs `entries`, which share `basis`."""

    basis: Basis
    entries: Sequence[Entry]

    @property
    def key(self) -> str:
        """A name for the view that stays the same for its group."""
        return f"trackstop-{_digest(vars(self.basis))}"

    @property
    def search(self) -> dict[str, object]:
        """The order, and a filter that also keeps out the runs of groups that are yet to come."""
        basis = self.basis
        tags = {names.MONITOR: basis.monitor, names.MODE: basis.mode, names.DATASET: basis.dataset}
        return {
            "orderByKey": f"metrics.`{names.best_key(basis.monitor)}`",
            "orderByAsc": basis.mode == "min",
            "searchFilter": " and ".join(
                f"tags.`{key}` IS NULL" if text is None else matching(f"tags.`{key}`", text)
                for key, text in tags.items()
            ),
        }

    def in_browser(self) -> tuple[str, mlflow_ui.State]:
        """The view's state, and a key under which a browser keeps it until its columns change."""
        state = self._state(_MAX_PARAMS)
        return _digest(state), state

    def as_saved(self) -> str:
        """The view as an experiment's tag, with as many params as fit."""
        title = f"Best first: {self.basis}"[:200]
        views = (mlflow_ui.saved_view(title, self._state(n)) for n in range(_MAX_PARAMS, 0, -1))
        fitting = (view for view in views if len(view) <= _MAX_VIEW)
        return next(fitting, None) or mlflow_ui.saved_view(title, self._state(0))

    def missing_colors(self) -> dict[str, str]:
        """By run id, a colour for each charted run that has none, unlike those of the others."""
        charted = self.entries[: len(_COLORS)]
        taken = {entry.tags.get(mlflow_ui.RUN_COLOR) for entry in charted}
        bare = [entry.run_id for entry in charted if mlflow_ui.RUN_COLOR not in entry.tags]
        return dict(zip(bare, (color for color in _COLORS if color not in taken), strict=False))

    def _state(self, most_params: int) -> mlflow_ui.State:
        entries, best = self.entries, names.best_key(self.basis.monitor)
        position = "best_step" if any(entry.counts_steps for entry in entries) else "best_epoch"
        # The UI writes every digit, and an exponent only for the tiniest values, at the very end.
        is_tiny = any(0 < abs(entry.best_value or 0) < 1e-6 for entry in entries)
        digits = "1.2345678901234567e-10" if is_tiny else "0.00000123456"
        name_width = min(_width("Run Name", [entry.name for entry in entries], margin=80), 190)
        value = {"attributes.`Run Name`": name_width, f"metrics.`{best}`": _width(best, [digits])}
        place = {f"metrics.`{position}`": _width(position)}
        reason = {f"tags.`{names.STOP_REASON}`": 150}
        progress = {f"metrics.`{key}`": _width(key) for key in ("epoch", "patience_counter")}
        runs = [entry.params for entry in entries]
        keys = without_twins(differing_params(runs), runs)[:most_params]
        params = {f"params.`{key}`": _width(key, _values(key, runs)) for key in keys}
        # A narrow window must still show settings, so what matters less just now comes after them.
        if any(entry.reason == "running" for entry in entries):
            columns = value | reason | progress | params | place
        else:
            columns = value | place | reason | params | progress
        table = mlflow_ui.table_state({**columns, "attributes.`Models`": None})
        charts = mlflow_ui.charts_state([names.mlflow_key(self.basis.monitor), "patience_counter"])
        return self.search | table | charts


def _values(key: str, runs: Sequence[Mapping[str, str]]) -> list[str]:
    return [params[key] for params in runs if key in params]


def _width(title: str, texts: Sequence[str] = (), margin: int = 28) -> int:
    """Pixels for a column, in steps so that one more run seldom changes them."""
    longest = min(max(map(len, texts), default=0), _LONGEST_TEXT)
    needed = max(7 * longest + margin, 6 * min(len(title), _LONGEST_TEXT) + 32)
    return -(-needed // 10) * 10


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]
