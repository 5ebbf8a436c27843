"""Tensors whose address says nothing about their values, and weights under other names."""

import pathlib

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import trackstop as ts
from trackstop.checkpoints.snapshot import Snapshot


def test_views_that_share_an_address_keep_their_own_values():
    square = torch.randn(3, 3, dtype=torch.complex64)
    state = {"plain": square, "t": square.T, "conj": square.conj(), "tied": square.view(3, 3)}
    (snapshot := Snapshot()).take(state)
    copies = snapshot.state()
    assert all(torch.equal(copies[key], tensor) for key, tensor in state.items())
    assert copies["tied"] is copies["plain"]


def test_each_tensor_subclass_gets_its_own_content_back(offline):
    model = nn.ParameterList([TwoTensor(torch.randn(2), torch.randn(2)) for _ in range(2)])
    best = [(each.a.clone(), each.b.clone()) for each in model]
    with ts.track(model, **offline) as run:
        run.check(val_loss=1)
        for each in model:
            each.a.zero_(), each.b.zero_()
    torch.testing.assert_close([(each.a, each.b) for each in model], best)


def test_the_weights_of_an_average_load_into_the_plain_model(offline):
    average = torch.optim.swa_utils.AveragedModel(nn.Linear(2, 1))
    with ts.track(average, **offline) as run:
        run.check(val_loss=1)
    assert torch.equal(ts.load_weights(nn.Linear(2, 1), run.result).weight, average.module.weight)


def test_extra_state_that_cannot_be_saved_is_refused_on_entry(offline):
    class WithPath(nn.Linear):
        def get_extra_state(self):
            return pathlib.Path("vocabulary.txt")

    with pytest.raises(ts.TrackstopError, match=r"extra state of the model holds a \w*Path"):
        ts.track(WithPath(2, 1), **offline).__enter__()
