"""What the average is, for the models and optimizers that people have."""

import copy
import gc
import io
import math

import pytest
import torch
from support.averaging import (
    X,
    assert_near,
    average_in,
    build,
    copy_of,
    ema_of,
    evaluate,
    loss_of,
    step,
    train,
)
from support.scripted import assert_same, small_model
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import trackstop as ts
from trackstop.optim.average_window import Window

EMA = ts.Average(decay=0.8)


def plain_model():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))


def stepped(model, optimizer, times):
    """The weights after each of so many steps."""
    return [(step(model, optimizer), copy_of(model))[1] for _ in range(times)]


def test_with_a_decay_it_is_torchs_ema(offline):
    model, optimizer = build()
    theirs = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=True)
    with ts.track(model, optimizer, average=EMA, **offline) as run:
        assert_same(average_in(run, model), copy_of(model))
        for _ in range(23):
            step(model, optimizer)
            theirs.update_parameters(model)
        ours = average_in(run, model)
    assert_near(ours, theirs.module.state_dict())
    assert ours["1.num_batches_tracked"] == 23


def test_the_window_grows_with_the_run_and_takes_every_fourth_step():
    window, average, updates = Window(None, 1, every_step=False), 0.0, 0
    for n in range(1, 8001):
        if (weight := window.end_step(0)) is not None:
            average, updates = average + weight * (n - average), updates + 1
        if n in (800, 8000):
            assert average == pytest.approx(n * 7 / 8, abs=4)
    assert updates == pytest.approx(2000, abs=10)


def test_with_one_step_an_epoch_each_check_sees_its_step(offline):
    seen = train(steps=1, epochs=40, **offline)
    expected = seen.trained[0]
    for epoch, weights in seen.trained.items():
        expected = {k: each + 7 / (epoch + 7) * (weights[k] - each) for k, each in expected.items()}
        assert_near(seen.validated[epoch], expected)


def test_looking_at_the_average_does_not_change_it(offline):
    averages = []
    for looks in (False, True):
        model, optimizer = build()
        with ts.track(model, optimizer, average=ts.Average(), **offline) as run:
            for _ in range(30):
                step(model, optimizer)
                if looks:
                    average_in(run, model), run.state_dict()
            averages.append(average_in(run, model))
    assert_same(*averages)


class Unusual(nn.Module):
    """Tied weights, shared memory, a forbidden transition, and buffers that have no mean."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.alias = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3)
        self.tied.weight = self.first.weight
        self.alias.weight.data = self.first.weight.data.T
        self.lazy = nn.LazyLinear(2)
        self.transitions = nn.Parameter(torch.tensor([0.0, 1.0, -math.inf]))
        self.register_buffer("mask", torch.tensor([0.0, -math.inf, 0.0]))
        self.register_buffer("running_total", torch.zeros(()))

    def forward(self, x):
        self.running_total += self.training
        scores = self.alias(self.tied(self.first(x))) + self.transitions + self.mask / 2
        return self.lazy(scores.softmax(1) + x)


class Merging(nn.Linear):
    """Adds an adapter to its frozen weight in eval mode, as loralib's layers do."""

    def __init__(self):
        super().__init__(3, 2)
        self.weight.requires_grad_(False).data.round_()
        self.adapter, self.merged = nn.Parameter(torch.zeros(2, 3)), False

    def train(self, mode=True):
        if mode == self.merged:
            self.merged = not mode
            self.weight.data += (-1 if mode else 1) * self.adapter.detach().mul(1024).round() / 1024
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.adapter.T)


@pytest.mark.parametrize(
    "make",
    [
        small_model,
        Unusual,
        Merging,
        lambda: small_model().bfloat16(),
        lambda: small_model().double(),
    ],
    ids=["batch norm", "unusual", "merging", "bfloat16", "float64"],
)
def test_training_is_unchanged_and_the_validated_average_is_kept(offline, make):
    plain, seen = train(make, average=None, **offline), train(make, **offline)
    for epoch in plain.trained:
        assert_same(seen.trained[epoch], plain.trained[epoch])
    result = seen.run.result
    assert evaluate(seen.model).item() == result.best_value != plain.run.result.best_value
    assert_same(seen.model, seen.validated[result.best_epoch])


