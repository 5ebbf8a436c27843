"""Max-norm bounds the incoming weights of each output unit, whatever the layer's layout."""

import pytest
import torch
from torch import nn
from torch.optim import SGD

from trackstop import MaxNorm
from trackstop.optim.regularizers import Regularization


def step(model, constraint):
    optimizer = SGD(model.parameters(), 0.1)
    Regularization([constraint], model, [optimizer]).attach()
    optimizer.step()


def test_rows_over_the_limit_are_scaled_and_others_untouched():
    layer = nn.Linear(2, 3)
    layer.weight.data = torch.tensor([[3, 4], [0.3, 0.4], [0, 0]])
    layer.bias.data.fill_(9)
    step(layer, MaxNorm(1))
    assert layer.weight[0].tolist() == pytest.approx([0.6, 0.8])
    assert layer.weight[1:].equal(torch.tensor([[0.3, 0.4], [0, 0]]))
    assert layer.bias.tolist() == [9, 9, 9]


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_unit_of_a_convolution_is_an_output_channel(kind, groups):
    torch.manual_seed(0)
    layer = kind(4, 6, 3, groups=groups, bias=False).to(memory_format=torch.channels_last)
    step(layer, MaxNorm(0.01))
    # The gradient of one interior output is that unit's weights, however they are stored.
    jacobian = torch.autograd.functional.jacobian(
        lambda x: layer(x)[0, :, 2, 2], torch.zeros(1, 4, 5, 5)
    )
    assert jacobian.flatten(1).norm(dim=1).tolist() == pytest.approx([0.01] * 6, rel=1e-5)


@pytest.mark.parametrize(
    "layer", [nn.Embedding(5, 3, sparse=True), nn.LSTM(3, 4), nn.MultiheadAttention(4, 2)]
)
def test_embeddings_and_gates_are_bounded_row_by_row(layer):
    step(layer, MaxNorm(0.001))
    norms = torch.cat([w.norm(dim=1) for w in layer.parameters() if w.ndim == 2])
    torch.testing.assert_close(norms, torch.full_like(norms, 0.001), rtol=1e-5, atol=0)


def test_the_layout_of_an_unknown_layer_is_asked_for():
    layer = nn.ParameterDict({"w": torch.tensor([[3.0, 0.3], [4.0, 0.4]])})
    with pytest.raises(ValueError, match="exclude='w', or dim="):
        step(layer, MaxNorm(1))
    step(layer, MaxNorm(1, dim=1))
    torch.testing.assert_close(layer["w"].data, torch.tensor([[0.6, 0.3], [0.8, 0.4]]))


def test_a_weight_tied_across_layouts_is_refused():
    model = nn.Sequential(nn.Conv1d(2, 3, 1), nn.ConvTranspose1d(3, 2, 1))
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match="tied"):
        step(model, MaxNorm(1))


def test_frozen_weights_stay_as_they_are():
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
    before = model[0].weight.clone()
    step(model, MaxNorm(0.001))
    assert model[0].weight.equal(before)


def test_float16_norms_do_not_overflow():
    layer = nn.Linear(2, 1, dtype=torch.float16)
    layer.weight.data = torch.tensor([[45000, 60000]], dtype=torch.float16)
    step(layer, MaxNorm(10))
    assert layer.weight[0].tolist() == pytest.approx([6, 8], rel=2e-3)
