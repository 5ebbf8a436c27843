import os
import subprocess
import sys

import pytest
from support.registry import Shelf

import trackstop as ts
from trackstop.registry import clean as cleaning
from trackstop.registry.clean import clean
from trackstop.registry.versions import Versions
from trackstop.store.connection import connect
from trackstop.store.uris import local_path, sqlite_uri


def add(shelf, value):
    """Register a logged model, and return its file."""
    model = shelf.client.create_logged_model(shelf.experiment_id)
    file = local_path(model.artifact_location) / "weights"
    file.parent.mkdir(parents=True)
    file.write_text("weights")
    shelf.add(value, source=model.artifact_location)
    return file


def numbers(shelf):
    return sorted(version.number for version in Versions(shelf.client, shelf.name).all)


def test_old_versions_go_so_that_gc_frees_their_files(client, home, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    uri = sqlite_uri(tmp_path / "mlflow.db")
    shelf = Shelf(connect(uri, create=True), name)
    files = [add(shelf, 1 / number) for number in range(1, 9)]
    for version in (2, 4):
        ts.promote(name, version=version, tracking_uri=uri)
    shelf.client.set_registered_model_alias(name, "canary", "5")
    shelf.client.create_registered_model("copy")
    shelf.client.create_model_version("copy", shelf.client.get_model_version(name, "3").source)

    listed = list(clean(name, keep=2, delete=False, tracking_uri=uri))
    assert [each.version for each in listed if not each.kept_because] == [1, 3, 6]
    assert numbers(shelf) == list(range(1, 9))
    assert list(clean(name, keep=2, delete=True, tracking_uri=uri)) == listed
    assert numbers(shelf) == [2, 4, 5, 7, 8]
    assert sorted(ts.compare(name, tracking_uri=uri)["version"].dropna()) == numbers(shelf)

    command = [sys.executable, "-m", "mlflow", "gc", "--backend-store-uri", uri]
    subprocess.run(command, env={**os.environ, "MLFLOW_TRACKING_URI": uri}, check=True)
    assert [number for number, file in enumerate(files, 1) if not file.exists()] == [1, 6]
    assert ts.rollback(name, tracking_uri=uri).version == 2


def test_a_version_that_is_promoted_meanwhile_stays(shelf):
    for value in (0.3, 0.2, 0.1):
        add(shelf, value)
    steps = clean(shelf.name, keep=0, delete=True)
    assert next(steps).version == 1
    ts.promote(shelf.name, version=2)
    assert [each.kept_because for each in steps] == ["it holds @champion", None]
    assert numbers(shelf) == [2]


def test_a_clean_that_was_cut_short_can_be_repeated(shelf, monkeypatch):
    add(shelf, 0.2), add(shelf, 0.1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(cleaning, "_unlink_run", lambda *_: 1 / 0)
        list(clean(shelf.name, keep=1, delete=True))
    list(clean(shelf.name, keep=1, delete=True))
    assert numbers(shelf) == [2]
    assert len(shelf.client.search_logged_models([shelf.experiment_id])) == 1