def test_only_weights_and_running_statistics_are_averaged(offline):
    model, optimizer = build(Unusual)
    with ts.track(model, optimizer, average=EMA, **offline) as run:
        history = stepped(model, optimizer, 9)
        average = average_in(run, model)
    assert average.pop("running_total") == 9
    assert_near(average, ema_of(history, 0.8))


def test_narrow_weights_are_averaged_in_single_precision(offline):
    model, optimizer = build(lambda: plain_model().bfloat16())
    with ts.track(model, optimizer, average=ts.Average(0.999, device="cpu"), **offline) as run:
        history = stepped(model, optimizer, 60)
        average, kept = average_in(run, model), run.state_dict()["average"]["tensors"]
    assert {each.dtype for each in kept.values()} == {torch.float32}
    assert_near(kept, ema_of(history, 0.999))
    assert_same(average, {name: each.bfloat16() for name, each in kept.items()})
    assert not torch.equal(average["0.weight"], history[0]["0.weight"])


def test_frozen_layers_are_neither_copied_nor_written_until_they_thaw(offline):
    model, optimizer = build(plain_model)
    first, last = model[0].requires_grad_(False), model[2]
    with ts.track(model, optimizer, average=EMA, **offline) as run:

        def check():
            writes = [first.weight._version, last.weight._version]
            with run.averaged():
                run.check(val_loss=evaluate(model))
                average = copy_of(model)
            return average, [first.weight._version > writes[0], last.weight._version > writes[1]]

        step(model, optimizer, 5)
        assert check()[1] == [False, True]
        assert list(run.state_dict()["average"]["tensors"]) == ["2.weight", "2.bias"]
        first.requires_grad_(True), last.requires_grad_(False)
        history = stepped(model, optimizer, 5)
        average, written = check()
        assert written == [True, False]
        assert_near(average, ema_of(history, 0.8))


def test_two_optimizers_that_freeze_each_others_layers_make_one_step(offline):
    model, _ = build(plain_model)
    layers = model[0], model[2]
    optimizers, history = [torch.optim.SGD(each.parameters(), 0.1) for each in layers], []
    with ts.track(model, optimizers, average=EMA, **offline) as run:
        for _ in range(7):
            for layer, optimizer in zip(layers, optimizers, strict=True):
                model.requires_grad_(False), layer.requires_grad_(True)
                step(model, optimizer)
            history.append(copy_of(model))
        assert_near(average_in(run, model), ema_of(history, 0.8))
        step(model, optimizers[1], 80)  # The average follows when one goes on alone.
        with run.averaged():
            assert_near(copy_of(model[0]), {k[2:]: v for k, v in history[-1].items() if "0." in k})


@pytest.mark.parametrize("fused", [False, True])
def test_accumulated_and_skipped_batches_are_no_steps(offline, fused):
    model, _ = build(plain_model)
    optimizer = torch.optim.Adam(model.parameters(), 0.05, fused=fused)
    scaler, history = torch.amp.GradScaler("cpu"), []
    with ts.track(model, optimizer, average=EMA, **offline) as run:
        for number in range(8):
            overflows = number in (0, 5)
            optimizer.zero_grad()
            for _ in range(3):
                scaler.scale(loss_of(model) * (math.inf if overflows else 1)).backward()
            scaler.step(optimizer), scaler.update()
            if not overflows:
                history.append(copy_of(model))
        assert_near(average_in(run, model), ema_of(history, 0.8))


def test_sparse_gradients(offline):
    torch.manual_seed(0)
    model, history = nn.Embedding(6, 2, sparse=True), []
    optimizer = torch.optim.SparseAdam(model.parameters(), 0.1)
    with ts.track(model, optimizer, average=EMA, **offline) as run:
        for row in (0, 1, 2, 0):
            optimizer.zero_grad(), model(torch.tensor(row)).sum().backward(), optimizer.step()
            history.append(copy_of(model))
        average = average_in(run, model)
    assert_near(average, ema_of(history, 0.8))
    assert torch.equal(average["weight"][3:], model.weight[3:])


