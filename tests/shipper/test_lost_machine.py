"""A run goes on from MLflow alone, and one folder at a time writes to it."""

import shutil
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from mlflow.exceptions import MlflowException
from msgspec.structs import replace
from support import proxy as faults
from support.delivered import points, runs, script, versions
from support.scripted import assert_same, play, small_model, weights_at
from support.servers import wait_for
from support.training import train

import trackstop as ts
from trackstop.checkpoints import statefile
from trackstop.checkpoints.saved_copy import read_saved_copy
from trackstop.store.holders import current_claim, holder_numbers

KEYS = ("train_loss", "val_loss", "lr", "patience_counter", "best_val_loss")
POD = f"""
    import sys
    sys.path.insert(0, {str(Path(__file__).parents[1])!r})
    from support.training import train

    def at(epoch, moment):
        if moment == "middle" and epoch in (3, 5):
            print(epoch)
            sys.stdin.readline()

    name, uri, every = sys.argv[1:]
    options = dict(resume="key", tracking_uri=uri, upload_every=int(every))
    train(at, experiment=name, register=name, **options)
"""


class Crash(Exception):
    pass


def crash_at(*where):
    def at(*here):
        if here[-len(where) :] == where:
            raise Crash

    return at


def saved_files(client, run_id, place="checkpoint/saved"):
    found = []
    for each in client.list_artifacts(run_id, place):
        found += saved_files(client, run_id, each.path) if each.is_dir else [Path(each.path).name]
    return sorted(found)


def saved_epochs(client, name):
    """How many epochs MLflow has the state of: each has four steps of the optimizer."""
    for run in runs(client, name):
        # The next copy may replace this one meanwhile.
        with suppress(MlflowException), tempfile.TemporaryDirectory() as folder:
            copy = read_saved_copy(client, run.info.run_id, current_claim(run.data.tags).saved)
            if copy and copy.state:
                path = f"{copy.state.place}/state.safetensors"
                file = client.download_artifacts(run.info.run_id, path, folder)
                return statefile.read(Path(file))["progress"]["position"]["next_epoch"]
    return None


def kill_tree(process):
    tree = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for each in reversed(tree):
        each.kill()
    process.wait()


@pytest.fixture(scope="module")
def unbroken(server, home):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        return train(experiment="unbroken-on-a-server", tracking_uri=server)


@pytest.fixture
def on(server, name, tmp_path):
    """Gives the options of a training on the machine of this name."""
    options = {"experiment": name, "resume": "key", "tracking_uri": server}
    return lambda machine, **more: options | {"directory": tmp_path / machine} | more


def assert_identical(remote, name, run, unbroken):
    assert_same(run.model, unbroken.model.state_dict())
    (stored,) = runs(remote, name)
    assert stored.info.status == "FINISHED"
    for key in KEYS:
        assert points(remote, run.result.run_id, key) == points(remote, unbroken.result.run_id, key)
    assert saved_files(remote, run.result.run_id) == []
    assert len(holder_numbers(stored.data.tags)) == 1


def test_each_attempt_on_a_new_machine_ends_bit_identical(remote, name, on, unbroken):
    for machine, where in enumerate([(0, "middle"), (2, "checked"), (5, "middle")]):
        with pytest.raises(Crash):
            train(crash_at(*where), **on(str(machine), register=name))
    files = saved_files(remote, runs(remote, name)[0].info.run_id)
    assert files == ["best.safetensors", "contents.json", "journal.jsonl.gz", "state.safetensors"]
    run = train(**on("last", register=name))
    assert (run.trained, run.result.version) == ([5, 6, 7], 1)
    assert_identical(remote, name, run, unbroken)
    assert remote.get_run(run.result.run_id).data.tags["trackstop.resumes"] == "3"


