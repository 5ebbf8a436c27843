import pytest


@pytest.fixture
def offline(tmp_path):
    """Options for a run that needs no MLflow."""
    return {"offline": True, "directory": tmp_path / "runs", "progress": False}
