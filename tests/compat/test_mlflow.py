"""Stores, examples and the UI under an MLflow that has renamed its private names."""

import json
import shutil

import mlflow
import numpy as np
import pytest
from compat.renaming import nothing_said_yet, rename  # noqa: F401
from mlflow.models import Model
from mlflow.models.utils import _save_example
from mlflow.store.db import utils as db_utils
from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore as RegistryStore
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from mlflow.utils import rest_utils
from support.registry import Shelf
from support.scripted import python, warnings_in

from trackstop.compat.mlflow import active_experiment_id, save_input_example
from trackstop.reports.ui import prepare_links
from trackstop.store.connection import connect
from trackstop.store.uris import sqlite_uri


def test_asking_for_the_active_experiment_does_not_import_mlflow():
    python("""
        import sys
        from trackstop.compat.mlflow import active_experiment_id
        assert active_experiment_id() is None
        assert not {"mlflow", "numpy", "sqlalchemy"} & sys.modules.keys()
    """)


@pytest.mark.parametrize("renamed", [False, True])
def test_the_active_experiment_is_known_either_way(client, name, monkeypatch, renamed):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "")
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    assert active_experiment_id() is None
    experiment = mlflow.set_experiment(name)
    if renamed:
        monkeypatch.delattr(mlflow.tracking.fluent, "_active_experiment_id")
    assert active_experiment_id() == experiment.experiment_id


@pytest.mark.parametrize(
    "example",
    [
        np.array([[0.1, np.nan], [np.inf, 2]], "float32"),
        {"ids": np.array([[1, 2]]), "mask": np.array([[True, False]])},
    ],
)
def test_an_input_example_is_stored_as_mlflow_would_store_it(tmp_path, example):
    stored = []
    for save in (save_input_example, _save_example):
        folder, model = tmp_path / save.__name__, Model()
        folder.mkdir()
        save(model, example, str(folder))
        files = {file.name: json.loads(file.read_text()) for file in folder.iterdir()}
        stored.append((model.saved_input_example_info, files))
    assert stored[0] == stored[1]


@pytest.mark.parametrize(
    ("function", "exists"),
    [
        ("_all_tables_exist", True),
        ("create_sqlalchemy_engine", True),
        ("_initialize_tables", False),
    ],
)
def test_a_store_still_opens_and_is_created(
    client, home, tmp_path, monkeypatch, caplog, function, exists
):
    rename(monkeypatch, function, db_utils, SqlAlchemyStore, RegistryStore)
    if exists:
        shutil.copy(home / "mlflow.db", tmp_path)
    opened = connect(sqlite_uri(tmp_path / "mlflow.db"), create=True)
    assert opened.create_run("0").info.status == "RUNNING"
    (warning,) = warnings_in(caplog)
    assert f"{function}, so a database is opened unchecked" in warning


def test_a_server_of_unknown_release_gets_the_plain_sorted_page(server, name, monkeypatch, caplog):
    shelf = Shelf(connect(server), name)
    shelf.add(0.5)
    rename(monkeypatch, "http_request", rest_utils)
    assert "orderByKey" in prepare_links(shelf.client, name).start
    (warning,) = warnings_in(caplog)
    assert "the UI opens with MLflow's own columns" in warning


def test_the_ui_names_mlflows_command_rather_than_serve_another_store(client):
    source = """
        import sys
        import mlflow.server.constants
        from trackstop.cli import main
        mlflow.server.constants.BACKEND_STORE_URI_ENV_VAR = "_MLFLOW_SERVER_RENAMED"
        main(["ui", "--no-browser", "--port", "0", "--tracking-uri", sys.argv[1]])
    """
    done = python(source, client.tracking_uri, check=False)
    assert done.returncode == 1
    assert "has no _MLFLOW_SERVER_FILE_STORE" in done.stderr
    assert f"mlflow ui --backend-store-uri {client.tracking_uri} --port" in done.stderr
