"""What MLflow's UI keeps in saved views and in the browser. None of it is a public format.

It is known for the releases in `KNOWN_RELEASES`. With any other, the UI keeps its own columns.
"""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

KNOWN_RELEASES = ("3.18.", "3.19.")
RUN_COLOR = "mlflow.runColor"
SAVED_VIEW = "mlflow.sharedViewState."
SAVED_VIEW_PARAMETER = "viewStateShareKey"

State = dict[str, Any]

# The page's own state lives in localStorage, one for each experiment. This gives each group of
# runs a state of its own instead, which starts as ours and keeps what the user changes.
_SCRIPT = """
(({experiment, views}) => {
  const {getItem, setItem} = Storage.prototype;
  const prefix = "MLflowLocalStorage-1.1-";
  const pageKey = `${prefix}ExperimentPage-${JSON.stringify([experiment])}-ReactComponentState`;
  const inAddress = () => {
    const filter = new URLSearchParams(location.hash.split("?")[1]).get("searchFilter");
    return views.find((each) => each.state.searchFilter === filter);
  };
  const before = views.find((each) => each.state.searchFilter === sessionStorage.trackstopFilter);
  const view = inAddress() || before || views[0];

  localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] = "true";
  localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
  if (!view) return;
  sessionStorage.trackstopFilter = view.state.searchFilter;

  const placeOf = (key) => (key === pageKey ? `${key}-${view.key}` : key);
  Storage.prototype.setItem = function (key, value) {
    setItem.call(this, placeOf(key), value);
  };
  Storage.prototype.getItem = function (key) {
    const stored = getItem.call(this, placeOf(key));
    if (stored !== null || this !== localStorage) return stored;
    if (key === pageKey) return JSON.stringify(view.state);
    const isOurRun = location.hash.startsWith(`#/experiments/${experiment}/runs/`);
    const isRunCharts = key.startsWith(`${prefix}RunPage-`) && key.endsWith("-model-chartUIState");
    return isOurRun && isRunCharts ? JSON.stringify(view.charts) : null;
  };
  // Another group's link changes only the fragment, for which the page keeps its columns.
  addEventListener("popstate", (event) => {
    if ((inAddress() || view) !== view) {
      event.stopImmediatePropagation();
      location.reload();
    }
  });
})
"""


def table_state(widths: Mapping[str, int | None]) -> State:
    """The state of a runs table with these columns, in this order; None keeps MLflow's width."""
    columns = list(widths)
    given = {column: width for column, width in widths.items() if width}
    return {"selectedColumns": columns, "columnOrder": columns, "columnWidths": given}


def charts_state(metrics: Sequence[str]) -> State:
    """The state of a page of charts that starts with `metrics`. The UI adds all others below."""
    # The UI puts a new chart into the section of its prefix, and keeps these sections in order.
    sections = [
        {"uuid": name, "name": name, "display": True, "isReordered": name == "Early stopping"}
        for name in ("Early stopping", "Model metrics", "System metrics")
    ]
    charts = [
        {"uuid": f"trackstop-{place}", "type": "LINE", "metricKey": key, "displayName": key}
        | {"metricSectionId": sections[0]["uuid"], "runsCountToCompare": 10, "isGenerated": True}
        | {"xAxisKey": "step", "scaleType": "linear", "lineSmoothness": 0, "deleted": False}
        | {"useGlobalXaxisKey": True, "useGlobalLineSmoothing": True}
        for place, key in enumerate(metrics)
    ]
    return {
        "compareRunCharts": charts,
        "compareRunSections": sections,
        "isAccordionReordered": True,
    }


def saved_view(title: str, state: State) -> str:
    """The value of the experiment's tag that holds a saved view."""
    now = int(time.time() * 1000)
    return json.dumps({"name": title, "createdAt": now, "state": json.dumps(state)})


def with_views(page: bytes, experiment_id: str, views: Sequence[tuple[str, State]]) -> bytes:
    """The UI's HTML `page`, set up to show each group's state, and to keep the Assistant shut.

    Args:
        page: MLflow's index.html.
        experiment_id: The experiment.
        views: For each group, a key that changes with its state, and that state.
    """
    on_run_page = {"autoRefreshEnabled": True, "globalLineChartConfig": {"xAxisKey": "step"}}
    listed = [
        {
            "key": key,
            "state": state,
            "charts": {k: state[k] for k in charts_state([])} | on_run_page,
        }
        for key, state in views
    ]
    # With no "<" in it, the data cannot end the script.
    data = json.dumps({"experiment": experiment_id, "views": listed}).replace("<", "\\u003c")
    return page.replace(b"<head>", f"<head><script>{_SCRIPT}({data})</script>".encode(), 1)