def test_decay_and_regularizers_train_as_without_it_and_their_limits_hold(offline):
    def options(optimizer):
        return {
            "decay": [ts.LinearWarmup(5), ts.ExponentialDecay(0.9)],
            "regularize": [
                ts.L1(0.6, proximal=True),
                ts.MaxNorm(0.3),
                ts.L2(0.01),
                ts.Dropout(0.1),
            ],
        }

    plain = train(plain_model, options=options, average=None, **offline)
    seen = train(plain_model, options=options, **offline)
    assert_same(seen.trained[4], plain.trained[4])
    for epoch, validated in seen.validated.items():
        for name in ("0.weight", "2.weight"):
            zeros = seen.trained[epoch][name] == 0
            assert zeros.any() and not validated[name][zeros].any()
            assert validated[name].norm(dim=1).max() <= 0.3 + 1e-6
    assert seen.validated[0]["2.weight"].norm(dim=1).max() > 0.2
    assert_same(seen.model, seen.validated[seen.run.result.best_epoch])


@pytest.mark.parametrize("inside", [False, True])
def test_weights_that_the_script_loads_replace_the_average_too(offline, inside):
    model, optimizer = build(plain_model)
    head = nn.Linear(8, 2).state_dict()
    with ts.track(model, optimizer, average=EMA, **offline) as run:
        history = stepped(model, optimizer, 6)
        if inside:
            with run.averaged():
                model[2].load_state_dict(head)
        else:
            model[2].load_state_dict(head)
        loaded = {f"2.{name}": each for name, each in head.items()}
        assert_same(model, history[-1] | loaded)
        history = [ema_of(history, 0.8) | loaded, *stepped(model, optimizer, 3)]
        assert_near(average_in(run, model), ema_of(history, 0.8))


def test_weights_that_are_loaded_only_to_be_scored_leave_it_alone(offline):
    model, optimizer = build()
    with ts.track(model, optimizer, average=EMA, **offline) as run:
        history = stepped(model, optimizer, 6)
        model.load_state_dict(small_model().state_dict())
        model.load_state_dict(history[-1])
        history += stepped(model, optimizer, 1)
        assert_near(average_in(run, model), ema_of(history, 0.8))


def test_no_hook_reaches_a_copy_of_the_model_or_outlasts_the_run(offline):
    model, optimizer = build()
    with ts.track(model, optimizer, average=EMA, **offline):
        step(model, optimizer)
        torch.save(model, saved := io.BytesIO())
        duplicate = copy.deepcopy(model)
    assert b"trackstop" not in saved.getvalue()
    for each in (*model.modules(), *duplicate.modules()):
        assert not (each._load_state_dict_pre_hooks or each._load_state_dict_post_hooks)


def test_the_average_is_one_copy_in_the_block_too(offline):
    def tensors_like_the_weight():
        found = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        return len({each.data_ptr() for each in found if each.shape == (37, 3)})

    model, optimizer = build(lambda: nn.Sequential(nn.Linear(3, 37), nn.Linear(37, 2)))
    step(model, optimizer)
    with ts.track(model, optimizer, average=EMA, **offline) as run:
        with run.averaged():
            run.check(val_loss=1.0)  # Makes the buffers of the best weights.
        before = tensors_like_the_weight()
        step(model, optimizer, 3)
        with run.averaged():
            assert tensors_like_the_weight() == before + 1
    assert not run.state_dict()["average"]["tensors"]


def test_autocast_does_not_keep_the_other_weights_in_its_cache(offline):
    model, optimizer = build(plain_model)
    with ts.track(model, optimizer, average=EMA, **offline) as run:
        step(model, optimizer, 5)
        with torch.autocast("cpu"):
            before = model(X)
            with run.averaged():
                assert not torch.equal(model(X), before)
            assert torch.equal(model(X), before)


class ScheduleFree(torch.optim.SGD):
    def eval(self):
        """It would move the weights here."""


@pytest.mark.parametrize(
    ("attempt", "fix"),
    [
        (lambda model: ts.Average(1.0), "below 1"),
        (lambda model: ts.Average(device="host"), "such as 'cpu'"),
        (lambda model: ts.Average(device="meta"), "such as 'cpu'"),
        (lambda model: ts.track(model, average=ts.Average()), "needs the optimizer"),
        (lambda model: ts.track(*build(), average=0.999), r"ts.Average\(decay=0.999\)"),
        (
            lambda model: ts.track(model, ScheduleFree(model.parameters()), average=EMA),
            "Leave average= out",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_the_fix(attempt, fix):
    with pytest.raises(ValueError, match=fix):
        attempt(small_model())
