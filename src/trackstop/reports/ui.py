"""Links that open MLflow's UI on an experiment's runs, best first."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import quote, urlencode

import mlflow
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from trackstop.compat.mlflow import server_version
from trackstop.reports.ranking import Entry, differing_params, rank_runs
from trackstop.store import names
from trackstop.store.queries import Basis, choose_experiment, matching, plain_errors

_VIEW = "trackstop"
_MAX_VIEW = 5000  # MLflow's limit for an experiment's tag.
_MAX_PARAMS = 12
_WIDTHS = {f"tags.`{names.STOP_REASON}`": 160}
# Columns can only be chosen by a saved view, whose format is not public, and which the UI ignores
# if the link gives an order too. So the view is opened only where it is known to work.
_VIEW_RELEASES = ("3.18.", "3.19.")


@dataclass(frozen=True)
class Links:
    """Addresses within the UI, to append to its URL.

    Attributes:
        start: The one to open.
        others: Further ones that are worth showing, by what they show.
    """

    start: str
    others: dict[str, str]


def is_served(uri: str) -> bool:
    """Whether the store is an MLflow server, and so has a UI already."""
    return uri.startswith(("http://", "https://"))


def prepare_links(client: MlflowClient, experiment: str | None) -> Links:
    """Save a view of the experiment's largest group of comparable runs, and link to it."""
    with plain_errors():
        if (found := choose_experiment(client, experiment)) is None:
            return Links("/#/experiments?workflowType=machine_learning", {})
        groups = rank_runs(client, found.experiment_id)

    def link(**query: object) -> str:
        texts = {k: json.dumps(v) if isinstance(v, bool) else v for k, v in query.items()}
        encoded = urlencode({"workflowType": "machine_learning", **texts}, quote_via=quote)
        return f"/#/experiments/{found.experiment_id}/runs?{encoded}"

    if not groups:
        return Links(link(), {})
    orders = {basis: _order(basis, alone=len(groups) == 1) for basis in groups}
    others = {f"Sorted by {basis}": link(**order) for basis, order in orders.items()}
    first = next(iter(groups))
    with suppress(MlflowException):  # A reader may lack the right to save a view.
        view = _view(first, groups[first], orders[first])
        client.set_experiment_tag(found.experiment_id, f"mlflow.sharedViewState.{_VIEW}", view)
        if _release(client.tracking_uri).startswith(_VIEW_RELEASES):
            return Links(link(viewStateShareKey=_VIEW), others)
        others["With trackstop's columns"] = link(viewStateShareKey=_VIEW)
    return Links(others.pop(f"Sorted by {first}"), others)


def _order(basis: Basis, *, alone: bool) -> dict[str, object]:
    order: dict[str, object] = {
        "orderByKey": f"metrics.`{names.best_key(basis.monitor)}`",
        "orderByAsc": basis.mode == "min",
    }
    if not alone:
        tags = {names.MONITOR: basis.monitor, names.MODE: basis.mode, names.DATASET: basis.dataset}
        order["searchFilter"] = " and ".join(
            f"tags.`{key}` IS NULL" if text is None else matching(f"tags.`{key}`", text)
            for key, text in tags.items()
        )
    return order


def _view(basis: Basis, entries: list[Entry], order: dict[str, object]) -> str:
    outcome = [
        f"metrics.`{names.best_key(basis.monitor)}`",
        "metrics.`best_epoch`",
        f"tags.`{names.STOP_REASON}`",
    ]
    params = [f"params.`{key}`" for key in differing_params(entries)[:_MAX_PARAMS]]
    while True:
        columns = ["attributes.`Run Name`", *outcome, *params, "attributes.`Models`"]
        layout = {"selectedColumns": columns, "columnOrder": columns, "columnWidths": _WIDTHS}
        state = json.dumps(order | layout)
        now = int(time.time() * 1000)
        view = json.dumps({"name": "Best first", "createdAt": now, "state": state})
        if len(view) <= _MAX_VIEW or not params:
            return view
        params.pop()


def _release(uri: str) -> str:
    """The version of the MLflow that shows the UI."""
    if not is_served(uri):
        return str(mlflow.__version__)
    return server_version(uri) or "unknown"
