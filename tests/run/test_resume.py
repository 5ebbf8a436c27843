"""Rerunning a script under its resume key."""

import io
import signal
from pathlib import Path

import pytest
import torch
from support.scripted import (
    assert_same,
    curve,
    play,
    python,
    small_model,
    stamp,
    values_of,
    warnings_in,
    weights_at,
)
from support.servers import wait_for
from support.training import train

import trackstop as ts

KEYS = ("train_loss", "val_loss", "lr", "patience_counter", "best_val_loss", "epoch")


class Crash(Exception):
    pass


def crash_at(where):
    def at(*here):
        if here[-len(where) :] == where:
            raise Crash

    return at


def crashed(values, epoch, **options):
    """Play `values` until the end of `epoch`'s check, then fail."""
    with pytest.raises(Crash):
        play(values, after=crash_at((epoch,)), **options)


@pytest.fixture(scope="module")
def unbroken(client, home):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        return train(experiment="unbroken")


def assert_identical(client, run, unbroken):
    assert_same(run.model, unbroken.model.state_dict())
    assert_same(run.average, unbroken.average.state_dict())
    for key in KEYS:
        assert curve(client, run.result.run_id, key) == curve(client, unbroken.result.run_id, key)
    stored = client.get_run(run.result.run_id)
    assert (stored.info.status, stored.data.tags["trackstop.stop_reason"]) == (
        "FINISHED",
        "completed",
    )
    assert len(client.search_runs([stored.info.experiment_id])) == 1


def test_a_run_that_fails_again_and_again_ends_bit_identical(client, name, unbroken):
    for where in [(0, "middle"), (0, "checked"), (1, "middle"), (4, "checked"), (7, "checked")]:
        with pytest.raises(Crash):
            train(crash_at(where), experiment=name, resume="key", register=name)
    run = train(experiment=name, resume="key", register=name)
    assert (run.trained, run.result.version) == ([7], 1)
    assert_identical(client, run, unbroken)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_process_resumes_bit_identical(client, name, unbroken, number):
    done = python(
        """
        import os, sys
        sys.path.insert(0, sys.argv[1])
        from support.training import train
        kill = lambda *here: here == (5, "middle") and os.kill(os.getpid(), int(sys.argv[3]))
        train(kill, experiment=sys.argv[2], resume="key")
        """,
        Path(__file__).parents[1],
        name,
        int(number),
        check=False,
    )
    assert done.returncode == (-9 if number == signal.SIGKILL else 143), done.stderr
    experiment = wait_for(lambda: client.get_experiment_by_name(name)).experiment_id
    (dead,) = wait_for(lambda: client.search_runs([experiment], "status = 'KILLED'"))
    reason = "killed" if number == signal.SIGKILL else "interrupted"
    assert dead.data.tags["trackstop.stop_reason"] == reason
    run = train(experiment=name, resume="key")
    assert run.trained[0] == 5 or number == signal.SIGKILL
    assert_identical(client, run, unbroken)


def test_the_counter_survives_in_a_plain_loop(client, name):
    options = {"experiment": name, "resume": "key", "stop": ts.EarlyStopping(3)}
    model = small_model()
    with pytest.raises(Crash), ts.track(model, **options) as first:
        for epoch, value in enumerate([1.0, 0.9, 0.95, 0.96]):
            stamp(model, epoch)
            first.check(val_loss=value)
        raise Crash
    model = small_model()
    with ts.track(model, **options) as run:
        assert run.epoch == 4
        assert_same(model, weights_at(3))
        assert run.check(val_loss=0.97).should_stop
    assert (run.result.reason, run.result.run_id) == ("patience", first.result.run_id)
    assert values_of(client, run.result.run_id, "patience_counter") == [0, 0, 1, 2, 3]
    assert_same(model, weights_at(1))