def test_a_killed_machine_goes_on_from_its_last_whole_upload(
    remote, proxy, name, on, unbroken, tmp_path
):
    def cut_off(exchange):
        """As a store does that keeps what it got."""
        exchange.body = exchange.body[:100]
        exchange.headers.replace_header("Content-Length", "100")
        exchange.forward()
        exchange.injection.acted.set()
        exchange.await_lifting()

    with script(tmp_path, POD, name, proxy.url, "0") as pod:
        assert pod.stdout.readline() == "3\n"
        wait_for(lambda: saved_epochs(remote, name) == 3)
        run_id = runs(remote, name)[0].info.run_id
        ts.load_weights(small_model(), run_id, tracking_uri=remote.tracking_uri)
        with pytest.raises(ts.TrackstopError, match="alive"):
            train(**on("rival", register=name))
        with proxy.inject(cut_off, on="PUT") as injection:
            print(file=pod.stdin, flush=True)
            wait_for(lambda: len(points(remote, run_id, "val_loss")) == 5)
            wait_for(injection.acted.is_set)
            kill_tree(pod)
    run = train(**on("next", register=name))
    assert run.trained == [3, 4, 5, 6, 7]
    assert_identical(remote, name, run, unbroken)


def test_sigterm_uploads_the_newest_state_before_a_backlog(remote, proxy, name, tmp_path):
    with script(tmp_path, POD, name, proxy.url, "300") as pod:
        print(file=pod.stdin, flush=True)
        with proxy.inject(faults.status(503), on="log-batch"):
            assert [pod.stdout.readline() for _ in range(2)] == ["3\n", "5\n"]
            pod.send_signal(signal.SIGTERM)
            wait_for(lambda: saved_epochs(remote, name) == 5)
            kill_tree(pod)
    options = {"experiment": name, "resume": "key", "tracking_uri": remote.tracking_uri}
    run = train(directory=tmp_path / "next", **options)
    assert run.trained == [5, 6, 7]
    assert len(points(remote, run.result.run_id, "train_loss")) == 32  # They went with the state.


def test_a_holder_that_comes_back_changes_nothing(remote, name, on, unbroken, tmp_path):
    with script(tmp_path, POD, name, remote.tracking_uri, "0") as pod:
        assert pod.stdout.readline() == "3\n"
        wait_for(lambda: saved_epochs(remote, name) == 3)
        wait_for(lambda: len(points(remote, runs(remote, name)[0].info.run_id, "train_loss")) == 14)
        (shipper,) = psutil.Process(pod.pid).children()
        shipper.suspend()
        try:
            (stored,) = runs(remote, name)
            long_ago = replace(current_claim(stored.data.tags), time=0)
            remote.set_tag(stored.info.run_id, *long_ago.as_tag(1))
            run = train(**on("next", register=name))
        finally:
            shipper.resume()
        # Its silence was only made to look long, so its next renewal may not be due yet.
        (log,) = tmp_path.glob("mlruns/trackstop/*/shipper.log")
        wait_for(lambda: "has gone on elsewhere" in log.read_text())
        _, errors = pod.communicate("\n\n")
    assert pod.returncode == 1
    assert "has gone on elsewhere" in errors.splitlines()[-2]
    assert_identical(remote, name, run, unbroken)
    assert len(versions(remote, name)) == 1


def test_a_stale_copy_neither_overwrites_nor_fails_the_run(remote, name, on, tmp_path):
    values = [0.9, 0.8, 0.7, 0.5, 0.6]

    def copy_at_1(run, epoch):
        if epoch == 1:
            run._lifecycle.loop.checkpoints.flush()
            for copy in ("synced", "rerun"):
                shutil.copytree(
                    tmp_path / "a", tmp_path / copy, ignore=shutil.ignore_patterns(".*")
                )

    first = play(values, after=copy_at_1, **on("a", register=name))
    (report,) = ts.sync(tmp_path / "synced")
    assert (report.state, report.run_id) == ("superseded", first.result.run_id)
    again = play(values, **on("rerun", register=name))
    assert (again.decisions, again.result.version, again.result.best_epoch) == ([], 1, 3)
    assert_same(again.model, weights_at(3))
    (stored,) = runs(remote, name)
    assert stored.info.status == "FINISHED"
    loaded = ts.load_weights(small_model(), stored.info.run_id, tracking_uri=remote.tracking_uri)
    assert_same(loaded, weights_at(3))


