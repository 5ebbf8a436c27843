"""Penalties applied by hooks give what the same term in the loss gives."""

import copy
import dataclasses
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim import LBFGS, SGD, Adam, AdamW

from trackstop import L1, L2, Dropout, ElasticNet, MaxNorm, TrackstopError
from trackstop.optim.regularizers import Regularization

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=gpu)]
NET = ElasticNet(0.01, 0.03)


def mlp(device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 2)).to(device)


def single(*values, dtype=torch.float32):
    layer = nn.Linear(len(values), 1, bias=False, dtype=dtype)
    layer.weight.data.copy_(torch.tensor([values]))
    return layer


def data_loss(model):
    x = torch.linspace(-1, 1, 32).reshape(8, 4).to(next(model.parameters()))
    return (model(x) - 1).square().mean()


def attached(items, model, *optimizers):
    regularization = Regularization(items, model, optimizers)
    regularization.attach()
    return regularization


def plain_step(optimizer, loss):
    optimizer.zero_grad()
    loss().backward()
    optimizer.step()


def assert_equals_autograd(model, make_optimizer, step=plain_step, items=(NET,), steps=4):
    twin, start = copy.deepcopy(model), copy.deepcopy(model)
    ours, theirs = make_optimizer(model.parameters()), make_optimizer(twin.parameters())
    attached(items, model, ours)
    for _ in range(steps):
        step(ours, lambda: data_loss(model))
        step(theirs, lambda: data_loss(twin) + sum(item.penalty(twin) for item in items))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert any(not a.equal(b) for a, b in zip(model.parameters(), start.parameters(), strict=True))


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        (L1(0.1), 0.3),
        (L2(0.1), 0.25),
        (ElasticNet(0.1, 0.01), 0.35),
        (ElasticNet(0.1, 0.01, reduction="mean"), 0.175),
        (L1(0.1, proximal=True), 0.3),
    ],
)
def test_value_follows_the_formula(item, expected):
    model = single(1, -2, 0) if item.reduction == "sum" else single(1, -2)
    metrics = Regularization([item], model, [SGD(model.parameters())]).metrics()
    assert item.penalty(model).item() == pytest.approx(expected)
    zeros = 1 / 3 if item.reduction == "sum" else 0
    assert metrics == pytest.approx(
        {"penalty": expected, "weight_norm": 5**0.5, "zero_share": zeros}
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer", [partial(SGD, lr=0.1, momentum=0.9), Adam])
@pytest.mark.parametrize(
    "items",
    [
        [L1(0.01)],
        [L2(0.1, biases=True, norms=True)],
        [ElasticNet(0.5, 0.5, reduction="mean")],
        [L1(0.01, include="0"), L2(0.1)],
    ],
)
def test_training_equals_autograd(items, optimizer, device):
    assert_equals_autograd(mlp(device), optimizer, items=items)


def test_l2_equals_weight_decay():
    model, twin = mlp(), mlp()
    ours, theirs = SGD(model.parameters(), 0.1), SGD(twin.parameters(), 0.1, weight_decay=0.3)
    attached([L2(0.3, biases=True, norms=True)], model, ours)
    plain_step(ours, lambda: data_loss(model))
    plain_step(theirs, lambda: data_loss(twin))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_accumulated_gradients_get_the_penalty_once():
    def step(optimizer, loss):
        optimizer.zero_grad()
        for _ in range(3):
            (loss() / 3).backward()
        optimizer.step()

    assert_equals_autograd(mlp(), partial(SGD, lr=0.1), step)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("optimizer", [partial(SGD, lr=0.1), Adam])
def test_grad_scaler_equals_autograd(optimizer, fused, unscale_first, device):
    def step(optimizer, loss):
        scaler = torch.amp.GradScaler(device)
        optimizer.zero_grad()
        scaler.scale(loss()).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)

    assert_equals_autograd(mlp(device), partial(optimizer, fused=fused), step)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_grad_scaler_skips_changes_nothing(fused, device):
    model, scaler = mlp(device), torch.amp.GradScaler(device)
    optimizer = Adam(model.parameters(), 0.1, fused=fused)
    attached([NET, L1(1, proximal=True)], model, optimizer)
    scaler.scale(data_loss(model) * float("inf")).backward()
    scaler.step(optimizer)
    torch.testing.assert_close(model.state_dict(), mlp(device).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize(
    "optimizer", [Adam, partial(LBFGS, max_iter=4, line_search_fn="strong_wolfe")]
)
def test_closures_equal_autograd(optimizer, by_keyword):
    def step(optimizer, loss):
        def closure():
            optimizer.zero_grad()
            (value := loss()).backward()
            return value

        optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)

    assert_equals_autograd(mlp().double(), optimizer, step, steps=2)


