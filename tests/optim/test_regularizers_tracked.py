"""Regularizers inside a tracked run."""

import pytest
import torch
from torch import nn

import trackstop as ts


def test_the_penalty_is_logged_apart_from_the_validation_loss(client, name):
    model = nn.Linear(2, 1)
    model.weight.data = torch.tensor([[1.0, -2.0]])
    optimizer = torch.optim.SGD(model.parameters())
    with ts.track(model, optimizer, experiment=name, regularize=ts.ElasticNet(0.1, 0.01)) as run:
        run.check(val_loss=1.0)
    metrics = client.get_run(run.result.run_id).data.metrics
    assert run.result.best_value == metrics["val_loss"] == 1.0
    assert metrics["penalty"] == pytest.approx(0.35)


def test_a_run_moves_the_schedule_and_removes_its_hooks_after_an_error(tmp_path):
    model = nn.Sequential(nn.Linear(2, 64), nn.Linear(64, 1))
    optimizer, x, noisy = torch.optim.SGD(model.parameters()), torch.ones(1, 2), []
    options = {"regularize": [ts.Dropout([0, 0.5]), ts.L2(1)], "directory": tmp_path}
    with pytest.raises(KeyError), ts.track(model, optimizer, offline=True, **options) as run:
        for _ in run.epochs(2):
            noisy.append(not model(x).equal(model(x)))
        raise KeyError
    assert noisy == [False, True]
    assert model(x).equal(model(x))
    assert not optimizer._optimizer_step_pre_hooks and not optimizer._optimizer_step_post_hooks