def test_a_machine_that_returns_goes_on_from_what_another_has_done(remote, name, on, unbroken):
    for machine, epoch in (("a", 2), ("b", 5)):
        with pytest.raises(Crash):
            train(crash_at(epoch, "middle"), **on(machine))
    run = train(**on("a"))
    assert run.trained == [5, 6, 7]
    assert_identical(remote, name, run, unbroken)


def test_other_settings_or_a_finished_run_start_a_separate_one(remote, name, on, warned):
    with pytest.raises(Crash):
        play([0.5] * 3, after=crash_at(1), **on("a", params={"hidden": 4, "init": "new"}))
    other = play([0.5] * 3, **on("b", params={"hidden": 8, "init": "new"}))
    assert len(other.decisions) == 3
    assert warned("other settings (hidden)")
    resume = ts.Resume("key", ignore="init")
    same = play([0.5] * 3, **on("c", params={"hidden": 4, "init": "resume"}, resume=resume))
    assert len(same.decisions) == 2
    tags = remote.get_run(same.result.run_id).data.tags
    assert tags["trackstop.changed.init"] == "new -> resume"
    assert len(play([0.5] * 3, **on("d", params={"hidden": 8, "init": "new"})).decisions) == 3
    assert len(runs(remote, name)) == 3


def test_without_uploads_the_files_stay_in_their_folder(client, remote, name, on, warned):
    for store, options in ((client, {"tracking_uri": None}), (remote, {"upload_every": None})):
        with pytest.raises(Crash):
            play([0.5] * 3, after=crash_at(1), **on("a", **options, resume=str(options)))
        assert saved_files(store, runs(store, name)[0].info.run_id) == []
        assert len(play([0.5] * 3, **on("b", **options, resume=str(options))).decisions) == 3
        assert len(runs(store, name)) == 2
    assert len(warned("checkpoints were not uploaded")) == 2


def test_an_unreachable_store_starts_a_separate_run(proxy, on, warned):
    with proxy.refusing():
        run = play([0.5], **on("a", tracking_uri=proxy.url, timeout=0))
    assert len(run.decisions) == 1
    assert warned("a separate run starts")


def test_a_run_that_is_there_but_cannot_be_fetched_is_not_forked(remote, proxy, name, on):
    with pytest.raises(Crash):
        play([0.5] * 3, after=crash_at(1), **on("a"))
    with (
        proxy.inject(faults.status(403), on="mlflow-artifacts"),
        pytest.raises(ts.TrackstopError, match="cannot be resumed now"),
    ):
        play([0.5] * 3, **on("b", tracking_uri=proxy.url))
    assert len(play([0.5] * 3, **on("b", tracking_uri=proxy.url)).decisions) == 2
    assert len(runs(remote, name)) == 1


@pytest.mark.parametrize("machine", ["a", "b"])
def test_a_finished_run_is_extended_bit_identically(remote, name, on, unbroken, machine):
    extend = ts.Resume("key", extend=True)
    first = train(epochs=4, **on("a", register=name, resume="key" if machine == "a" else extend))
    same_limit = train(epochs=4, **on(machine, register=name, resume=extend))
    assert (same_limit.trained, same_limit.result.version) == ([], 1)
    assert_same(same_limit.model, first.model.state_dict())
    run = train(**on(machine, register=name, resume=extend))
    assert (run.trained, run.result.version) == ([4, 5, 6, 7], 2)
    assert_same(run.model, unbroken.model.state_dict())
    assert [each.info.status for each in runs(remote, name)] == ["FINISHED"]
    for key in KEYS:
        assert points(remote, run.result.run_id, key) == points(remote, unbroken.result.run_id, key)


def test_a_store_on_the_same_disk_keeps_a_state_to_extend(on):
    options = {"tracking_uri": None, "resume": ts.Resume("key", extend=True)}
    play([0.5] * 2, **on("a", **options))
    assert len(play([0.5] * 5, **on("b", **options)).decisions) == 3


def test_a_run_whose_state_is_gone_says_that_it_cannot_be_extended(on):
    play([0.5] * 2, **on("a"))
    with pytest.raises(ts.TrackstopError, match="cannot be extended"):
        play([0.5] * 4, **on("b", resume=ts.Resume("key", extend=True)))
