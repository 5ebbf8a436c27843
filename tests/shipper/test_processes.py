"""Shippers and trainers that die, fork or exit: the run is delivered, and no process stays."""

import itertools
import json
import os
import random
import signal
import time

import psutil
import pytest
import torch
from support import proxy as faults
from support.delivered import (
    assert_whole,
    folder_in,
    is_alive,
    is_caught_up,
    points,
    runs,
    script,
    shippers,
    train,
    versions,
)
from support.servers import wait_for

import trackstop as ts
from trackstop.journal import records
from trackstop.journal.file import read_records
from trackstop.journal.folder import folders_with_journals
from trackstop.store.connection import connect

pytestmark = pytest.mark.long

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and signals")

# No `__main__` guard, on purpose. It waits for a line of input before it leaves the block.
TRAINING = """
    import sys, torch, trackstop as ts
    name, uri, timeout = sys.argv[1:]
    print("started")
    model = torch.nn.Linear(2, 1)
    with ts.track(model, experiment=name, tracking_uri=uri, timeout=float(timeout)) as run:
        for value in (0.9, 0.7, 0.5, 0.6):
            run.log(train_loss=value)
            run.log(train_loss=value)
            run.check(val_loss=value)
        {inside}
        print("trained")
        input()
    print("synced", run.result.synced)
"""


def until(process, word):
    """Read the script's output up to the line that starts with `word`."""
    for line in process.stdout:
        if line.startswith(word):
            return line.split()[1:]
    raise AssertionError(process.stderr.read())


def all_gone(processes):
    return wait_for(lambda: not any(map(is_alive, processes)), what="the processes to end")


def kill_shippers():
    for shipper in wait_for(shippers):
        shipper.kill()


def test_a_shipper_killed_mid_run_and_mid_ending_is_restarted(proxy, via, remote, name, warned):
    def kill_once_the_server_has_acted(exchange):
        exchange.forward()
        kill_shippers()

    def after_check(index):
        if index == 0:
            wait_for(lambda: is_caught_up(via["directory"]))
            kills.append(proxy.inject(kill_once_the_server_has_acted, on="log-batch", times=1))

    kills = [proxy.inject(kill_once_the_server_has_acted, on="model-versions/create", times=1)]
    result = train(name, register=name, after_check=after_check, **via)
    assert (result.synced, result.version, [kill.hits for kill in kills]) == (True, 1, [1, 1])
    assert_whole(remote, name, registered=True)
    assert not warned()


