"""Rates and regularizers under a torch that has renamed its private names."""

import pytest
import torch
from compat.renaming import nothing_said_yet, rename  # noqa: F401
from pytest import approx
from support.scripted import assert_same, small_model, warnings_in
from torch.optim import lr_scheduler as lrs
from torch.utils.hooks import RemovableHandle

import trackstop as ts
from trackstop.compat.torch import children_by_every_name
from trackstop.optim.groups import ParameterGroups

FOREACH = ["add_", "mul", "mul_", "sign", "clamp_max", "clamp_min_"]


def regularized(offline, scale=None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)
    scaler = torch.amp.GradScaler("cpu", scale or 1, enabled=scale is not None)
    regularize = [ts.ElasticNet(0.1, 0.1), ts.L1(0.5, proximal=True), ts.MaxNorm(0.5)]
    with ts.track(model, optimizer, regularize=regularize, **offline):
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(model(torch.rand(4, 3)).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
    return model.state_dict()


@pytest.mark.parametrize("scale", [None, 1024.0])
def test_without_foreach_calls_the_weights_are_the_same(offline, monkeypatch, caplog, scale):
    expected = regularized(offline, scale)
    for name in FOREACH:
        monkeypatch.delattr(torch, f"_foreach_{name}")
    assert_same(regularized(offline, scale), expected)
    assert not warnings_in(caplog)


def test_without_the_order_of_hooks_regularizers_still_act(offline, monkeypatch, caplog):
    expected = regularized(offline)
    rename(monkeypatch, "hooks_dict_ref", RemovableHandle)
    assert_same(regularized(offline), expected)
    of_copies, warning = warnings_in(caplog)
    assert "copies of the model" in of_copies
    assert "act after the optimizer's other step hooks" in warning


def sequence(optimizer):
    stages = [lrs.ConstantLR(optimizer, 1.0), lrs.MultiStepLR(optimizer, [1, 20])]
    return lrs.SequentialLR(optimizer, stages, [1])


def chain(optimizer):
    return lrs.ChainedScheduler([lrs.MultiStepLR(optimizer, [2]), lrs.MultiStepLR(optimizer, [20])])


@pytest.mark.parametrize(
    ("make", "name"),
    [(sequence, "_schedulers"), (sequence, "_milestones"), (chain, "_schedulers")],
)
def test_a_composite_scheduler_is_stepped_but_not_waited_for(
    offline, monkeypatch, caplog, make, name
):
    rename(monkeypatch, name, lrs.SequentialLR, lrs.ChainedScheduler)
    model, used = small_model(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"decay": make(optimizer), "stop": ts.EarlyStopping(3)}
    with ts.track(model, optimizer, **options, **offline) as run:
        for _ in run.epochs(40):
            used.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            run.check(val_loss=1.0)
    assert used == approx([0.1, 0.1, 0.01, 0.01])
    (warning,) = warnings_in(caplog)
    assert f".{name}, so early stopping does not wait for its drops" in warning


@pytest.mark.parametrize("has_version", [True, False])
def test_a_rate_on_a_device_is_read_only_when_it_may_have_changed(caplog, has_version):
    reads = []

    class OnDevice(torch.Tensor):
        is_cpu = False

        def __float__(self):
            reads.append(self)
            return super().__float__()

    if not has_version:
        OnDevice._version = property()  # Reading it raises AttributeError.
    rate = torch.tensor(0.5).as_subclass(OnDevice)
    groups = ParameterGroups([torch.optim.SGD(small_model().parameters(), rate)])
    groups.write_rates([0.25])
    assert groups.read_rates() == [0.25]
    rate.fill_(0.125)
    assert groups.read_rates() == groups.read_rates() == [0.125]
    assert len(reads) == (1 if has_version else 3)
    said = ["waits for the GPU" in warning for warning in warnings_in(caplog)]
    assert said == ([] if has_version else [True])


def test_without_the_table_of_children_a_shared_layer_has_one_name(monkeypatch, caplog):
    layer = torch.nn.Linear(2, 2)
    assert children_by_every_name(torch.nn.Sequential(layer, layer)) == [("0", layer), ("1", layer)]
    model = torch.nn.Module()
    model.first = model.second = layer
    vars(model)["_modules_renamed"] = vars(model).pop("_modules")
    rename(monkeypatch, "_modules", torch.nn.Module)
    assert children_by_every_name(model) == [("first", layer)]
    assert "by its first name only" in warnings_in(caplog)[0]
