"""Disks that will not last, forks, signal handlers, stores that are deleted, and very many runs."""

import multiprocessing
import os
import shutil
import sys

import pytest
import torch
from support.delivered import assert_whole, shippers, train
from support.scripted import python
from support.servers import wait_for

import trackstop as ts
from trackstop.journal.file import JournalWriter
from trackstop.shipper.sync import sync_command
from trackstop.system import disks


@pytest.fixture
def lasting(monkeypatch):
    monkeypatch.delenv("CI")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr(disks, "_file_system", lambda folder: "ext4")


@pytest.mark.parametrize("sign", ["CI", "KUBERNETES_SERVICE_HOST", "overlay"])
def test_an_undelivered_run_raises_where_its_disk_will_not_last(
    proxy, via, name, lasting, monkeypatch, sign
):
    if sign == "overlay":
        monkeypatch.setattr(disks, "_file_system", lambda folder: sign)
    else:
        monkeypatch.setenv(sign, "true")
    with proxy.refusing():
        with pytest.raises(ts.TrackstopError, match="may go with the job"):
            train(name, strict=None, timeout=0.2, **via)
        assert not train(name, strict=None, timeout=0, **via).synced


def test_on_a_lasting_disk_it_only_warns(proxy, via, name, lasting, warned):
    with proxy.refusing():
        assert not train(name, strict=None, timeout=0.2, **via).synced
    assert warned("The rest is kept on this disk")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
def test_a_file_system_in_memory_is_recognised(monkeypatch, tmp_path):
    monkeypatch.delenv("CI")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    (tmp_path / "link").symlink_to("/dev/shm")
    assert "lies in memory" in disks.why_it_will_not_last(tmp_path / "link" / "runs")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_told_that_it_cannot_record(offline):
    context = multiprocessing.get_context("fork")
    errors = context.SimpleQueue()

    def child():
        for call in (run.log, run.check, run.summary):
            try:
                call(val_loss=run.epoch)
            except ts.TrackstopError as error:
                errors.put(str(error))
        errors.put(None)

    with ts.track(torch.nn.Linear(1, 1), **offline) as run:
        (process := context.Process(target=child)).start()
        told = list(iter(errors.get, None))
        process.join()
    assert ["forked child" in text for text in told] == [True] * 3


def test_a_closed_standard_error_does_not_end_training(offline, monkeypatch, tmp_path):
    with (tmp_path / "errors").open("w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        with ts.track(torch.nn.Linear(1, 1), **offline | {"progress": True}) as run:
            stream.close()
            run.check(val_loss=1)
    assert run.result.best_value == 1


@pytest.mark.skipif(sys.platform == "win32", reason="a working directory cannot be deleted there")
def test_the_sync_command_needs_no_working_directory(monkeypatch, tmp_path):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    assert sync_command(tmp_path) == f"trackstop sync {tmp_path}"


def test_a_signal_handler_can_take_the_state_in_the_midst_of_a_write(client, name, monkeypatch):
    class Interrupted:
        """A file in whose every write a handler runs, as Python may do between two bytecodes."""

        def __init__(self, file):
            self.file = file

        def __getattr__(self, member):
            return getattr(self.file, member)

        def write(self, data):
            if len(states) < 5:
                run.log(from_handler=len(states))
                states.append(run.state_dict())
            return self.file.write(data)

    states = []
    with ts.track(torch.nn.Linear(1, 1), experiment=name, progress=False) as run:
        writer = run._lifecycle.loop.recorder._writer
        assert isinstance(writer, JournalWriter)
        monkeypatch.setattr(writer, "_file", Interrupted(writer._file))
        for epoch in run.epochs(5):
            run.log(train_loss=epoch)
            run.check(val_loss=-epoch)
    for key in ("train_loss", "val_loss", "from_handler"):
        assert len(client.get_metric_history(run.result.run_id, key)) == 5


def test_a_store_that_is_deleted_between_two_runs_is_made_again(client, name, home, tmp_path):
    store = tmp_path / "mlflow.db"
    options = {"tracking_uri": f"sqlite:///{store}", "directory": tmp_path / "runs"}
    for _ in range(2):
        store.unlink(missing_ok=True)
        assert train(name, **options).synced
        assert len(ts.compare(name, tracking_uri=options["tracking_uri"])) == 1


def test_the_scripts_own_call_may_race_with_the_creation_of_the_store(tmp_path):
    source = """
        import pathlib, mlflow, mlflow.store.tracking.sqlalchemy_store, torch, trackstop as ts
        with ts.track(torch.nn.Linear(1, 1), progress=False) as run:
            run.check(val_loss=1)
            while not pathlib.Path("mlflow.db.lock").exists():  # The shipper is building it.
                pass
            mlflow.create_experiment("own")
        print(mlflow.get_run(run.result.run_id).info.status, len(mlflow.search_experiments()))
    """
    assert python(source, cwd=tmp_path).stdout == "FINISHED 2\n"


def test_many_waiting_runs_share_a_thread(proxy, remote, via, directory, name):
    train(name, offline=True, **via)
    (original,) = (path for path in directory.iterdir() if path.is_dir())
    for number in range(100):
        shutil.copytree(original, directory / f"copy-{number}")
    with proxy.refusing(), ts.track(torch.nn.Linear(1, 1), timeout=0, progress=False, **via):
        wait_for(lambda: len(list(directory.glob("*/shipper.log"))) == 102)
        assert max(shipper.num_threads() for shipper in shippers()) < 40
    for path in directory.iterdir():
        if path.is_dir() and path != original:
            shutil.rmtree(path, ignore_errors=True)
    ts.sync(directory)
    assert_whole(remote, name)
