"""Where a run says it comes from, and the load of its machine."""

import os
import platform
import subprocess
import sys
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest
import torch
from support.scripted import curve, small_model

import trackstop as ts


def track(**options):
    return ts.track(small_model(), **{"progress": False, **options})


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A clean tree, from which the script seems to be run."""
    (tmp_path / "train.py").write_text("first\n")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for words in (["init", "-b", "trunk"], ["add", "."], ["commit", "-m", "Begin"]):
        subprocess.run([*git, *words], cwd=tmp_path, check=True, capture_output=True)
    monkeypatch.setattr(sys, "argv", [str(tmp_path / "train.py")])
    return tmp_path


def test_a_run_has_its_command_packages_machine_and_data(client, name, repository, monkeypatch):
    secret = "s3cr3t-Passw0rd"
    sys.argv += ["--hf-token", "hf_abcdefgh12345678", "-k", secret, "--title", "a b; rm"]
    monkeypatch.setenv("MY_SETTING", "never-stored")
    (repository / "mlflow.db").touch()
    with track(experiment=name, params={"api_key": secret}, dataset="digits v2") as run:
        pass
    found = client.get_run(run.id)
    tags = found.data.tags
    assert tags["trackstop.command"].endswith(
        "train.py --hf-token '***' -k '***' --title 'a b; rm'"
    )
    assert (tags["mlflow.source.git.dirty"], tags["mlflow.source.git.branch"]) == ("false", "trunk")
    assert tags["trackstop.python"] == platform.python_version()
    assert tags["trackstop.cpu"].startswith(f"{os.cpu_count()} x ")
    assert "never-stored" not in str(tags)
    packages = Path(client.download_artifacts(run.id, "trackstop/packages.txt")).read_text()
    for package in ("torch", "mlflow", "pytest-xdist"):
        assert f"{package}=={version(package)}" in packages.splitlines()
    (given,) = found.inputs.dataset_inputs
    assert (given.dataset.name, given.tags[0].value) == ("digits v2", "validation")


def test_changed_files_are_named_but_not_shown_also_at_a_resume(client, name, repository):
    with suppress(KeyboardInterrupt), track(experiment=name, resume="k", dataset="d"):
        (repository / "train.py").write_text("the-diff\n")
        (repository / "new file.py").touch()
        raise KeyboardInterrupt
    with track(experiment=name, resume="k", dataset="d") as run:
        pass
    found = client.get_run(run.id)
    resumed = {key: value for key, value in found.data.tags.items() if ".resumed." in key}
    assert resumed == {
        "trackstop.resumed.git.dirty": "true",
        "trackstop.resumed.git.changed_files": "train.py\nnew file.py",
    }
    assert found.data.tags["mlflow.source.git.dirty"] == "false"
    assert len(found.inputs.dataset_inputs) == 1


def system_keys(client, run):
    return [key for key in client.get_run(run.id).data.metrics if key.startswith("system/")]


@pytest.mark.parametrize(
    ("option", "switch", "sampled"),
    [(None, "", False), (None, "true", True), (False, "true", False), (True, "false", True)],
)
def test_system_metrics_follow_the_option_or_mlflows_switch(
    client, name, monkeypatch, option, switch, sampled
):
    monkeypatch.setenv("MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING", switch)
    with track(experiment=name, system_metrics=option) as run:
        pass
    assert ("system/cpu_utilization_percentage" in system_keys(client, run)) == sampled
    assert not [p for p in psutil.Process().children() if "sampler" in " ".join(p.cmdline())]


def test_a_sampler_that_fails_is_reported(offline, tmp_path, monkeypatch, caplog):
    (tmp_path / "sampler.py").write_text("raise SystemExit(3)")
    monkeypatch.setattr("trackstop.run.system_metrics._SAMPLER", tmp_path / "sampler.py")
    with ts.track(small_model(), system_metrics=True, **offline):
        pass
    assert "sampler ended with status 3" in caplog.text


def test_samples_have_the_gpus_and_count_on_after_a_resume(client, name, tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text(
        "#!/bin/sh\necho '0, 97, 1000, 4000, 150.5, 301'\necho '1, 0, 0, 80, [N/A], [N/A]'"
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL", "0.1")
    for _ in range(2):
        with suppress(KeyboardInterrupt), track(resume=name, system_metrics=True) as run:
            time.sleep(0.5)
            raise KeyboardInterrupt
    metrics = client.get_run(run.id).data.metrics
    assert metrics["system/gpu_0_utilization_percentage"] == 97
    assert metrics["system/gpu_0_memory_usage_megabytes"] == 1048.6
    assert metrics["system/gpu_0_power_usage_percentage"] == 50
    assert "system/gpu_1_memory_usage_percentage" in metrics
    assert "system/gpu_1_power_usage_watts" not in metrics
    steps = [step for step, _ in curve(client, run.id, "system/system_memory_usage_megabytes")]
    assert steps == list(range(max(2, len(steps))))


def test_a_version_carries_its_runs_params_tags_and_a_line(client, name, repository):
    model = small_model().eval()
    options = {"params": {"seed": 1}, "tags": {"team": "vision"}, "dataset": "v2", "name": "<b>"}
    with ts.track(model, register=name, progress=False, **options) as run:
        run.log_params({"rows": 9})
        run.set_tags({"long": "x" * 7000})
        model(torch.zeros(2, 3))
        run.check(val_loss=0.25, step=40)
    registered = client.get_model_version(name, 1)
    assert registered.description == "val_loss 0.25 on v2, at step 40 of the run &lt;b>."
    assert (registered.tags["team"], registered.tags["trackstop.best_step"]) == ("vision", "40")
    assert len(registered.tags["mlflow.source.git.commit"]) == 40
    logged = client.get_logged_model(registered.tags["trackstop.model_id"])
    assert {"seed": "1", "rows": "9"}.items() <= logged.params.items()
    assert {point.step for point in logged.metrics} == {40}
