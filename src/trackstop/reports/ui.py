"""Links that open MLflow's UI on an experiment's runs, best first, and the page behind them."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import quote, urlencode

import mlflow
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from trackstop.compat import mlflow_ui
from trackstop.compat.mlflow import server_version
from trackstop.reports.ranking import rank_runs
from trackstop.reports.views import View
from trackstop.store.queries import choose_experiment, plain_errors

_MAX_GROUPS = 12


@dataclass(frozen=True)
class Links:
    """Addresses within the UI, to append to its URL.

    Attributes:
        start: The one to open.
        others: Further ones that are worth showing, by what they show.
        experiment_id: The experiment that they lead to, if there is one.
        notes: Sentences to show with them.
    """

    start: str
    others: dict[str, str] = field(default_factory=dict)
    experiment_id: str | None = None
    notes: list[str] = field(default_factory=list)


def is_served(uri: str) -> bool:
    """Whether the store is an MLflow server, and so has a UI already."""
    return uri.startswith(("http://", "https://"))


def prepare_links(client: MlflowClient, experiment: str | None) -> Links:
    """Link to each group of comparable runs in the experiment, starting with the largest.

    A page that trackstop serves knows a group by its filter. Another server's needs a saved view.
    """
    with plain_errors():
        if (found := choose_experiment(client, experiment)) is None:
            return Links("/#/experiments?workflowType=machine_learning")
        experiment_id = found.experiment_id
        views = _views(client, experiment_id)
        needs_saved_view = is_served(client.tracking_uri) and _is_known(client.tracking_uri)
    links, notes = {}, []
    for view in views[:_MAX_GROUPS]:
        query = view.search
        with suppress(MlflowException):  # A reader may lack the right to save a view.
            tag = mlflow_ui.SAVED_VIEW + view.key
            client.set_experiment_tag(experiment_id, tag, view.as_saved())
            if needs_saved_view:
                query = {mlflow_ui.SAVED_VIEW_PARAMETER: view.key}
                notes = ['To keep the columns after a refresh, click "Override saved view" once.']
        links[str(view.basis)] = _link(experiment_id, query)
    if len(views) > _MAX_GROUPS:
        notes.append(f"{len(views) - _MAX_GROUPS:,} smaller groups have no link.")
    start = next(iter(links.values()), _link(experiment_id, {}))
    return Links(start, links if len(links) > 1 else {}, experiment_id, notes)


def page_with_views(client: MlflowClient, experiment_id: str | None, page: bytes) -> bytes:
    """MLflow's HTML `page`, set up for the experiment's groups as they are now."""
    if not _is_known(client.tracking_uri):
        return page
    views = []
    with suppress(MlflowException):  # The page itself will say what is wrong with the store.
        views = _views(client, experiment_id) if experiment_id else []
    return mlflow_ui.with_views(page, experiment_id or "", [view.in_browser() for view in views])


def _views(client: MlflowClient, experiment_id: str) -> list[View]:
    """The view of each group. Their charted runs are given colours, as MLflow's may be alike."""
    views = [View(*group) for group in rank_runs(client, experiment_id).groups.items()]
    with suppress(MlflowException):
        for view in views[:_MAX_GROUPS]:
            for run_id, color in view.missing_colors().items():
                client.set_tag(run_id, mlflow_ui.RUN_COLOR, color)
    return views


def _link(experiment_id: str, query: dict[str, object]) -> str:
    texts = {k: json.dumps(v) if isinstance(v, bool) else v for k, v in query.items()}
    encoded = urlencode({"workflowType": "machine_learning", **texts}, quote_via=quote)
    return f"/#/experiments/{experiment_id}/runs?{encoded}"


def _is_known(uri: str) -> bool:
    """Whether the MLflow that shows the UI is one whose views trackstop can write."""
    release = server_version(uri) if is_served(uri) else str(mlflow.__version__)
    return (release or "").startswith(mlflow_ui.KNOWN_RELEASES)
