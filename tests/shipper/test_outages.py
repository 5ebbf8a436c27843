"""A server that is slow, down or half-working changes nothing but when the data arrives."""

import time
from contextlib import ExitStack

import pytest
import torch
from support import proxy as faults
from support.delivered import assert_whole, folder_in, is_caught_up, points, runs, train
from support.servers import wait_for

import trackstop as ts

TEN = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.45, 0.5, 0.55, 0.6)


def test_a_slow_server_gets_a_thousand_events_in_few_requests(proxy, via, remote, name, warned):
    proxy.inject(faults.slow(0.2))
    with ts.track(torch.nn.Linear(2, 1), experiment=name, progress=False, **via) as run:
        for step in range(1000):
            run.log(train_loss=step)
            if step % 10 == 9:
                run.check(val_loss=1 / step)
    assert run.result.synced
    assert len(proxy.requests) <= 50
    assert points(remote, run.result.run_id, "train_loss") == [(i, i) for i in range(1000)]
    assert len(points(remote, run.result.run_id, "val_loss")) == 100
    assert not warned()


OUTAGES = {
    "503": lambda proxy: proxy.inject(faults.status(503)),
    "429": lambda proxy: proxy.inject(faults.status(429)),
    "refused": lambda proxy: proxy.refusing(),
    "hung": lambda proxy: proxy.inject(faults.hang),
    "answers lost": lambda proxy: proxy.inject(faults.lose_answer),
}


@pytest.mark.parametrize("outage", OUTAGES)
def test_an_outage_is_told_once_and_loses_nothing(proxy, via, remote, name, warned, outage):
    with ExitStack() as down:

        def after_check(index):
            if index == 1:
                wait_for(lambda: is_caught_up(via["directory"]))
                down.enter_context(OUTAGES[outage](proxy))
            elif index == 6:  # The loop has come this far without the server.
                wait_for(lambda: warned("stalled"))
                down.close()

        timeout = 6 if outage == "hung" else 15
        result = train(name, TEN, after_check=after_check, timeout=timeout, **via)
    assert (result.synced, result.best_epoch) == (True, 5)
    assert_whole(remote, name, TEN)
    assert [len(warned(text)) for text in ("stalled", "recovered", "")] == [1, 1, 2]


def test_a_server_that_never_answers_does_not_hold_exit(proxy, via, remote, name, warned):
    with proxy.inject(faults.hang):
        result = train(name, register=name, timeout=2, **via)
    assert (result.synced, result.run_id, result.version) == (False, None, None)
    assert result.checkpoint.startswith(str(via["directory"]))
    assert warned(f"run: trackstop sync {via['directory']}")
    assert [run.state for run in ts.sync(via["directory"])] in (["delivered"], [])
    assert ts.sync(via["directory"]) == []
    assert_whole(remote, name, registered=True)


def test_the_first_answer_of_every_kind_of_request_can_be_lost(proxy, via, remote, name):
    seen = set()

    def lose_the_first(exchange):
        kind = exchange.command, exchange.path.partition("?")[0]
        (faults.Exchange.pass_on if kind in seen else faults.lose_answer)(exchange)
        seen.add(kind)

    proxy.inject(lose_the_first)
    result = train(name, register=name, **via)
    assert (result.synced, result.version) == (True, 1)
    run = assert_whole(remote, name, registered=True)
    assert len(remote.get_run(run.info.run_id).outputs.model_outputs) == 1
    assert any("model-versions/create" in path for _, path in seen)


def test_requests_that_act_after_their_time_out_leave_no_twins(proxy, via, remote, name):
    creations = ("runs/create", "POST /api/2.0/mlflow/logged-models", "model-versions/create")
    late = [proxy.inject(faults.act_late, on=each, times=1) for each in creations]

    def let_them_act(exchange):
        for injection in late:
            injection.lift()
            injection.acted.wait()
        exchange.pass_on()

    proxy.inject(let_them_act, on="/trackstop/training.png")
    result = train(name, register=name, timeout=6, **via)
    assert result.synced
    assert all(injection.acted.is_set() for injection in late)
    assert_whole(remote, name, registered=True)
    assert remote.get_model_version(name, str(result.version)).run_id == result.run_id


@pytest.mark.parametrize("held", ["best.safetensors", "model-versions/create"])
def test_a_run_is_finished_only_when_all_of_it_is_there(proxy, via, remote, name, held):
    with proxy.inject(faults.status(500), on=held) as outage:
        result = train(name, register=name, timeout=0, **via)
        wait_for(lambda: outage.hits > 1)
        assert not result.synced
        assert [run.info.status for run in runs(remote, name)] == ["RUNNING"]
    # A process that lives on, such as a notebook's, delivers the rest by itself.
    wait_for(lambda: not folder_in(via["directory"]).is_pending())
    assert_whole(remote, name, registered=True)


def heavy(megabytes):
    model = torch.nn.Linear(2, 1)
    model.register_buffer("ballast", torch.zeros(megabytes << 18))
    return model


@pytest.mark.parametrize("outage_first", [False, True])
def test_exit_waits_for_an_upload_that_outlasts_the_timeout(proxy, via, remote, name, outage_first):
    proxy.inject(faults.status(503), on="best.safetensors", times=2 * outage_first)
    upload = proxy.inject(faults.throttle(500_000), on="best.safetensors")
    assert train(name, model=heavy(3), timeout=4, **via).synced
    assert upload.hits == 1
    assert_whole(remote, name)


def test_an_upload_that_hangs_is_no_progress(proxy, via, name):
    with proxy.inject(faults.hang, on="best.safetensors") as upload:
        began = time.monotonic()
        assert not train(name, model=heavy(20), timeout=3, **via).synced
        assert upload.hits <= 1  # Exit has not sat out the request's own time-out,
        assert time.monotonic() - began > 3  # nor given up early.
    wait_for(lambda: not folder_in(via["directory"]).is_pending())


def test_with_strict_an_undelivered_run_raises_and_is_kept(proxy, via, remote, name):
    with proxy.refusing(), pytest.raises(ts.TrackstopError, match="trackstop sync"):
        train(name, strict=True, timeout=0.5, **via)
    ts.sync(via["directory"])
    assert_whole(remote, name)
