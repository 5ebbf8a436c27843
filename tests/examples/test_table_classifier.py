"""examples/table_classifier.py registers a model that MLflow can evaluate on raw rows."""

import runpy
from pathlib import Path

import torch
from sklearn.datasets import load_wine
from support.packing import holds

SCRIPT = Path(__file__).parents[2] / "examples" / "table_classifier.py"


def test_mlflow_scores_the_registered_model_and_it_holds_no_rows(client, name):
    result, accuracy = runpy.run_path(str(SCRIPT))["main"](["--name", name])
    assert result.version == 1 and result.note is None and accuracy > 0.9
    folder = Path(client.get_model_version_download_uri(name, "1").removeprefix("file://"))
    rows = torch.tensor(load_wine().data)
    assert (folder / "MLmodel").exists()
    assert not holds(folder, rows) and not holds(folder, rows.T)