def test_a_batch_that_the_closure_skips_changes_nothing():
    model = single(0.5, -0.5)
    optimizer = SGD(model.parameters(), 0.1)
    attached([NET, L1(1, proximal=True)], model, optimizer)
    optimizer.step(closure=lambda: None)
    assert model.weight.tolist() == [[0.5, -0.5]]


def test_a_subclass_that_calls_super_is_penalised_once():
    class Logged(SGD):
        def step(self, closure=None):
            return super().step(closure)

    model = single(1.0)
    SGD(model.parameters())  # Makes torch wrap the base class's step as well.
    optimizer = Logged(model.parameters(), 0.1)
    attached([L2(1), L1(1, proximal=True)], model, optimizer)
    optimizer.step()
    assert model.weight.item() == pytest.approx(0.8)


def test_a_maximising_optimizer_still_shrinks_weights():
    model = single(1.0)
    optimizer = SGD(model.parameters(), 0.1, maximize=True)
    attached([L2(1)], model, optimizer)
    optimizer.step()
    assert model.weight.item() == pytest.approx(0.9)


def test_the_penalty_is_added_after_clipping():
    model = single(1.0)
    optimizer = SGD(model.parameters(), 0.1)
    attached([L2(2)], model, optimizer)
    model.weight.grad = torch.tensor([[100.0]])
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    assert model.weight.item() == pytest.approx(1 - 0.1 * (1 + 2))


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    return model


def with_an_unused_layer():
    model = mlp()
    model[0].spare = nn.Linear(3, 3)
    return model


def partly_frozen():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def weight_normed():
    return parametrizations.weight_norm(nn.Linear(4, 3))


def larger_than_one_batch():
    return nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 1))


@pytest.mark.parametrize(
    "build", [tied, with_an_unused_layer, partly_frozen, weight_normed, larger_than_one_batch]
)
def test_unusual_models_equal_autograd(build):
    torch.manual_seed(0)
    items = [ElasticNet(0.01, 0.03), L2(1, reduction="mean")]
    assert_equals_autograd(build(), partial(SGD, lr=0.01), items=items, steps=2)


def test_a_tied_weight_counts_once():
    model = tied()
    assert L1(1).penalty(model).item() == pytest.approx(model[0].weight.abs().sum().item())


def test_layers_thawed_and_groups_added_later_are_covered():
    model = nn.Sequential(single(1.0), single(1.0), single(1.0))
    model[1].requires_grad_(False)
    optimizer = SGD(model[:2].parameters(), 0.1)
    attached([L2(1)], model, optimizer)
    optimizer.step()
    assert [layer.weight.item() for layer in model] == pytest.approx([0.9, 1, 1])
    model[1].requires_grad_(True)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.5})
    optimizer.zero_grad()
    optimizer.step()
    assert [layer.weight.item() for layer in model] == pytest.approx([0.81, 0.9, 0.5])


def test_each_optimizer_regularizes_only_its_own_weights():
    model = nn.Sequential(single(1.0), single(1.0), single(1.0))
    first, second = SGD(model[0].parameters(), 0.1), SGD(model[1].parameters(), 0.1)
    regularization = attached([L2(1)], model, first, second)
    first.step()
    assert [layer.weight.item() for layer in model] == pytest.approx([0.9, 1, 1])
    assert regularization.metrics()["penalty"] == pytest.approx((0.81 + 1) / 2)


