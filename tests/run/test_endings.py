"""Each way to leave the block: the weights, the status, the reason and the registry."""

import math
import os
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest
from safetensors.torch import load_file
from support.scripted import assert_same, play, small_model, stamp, warnings_in, weights_at

import trackstop as ts
from trackstop.events import Checked, Stopped

NAN = math.nan


def versions(client, name):
    return client.search_model_versions(f"name = '{name}'")


@pytest.mark.parametrize(
    ("values", "stop", "reason", "best"),
    [
        ([1.0, 0.8, 0.5, 0.6, 0.7], ts.EarlyStopping(5), "completed", 2),
        ([0.5, 0.9, 0.7, 0.1], ts.EarlyStopping(2), "patience", 0),
        ([0.5, 0.2, 0.1], ts.Threshold(target=0.2), "target", 1),
        ([0.5, 9.0, 0.1], ts.Threshold(diverged=5), "diverged", 0),
        ([0.5, 0.1], ts.TimeLimit(1e-9), "time_limit", 0),
        ([0.5, NAN, -math.inf, 0.1], ts.EarlyStopping(2), "non_finite", 0),
        ([NAN, 0.9, 0.8], None, "completed", 2),
        ([0.500, 0.495, 0.600], ts.EarlyStopping(2, min_delta=0.01), "patience", 1),
    ],
)
def test_the_best_is_restored_and_registered(client, name, caplog, values, stop, reason, best):
    run = play(values, experiment=name, stop=stop, register=name)
    result, stored = run.result, client.get_run(run.result.run_id)
    assert (result.reason, result.best_epoch, result.best_value) == (reason, best, values[best])
    assert (result.version, result.model_uri, result.synced) == (1, f"models:/{name}/1", True)
    assert (stored.info.status, stored.data.tags["trackstop.stop_reason"]) == ("FINISHED", reason)
    assert stored.data.metrics["best_val_loss"] == values[best]
    assert_same(run.model, weights_at(best))
    assert_same(ts.load_weights(small_model(), result.model_uri), weights_at(best))
    assert len(warnings_in(caplog)) == (reason == "non_finite")


def test_break_restores_the_best(client, name):
    model = small_model()
    with ts.track(model, experiment=name) as run:
        for epoch, value in enumerate([1.0, 0.8, 0.5, 0.6, 0.7]):
            stamp(model, epoch)
            run.check(val_loss=value)
            if epoch == 3:
                break
    assert (run.result.reason, run.result.best_epoch, run.result.version) == ("completed", 2, None)
    assert_same(model, weights_at(2))
    assert_same(load_file(run.result.checkpoint), weights_at(2))


def test_a_pruned_run_is_restored_but_not_registered(client, name):
    def prune(event):
        return (
            Stopped("pruned", "Hopeless.") if isinstance(event, Checked) and event.index else None
        )

    run = play([0.5, 0.6, 0.1], experiment=name, register=name, listeners=[prune])
    assert [decision.should_stop for decision in run.decisions] == [False, True]
    assert (run.result.reason, versions(client, name)) == ("pruned", [])
    assert client.get_run(run.result.run_id).info.status == "FINISHED"
    assert_same(run.model, weights_at(0))


def test_no_finite_check_fails_the_run(client, name, caplog):
    run = play([NAN, math.inf], experiment=name, register=name)
    assert (run.result.reason, run.result.best_value, run.result.checkpoint) == (
        "non_finite",
        None,
        None,
    )
    assert (client.get_run(run.result.run_id).info.status, versions(client, name)) == ("FAILED", [])
    assert "No check gave a finite val_loss" in warnings_in(caplog)[0]
    assert_same(run.model, weights_at(1))


def test_no_check_at_all_finishes_and_says_why_nothing_is_registered(client, name, caplog):
    run = play([], experiment=name, register=name)
    assert (run.result.reason, run.result.version) == ("completed", None)
    assert client.get_run(run.result.run_id).info.status == "FINISHED"
    assert "run.check" in warnings_in(caplog)[0]


