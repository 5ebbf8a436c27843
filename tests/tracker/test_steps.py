"""Loops that count steps."""

import copy
import math
import time
from contextlib import suppress

import pytest
import torch
from support.scripted import assert_same, curve, small_model, warnings_in

import trackstop as ts
from trackstop.controllers.siblings import SiblingCurve, by_check, by_step


class Crash(Exception):
    pass


def train(max_iters=40, crash_at=None, *, check_first=True, saved=None, save_at=None, **options):
    """As nanoGPT does: random batches, a cosine rate of its own, an evaluation every 10 steps."""
    torch.manual_seed(0)
    x, y, model = torch.randn(64, 3), torch.randn(64, 2), small_model()
    optimizer = torch.optim.AdamW(model.parameters())
    run = ts.track(model, optimizer, params={"max_iters": max_iters}, **options)
    run.trained, run.model = [], model
    if saved:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        run.load_state_dict(saved["run"])
        torch.set_rng_state(saved["random"])

    def evaluate(step):
        if step % 10 == 0:
            run.check(val_loss=(model.eval()(x) - y).square().mean())
        if step == save_at:
            parts = {"model": model, "optimizer": optimizer, "run": run}
            run.saved = copy.deepcopy({key: part.state_dict() for key, part in parts.items()})
            run.saved["random"] = torch.get_rng_state()

    with suppress(Crash), run:
        for step in run.steps(max_iters):
            assert run.step == step
            if step == crash_at:
                raise Crash
            optimizer.param_groups[0]["lr"] = 0.02 * (1 + math.cos(math.pi * step / 60))
            if check_first:
                evaluate(step)
            batch = torch.randint(64, (8,))
            loss = (model.train()(x[batch]) - y[batch]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.trained.append(step)
            run.log(train_loss=loss)
            if not check_first:
                evaluate(step)
        run.last = copy.deepcopy(model.state_dict())
    return run


def assert_same_curves(client, run, straight):
    for key in ("train_loss", "val_loss", "best_step", "epoch", "lr"):
        assert curve(client, run.result.run_id, key) == curve(client, straight.result.run_id, key)


def test_training_and_validation_share_an_axis(client, name, capsys):
    result = train(experiment=name).result
    losses = curve(client, result.run_id, "val_loss")
    assert [step for step, _ in losses] == [0, 10, 20, 30]
    assert [step for step, _ in curve(client, result.run_id, "train_loss")] == list(range(40))
    assert (result.best_step, result.best_value) == min(losses, key=lambda point: point[1])
    stored = client.get_run(result.run_id).data
    assert stored.metrics["best_step"] == result.best_step > 0
    assert stored.tags["trackstop.best_step"] == str(result.best_step)
    assert (stored.tags["trackstop.steps"], "trackstop.epochs" in stored.tags) == ("40", False)
    shown = capsys.readouterr().err
    assert "step 20/40" in shown
    assert f"at step {result.best_step}" in shown


@pytest.mark.parametrize("check_first", [True, False])
def test_a_resume_goes_on_at_its_step_with_a_higher_limit(client, name, check_first):
    options = {"experiment": name, "check_first": check_first, "progress": False}
    train(30, crash_at=17, resume=name, **options)
    train(30, crash_at=25, resume=name, **options)
    resumed, straight = train(50, resume=name, **options), train(50, **options)
    assert resumed.trained == list(range(21, 50))
    assert_same(resumed.last, straight.last)
    assert_same_curves(client, resumed, straight)
    assert resumed.result.best_step == straight.result.best_step


@pytest.mark.parametrize(
    ("check_first", "save_at", "first"), [(True, 20, 20), (False, 20, 21), (True, 24, 24)]
)
def test_a_checkpoint_of_ones_own_trains_each_step_once(client, name, check_first, save_at, first):
    options = {"experiment": name, "check_first": check_first, "progress": False}
    saved = train(crash_at=27, save_at=save_at, **options).saved
    resumed, straight = train(saved=saved, **options), train(**options)
    assert resumed.trained == list(range(first, 40))
    assert_same(resumed.last, straight.last)
    assert_same_curves(client, resumed, straight)


def test_a_rule_ends_the_loop_and_rates_decay_after_each_check(offline):
    model = small_model()
    optimizer, rates = torch.optim.SGD(model.parameters(), 1.0), []
    decay, stop = ts.ExponentialDecay(0.5), ts.EarlyStopping(2)
    with ts.track(model, optimizer, decay=decay, stop=stop, **offline) as run:
        run.check(val_loss=1)
        for step in run.steps(100):
            rates.append(optimizer.param_groups[0]["lr"])
            if step % 3 == 2:
                run.check(val_loss=2)
    assert rates == [1, 1, 1, 0.5, 0.5, 0.5]
    assert (run.result.reason, run.result.best_step) == ("patience", 0)


def test_a_later_loop_counts_on_also_after_a_break(offline):
    with ts.track(small_model(), **offline) as run:
        assert list(run.steps(3)) == [0, 1, 2]
        for step in run.steps(10):
            if step == 4:
                break
        assert list(run.steps(7)) == [5, 6]


def test_a_checks_own_step_is_its_axis_and_no_metric(client, name):
    with ts.track(small_model(), experiment=name, progress=False) as run:
        for epoch in run.epochs(3):
            run.check({"step": 7}, val_loss=abs(epoch - 1), step=1000 * epoch)
    assert curve(client, run.result.run_id, "val_loss") == [(0, 1), (1000, 0), (2000, 1)]
    assert curve(client, run.result.run_id, "step") == [(0, 7), (1000, 7), (2000, 7)]
    assert (run.result.best_epoch, run.result.best_step, run.step) == (1, 1000, 2000)


def test_a_run_without_steps_has_no_best_step(offline):
    with ts.track(small_model(), **offline) as run:
        run.check(val_loss=1)
    assert run.result.best_step is None


def test_what_cannot_be_known_is_asked_for(offline):
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    with ts.track(model, optimizer, decay=cosine, **offline) as run:
        with pytest.raises(ValueError, match="every='step'"):
            next(run.steps(100))
        with pytest.raises(ValueError, match=r"step=1\.5"):
            run.check(val_loss=1, step=1.5)
    with ts.track(model, **offline) as run:
        for _ in run.epochs(1):
            with pytest.raises(ts.TrackstopError, match="pass step="):
                next(run.steps(100))


def own_loop(crash_at, *, checks_have_steps, **options):
    with suppress(Crash), ts.track(small_model(), resume="k", **options) as run:
        for step in range(60):
            if step == crash_at:
                raise Crash
            run.log(loss=1.0, step=step)
            if step % 10 == 9:
                run.check(val_loss=1 / step, step=step if checks_have_steps else None)


def test_a_loop_that_counts_its_own_steps_is_told_and_cannot_start_again(offline, caplog):
    own_loop(35, checks_have_steps=True, **offline)
    (warning,) = warnings_in(caplog)
    assert "run.steps(n)" in warning
    with pytest.raises(ts.TrackstopError, match=r"step 29.*at step 9.*run\.steps"):
        own_loop(None, checks_have_steps=True, **offline)
    with ts.track(small_model(), resume="k", **offline) as run:
        assert run.step == 29


def test_a_counter_that_starts_again_after_one_epoch_is_told(offline):
    def train(first_step, crash_at=None):
        with suppress(Crash), ts.track(small_model(), resume="k", **offline) as run:
            step = first_step(run)
            for epoch in run.epochs(3):
                if epoch == crash_at:
                    raise Crash
                step += 100
                run.check(val_loss=abs(epoch - 1), step=step)
        return run.result

    train(lambda _: 0, crash_at=1)
    with pytest.raises(ts.TrackstopError, match=r"step 100.*at step 100.*run\.step\."):
        train(lambda _: 0)
    assert train(lambda run: run.step).best_step == 200


def test_a_loop_that_starts_again_for_want_of_a_check_is_told(offline, caplog):
    for told in (0, 1):
        with suppress(Crash), ts.track(small_model(), resume="k", **offline) as run:
            assert next(run.steps(10)) == 0
            run.log(loss=1.0)
            raise Crash
        assert ["had made none" in each for each in warnings_in(caplog)] == [True] * told


def test_a_loop_whose_logged_steps_start_again_is_told(offline, caplog):
    own_loop(35, checks_have_steps=False, **offline)
    assert warnings_in(caplog) == []
    own_loop(None, checks_have_steps=False, **offline)
    (warning,) = warnings_in(caplog)
    assert "weights of step 29, but 'loss' is logged at step 9" in warning


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_loop_over_a_loader_that_a_resume_would_restart_is_told(offline, caplog, is_saved):
    class Stateful(torch.utils.data.DataLoader):
        state_dict = load_state_dict = dict

    loader = Stateful(range(100))
    with ts.track(small_model(), resume="k", state=[loader] * is_saved, **offline) as run:
        for _ in zip(run.steps(3), loader, strict=False):
            run.check(val_loss=1.0)
    assert ["first batch" in each for each in warnings_in(caplog)] == [True] * (not is_saved)


@pytest.mark.parametrize("intervals", [(1, 10), (10, 1), (3, 7, 2)])
def test_after_a_resume_a_point_is_a_repeat_only_at_a_recorded_step(client, name, intervals):
    logged = set()
    crashes = [*(80, 140)[: len(intervals) - 1], None]
    for every, crash_at in zip(intervals, crashes, strict=True):
        with suppress(Crash), ts.track(small_model(), resume=name, progress=False) as run:
            for epoch in run.epochs(4):
                for step in range(50 * epoch, 50 * epoch + 50):
                    if step == crash_at:
                        raise Crash
                    if step % every == 0:
                        run.log(loss=1.0, step=step)
                        logged.add(step)
                run.check(val_loss=1.0)
    assert [step for step, _ in curve(client, run.result.run_id, "loss")] == sorted(logged)


def test_siblings_are_lined_up_by_step():
    often = SiblingCurve([9.0, 8.0, 7.0, 6.0, 5.0, 4.0, 3.0], [50, 100, 150, 200, 250, 300, 350])
    short, numbered = SiblingCurve([2.0], [100]), SiblingCurve([1.0, 0.5])
    long, ended = by_step([often, short, numbered], index=2, first_step=0, step=200)
    assert str(list(long)) == "[nan, 8.0, 6.0, 4.0, 3.0]"
    assert (long[1:3], long[-1], len(ended), ended[1]) == ([8.0, 6.0], 3.0, 2, 2.0)
    assert by_check([often, numbered, SiblingCurve([])]) == [[1.0, 0.5]]


class SeesSiblings:
    needs_siblings = True

    def start(self):
        self.seen = []

    def step(self, state, seen):
        self.seen = seen.siblings
        return None, []


@pytest.mark.parametrize(("handicap", "reason"), [(0, "completed"), (5, "pruned")])
def test_prune_compares_runs_that_check_at_different_intervals(client, name, handicap, reason):
    def trial(every, handicap, stop):
        with ts.track(small_model(), experiment=name, stop=stop, progress=False) as run:
            deadline = time.monotonic() + 60
            while stop and not stop[0].seen and time.monotonic() < deadline:
                run.check(val_loss=10 + handicap, step=0)
                time.sleep(0.5)
            for step in run.steps(1000):
                if step % every == 0:
                    run.check(val_loss=handicap + 10 / (1 + step / 100))
        return run.result.reason

    trial(200, 0, [])  # By its third check, it has trained twenty times as long as the other.
    assert trial(10, handicap, [SeesSiblings(), ts.Prune()]) == reason
