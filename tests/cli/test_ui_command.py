"""What `trackstop ui` links to; test_demo_in_browser.py looks at the pages."""

import json
import socket
import webbrowser
from queue import Queue
from urllib.parse import parse_qs

import mlflow
import pytest
from click.testing import CliRunner
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from support.registry import Shelf

from trackstop.cli import main
from trackstop.reports import ui
from trackstop.reports.ui import page_with_views, prepare_links
from trackstop.store.connection import connect


@pytest.fixture
def shelf(client, name):
    return Shelf(client, name)


def runs_behind(link, shelf):
    """The names of the runs that the UI finds with the link's order and filter."""
    query = {key: value for key, (value,) in parse_qs(link.partition("?")[2]).items()}
    order = f"{query['orderByKey']} {'ASC' if query['orderByAsc'] == 'true' else 'DESC'}"
    found = shelf.client.search_runs(
        [shelf.experiment_id], query.get("searchFilter", ""), order_by=[order]
    )
    return [run.info.run_name for run in found]


def test_each_group_has_a_sorted_link_of_its_own(shelf):
    shelf.add(0.5, 0.2, 0.9, name="A")
    shelf.add(0.5, 0.4, 0.3, name="B")
    shelf.add(0.1, name="quoted", dataset='Ann\'s "v2"')
    shelf.add(0.9, name="high", monitor="acc@5", mode="max")
    shelf.add(0.1, name="low", monitor="acc@5", mode="max")
    links = prepare_links(shelf.client, shelf.name).others.values()
    assert [runs_behind(link, shelf) for link in links] == [["high", "low"], ["A", "B"], ["quoted"]]


@pytest.mark.parametrize("obstacle", ["unknown release", "read-only store"])
def test_without_a_saved_view_a_servers_runs_are_still_sorted(server, name, monkeypatch, obstacle):
    def refuse(*_):
        raise MlflowException("Permission denied")

    shelf = Shelf(connect(server), name)
    shelf.add(0.5, 0.2, 0.9, name="A")
    shelf.add(0.5, 0.4, 0.3, name="B")
    if obstacle == "unknown release":
        monkeypatch.setattr(ui, "server_version", lambda uri: "3.99.0")
    else:
        monkeypatch.setattr(MlflowClient, "set_experiment_tag", refuse)
        monkeypatch.setattr(MlflowClient, "set_tag", refuse)
    assert runs_behind(prepare_links(shelf.client, shelf.name).start, shelf) == ["A", "B"]


def test_the_page_of_an_unknown_release_is_left_alone(shelf, monkeypatch):
    shelf.add(0.5)
    monkeypatch.setattr(mlflow, "__version__", "3.99.0")
    assert page_with_views(shelf.client, shelf.experiment_id, b"<head>") == b"<head>"


def test_each_group_has_a_saved_view_that_fits_its_tag_however_long_the_params(server, name):
    shelf = Shelf(connect(server), name)
    for value, dataset in [(1, None), (2, None), (3, "v2")]:
        shelf.add(value, params={f"{i}{'x' * 240}": value for i in range(20)}, dataset=dataset)
    links = prepare_links(shelf.client, name).others.values()
    tags = shelf.client.get_experiment(shelf.experiment_id).tags
    keys = [link.partition("viewStateShareKey=")[2] for link in links]
    views = [tags[f"mlflow.sharedViewState.{key}"] for key in keys]
    assert ["'v2'" in json.loads(view)["state"] for view in views] == [False, True]
    assert max(map(len, views)) <= 5000


def test_a_label_cannot_end_the_pages_script(shelf):
    shelf.add(0.5, dataset="</script><!--<script>alert(1)")
    page = page_with_views(shelf.client, shelf.experiment_id, b"<head></head>")
    assert b"alert(1)" in page
    assert page.count(b"<") == len(["<head>", "<script>", "</script>", "</head>"])


def test_charted_runs_get_distinct_colours_and_keep_their_own(shelf, client):
    ids = [shelf.add(value, register=False) for value in range(10)]
    client.set_tag(ids[5], "mlflow.runColor", "#2272b4")
    prepare_links(client, shelf.name)
    colors = [client.get_run(run_id).data.tags["mlflow.runColor"] for run_id in ids]
    assert (len(set(colors)), colors[5]) == (10, "#2272b4")


def test_a_server_is_opened_not_started_and_its_password_stays_out(server, name, monkeypatch):
    shelf = Shelf(connect(server), name)
    shelf.add(0.5)
    opened = Queue()
    monkeypatch.setattr(webbrowser, "open", opened.put)
    uri = server.replace("://", "://ann:hunter2@")
    result = CliRunner().invoke(main, ["ui", name, "--tracking-uri", uri])
    assert result.stdout.startswith(f"{server}/#/experiments/{shelf.experiment_id}/runs?")
    assert "viewStateShareKey" in result.stdout
    assert opened.get(timeout=60) == result.stdout.strip()
    assert "hunter2" not in result.output


def test_a_taken_port_is_explained(shelf):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = CliRunner().invoke(main, ["ui", shelf.name, "--no-browser", "--port", port])
    assert result.exit_code == 1
    assert f"Cannot use port {port}" in result.stderr