def fail():
    raise ZeroDivisionError("hunter2")


@pytest.mark.parametrize(
    ("blow", "raised", "reason", "status"),
    [
        (fail, ZeroDivisionError, "error", "FAILED"),
        (lambda: os.kill(os.getpid(), signal.SIGINT), KeyboardInterrupt, "interrupted", "KILLED"),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), SystemExit, "interrupted", "KILLED"),
    ],
)
def test_a_run_cut_short_uploads_its_best_and_leaves_the_model(
    client, name, blow, raised, reason, status
):
    runs = []

    def after(run, epoch):
        runs.append(run)
        if epoch == 2:
            blow()

    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    with pytest.raises(raised) as caught:
        play([0.9, 0.5, 0.7, 0.1], experiment=name, register=name, after=after)
    result = runs[0].result
    stored = client.get_run(result.run_id)
    assert getattr(caught.value, "code", 143) == 143
    assert (result.reason, stored.info.status, versions(client, name)) == (reason, status, [])
    assert "hunter2" not in str(stored.data.tags)
    assert_same(runs[0].model, weights_at(2))
    assert_same(ts.load_weights(small_model(), result.run_id), weights_at(1))
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == handlers


def test_the_users_sigterm_handler_runs_and_a_check_is_never_cut(offline):
    heard = []
    before = signal.signal(signal.SIGTERM, lambda *_: heard.append("handler"))

    def terminate(event):
        if isinstance(event, Checked):
            os.kill(os.getpid(), signal.SIGTERM)
        heard.append(type(event).__name__)

    try:
        with pytest.raises(SystemExit):
            play([0.5, 0.4], listeners=terminate, **offline)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert heard[2:] == ["Checked", "Improved", "handler", "Finished"]


def test_checkpoints_do_not_pile_up(client, name, tmp_path):
    run = play([1 / n for n in range(1, 51)], experiment=name, register=name, directory=tmp_path)
    assert [file.path for file in client.list_artifacts(run.result.run_id, "checkpoint")] == [
        "checkpoint/best.safetensors"
    ]
    assert len(versions(client, name)) == 1
    left = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert {file.name for file in left} <= {
        "receipt.json",
        "trainer.lock",
        "shipper.lock",
        ".gitignore",
    }
    assert sum(file.stat().st_size for file in left) < 10_000


@pytest.mark.parametrize("freed", [False, True])
def test_a_full_disk_keeps_the_last_good_file(offline, caplog, freed):
    """A limit on file sizes fails writes half-way, as a full disk does."""
    resource = pytest.importorskip("resource")
    from support.servers import wait_for
    from torch import nn

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    model, folder = nn.Linear(2048, 2048), offline["directory"]
    outcome = nullcontext() if freed else pytest.raises(ts.TrackstopError, match="Free some space")
    try:
        with outcome, ts.track(model, **offline) as run:
            first = {key: value.clone() for key, value in stamp(model, 0).state_dict().items()}
            run.check(val_loss=0.5)
            wait_for(lambda: list(folder.rglob("best.safetensors")))
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, limits[1]))
            second = {key: value.clone() for key, value in stamp(model, 1).state_dict().items()}
            run.check(val_loss=0.4)
            wait_for(lambda: warnings_in(caplog))
            stamp(model, 2)
            run.check(val_loss=0.9)
            if freed:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    expected = ("completed", 0.4, 1) if freed else ("error", 0.5, 0)
    assert (run.result.reason, run.result.best_value, run.result.best_epoch) == expected
    assert_same(load_file(run.result.checkpoint), second if freed else first)
    assert_same(model, second)
    assert list(folder.glob("*/best-*/*")) == [Path(run.result.checkpoint)]
    assert len(warnings_in(caplog)) == 1
