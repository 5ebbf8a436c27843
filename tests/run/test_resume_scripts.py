"""Resuming scripts that do more than one plain loop."""

import collections
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.scripted import assert_same, curve, play, small_model, stamp, warnings_in, weights_at

import trackstop as ts

X = torch.randn(16, 3, generator=torch.Generator().manual_seed(0))


def phases(key, fail_at, **options):
    """A baseline, a frozen phase left with `break`, then everything, with a layer thawed late."""
    torch.manual_seed(0)
    model = small_model()
    model[0].requires_grad_(False), model[1].requires_grad_(False)
    optimizer = torch.optim.Adam(model[3].parameters(), lr=0.1)

    def epoch_of(epoch):
        if epoch == 5:
            optimizer.add_param_group({"params": model[1].requires_grad_().parameters()})
        for step in range(2):
            loss = model.train()(X).square().mean()
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            run.log(train_loss=loss, step=step)
        if epoch == fail_at:
            raise InterruptedError
        run.check(score=-model.eval()(X).square().mean())

    options |= {"monitor": "score", "mode": "max", "decay": ts.ExponentialDecay(0.8)}
    with ts.track(model, optimizer, resume=key, stop=ts.EarlyStopping(6), **options) as run:
        run.log(size=len(X))
        run.check(score=-model.eval()(X).square().mean())
        for epoch in run.epochs(100):
            epoch_of(epoch)
            if epoch == 2:
                break
        run.restore_best()
        optimizer.param_groups[0]["lr"] *= 0.5
        optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.01})
        for epoch in run.epochs(8):
            epoch_of(epoch)
        last = {key: value.clone() for key, value in model.state_dict().items()}
    return run.result, last


@pytest.mark.parametrize("failures", [[0, 1, 2], [3], [4, 6, 7]])
def test_a_baseline_and_two_phases_resume_bit_identical(client, name, failures):
    unbroken, expected = phases("whole", None, experiment=name)
    for epoch in failures:
        with pytest.raises(InterruptedError):
            phases("broken", epoch, experiment=name)
    resumed, last = phases("broken", None, experiment=name)
    assert_same(last, expected)
    assert [value for _, value in curve(client, resumed.run_id, "epoch")] == [0, *range(8)]
    for key in ("score", "train_loss", "size", "lr", "lr/1", "lr/2", "patience_counter"):
        assert curve(client, resumed.run_id, key) == curve(client, unbroken.run_id, key)


@pytest.mark.parametrize(("patience", "reason", "best"), [(1, "patience", 0), (9, "completed", 2)])
@pytest.mark.parametrize("plain", [False, True])
def test_a_stop_that_had_fired_holds_unless_the_rules_change(
    offline, plain, patience, reason, best
):
    def train(patience, failing):
        with ts.track(small_model(), resume="k", stop=ts.EarlyStopping(patience), **offline) as run:
            for epoch in range(run.epoch, 3) if plain else run.epochs(3):
                if run.check(val_loss=[0.5, 0.6, 0.1][epoch]).should_stop and plain:
                    break
            if failing:
                raise InterruptedError
        return run.result

    with pytest.raises(InterruptedError):
        train(1, failing=True)
    result = train(patience, failing=False)
    assert (result.reason, result.best_epoch) == (reason, best)


def test_the_best_of_an_unfinished_epoch_stays_until_it_is_trained_again(offline):
    def train(values, failing=True):
        model = small_model()
        outcome = pytest.raises(InterruptedError) if failing else nullcontext()
        with outcome, ts.track(model, resume="key", **offline) as run:
            for _ in run.epochs(1):
                for number, value in values.items():
                    stamp(model, number)
                    run.check(val_loss=value)
                if failing:
                    raise InterruptedError
        return run.result

    train({0: 0.5, 1: 0.2})
    assert_same(load_file(train({}).checkpoint), weights_at(1))
    assert_same(load_file(train({2: 0.6}, failing=False).checkpoint), weights_at(2))


def test_each_groups_settings_are_params_that_a_resume_compares(offline):
    def train(rate):
        model = small_model()
        groups = [{"params": model[0].parameters()}, {"params": model[3].parameters(), "lr": rate}]
        play([0.5], model, torch.optim.SGD(groups, lr=0.1), resume="key", **offline)

    train(1e-5)
    with pytest.raises(ts.TrackstopError, match=r"optimizer.group1.lr: 1e-05 -> 0.3"):
        train(0.3)


def test_the_same_optimizer_can_run_its_key_again(offline, caplog):
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=torch.tensor(0.1))
    options = {"resume": "key", "decay": ts.ExponentialDecay(np.float64(0.5)), **offline}
    first = play([0.5, 0.4], model, optimizer, **options)
    assert play([0.5, 0.4], model, optimizer, **options).result == first.result
    assert "has finished, so nothing is trained" in warnings_in(caplog)[0]


def test_a_rule_whose_state_would_change_type_is_refused_before_training(offline):
    class Rule:
        def start(self):
            return collections.defaultdict(int)

        def step(self, state, seen):
            return state, []

    with pytest.raises(ValueError, match="The state of Rule"):
        ts.track(small_model(), stop=Rule(), resume="key", **offline)


def test_a_file_that_is_not_ours_is_not_taken_for_one(tmp_path):
    save_file(weights_at(0), tmp_path / "fold-1-of-5.safetensors")
    torch.save(weights_at(0), tmp_path / "weights.pt")
    for file in tmp_path.iterdir():
        with pytest.raises(ts.TrackstopError, match=file.name):
            ts.load_weights(small_model(), file)


def test_sigterm_to_the_whole_group_ends_a_run_with_workers_resumably(tmp_path):
    source = """
        import sys, torch, trackstop as ts
        model = torch.nn.Linear(2000, 2000)
        loader = torch.utils.data.DataLoader(range(4), num_workers=2, persistent_workers=True)
        with ts.track(model, resume="key", offline=True, directory=sys.argv[1]) as run:
            for epoch in run.epochs(10**6):
                list(loader)
                run.check(val_loss=-epoch)
                if epoch == 3:
                    print(flush=True)
    """
    command = [sys.executable, "-c", textwrap.dedent(source), tmp_path]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGTERM)
        _, said = process.communicate(timeout=120)
    assert process.returncode != 0
    assert "interrupted by SIGTERM" in said
    with ts.track(
        torch.nn.Linear(2000, 2000), resume="key", offline=True, directory=tmp_path
    ) as run:
        assert run.epoch >= 3
