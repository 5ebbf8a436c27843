"""A packaged folder becomes a complete MLflow model."""

import json
import subprocess
import sys

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from support import zoo
from support.packing import holds, pack

from trackstop.errors import TrackstopError
from trackstop.packaging.options import Register
from trackstop.shipper.worker.mlmodel import write_mlmodel


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def complete(folder):
    write_mlmodel(folder, folder, model_id="m-1", run_id="r-1")
    return mlflow.pyfunc.load_model(str(folder))


def test_the_shipper_completes_a_folder_without_torch_and_may_do_so_twice(folder):
    x = torch.randn(4, 8)
    pack(zoo.mlp(), folder, x, register=Register("model", requirements=["mlflow>=3", "scipy"]))
    script = (
        "import pathlib, sys; from trackstop.shipper.worker.mlmodel import write_mlmodel;"
        "folder = pathlib.Path(sys.argv[1]);"
        "write_mlmodel(folder, folder, model_id='m-0', run_id='r-0');"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, folder], check=True)
    model = complete(folder)
    assert (model.metadata.model_id, model.metadata.run_id) == ("m-1", "r-1")
    lines = (folder / "requirements.txt").read_text().split()
    torch_pin = f"torch=={torch.__version__.partition('+')[0]}"
    assert lines == [torch_pin, f"numpy=={np.__version__}", "mlflow>=3", "scipy"]
    assert yaml.safe_load((folder / "conda.yaml").read_text())["dependencies"][-1]["pip"] == lines
    assert model.input_example is None and not holds(folder, x)


def test_tables_are_taken_and_a_gpu_host_serves_on_the_cpu(folder, monkeypatch):
    net, x = zoo.mlp(), torch.randn(4, 8)
    pack(net, folder, x)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    model = complete(folder)
    for data in (x.numpy(), pd.DataFrame(x.numpy()), pd.DataFrame({"rows": x.double().tolist()})):
        np.testing.assert_array_equal(model.predict(data), net(x).detach())
    moved = mlflow.pyfunc.load_model(str(folder), model_config={"device": "meta"})
    assert {parameter.device.type for parameter in moved.get_raw_model().parameters()} == {"meta"}


def test_a_graph_loads_natively_where_mlflow_may_run_no_code(folder, monkeypatch):
    net, x = zoo.mlp(), torch.randn(4, 8)
    pack(net, folder, x)
    monkeypatch.setenv("MLFLOW_ALLOW_MODEL_CODE_EXECUTION", "false")
    write_mlmodel(folder, folder, model_id="m-1", run_id="r-1")
    assert torch.equal(mlflow.pytorch.load_model(str(folder))(x), net(x))


@pytest.mark.parametrize("format", ["pt2", "code"])
def test_a_natively_loaded_model_can_be_put_into_eval_mode(folder, format):
    net, x = zoo.mlp(), torch.randn(4, 8)
    pack(net, folder, x, register=Register("model", format=format))
    complete(folder)
    loaded = mlflow.pytorch.load_model(str(folder)).train().eval().to("cpu")
    assert not loaded.training and torch.equal(loaded(x), net(x))


def test_a_scalar_output_has_a_signature(folder):
    pack(torch.nn.MSELoss(), folder, torch.ones(4, 2), torch.zeros(4, 2))
    ones = np.ones((3, 2), "float32")
    assert complete(folder).predict({"input": ones, "target": 3 * ones}) == 4


def test_a_few_rows_are_stored_on_request(folder):
    args, kwargs = zoo.towers(100, None)
    pack(zoo.TwoTowers(), folder, *args, **kwargs, register=Register("model", store_example=True))
    model = complete(folder)
    np.testing.assert_array_equal(model.input_example["features"], args[0][:3])
    assert model.predict(model.input_example)["logits"].shape == (3, 3)
    assert not holds(folder, args[0][3:])


def test_a_folder_from_a_newer_release_asks_for_an_upgrade(folder):
    (folder / "data").mkdir(parents=True)
    (folder / "data" / "manifest.json").write_text(json.dumps({"version": 3}))
    with pytest.raises(TrackstopError, match="Upgrade"):
        complete(folder)
