from pathlib import Path

import pytest
from mlflow import MlflowClient


@pytest.fixture
def remote(server):
    return MlflowClient(server)


@pytest.fixture
def stored(tmp_path_factory):
    """Gives a run's artifacts by path, without trackstop's own."""

    def stored(client, run_id):
        folder = Path(client.download_artifacts(run_id, "", str(tmp_path_factory.mktemp("got"))))
        files = {f.relative_to(folder).as_posix(): f for f in folder.rglob("*") if f.is_file()}
        return {
            path: f
            for path, f in files.items()
            if not path.startswith(("trackstop/", "checkpoint/best"))
        }

    return stored
