"""Fixtures for every test: a real SQLite store, and a real MLflow server."""

import os
import shutil
import sys
import uuid
from pathlib import Path

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["CI"] = "true"  # On any machine alike, an undelivered run raises unless strict=False.
os.environ["OMP_NUM_THREADS"] = "1"
for variable in ("TRACKING_URI", "REGISTRY_URI", "EXPERIMENT_NAME", "EXPERIMENT_ID", "RUN_ID"):
    os.environ.pop(f"MLFLOW_{variable}", None)

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402
from support.servers import mlflow_server  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """The working directory of the session; sharing it lets tests share a shipper."""
    return tmp_path_factory.mktemp("home")


@pytest.fixture(autouse=True)
def _work_at_home(home, monkeypatch):
    monkeypatch.chdir(home)


@pytest.fixture(autouse=True)
def _leave_no_delivery_behind():
    """A run that a test has left stalled would go on trying, and warn during a later test."""
    yield
    if processes := sys.modules.get("trackstop.shipper.processes"):
        for shipment in processes.underway():
            processes.withdraw(shipment.folder)


@pytest.fixture(scope="session")
def client(home):
    """A client of the default store in the working directory, which the session shares."""
    from trackstop.store.connection import connect

    before = Path.cwd()
    os.chdir(home)  # MLflow roots the store's artifacts in the working directory.
    try:
        return connect(create=True)
    finally:
        os.chdir(before)


@pytest.fixture
def name():
    """A name for an experiment or model that no other test uses."""
    return f"t-{uuid.uuid4().hex[:10]}"


@pytest.fixture(scope="session")
def server(client, home, tmp_path_factory):
    """The URL of an `mlflow server` on loopback, which the session shares."""
    folder = tmp_path_factory.mktemp("server")
    shutil.copy(home / "mlflow.db", folder)  # Spares it the creation of the schema.
    with mlflow_server(folder) as url:
        yield url


@pytest.fixture
def offline(tmp_path):
    """Options for a run that needs no MLflow."""
    return {"offline": True, "directory": tmp_path / "runs", "progress": False}
