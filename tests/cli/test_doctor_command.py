"""`trackstop doctor`, on real stores and servers."""

import json
import shutil
import sqlite3
from contextlib import closing

import mlflow
import pytest
from click.testing import CliRunner
from support.servers import free_port, mlflow_server

from trackstop.cli import main

STEPS = ["reach", "write", "upload", "register"]


def doctor(*arguments):
    """The status of each step, all messages, and the whole report."""
    done = CliRunner().invoke(main, ["doctor", "--json", *arguments], catch_exceptions=False)
    report = json.loads(done.stdout)
    assert done.exit_code == (0 if report["ok"] else 1)
    assert [finding["step"] for finding in report["findings"]] == STEPS
    messages = " ".join(finding["message"] for finding in report["findings"])
    return [finding["status"] for finding in report["findings"]], messages, report


def contents(folder):
    """The files and folders, and the rows of the store."""
    with closing(sqlite3.connect(folder / "mlflow.db")) as database:
        return sorted(folder.rglob("*")), list(database.iterdump())


@pytest.fixture
def store(client, home, tmp_path, monkeypatch):
    """A store in the working directory, with the experiment "mine"."""
    shutil.copy(home / "mlflow.db", tmp_path)
    monkeypatch.chdir(tmp_path)
    own = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    own.create_experiment("mine", str(tmp_path / "files" / "mine"))
    return own


def test_a_sound_store_passes_and_is_left_as_it_was(store, tmp_path):
    before = contents(tmp_path)
    assert doctor("--experiment", "mine")[0] == ["ok"] * 4
    assert contents(tmp_path) == before
    assert f"mlflow {mlflow.__version__}" in CliRunner().invoke(main, ["doctor"]).stdout


def test_a_store_that_is_not_there_yet_is_not_made(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    statuses, messages, _ = doctor()
    assert (statuses, list(tmp_path.iterdir())) == (["ok"] * 4, [])
    assert "first run will make" in messages


def test_each_step_fails_by_itself_with_its_fix(store, tmp_path):
    (tmp_path / "files").write_text("not a folder")
    statuses, messages, _ = doctor("--experiment", "mine")
    assert statuses == ["ok", "ok", "failed", "ok"]
    assert "artifact location" in messages
    store.delete_experiment(store.get_experiment_by_name("mine").experiment_id)
    assert "experiments restore" in doctor("--experiment", "mine")[1]


def test_a_server_that_is_down_is_named_without_its_login():
    uri = f"http://ann:dummy-password@127.0.0.1:{free_port()}"
    statuses, messages, report = doctor("--tracking-uri", uri)
    assert statuses == ["failed"] + ["skipped"] * 3
    assert "connection refused. Check the address" in messages
    assert "dummy-password" not in str(report)


def test_a_server_passes_and_tells_its_version(server, name):
    remote = mlflow.MlflowClient(server)
    number = remote.create_experiment(name)
    statuses, _, report = doctor("--tracking-uri", server, "--experiment", name)
    assert (statuses, report["versions"]["server"]) == (["ok"] * 4, mlflow.__version__)
    assert remote.get_experiment(number).tags == {}
    assert not remote.search_registered_models("name LIKE 'trackstop-doctor%'")


@pytest.mark.team
def test_a_server_with_basic_auth_tells_which_right_is_missing(tmp_path, monkeypatch):
    from mlflow.server.auth.client import AuthServiceClient

    password = "dummy-test-password"

    def examined_by(user):
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", user)
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", password)
        return doctor("--tracking-uri", url)

    env = {"MLFLOW_FLASK_SERVER_SECRET_KEY": "dummy", "MLFLOW_AUTH_ADMIN_PASSWORD": password}
    with mlflow_server(tmp_path, "--app-name", "basic-auth", env=env) as url:
        statuses, messages, _ = examined_by("nobody")
        assert (statuses[0], "MLFLOW_TRACKING_PASSWORD" in messages) == ("failed", True)
        _, rows = contents(tmp_path)
        statuses, _, report = examined_by("admin")
        assert (statuses, report["versions"]["server"]) == (["ok"] * 4, mlflow.__version__)
        accounts = AuthServiceClient(url)
        for user in ("reader", "editor"):
            accounts.create_user(user, password)
        accounts.grant_user_permission("editor", "experiment", "0", "EDIT")
        statuses, messages, _ = examined_by("reader")
        assert statuses == ["ok", "failed", "skipped", "ok"]
        assert "EDIT on the experiment" in messages
        assert examined_by("editor")[0] == ["ok", "ok", "skipped", "ok"]
        assert contents(tmp_path)[1] == rows
        assert not list(tmp_path.rglob("trackstop-doctor*"))
