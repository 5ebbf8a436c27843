"""Two real gloo processes on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import pytest
import torch
from support.scripted import curve
from support.servers import free_port, wait_for
from torch import nn

import trackstop as ts

pytestmark = pytest.mark.long

SCRIPT = Path(__file__).with_name("ranks_script.py")


def torchrun(script, *arguments, cwd=None, restarts=0):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += [
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        f"--max-restarts={restarts}",
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.run(
        [*command, *map(str, [script, *arguments])],
        cwd=cwd,
        env=os.environ | loopback,
        capture_output=True,
        text=True,
        timeout=280,
    )


@pytest.fixture(scope="module")
def reports(client, home, tmp_path_factory):
    """Gives both ranks' reports of one of the trainings that a single torchrun has made."""
    folder = tmp_path_factory.mktemp("ranks")
    done = torchrun(SCRIPT, "together", "ranks", folder, cwd=home)
    assert done.returncode == 0, done.stderr
    return lambda label: [json.loads((folder / f"{label}.{r}.json").read_text()) for r in (0, 1)]


def build():
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Linear(5, 1))


def listed(model):
    return {key: value.tolist() for key, value in model.state_dict().items()}


def only_run(client, experiment):
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return run


def test_ranks_that_disagree_decide_alike(client, reports):
    first, second = reports("disagree")
    for key in ("decisions", "rates", "result", "final"):
        assert first[key] == second[key]
    assert first["rates"] == [0.1, 0.1, 0.05, 0.025]
    assert (first["result"]["reason"], first["result"]["best_value"]) == ("patience", 0.75)
    assert first["final"] == first["weights"][1]
    assert len(curve(client, only_run(client, "ranks-disagree").info.run_id, "train_loss")) == 8
    assert len(client.search_model_versions("name = 'ranks-disagree'")) == 1


def test_uneven_shards_are_weighted(reports):
    assert [report["result"]["best_value"] for report in reports("weighted")] == [2.0, 2.0]


def test_neither_the_clock_nor_sigterm_splits_the_ranks(client, reports):
    first, second = reports("clock")
    assert first["decisions"] == second["decisions"]
    assert first["result"]["reason"] == "time_limit"
    for report in reports("terminated"):
        assert (len(report["decisions"]), report["result"]["reason"]) == (3, "interrupted")
    assert only_run(client, "ranks-terminated").info.status == "KILLED"


def test_a_check_on_one_rank_alone_is_an_error_on_both(reports):
    assert all("rank 0 at run.check" in error for error in reports("lopsided"))


def test_one_rank_can_track_alone(client, reports):
    assert only_run(client, "ranks-alone").info.status == "FINISHED"


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_the_registered_model_is_the_best_one(client, reports, kind):
    report = reports(f"{kind}-unbroken")[0]
    best, uri = report["weights"][report["result"]["best_epoch"]], report["result"]["model_uri"]
    model = ts.load_weights(build(), uri).eval()
    assert listed(model) == report["final"] == best
    x = torch.randn(7, 3)
    served = mlflow.pyfunc.load_model(uri).predict(x.numpy())
    np.testing.assert_allclose(served, model(x).detach(), atol=1e-6)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_failed_run_uploads_its_best_weights(client, reports, kind):
    report = reports(f"{kind}-failed")[0]
    assert only_run(client, f"ranks-{kind}-failed").info.status == "FAILED"
    stored = listed(ts.load_weights(build(), report["result"]["run_id"]))
    assert stored == report["weights"][report["result"]["best_epoch"]]


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_resume_is_bit_identical_on_each_rank(client, reports, kind):
    trainings = (reports(f"{kind}-{label}") for label in ("unbroken", "resumed", "again"))
    for unbroken, resumed, again in zip(*trainings, strict=True):
        assert resumed["weights"] == unbroken["weights"][4:]
        assert resumed["final"] == unbroken["final"] == again["final"]
        assert (again["result"], again["decisions"]) == (resumed["result"], [])
    assert only_run(client, f"ranks-{kind}-resumed").info.status == "FINISHED"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_ranks_that_share_no_disk_go_on_from_mlflow(client, reports):
    for unbroken, resumed in zip(reports("ddp-unbroken"), reports("apart"), strict=True):
        assert resumed["weights"] == unbroken["weights"][4:]
        assert resumed["final"] == unbroken["final"]
    assert only_run(client, "ranks-apart").info.status == "FINISHED"


def test_torchruns_restart_continues_the_run(client, reports, name, tmp_path):
    done = torchrun(SCRIPT, "restart", name, tmp_path, restarts=1)
    assert done.returncode == 0, done.stderr
    run, unbroken = only_run(client, f"{name}-restart"), reports("ddp-unbroken")[0]
    assert (run.info.status, run.data.tags["trackstop.resumes"]) == ("FINISHED", "1")
    for key in ("val_loss", "train_loss"):
        assert curve(client, run.info.run_id, key) == curve(
            client, unbroken["result"]["run_id"], key
        )
    assert json.loads((tmp_path / "restart.1.json").read_text())["final"] == unbroken["final"]


def test_a_rank_that_raises_leaves_no_hang_and_a_failed_run(client, name, tmp_path):
    assert torchrun(SCRIPT, "raise", name, tmp_path).returncode != 0
    assert wait_for(lambda: only_run(client, f"{name}-raise").info.status == "FAILED", 30)
    assert client.search_model_versions(f"name = '{name}-raise'") == []


def test_the_accelerate_example(client):
    done = torchrun(
        Path(__file__).parents[2] / "examples" / "accelerate_loop.py", "--cpu", "--epochs=3"
    )
    assert done.returncode == 0, done.stderr
    run = only_run(client, "digits-accelerate")
    assert (run.info.status, run.data.tags["trackstop.model_version"]) == ("FINISHED", "1")
    assert [value for _, value in curve(client, run.info.run_id, "lr")] == pytest.approx(
        [3e-3, 2.85e-3, 2.7075e-3]
    )
