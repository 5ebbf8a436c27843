"""What needs processes of its own: DDP, and the examples' models where no framework is."""

import json
import os
import runpy
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import mlflow
import numpy as np
import pytest
from integrations.reading import runs_of, values

pytestmark = pytest.mark.long

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"
ELSEWHERE = """
import importlib, sys
import pytest
for extra in ("lightning", "transformers", "optuna"):
    sys.modules[extra] = None
    with pytest.raises(ImportError, match=rf"pip install 'trackstop\\[{extra}\\]'"):
        importlib.import_module(f"trackstop.integrations.{extra}")

import mlflow, numpy as np
mlp, bert = (mlflow.pyfunc.load_model(f"models:/{name}/1") for name in sys.argv[1:])
assert mlp.predict(np.ones((3, 64), "float32")).shape == (3, 10)
assert bert.predict({"input_ids": np.ones((3, 20), "int64")})["logits"].shape == (3, 10)
"""


def example(script, *arguments):
    runpy.run_path(str(EXAMPLES / script))["main"](arguments)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_examples_models_load_without_their_scripts_or_frameworks(name, capsys):
    example("lightning_callback.py", "--name", f"{name}-mlp", "--epochs", "2")
    example("transformers_callback.py", "--name", f"{name}-bert", "--epochs", "2", "--rows", "64")
    assert capsys.readouterr().out.count("Test accuracy") == 2
    subprocess.run([sys.executable, "-c", ELSEWHERE, f"{name}-mlp", f"{name}-bert"], check=True)


def test_the_sweep_example_promotes_a_trial(client, name):
    example("optuna_sweep.py", "--name", name, "--trials", "2", "--epochs", "3", "--jobs", "2")
    assert {run.info.run_name for run in runs_of(client, name)} == {"sweep", "trial-0", "trial-1"}
    assert client.get_model_version_by_alias(name, "champion")


def test_under_ddp_both_ranks_stop_together_with_one_run_and_version(client, name, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    world |= {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "PYTHONPATH": str(HERE.parent)}
    command = [sys.executable, HERE / "two_ranks.py", name, client.tracking_uri, tmp_path]
    with ExitStack() as started:
        ranks = []
        for rank in "01":
            env = os.environ | world | {"RANK": rank, "LOCAL_RANK": rank}
            ranks.append(started.enter_context(subprocess.Popen(command, env=env)))
            started.callback(ranks[-1].kill)
        assert [rank.wait(200) for rank in ranks] == [0, 0]

    lead, other = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01")
    assert lead == other
    assert len(runs_of(client, name)) == 2
    for version, (reason, run_id, registered, weight, best) in enumerate(lead, 1):
        assert (reason, registered, weight) == ("patience", version, best)
        assert values(client, run_id, "patience_counter") == [0, 0, 1, 2]
    served = mlflow.pyfunc.load_model(f"models:/{name}/1").predict(np.eye(4, 3, dtype="float32"))
    assert pytest.approx(2 * np.array(lead[0][3]), abs=1e-6) == (served[:3] - served[3]).T