def test_lazy_layers_are_covered_once_they_have_run():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.LazyLinear(2))
    optimizer = SGD(model.parameters(), 0.1)
    regularization = attached(
        [L2(1, reduction="mean"), MaxNorm(0.1), Dropout(0.1)], model, optimizer
    )
    plain_step(optimizer, lambda: model(torch.randn(5, 4)).sum())
    assert regularization.metrics()["weight_norm"] == pytest.approx(0.1 * 5**0.5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights_do_not_overflow_the_figures(dtype):
    model = single(512, -512, dtype=dtype)
    optimizer = SGD(model.parameters(), 0.5)
    regularization = attached([L2(1)], model, optimizer)
    assert regularization.metrics()["penalty"] == 512**2
    optimizer.step()
    assert model.weight.tolist() == [[256, -256]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rate", [0.1, torch.tensor(0.1), torch.tensor([0.1])])
@pytest.mark.parametrize("has_gradient", [False, True])
def test_proximal_l1_gives_exact_zeros(has_gradient, rate, device):
    model = single(0.05, -0.5).to(device)
    optimizer = SGD(model.parameters(), rate)
    regularization = attached([L1(1, proximal=True)], model, optimizer)
    model.weight.grad = torch.zeros_like(model.weight) if has_gradient else None
    optimizer.step()
    assert model.weight.tolist() == [[0, pytest.approx(-0.4)]]
    assert regularization.metrics()["zero_share"] == 0.5


def test_proximal_l1_uses_the_rate_that_the_step_used():
    model = single(1.0)
    optimizer = SGD(model.parameters(), 0.1)
    optimizer.register_step_post_hook(lambda o, *_: o.param_groups[0].update(lr=0.5))
    attached([L1(1, proximal=True)], model, optimizer)
    optimizer.step()
    assert model.weight.item() == pytest.approx(0.9)


@gpu
def test_steps_never_wait_for_the_gpu():
    model, scaler = mlp("cuda"), torch.amp.GradScaler()
    optimizer = Adam(model.parameters(), torch.tensor(0.1, device="cuda"), fused=True)
    attached([NET, L1(0.1, proximal=True), MaxNorm(0.1)], model, optimizer)
    scaler.scale(data_loss(model)).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        scaler.step(optimizer)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert model[0].weight.norm(dim=1).max() <= 0.1001


class LlamaRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))


def zoo():
    encoder = nn.ModuleDict({"embed": nn.Embedding(3, 2), "rnn": nn.RNN(2, 2)})
    norms = nn.Sequential(nn.BatchNorm1d(2), LlamaRMSNorm())
    return nn.ModuleDict({"encoder": encoder, "norms": norms, "head": nn.Linear(2, 2)})


RNN = ["encoder.rnn.weight_ih_l0", "encoder.rnn.weight_hh_l0"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["encoder.embed.weight", *RNN, "head.weight"]),
        ({"include": "encoder", "exclude": nn.Embedding}, RNN),
        ({"include": "*.weight_?h_*"}, RNN),
        ({"include": [nn.Linear, nn.Conv2d], "biases": True}, ["head.weight", "head.bias"]),
        ({"include": "norms", "norms": True}, ["norms.0.weight", "norms.1.weight"]),
    ],
)
def test_weights_are_selected_by_name_or_type(options, expected):
    assert [weight.name for weight in L2(1, **options).select(zoo())] == expected


def test_names_ignore_wrappers():
    model = nn.DataParallel(nn.Sequential(torch.compile(nn.Linear(2, 2), backend="eager")))
    assert [weight.name for weight in L2(1, include="0.weight").select(model)] == ["0.weight"]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_scripted_layers_are_selected_like_others():
    model = nn.Sequential(torch.jit.script(mlp()), nn.Dropout())
    assert [weight.name for weight in L2(1).select(model)] == ["0.0.weight", "0.3.weight"]
    assert attached([], model).metrics() == {}


