"""Who writes which file of a run's folder, how announced files travel, and the shipper's log."""

import shutil

import pytest
from support import proxy as faults
from support.delivered import (
    assert_whole,
    folder_in,
    is_caught_up,
    points,
    runs,
    train,
    versions,
)
from support.scripted import assert_same, play, small_model, weights_at
from support.servers import wait_for

import trackstop as ts
from trackstop.journal.checksum import checksum, names_in
from trackstop.journal.history import History
from trackstop.store import names


def contents(folder, *patterns):
    files = (file for pattern in patterns for file in folder.path.glob(pattern) if file.is_file())
    return {file: file.read_bytes() for file in files}


def fail_at(epoch):
    def after(run, reached):
        if reached == epoch:
            raise InterruptedError

    return after


def test_the_journal_names_exactly_the_files_that_are_there(directory, name):
    play([0.9, 0.5, 0.7], register=name, resume="key", offline=True, directory=directory)
    folder = folder_in(directory)
    files = History.of(folder.journal).files.values()
    assert sorted(file.role for file in files) == ["best", "model", "state"]
    folders = [path for path in folder.path.iterdir() if path.is_dir() and path != folder.artifacts]
    on_disk = {path.name: checksum(path, names_in(path)) for path in folders}
    assert {file.path: file.checksum for file in files} == on_disk
    (copy,) = folder.artifacts.iterdir()
    assert int(copy.name) == History.of(folder.journal).last_artifact
    assert [file.best.value for file in files if file.best] == [0.5]


def test_the_shipper_ends_a_killed_run_without_writing_to_its_journal(
    directory, server, remote, name, tmp_path
):
    def copy(run, epoch):
        if epoch == 1:
            wait_for(lambda: "best-3" in History.of(folder_in(directory).journal).files)
            shutil.copytree(directory, tmp_path / "killed")

    options = {"experiment": name, "resume": "key", "tracking_uri": server}
    play([0.9, 0.5], after=copy, offline=True, directory=directory, **options)
    folder = folder_in(tmp_path / "killed")
    before = contents(folder, "journal.jsonl", "best-*/*", "state-*/*")
    assert [run.state for run in ts.sync(folder.path)] == ["delivered"]
    assert contents(folder, "journal.jsonl", "best-*/*", "state-*/*") == before
    (killed,) = runs(remote, name)
    assert (killed.info.status, killed.data.tags["trackstop.best_value"]) == ("KILLED", "0.5")
    assert ts.sync(folder.path) == []
    resumed = play([0.9, 0.5, 0.4], directory=tmp_path / "killed", **options)
    assert (len(resumed.decisions), resumed.result.run_id) == (2, killed.info.run_id)
    assert runs(remote, name)[0].info.status == "FINISHED"


def test_the_shipper_leaves_the_package_as_it_was_announced(proxy, via, name):
    with proxy.inject(faults.status(503), on="model-versions/create") as outage:
        train(name, register=name, timeout=0, **via)
        wait_for(lambda: outage.hits)
        folder = folder_in(via["directory"])
        assert History.of(folder.journal).files["model"].checksum == checksum(
            folder.package, names_in(folder.package)
        )


