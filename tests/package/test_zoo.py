"""Each model of the zoo is trained, registered, and loaded where its source is not."""

import json
import os
import pickle
import subprocess
import sys
import urllib.request

import numpy as np
import pytest
import torch
from support.servers import free_port, service
from support.zoo import ZOO

import trackstop as ts
from trackstop.packaging import loader
from trackstop.store import names

pytestmark = pytest.mark.long

STRANGER = """
import pickle, sys
sys.modules["trackstop"] = sys.modules["support"] = None
import mlflow, torch

uri, job, out = sys.argv[1:]
mlflow.set_tracking_uri(uri)
job = pickle.load(open(job, "rb"))
models = {kind: mlflow.pyfunc.load_model(f"models:/zoo-{kind}/1") for kind in job}
answers = {}
for kind, model in models.items():
    native = mlflow.pytorch.load_model(f"models:/zoo-{kind}/1")
    torch.manual_seed(0)
    answers[kind] = {
        "outputs": [model.predict(inputs) for inputs in job[kind]],
        "inputs": {spec.name: spec.shape for spec in model.metadata.signature.inputs.inputs},
        "weights": {key: tensor.float().numpy() for key, tensor in native.state_dict().items()},
    }
pickle.dump(answers, open(out, "wb"))
"""


def outputs_of(model, args, kwargs):
    return dict(loader.named(loader.plain(model(*args, **kwargs))))


def train(kind, uri):
    """Three epochs, the second of them best. Returns the result and that epoch's answers."""
    animal = ZOO[kind]
    model = animal.build()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batches = [animal.batch(*sizes) for sizes in zip((1, 2, 9), animal.lengths, strict=True)]
    options = {"experiment": "zoo", "tracking_uri": uri, "progress": False}
    with ts.track(model, optimizer, register=f"zoo-{kind}", **options) as run:
        for value in (0.9, 0.5, 0.7):
            model.train()
            optimizer.zero_grad()
            next(
                iter(outputs_of(model, *animal.batch(6, animal.lengths[0])).values())
            ).mean().backward()
            optimizer.step()
            model.eval()
            with torch.no_grad(), torch.random.fork_rng():
                torch.manual_seed(0)
                answers = [outputs_of(model, *batch) for batch in batches]
            if run.check(val_loss=value).is_best:
                best = answers
    requests = []
    for args, kwargs in batches:
        arrays = [loader.to_numpy(t) for t in (*args, *kwargs.values()) if torch.is_tensor(t)]
        requests.append(
            arrays[0] if None in animal.inputs else dict(zip(animal.inputs, arrays, strict=True))
        )
    return {"result": run.result, "model": model, "requests": requests, "expected": best}


@pytest.fixture(scope="module")
def trained(client, home):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        torch.manual_seed(0)
        return {kind: train(kind, client.tracking_uri) for kind in ZOO}


@pytest.fixture(scope="module")
def loaded(trained, client, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stranger")
    job = {kind: each["requests"] for kind, each in trained.items() if each["result"].version}
    (folder / "job").write_bytes(pickle.dumps(job))
    command = [sys.executable, "-I", "-c", STRANGER, client.tracking_uri, "job", "out"]
    subprocess.run(command, cwd=folder, check=True)
    return pickle.loads((folder / "out").read_bytes())


@pytest.mark.parametrize("kind", ZOO)
def test_the_registered_model_answers_as_the_best_epoch_did(kind, trained, loaded, client):
    result, animal = trained[kind]["result"], ZOO[kind]
    assert result.version == 1, result.note
    # The graphs that torch 2.11 makes of these two refuse sizes that the models accept.
    narrow = torch.__version__ < "2.12" and kind in ("cnn", "bert")
    expected_format = "code" if narrow else animal.format
    assert client.get_model_version(f"zoo-{kind}", "1").tags[names.FORMAT] == expected_format
    assert bool(result.note) == (expected_format == "code")
    assert loaded[kind]["inputs"] == animal.inputs
    for actual, expected in zip(loaded[kind]["outputs"], trained[kind]["expected"], strict=True):
        actual = actual if isinstance(actual, dict) else {"": actual}
        assert actual.keys() == expected.keys()
        for key, tensor in expected.items():
            np.testing.assert_allclose(actual[key], tensor.float(), atol=1e-5)


@pytest.mark.parametrize("kind", ZOO)
def test_the_native_flavor_holds_the_best_weights_under_their_own_names(kind, trained, loaded):
    model = trained[kind]["model"]
    best = getattr(model, "_orig_mod", model).state_dict()
    assert loaded[kind]["weights"].keys() == best.keys()
    for key, tensor in best.items():
        np.testing.assert_array_equal(loaded[kind]["weights"][key], tensor.float())


def test_a_model_answers_through_mlflows_server(trained, client, tmp_path):
    port, towers = free_port(), trained["towers"]
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", "models:/zoo-towers/1"]
    command += ["--env-manager", "local", "--host", "127.0.0.1", "--port", str(port)]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    env = {"MLFLOW_TRACKING_URI": client.tracking_uri, "PATH": path}
    inputs = {name: array.tolist() for name, array in towers["requests"][2].items()}
    rows = [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)]
    with service(command, f"http://127.0.0.1:{port}/ping", tmp_path, env):
        for payload in ({"inputs": inputs}, {"instances": rows}):
            request = urllib.request.Request(
                f"http://127.0.0.1:{port}/invocations",
                json.dumps(payload).encode(),
                {"Content-Type": "application/json"},
            )
            with urllib.request.urlopen(request, timeout=60) as response:
                logits = json.load(response)["predictions"]["logits"]
            np.testing.assert_allclose(logits, towers["expected"][2]["logits"], atol=1e-5)


def test_a_model_that_fails_verification_keeps_its_weights_and_is_not_registered(client, name):
    model, register = ZOO["branching"].build(), ts.Register(name, format="pt2")
    with ts.track(model, experiment=name, register=register, strict=False) as run:
        model(torch.randn(4, 8))
        run.check(val_loss=1.0)
    assert run.result.version is None and "branches on the values" in run.result.note
    assert not client.search_model_versions(f"name = '{name}'")
    stored = client.list_artifacts(run.result.run_id, "checkpoint")
    assert [file.path for file in stored] == ["checkpoint/best.safetensors"]
