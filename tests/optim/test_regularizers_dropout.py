"""Dropout by hooks, and the warning about validating with dropout on."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.utils.checkpoint import checkpoint

from trackstop import Dropout, TrackstopError
from trackstop.optim.regularizers import Regularization

X = torch.ones(500, 4)
WARNING = "dropout still on"


def mlp(*extra):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Sigmoid(), *extra, nn.Linear(8, 2))


def attached(items, model, *optimizers):
    regularization = Regularization(items, model, optimizers)
    regularization.attach()
    return regularization


def transparent():
    """A model whose outputs are its hidden units, all 1."""
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    for layer in model:
        nn.init.eye_(layer.weight)
    return model


def dropped(model):
    return (model(X) == 0).float().mean().item()


def counting_backend(graphs):
    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    return backend


def test_training_equals_a_dropout_layer_after_the_activation():
    model, reference = mlp(), mlp(nn.Dropout(0.3))
    attached([Dropout(0.3)], model)
    for training in (True, False):
        torch.manual_seed(1)
        ours = model.train(training)(X)
        torch.manual_seed(1)
        assert ours.equal(reference.train(training)(X))


def linears(**widths):
    return nn.ModuleDict({name: nn.Linear(*pair) for name, pair in widths.items()})


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        (linears(a=(4, 8), b=(8, 8), c=(8, 2)), {}, "bc"),
        (linears(a=(8, 8), b=(8, 8)), {}, "b"),
        (linears(h=(8, 2), a=(4, 8)), {}, "h"),  # The head is defined first.
        (linears(a=(4, 8), x=(8, 2), y=(8, 3)), {}, "xy"),  # Two heads.
        (linears(a=(4, 8), b=(8, 2), c=(5, 6), d=(6, 2)), {}, "bd"),  # Two inputs.
        (linears(a=(9, 3), b=(3, 9)), {}, "b"),  # An autoencoder.
        (linears(a=(4, 8), b=(8, 8), c=(8, 2)), {"exclude": "c"}, "b"),
        (linears(a=(4, 8), b=(8, 2)), {"before": "a"}, "a"),
    ],
)
def test_inputs_and_outputs_are_spared_unless_named(model, options, expected):
    assert "".join(place.name for place in Dropout(0.5, **options).select(model)) == expected


@pytest.mark.parametrize(
    ("items", "model", "message"),
    [
        ([Dropout(0.5)], nn.Sequential(nn.Conv1d(1, 4, 1), nn.Linear(4, 2)), r"before=.*\['1'\]"),
        ([Dropout(0.5, before="out_proj")], nn.MultiheadAttention(4, 2), "matches nothing"),
        ([Dropout(0.5), Dropout(0.1)], mlp(), "another Dropout"),
        ([Dropout(lambda epoch: 1.5)], mlp(), r"p\(0\)=1.5"),
    ],
)
def test_dropout_that_cannot_be_right_is_refused(items, model, message):
    with pytest.raises(ValueError, match=message):
        Regularization(items, model, [])


def test_a_layer_that_joins_branches_is_asked_about():
    model = linears(image=(20, 8), table=(3, 4), head=(12, 3))
    with pytest.raises(ValueError, match="'head' seems to join"):
        Dropout(0.5).select(model)
    assert [place.name for place in Dropout(0.5, before="head").select(model)] == ["head"]


def test_raw_inputs_that_are_as_wide_as_a_hidden_layer_are_never_dropped():
    model = linears(image=(20, 8), table=(8, 4), head=(4, 2))
    attached([Dropout(0.5)], model)
    with pytest.raises(TrackstopError, match="exclude='table'"):
        model.table(torch.ones(2, 8))
    model.image.requires_grad_(False)  # Now they may be the features of a frozen layer.
    model.table(torch.ones(2, 8))


@pytest.mark.parametrize("p", [[0, 0.25, 0.5], lambda epoch: min(0.5, epoch / 4)])
def test_a_schedule_depends_on_the_epoch_alone(p):
    model = transparent()
    regularization = attached([Dropout(p)], model)
    for epoch, expected in [(7, 0.5), (0, 0), (1, 0.25)]:
        regularization.set_epoch(epoch)
        assert dropped(model) == pytest.approx(expected, abs=0.05)
        assert model(X).max().item() == pytest.approx(1 / (1 - expected))


def test_a_model_that_was_already_compiled_follows_the_schedule_without_recompiling():
    graphs = []
    model = torch.compile(transparent(), backend=counting_backend(graphs), fullgraph=True)
    assert dropped(model) == 0
    regularization = attached([Dropout([0.1, 0.3, 0.5])], model)
    for epoch, expected in enumerate([0.1, 0.3, 0.5]):
        regularization.set_epoch(epoch)
        assert dropped(model) == pytest.approx(expected, abs=0.05)
        assert model(X).max().item() == pytest.approx(1 / (1 - expected))
    assert len(graphs) == 2
    regularization.detach()
    assert dropped(model) == 0


def test_a_transformer_validates_as_it_does_without_hooks():
    model = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True), 2
    ).eval()
    x, padding = torch.randn(2, 3, 4), torch.tensor([[False] * 3, [False, False, True]])
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        attached([Dropout(0.5)], model)
        torch.testing.assert_close(model(x, src_key_padding_mask=padding), expected)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    assert b"trackstop" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def users_hook(_layer, _inputs):
    """Stands for a hook that the script has installed."""


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_copies_keep_the_users_hooks_and_none_of_ours(duplicate):
    model = transparent()
    model[1].register_forward_pre_hook(users_hook)
    attached([Dropout(0.5)], model)
    twin = duplicate(model)
    assert list(twin[1]._forward_pre_hooks.values()) == [users_hook]
    assert not twin[1]._forward_hooks
    assert dropped(twin) == 0 < dropped(model)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("items", [[], [Dropout(0.5)]])
def test_the_model_can_be_scripted_and_exported_meanwhile(items):
    model = mlp(nn.Dropout(0.5)).eval()
    attached(items, model)
    assert torch.jit.script(model)(X).equal(model(X))
    assert torch.export.export(model, (X,)).module()(X).equal(model(X))


def forgets_eval(model, optimizer):
    with torch.no_grad():
        model(X)


def forgets_eval_and_no_grad(model, optimizer):
    model(X)


def evaluates(model, optimizer):
    with torch.inference_mode():
        model.eval()(X)
    model.train()


def checks_the_training_loss(model, optimizer):
    pass


def evaluates_then_samples(model, optimizer):
    evaluates(model, optimizer)
    forgets_eval(model, optimizer)


def trains_a_critic_on_samples(model, optimizer):
    forgets_eval(model, optimizer)
    optimizer.step()


def leaves_a_gradient_unapplied(model, optimizer):
    model(X).sum().backward()
    optimizer.zero_grad()


def recomputes_activations(model, optimizer):
    checkpoint(model, X.clone().requires_grad_(), use_reentrant=True).sum().backward()


@pytest.mark.parametrize("own_layer", [False, True])
@pytest.mark.parametrize(
    ("before_check", "warnings"),
    [
        (forgets_eval, 1),
        (forgets_eval_and_no_grad, 1),
        (evaluates, 0),
        (checks_the_training_loss, 0),
        (evaluates_then_samples, 0),
        (trains_a_critic_on_samples, 0),
        (leaves_a_gradient_unapplied, 0),
        (recomputes_activations, 0),
    ],
)
def test_only_validating_with_dropout_on_is_warned_about(before_check, warnings, own_layer, caplog):
    model = mlp(nn.Dropout(0.5)) if own_layer else mlp()
    optimizer = SGD(model.parameters())
    regularization = attached([] if own_layer else [Dropout(0.5)], model, optimizer)
    for _ in range(3):
        model(X).sum().backward()
        optimizer.step()
        before_check(model, optimizer)
        regularization.metrics()
    assert caplog.text.count(WARNING) == warnings


def test_dropout_of_zero_is_not_warned_about(caplog):
    for items, model in [([Dropout(0)], mlp()), ([], mlp(nn.Dropout(0)))]:
        regularization = attached(items, model)
        forgets_eval(model, None)
        regularization.metrics()
    assert WARNING not in caplog.text


@pytest.mark.parametrize("passes_the_wrapper", [True, False])
def test_watching_neither_breaks_nor_recompiles_a_graph(passes_the_wrapper, caplog):
    torch._dynamo.reset_code_caches()
    graphs, model = [], mlp(nn.Dropout(0.5))
    compiled = torch.compile(model, backend=counting_backend(graphs), fullgraph=True)
    regularization = attached([], compiled if passes_the_wrapper else model)
    for _ in range(3):
        compiled(X).sum().backward()
        forgets_eval(compiled, None)
        regularization.metrics()
    assert len(graphs) == 2  # With gradients, and without.
    assert caplog.text.count(WARNING) == int(passes_the_wrapper)