@pytest.mark.parametrize("moved", [False, True])
def test_a_trainer_that_goes_on_with_a_run_leaves_its_receipt_alone(
    server, remote, name, tmp_path, moved
):
    options = {"experiment": name, "tracking_uri": server, "progress": False}
    first = play([0.9], directory=tmp_path / "a", **options)
    directory = tmp_path / ("b" if moved else "a")
    run = ts.track(first.model, directory=directory, timeout=0, **options)
    run.load_state_dict(first.state_dict())
    folder = folder_in(tmp_path / "a")
    before = contents(folder, "receipt.json") if not moved else {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trackstop.shipper.client.ShipperClient.start", lambda *_, **__: None)
        with run:
            run.check(val_loss=0.5)
    assert contents(folder_in(directory), "receipt.json") == before
    assert (run.result.run_id, run.result.synced) == (first.result.run_id, False)
    ts.sync(directory)
    assert points(remote, first.result.run_id, "val_loss") == [(0, 0.9), (1, 0.5)]


def test_a_finished_key_keeps_its_weights_while_another_process_delivers_it(
    directory, server, remote, name
):
    options = {"experiment": name, "resume": "key", "offline": True, "directory": directory}
    options["stop"] = ts.Threshold(0.5)  # A run that reaches its limit keeps its last state.
    first = play([0.9, 0.5], **options)
    with ts.track(first.model, progress=False, **options) as again:
        ts.sync(directory, tracking_uri=server)
        assert runs(remote, name)[0].info.status == "FINISHED"
        again.restore_best()
    assert again.result.synced
    assert not contents(folder_in(directory), "journal.jsonl", "*/*")


def test_metrics_do_not_wait_for_an_upload(proxy, via, remote, name):
    options = {"experiment": name, "resume": "key", **via}
    with proxy.inject(faults.hang, on="best.safetensors") as upload:
        with pytest.raises(InterruptedError):
            play([0.9, 0.8], after=fail_at(1), timeout=0, **options)
        wait_for(lambda: upload.hits)

        def after(run, epoch):
            if epoch == 2:
                wait_for(lambda: len(points(remote, runs(remote, name)[0].info.run_id, key)) == 3)
                assert upload.hits == 1  # It has not timed out meanwhile.
                upload.lift()

        # Offline and as another process would, it leaves the run to the shipper that has it.
        key = "val_loss"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("trackstop.shipper.processes.withdraw", lambda folder: None)
            play([0.9, 0.8, 0.7], after=after, offline=True, **options)
    wait_for(lambda: not folder_in(via["directory"]).is_pending())
    (run,) = runs(remote, name)
    assert (run.info.status, run.data.tags["trackstop.best_value"]) == ("FINISHED", "0.7")


@pytest.mark.parametrize("damaged", ["best-*/best.safetensors", "model/data/model.pt2"])
def test_a_file_that_has_changed_is_not_uploaded(directory, server, remote, name, damaged):
    train(name, register=name, offline=True, directory=directory)
    (file,) = folder_in(directory).path.glob(damaged)
    whole = file.read_bytes()
    file.write_bytes(whole[:-4] + bytes(byte ^ 1 for byte in whole[-4:]))
    (synced,) = ts.sync(directory, tracking_uri=server)
    assert (synced.state, versions(remote, name)) == ("pending", [])
    assert "is not as it was written" in synced.problem
    file.write_bytes(whole)
    ts.sync(directory)
    assert_whole(remote, name, registered=True)


def test_what_a_file_manager_adds_to_a_copy_is_left_out(directory, server, remote, name):
    train(name, register=name, offline=True, directory=directory)
    for folder in [path for path in directory.rglob("*") if path.is_dir()]:
        (folder / ".DS_Store").write_text("icons")
    assert [run.version for run in ts.sync(directory, tracking_uri=server)] == [1]
    assert_whole(remote, name, registered=True)


def test_a_run_interrupted_before_it_has_announced_its_weights_keeps_them(
    directory, server, name, monkeypatch
):
    options = {"experiment": name, "tracking_uri": server, "directory": directory}
    first = play([0.9, 0.5], **options)
    run = ts.track(first.model, progress=False, **options)
    run.load_state_dict(first.state_dict())

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("trackstop.journal.checksum.checksum", interrupt)
    with pytest.raises(KeyboardInterrupt), run:
        pass
    assert (run.result.reason, run.result.best_value) == ("interrupted", 0.5)
    assert_same(ts.load_weights(small_model(), run.result), weights_at(1))


def test_a_failure_is_logged_once_and_the_warning_points_to_it(proxy, via, remote, name, warned):
    outage = proxy.inject(faults.status(418, "No tea with hf_" + "a" * 34), on="log-batch")

    def after_check(index):
        if index == 3:
            wait_for(lambda: outage.hits > 3 and warned("stalled"))
            outage.lift()
            wait_for(lambda: is_caught_up(via["directory"]))

    assert train(name, after_check=after_check, **via).synced
    log = folder_in(via["directory"]).log
    assert str(log) in warned("stalled")[0]
    text = log.read_text()
    assert (text.count(" ERROR "), text.count("Traceback") > 0) == (1, True)
    assert "No tea with ***" in text
    assert "hf_a" not in text


def test_a_shipper_that_dies_leaves_its_last_words(via, name, warned, monkeypatch, tmp_path):
    (tmp_path / "filelock.py").write_text("raise ImportError('A broken installation.')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    train(name, after_check=lambda _: wait_for(lambda: warned("keeps dying")), timeout=1, **via)
    log = folder_in(via["directory"]).log
    assert str(log) in warned("keeps dying")[0]
    assert "ImportError: A broken installation." in log.read_text()


def test_files_arrive_through_the_client_if_mlflow_moves_its_repositories(
    via, remote, name, monkeypatch, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text(
        "import mlflow.store.artifact.artifact_repository_registry as registry\n"
        "del registry.get_artifact_repository\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    result = train(name, register=name, **via)
    assert_whole(remote, name, registered=True)
    stored = remote.list_logged_model_artifacts(runs(remote, name)[0].data.tags[names.MODEL_ID])
    assert result.synced
    assert {"MLmodel", "data", "code"} <= {file.path for file in stored}