def test_new_limits_are_applied_and_recorded(client, name):
    options = {"experiment": name, "resume": "key"}
    crashed([0.5] * 9, 2, stop=ts.EarlyStopping(3), params={"epochs": 9}, **options)
    run = play([0.5] * 20, stop=ts.EarlyStopping(10), params={"epochs": 20}, **options)
    assert values_of(client, run.result.run_id, "patience_counter") == list(range(11))
    tags = client.get_run(run.result.run_id).data.tags
    assert tags["trackstop.changed.stop.patience"] == "3 -> 10"
    assert tags["trackstop.changed.epochs"] == "9 -> 20"


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"params": {"hidden": 8}}, "hidden: 4 -> 8"),
        ({"params": {"hidden": 4, "warmup_epochs": 2}}, "warmup_epochs: None -> 2"),
        ({"mode": "max"}, "mode: min -> max"),
        ({"dataset": "v2"}, "None -> v2"),
    ],
)
def test_changed_settings_are_refused_and_lose_nothing(offline, change, shown):
    options = {"resume": "key", "params": {"hidden": 4}, **offline}
    crashed([0.5, 0.6, 0.7], 2, **options)
    with pytest.raises(ts.TrackstopError, match=shown):
        play([0.5], **options | change)
    assert len(play([0.5, 0.6, 0.7], **options).decisions) == 1


@pytest.mark.parametrize("store", ["default", "server", "offline"])
def test_a_finished_key_gives_its_result_and_weights_back(client, name, request, tmp_path, store):
    options = {"experiment": name, "resume": "key", "register": name, "directory": tmp_path}
    options["offline"] = store == "offline"
    options["tracking_uri"] = request.getfixturevalue("server") if store == "server" else None
    options["stop"] = ts.EarlyStopping(1)  # A run that reaches its limit keeps its last state.
    first = play([0.9, 0.5, 0.7], **options)
    again = play([0.9, 0.5, 0.7, 0.1], **options)
    assert (again.decisions, again.result) == ([], first.result)
    assert_same(again.model, weights_at(1))
    with ts.track(again.model, **options) as plain:
        stamp(again.model, 5)
        assert plain.check(val_loss=0.0).should_stop
    assert plain.result == first.result
    assert_same(again.model, weights_at(1))
    assert bool(list(tmp_path.rglob("*.safetensors"))) == (store == "offline")


@pytest.mark.parametrize("rerun_offline", [True, False])
def test_rerunning_a_finished_key_keeps_what_mlflow_lacks(client, name, tmp_path, rerun_offline):
    options = {"experiment": name, "resume": "key", "register": name, "directory": tmp_path}
    values = [0.9, 0.8, 0.5, 0.7]
    crashed(values, 1, **options)  # This ending is delivered, and the next is not.
    assert not play(values, offline=True, **options).result.synced
    with ts.track(model := small_model(), offline=rerun_offline, **options) as again:
        again.restore_best()
    assert_same(model, weights_at(2))
    assert (again.result.best_epoch, again.result.synced) == (2, not rerun_offline)
    ts.sync(tmp_path)
    assert values_of(client, again.result.run_id, "val_loss") == values
    assert_same(ts.load_weights(small_model(), f"models:/{name}/1"), weights_at(2))


def test_a_key_in_use_is_refused(offline):
    with ts.track(small_model(), resume="key", **offline) as first:
        with pytest.raises(ts.TrackstopError, match="Another process"):
            play([0.1], resume="key", **offline)
        first.check(val_loss=0.5)
    assert first.result.best_value == 0.5


def test_a_scheduler_that_would_not_be_saved_is_reported(offline, caplog):
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    play([0.5], model, optimizer, resume="saved", state=scheduler, **offline)
    assert not warnings_in(caplog)
    play([0.5], model, optimizer, resume="unsaved", **offline)
    assert "restart your StepLR" in warnings_in(caplog)[0]


@pytest.mark.parametrize("moved", [False, True])
def test_a_state_dict_continues_a_run_that_had_ended(client, name, tmp_path, moved):
    options = {"experiment": name, "stop": ts.EarlyStopping(3), "register": name}
    first = play([1.0, 0.5, 0.6], directory=tmp_path / "a", **options)
    torch.save(first.state_dict(), file := io.BytesIO())
    model = stamp(small_model(), 2)
    run = ts.track(model, directory=tmp_path / ("b" if moved else "a"), **options)
    run.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    with run:
        for _ in run.epochs(10):
            run.check(val_loss=0.7)
    assert (run.result.run_id, run.result.best_epoch) == (first.result.run_id, 1)
    assert values_of(client, run.result.run_id, "patience_counter") == [0, 0, 1, 2, 3]
    assert values_of(client, run.result.run_id, "val_loss") == [1.0, 0.5, 0.6, 0.7, 0.7]
    assert_same(ts.load_weights(small_model(), run.result.model_uri), weights_at(1))