def test_a_shipper_that_cannot_run_is_said_and_does_not_hold_exit(
    via, name, warned, monkeypatch, tmp_path
):
    (tmp_path / "filelock.py").write_text("raise SystemExit(7)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    waiting = lambda index: wait_for(lambda: warned("keeps dying (exit code 7)"))  # noqa: E731
    assert not train(name, after_check=waiting, timeout=1, **via).synced


def test_a_plain_script_runs_once_and_leaves_no_process(server, remote, name, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("print('hello', end='', flush=True)")
    (tmp_path / "matplotlib.py").write_text("raise SystemExit('A file of the user was imported.')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    with script(tmp_path, TRAINING.format(inside=""), name, server, "15", env=environment) as run:
        until(run, "trained")
        (shipper,) = shippers(run.pid)
        output, errors = run.communicate("\n")
    assert (run.returncode, "started" in output, "synced True" in output) == (0, False, True)
    assert "Warning" not in errors
    assert not is_alive(shipper)
    assert_whole(remote, name)


@forks
def test_a_killed_trainer_is_closed_although_its_workers_live_on(server, remote, name, tmp_path):
    # Workers that are busy do not notice that their parent has died.
    inside = (
        "import time; loader = torch.utils.data.DataLoader([600, 600], num_workers=2, "
        "batch_size=None, collate_fn=time.sleep, multiprocessing_context='fork'); "
        "batches = iter(loader); run.log(last=1.0); time.sleep(1)"
    )
    with script(tmp_path, TRAINING.format(inside=inside), name, server, "15") as run:
        until(run, "trained")
        (shipper,) = shippers(run.pid)
        workers = [child for child in psutil.Process(run.pid).children() if child != shipper]
        try:
            run.kill()
            all_gone([shipper])
            assert list(map(is_alive, workers)) == [True, True]
        finally:
            for worker in workers:
                worker.kill()
    killed = assert_whole(remote, name, status="KILLED")
    assert killed.data.tags["trackstop.stop_reason"] == "killed"
    assert killed.data.metrics["last"] == 1  # Logged a second before the kill.


def test_a_trainer_killed_in_an_outage_is_closed_by_the_next_sync(proxy, remote, name, tmp_path):
    with proxy.inject(faults.hang):
        with script(tmp_path, TRAINING.format(inside=""), name, proxy.url, "1") as run:
            until(run, "trained")
            (shipper,) = shippers(run.pid)
            wait_for(lambda: list(tmp_path.rglob("best-3/best.safetensors")))
        all_gone([shipper])
    assert [synced.state for synced in ts.sync(tmp_path)] == ["delivered"]
    assert_whole(remote, name, status="KILLED")


@forks
@pytest.mark.parametrize("way_out", ["timeout=0", "Ctrl-C"])
def test_an_exit_that_does_not_wait_names_the_command_that_finishes(
    proxy, remote, name, tmp_path, way_out
):
    timeout = "0" if way_out == "timeout=0" else "3600"
    with (
        proxy.inject(faults.hang, on="best.safetensors") as upload,
        script(tmp_path, TRAINING.format(inside=""), name, proxy.url, timeout) as run,
    ):
        until(run, "trained")
        (shipper,) = shippers(run.pid)
        print(file=run.stdin, flush=True)
        if way_out == "Ctrl-C":
            wait_for(lambda: upload.hits)
            run.send_signal(signal.SIGINT)
        _, errors = run.communicate()
    assert run.returncode == (-signal.SIGINT if way_out == "Ctrl-C" else 0)
    assert "run: trackstop sync\n" in errors
    assert not is_alive(shipper)
    assert [synced.state for synced in ts.sync(tmp_path)] == ["delivered"]
    assert_whole(remote, name)


def test_a_block_that_is_never_left_is_closed_after_exit(server, remote, name, tmp_path):
    source = """
        import sys, torch, trackstop as ts
        run = ts.track(torch.nn.Linear(2, 1), experiment=sys.argv[1], tracking_uri=sys.argv[2])
        run.__enter__().check(val_loss=1.0)
        print("trained")
        input()
    """
    with script(tmp_path, source, name, server) as run:
        until(run, "trained")
        (shipper,) = shippers(run.pid)
        run.communicate("\n")
    all_gone([shipper])
    (closed,) = runs(remote, name)
    assert (closed.info.status, closed.data.metrics["val_loss"]) == ("KILLED", 1)


@forks
def test_eight_forked_workers_race_to_create_store_experiment_and_model(tmp_path):
    source = """
        import json, multiprocessing, psutil, torch, trackstop as ts
        context = multiprocessing.get_context("fork")
        together = context.Barrier(8)

        def train(index, **options):
            model = torch.nn.Linear(2, 1).eval()
            options |= {"experiment": "race", "register": "race", "progress": False}
            with ts.track(model, **options) as run:
                model(torch.zeros(3, 2))
                run.check(val_loss=index)
            return run.result

        def work(index):
            together.wait()
            result = train(index, timeout=60)
            return result.version, [child.pid for child in psutil.Process().children()]

        train(0, offline=True, directory="warm-up")  # The workers inherit the imports.
        with context.Pool(8) as pool:
            print(json.dumps(pool.map(work, range(8), chunksize=1)))
    """
    with script(tmp_path, source) as run:
        output, errors = run.communicate()
    assert (run.returncode, errors) == (0, "")
    numbers, children = zip(*json.loads(output), strict=True)
    assert sorted(numbers) == list(range(1, 9))
    store = connect(f"sqlite:///{tmp_path}/mlflow.db")
    assert sorted(each.name for each in store.search_experiments()) == ["Default", "race"]
    assert [run.info.status for run in runs(store, "race")] == ["FINISHED"] * 8
    assert len({version.run_id for version in versions(store, "race")}) == 8
    left = [pid for pids in children for pid in pids if psutil.pid_exists(pid)]
    wait_for(lambda: not any(psutil.pid_exists(p) and is_alive(psutil.Process(p)) for p in left))


@forks
def test_twenty_kills_during_saves_leave_whole_weights_and_every_check(remote, name, tmp_path):
    source = """
        import itertools, os, sys, torch, trackstop as ts
        model = torch.nn.Linear(1000, 1000, bias=False).requires_grad_(False)
        with ts.track(model, offline=True, directory="warm-up", progress=False) as run:
            run.check(val_loss=1)
        for line in sys.stdin:
            if pid := os.fork():
                os.waitpid(pid, 0)
                print("dead")
                continue
            with ts.track(model, offline=True, directory=line.strip(), progress=False) as run:
                print("pid", os.getpid())
                for index in itertools.count():
                    model.weight.fill_(-index)
                    run.check(val_loss=-index)
                    os.write(1, b"checked\\n")  # In one piece, wherever the kill falls.
    """
    moments, model = random.Random(0), torch.nn.Linear(1000, 1000, bias=False)
    with script(tmp_path, source) as run:
        for kill in range(20):
            print(directory := tmp_path / str(kill), file=run.stdin, flush=True)
            (pid,) = until(run, "pid")
            try:
                wait_for(lambda: list(directory.glob("*/best-*/best.safetensors")))
                time.sleep(moments.uniform(0, 0.05))
            finally:
                os.kill(int(pid), signal.SIGKILL)
            lines = itertools.takewhile(lambda line: line != "dead\n", run.stdout)
            returned = list(lines).count("checked\n")
            folder = folder_in(directory)
            checks = [r for r, _ in read_records(folder.journal) if isinstance(r, records.Check)]
            assert len(checks) - returned in (0, 1)
            files = list(folder.path.glob("best-*/best.safetensors"))
            assert files
            for file in files:
                ts.load_weights(model, file)
                assert len(model.weight.unique()) == 1
    (synced,) = ts.sync(directory, tracking_uri=remote.tracking_uri)
    killed = remote.get_run(synced.run_id)
    ts.load_weights(model, synced.run_id, tracking_uri=remote.tracking_uri)
    assert killed.info.status == "KILLED"
    assert model.weight.unique().tolist() == [float(killed.data.tags["trackstop.best_value"])]
    assert len(points(remote, synced.run_id, "val_loss")) == len(checks)
    assert not list(folders_with_journals(directory))


def test_a_notebook_delivers_and_its_shipper_ends_with_the_kernel(server, remote, name, tmp_path):
    manager = pytest.importorskip("jupyter_client.manager")
    kernel, cells = manager.start_new_kernel(cwd=str(tmp_path))
    try:
        source = TRAINING.format(inside="").replace("input()", "").replace("\n    ", "\n")
        source = source.replace("sys.argv[1:]", repr((name, server, 15)))
        reply = cells.execute_interactive(f"{source}assert run.result.synced", timeout=120)
        assert reply["content"]["status"] == "ok"
        (shipper,) = shippers(kernel.provisioner.pid)
    finally:
        cells.stop_channels()
        kernel.shutdown_kernel(now=True)
    all_gone([shipper])
    assert assert_whole(remote, name).data.tags["mlflow.source.type"] == "NOTEBOOK"