def test_a_tied_weight_excluded_under_one_name_is_excluded():
    with pytest.raises(ValueError, match="selects no parameter"):
        L2(1, exclude="1").select(tied())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: L1(-1), "strength=-1"),
        (lambda: L2(float("nan")), "strength=nan"),
        (lambda: L1(1, proximal="yes"), "proximal='yes'"),
        (lambda: ElasticNet(0.1, "0.1"), "l2='0.1'"),
        (lambda: L2(1, reduction="max"), "'sum' or 'mean'"),
        (lambda: L2(1, include=nn.Linear(1, 1)), "a module type"),
        (lambda: L2(1, exclude=[int]), "exclude="),
        (lambda: MaxNorm(0), "limit=0"),
        (lambda: Dropout(1), "p=1"),
        (lambda: Dropout([0.1, -0.1]), "p=-0.1"),
        (lambda: Dropout([]), "at least one"),
    ],
)
def test_wrong_options_raise_at_construction(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_settings_are_frozen_values():
    assert {L2(1, include=["a"]), L2(1, include=("a",))} == {L2(1, include=("a",))}
    with pytest.raises(dataclasses.FrozenInstanceError):
        NET.l1 = 1


@pytest.mark.parametrize(
    ("item", "build", "optimizers", "message"),
    [
        (0.01, mlp, [SGD], "regularize=0.01"),
        (L2, mlp, [SGD], "regularize=<class"),
        (nn.Dropout(0.5), mlp, [SGD], "regularize=Dropout"),
        (L2(1), mlp, [], "pass the optimizer"),
        (L2(1), mlp, [lambda _: SGD(mlp().parameters())], "No optimizer holds"),
        (L2(1, include=["0", "1"]), mlp, [SGD], "selects as '1'"),
        (L2(1, exclude="haed"), zoo, [SGD], "'haed' matches nothing.*encoder.embed.weight"),
        (L2(1, include="*.bias"), mlp, [SGD], "biases=True"),
        (L2(1), mlp, [SGD, Adam], "several optimizers"),
        (L2(1), lambda: nn.Embedding(3, 2, sparse=True), [SGD], "sparse.*exclude='weight'"),
        (L2(1), lambda: nn.Linear(2, 2, dtype=torch.cfloat), [SGD], "complex"),
        (L1(1, proximal=True), mlp, [LBFGS], "proximal=False"),
        (L1(1, proximal=True), lambda: mlp().bfloat16(), [SGD], "round"),
        (L1(1, proximal=True), weight_normed, [SGD], "real weight"),
        (MaxNorm(1), lambda: prune.identity(nn.Linear(2, 2), "weight"), [SGD], "real weight"),
        (MaxNorm(1), weight_normed, [SGD], "real weight"),
        (MaxNorm(1), mlp, [LBFGS], "LBFGS"),
        (MaxNorm(1), lambda: nn.LayerNorm(3), [SGD], "no weight matrix"),
    ],
)
def test_what_cannot_be_right_is_refused_before_training(item, build, optimizers, message):
    model = build()
    with pytest.raises(ValueError, match=message):
        Regularization([item], model, [make(model.parameters()) for make in optimizers])


def test_a_sparse_gradient_that_shows_only_in_training_is_refused_then():
    model = nn.Linear(2, 3)
    optimizer = SGD(model.parameters())
    attached([NET], model, optimizer)
    nn.functional.embedding(torch.tensor([0]), model.weight, sparse=True).sum().backward()
    with pytest.raises(TrackstopError, match="sparse gradient"):
        optimizer.step()


def test_scaled_float16_gradients_are_refused():
    model, scaler = single(1.0, dtype=torch.float16), torch.amp.GradScaler("cpu", init_scale=2)
    optimizer = SGD(model.parameters(), fused=True)
    attached([NET], model, optimizer)
    scaler.scale(model.weight.sum()).backward()
    with pytest.raises(TrackstopError, match="autocast"):
        scaler.step(optimizer)


@pytest.mark.parametrize(
    ("items", "optimizer", "warnings"),
    [
        ([L2(0.1), NET], AdamW, 1),
        ([L2(0.1)], partial(AdamW, weight_decay=0), 0),
        ([L1(0.1)], AdamW, 0),
    ],
)
def test_decaying_twice_gets_one_warning(items, optimizer, warnings, caplog):
    model = mlp()
    attached(items, model, optimizer(model.parameters())).attach()
    assert caplog.text.count("decayed twice") == warnings


def test_detach_leaves_nothing_behind():
    def hooks():
        owners = [*model.modules(), optimizer]
        tables = [v for owner in owners for k, v in vars(owner).items() if k.endswith("_hooks")]
        return [(dict(table), dict(vars(table))) for table in tables]

    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    model[3].register_forward_pre_hook(lambda *_: None)
    before = hooks()
    regularization = Regularization([NET, MaxNorm(1), Dropout(0.5)], model, [optimizer])
    assert hooks() == before
    regularization.attach()
    assert hooks() != before
    regularization.detach()
    regularization.detach()
    assert hooks() == before


def test_no_items_means_no_hooks_and_no_figures():
    model = mlp()
    optimizer = SGD(model.parameters())
    assert attached([], model, optimizer).metrics() == {}
    assert not optimizer._optimizer_step_pre_hooks and not optimizer._optimizer_step_post_hooks


@pytest.mark.filterwarnings("ignore")
def test_lightnings_step_equals_autograd(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()
            self.optimizer = SGD(self.net.parameters(), 0.1)

        def training_step(self, batch):
            return data_loss(self.net)

        def configure_optimizers(self):
            return self.optimizer

    module, twin = Module(), mlp()
    attached([NET], module, module.optimizer)
    options = {"accelerator": "cpu", "barebones": True, "default_root_dir": tmp_path}
    lightning.Trainer(max_epochs=1, accumulate_grad_batches=2, **options).fit(module, range(4))
    for _ in range(2):
        plain_step(SGD(twin.parameters(), 0.1), lambda: data_loss(twin) + NET.penalty(twin))
    torch.testing.assert_close(module.net.state_dict(), twin.state_dict())
