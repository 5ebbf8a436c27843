import os

import pytest
from mlflow import MlflowClient
from support.proxy import Proxy


@pytest.fixture(autouse=True)
def _same_surroundings(client, monkeypatch):
    """Variables that MLflow has set for other tests would each cost a new shipper."""
    for variable in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_ID", "MLFLOW_RUN_ID"):
        if variable in os.environ:
            monkeypatch.delenv(variable)


@pytest.fixture
def remote(server):
    """A client of the server, which no fault reaches."""
    return MlflowClient(server)


@pytest.fixture
def proxy(server):
    with Proxy(server) as proxy:
        yield proxy


@pytest.fixture
def directory(tmp_path):
    """A folder of runs."""
    return tmp_path / "runs"


@pytest.fixture
def via(proxy, directory):
    """The options of a run that delivers through the proxy."""
    return {"tracking_uri": proxy.url, "directory": directory}


@pytest.fixture
def warned(caplog):
    """Gives trackstop's warnings so far that contain a text."""
    ours = lambda: [r.getMessage() for r in caplog.records if r.name == "trackstop"]  # noqa: E731
    return lambda text="": [message for message in ours() if text in message]
