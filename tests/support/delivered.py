"""Small trainings for the tests of delivery, and what MLflow must show of them."""

import subprocess
import sys
import textwrap
from contextlib import contextmanager, suppress

import psutil
import torch

import trackstop as ts
from trackstop.journal.folder import RunFolder
from trackstop.journal.receipt import Receipt

CURVE = (0.9, 0.7, 0.5, 0.6)


def train(name, curve=CURVE, *, after_check=lambda index: None, model=None, **options):
    """Track a run in the experiment `name`, with two logged points before each check."""
    model = torch.nn.Linear(2, 1).eval() if model is None else model
    options = {"experiment": name, "progress": False, "strict": False, **options}
    with ts.track(model, **options) as run:
        for index, value in enumerate(curve):
            run.log(train_loss=value)
            run.log(train_loss=value)
            if options.get("register"):
                with torch.no_grad():
                    model(torch.zeros(3, 2))
            run.check(val_loss=value)
            after_check(index)
    return run.result


def runs(client, name):
    experiment = client.get_experiment_by_name(name)
    return client.search_runs([experiment.experiment_id]) if experiment else []


def versions(client, name):
    return client.search_model_versions(f"name = '{name}'")


def points(client, run_id, key):
    return sorted((point.step, point.value) for point in client.get_metric_history(run_id, key))


def assert_whole(client, name, curve=CURVE, *, registered=False, status="FINISHED"):
    """The experiment has one run, with each point and version once. Returns that run."""
    (run,) = runs(client, name)
    run_id = run.info.run_id
    assert run.info.status == status
    assert points(client, run_id, "val_loss") == list(enumerate(curve))
    doubled = [value for value in curve for _ in range(2)]
    assert points(client, run_id, "train_loss") == list(enumerate(doubled))
    assert [file.path for file in client.list_artifacts(run_id, "checkpoint")] == [
        "checkpoint/best.safetensors"
    ]
    assert [version.run_id for version in versions(client, name)] == [run_id] * registered
    assert len(client.search_logged_models([run.info.experiment_id])) == registered
    return run


def folder_in(directory):
    """The folder of the only run in `directory`."""
    (path,) = (path for path in directory.iterdir() if path.is_dir())
    return RunFolder(path)


def is_caught_up(directory):
    """Whether the only run in `directory` has delivered all that it has written."""
    folder = folder_in(directory)
    return Receipt.load(folder.receipt).offset == folder.journal.stat().st_size


def shippers(pid=None):
    """The live shippers of a process, by default this one."""
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.NoSuchProcess):
            if "shipper.worker" in " ".join(child.cmdline()):
                found.append(child)
    return found


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def script(folder, source, *arguments, **options):
    """Run `source` as a script in `folder`, with its streams piped; it is killed at the end."""
    file = folder / "train.py"
    file.write_text(textwrap.dedent(source))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-u", str(file), *arguments]
    with subprocess.Popen(command, cwd=folder, text=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()
