"""Runs that wait on disk: `trackstop sync`, and the next run in the folder."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import proxy as faults
from support.delivered import assert_whole, folder_in, is_caught_up, runs, train, versions
from support.servers import wait_for

import trackstop as ts
from trackstop.cli import main
from trackstop.journal.folder import folders_with_journals
from trackstop.shipper.processes import withdraw


def cli(*arguments, code=0):
    outcome = CliRunner().invoke(main, ["sync", *map(str, arguments)])
    assert outcome.exit_code == code, outcome.output
    return outcome.stdout


def abandon(directory):
    """Leave the runs as the exit of their process would."""
    for folder in folders_with_journals(directory):
        withdraw(folder)


def test_an_offline_run_and_its_copies_arrive_once(proxy, directory, remote, name, tmp_path):
    result = train(name, register=name, offline=True, directory=directory)
    assert not result.synced
    first, second = (shutil.copytree(directory, tmp_path / copy) for copy in ("first", "second"))
    shutil.rmtree(directory)
    to = ("--tracking-uri", proxy.url)
    (listed,) = json.loads(cli(first, *to, "--dry-run", "--json"))
    assert (listed["experiment"], listed["state"], listed["run_id"]) == (name, "pending", None)
    assert f"pending: {name}" in cli(first, *to, "--dry-run")
    assert not proxy.requests
    (delivered,) = json.loads(cli(first, *to, "--json"))
    assert (delivered["state"], delivered["version"]) == ("delivered", 1)
    assert cli(first, *to) == "Nothing is pending.\n"
    assert f"run {delivered['run_id']}, version 1" in cli(second, *to)
    assert_whole(remote, name, registered=True)
    assert sum(path.stat().st_size for path in first.rglob("*") if path.is_file()) < 10_000


def test_a_copy_made_during_training_is_completed_by_a_later_one(
    directory, server, remote, name, tmp_path
):
    copy = tmp_path / "copy"

    def after_check(index):
        if index == 1:
            wait_for(lambda: list(directory.glob("*/best-2/best.safetensors")))
            shutil.copytree(directory, copy, ignore=shutil.ignore_patterns("*.tmp", "best-1"))
            ts.sync(copy, tracking_uri=server)
            assert runs(remote, name)[0].info.status == "KILLED"

    train(name, after_check=after_check, offline=True, directory=directory)
    shutil.copytree(directory, copy, dirs_exist_ok=True)
    ts.sync(copy)
    assert_whole(remote, name)


def test_half_a_copy_is_not_taken_for_the_whole(directory, server, remote, name, tmp_path):
    train(name, offline=True, directory=directory)
    copy = shutil.copytree(directory, tmp_path / "copy", ignore=shutil.ignore_patterns("best-*"))
    assert "copy the whole folder again" in cli(copy, "--tracking-uri", server, code=1)
    assert runs(remote, name)[0].info.status == "RUNNING"
    shutil.copytree(directory, copy, dirs_exist_ok=True)
    cli(copy)
    assert_whole(remote, name)


def test_versions_are_numbered_in_the_order_of_training(directory, server, remote, name):
    for index in range(3):
        train(name, [index], register=name, offline=True, directory=directory)
    assert [run.version for run in ts.sync(directory, tracking_uri=server)] == [1, 2, 3]
    values = {int(v.version): v.tags["trackstop.best_value"] for v in versions(remote, name)}
    assert values == {1: "0.0", 2: "1.0", 3: "2.0"}


def test_the_next_run_picks_up_only_what_was_bound_for_its_store(proxy, via, remote, client, name):
    with proxy.refusing():
        train(f"{name}-left", timeout=0, **via)
        abandon(via["directory"])
    train(f"{name}-unbound", offline=True, directory=via["directory"])
    assert train(f"{name}-local", directory=via["directory"]).synced
    assert len(ts.sync(via["directory"], dry_run=True)) == 2
    assert train(name, **via | {"tracking_uri": f"{proxy.url}/"}).synced
    assert_whole(remote, f"{name}-left")
    assert [run.experiment for run in ts.sync(via["directory"], dry_run=True)] == [
        f"{name}-unbound"
    ]
    assert not runs(client, f"{name}-left")


@pytest.mark.parametrize("store", ["another", "the same at another address"])
def test_a_half_delivered_run_can_go_elsewhere(proxy, via, server, remote, client, name, store):
    with proxy.inject(faults.status(503), on="best.safetensors") as outage:
        train(name, register=name, timeout=0, **via)
        wait_for(lambda: outage.hits)
        target = client if store == "another" else remote
        (synced,) = ts.sync(via["directory"], tracking_uri=target.tracking_uri)
    assert (synced.state, synced.version) == ("delivered", 1)
    assert_whole(target, name, registered=True)


def test_ids_from_one_store_are_not_used_in_another(via, remote, client, name, warned, monkeypatch):
    others = client.create_experiment(name)
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_EXPERIMENT_ID", others)
        train(None, offline=True, **via)
    train(None, offline=True, run_id=remote.create_run("0").info.run_id, **via)
    moved = ts.sync(via["directory"], tracking_uri=client.tracking_uri)
    infos = [client.get_run(run.run_id).info for run in moved]
    assert [(info.experiment_id, info.status) for info in infos] == [("0", "FINISHED")] * 2
    assert len(warned("default experiment")) == len(warned("gets its own")) == 1


def test_sync_fails_while_the_server_is_down(proxy, via, name):
    train(name, offline=True, **via)
    with proxy.refusing():
        assert "connection refused" in cli(via["directory"], "--timeout", 2, code=1)


def test_a_store_of_another_machine_is_not_made_up(directory, name, tmp_path):
    elsewhere = tmp_path / "other-machine"
    train(name, offline=True, directory=directory, tracking_uri=f"sqlite:///{elsewhere}/mlflow.db")
    assert "--tracking-uri" in cli(directory, code=1)
    assert not elsewhere.exists()


def test_a_damaged_run_does_not_hold_up_the_others(via, remote, name):
    train(f"{name}-damaged", offline=True, **via)
    folder_in(via["directory"]).receipt.write_text("{")
    train(name, offline=True, **via)
    assert "is damaged" in cli(via["directory"], code=1)
    assert_whole(remote, name)


@pytest.mark.parametrize("left", [b"", b"\0" * 500], ids=["empty", "zeroed"])
def test_a_run_whose_journal_was_lost_is_pending_and_keeps_its_weights(directory, name, left):
    result = train(name, offline=True, directory=directory)
    folder_in(directory).journal.write_bytes(left)
    (synced,) = ts.sync(directory)
    assert synced.state == "pending"
    assert result.checkpoint in synced.problem
    assert "is empty or has lost its start" in cli(directory, code=1)
    assert Path(result.checkpoint).is_file()


def test_a_run_that_recorded_nothing_is_not_pending(directory):
    (directory / "run").mkdir(parents=True)
    (directory / "run" / "journal.jsonl").touch()
    assert ts.sync(directory) == []


def sync_process(*arguments):
    command = [sys.executable, "-m", "trackstop", "sync", "--json", *map(str, arguments)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_sync_leaves_a_live_run_to_its_shipper(via, remote, name):
    def after_check(index):
        if index == 0:
            wait_for(lambda: is_caught_up(via["directory"]))
            assert [run.state for run in ts.sync(via["directory"])] == ["running"]
            assert sync_process(via["directory"], "--timeout", 3600)[0]["state"] == "running"

    assert train(name, after_check=after_check, **via).synced
    assert_whole(remote, name)


def test_sync_takes_over_from_a_notebook_that_cannot_deliver(proxy, via, server, remote, name):
    proxy.inject(faults.status(401))
    assert not train(name, **via).synced
    assert sync_process(via["directory"], "--tracking-uri", server)[0]["state"] == "delivered"
    assert_whole(remote, name)
