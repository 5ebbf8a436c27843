"""Frozen weights are written once a run, and still come out right when they change."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from support.scripted import assert_same, warnings_in
from torch import nn

import trackstop as ts
from trackstop.checkpoints import frozen


def backbone_and_head(seed=0):
    torch.manual_seed(seed)
    body = nn.Sequential(nn.Linear(600, 600), nn.Linear(600, 600)).requires_grad_(False)
    return nn.Sequential(body, nn.Linear(600, 1))


def copy_of(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def step(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(1)


def megabytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.safetensors")) / 1e6


@pytest.fixture(params=["compared at the check", "compared in the background"])
def either_size(request, monkeypatch):
    if "background" in request.param:
        monkeypatch.setattr(frozen, "_QUICK_BYTES", 0)


def test_a_backbone_is_stored_once_and_loads_from_everywhere(client, name, tmp_path):
    model = backbone_and_head()
    options = {"experiment": name, "resume": "key", "directory": tmp_path, "progress": False}
    with ts.track(model, register=name, keep=ts.Keep(2, last=True), **options) as run:
        for epoch in run.epochs(4):
            step(model)
            model.eval()(torch.zeros(2, 600))
            if run.check(val_loss=abs(epoch - 2.1)).is_best:
                best = copy_of(model)
    assert_same(model, best)
    assert 2.8 < megabytes(tmp_path) < 3
    assert list(load_file(run.result.checkpoint)) == ["1.bias", "1.weight"]
    for source in (run.result, run.result.run_id, run.result.model_uri):
        assert_same(ts.load_weights(backbone_and_head(1), source), best)
    for which in (2, "last"):
        other = ts.load_weights(backbone_and_head(1), run.result.run_id, which)
        assert_same(other[0], model[0].state_dict())
    again = ts.register_model(backbone_and_head(1), run.result, name, directory=tmp_path)
    assert again.version == 2


def thaw(model):
    model[0][1].requires_grad_(True)
    step(model)


CHANGES = {
    "thawed": thaw,
    "in place": lambda model: model[0][0].weight[5, 7].add_(1),
    "through .data": lambda model: model[0][0].weight.data.mul_(0.9),
    "one value through .data": lambda model: model[0][0].weight.data[5, 7].add_(1),
    "given other memory": lambda model: setattr(
        model[0][0].weight, "data", model[0][0].weight.data + 1
    ),
    "transposed": lambda model: setattr(model[0][0].weight, "data", model[0][0].weight.data.t()),
    "loaded": lambda model: model[0].load_state_dict(
        {key: value + 1 for key, value in model[0].state_dict().items()}
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("epochs", [[0], [1], [3], [0, 1, 2, 3]], ids=str)
def test_a_frozen_weight_that_changes_comes_out_right(offline, either_size, change, epochs):
    model = backbone_and_head()
    with ts.track(model, **offline) as run:
        for epoch in run.epochs(4):
            step(model)
            if epoch in epochs:
                CHANGES[change](model)
            if run.check(val_loss=abs(epoch - 2)).is_best:
                best = copy_of(model)
            # The stamp misses this change, and an epoch takes longer than the comparison.
            if change == "one value through .data":
                run._lifecycle.loop.checkpoints.flush()
    assert_same(model, best)
    assert_same(ts.load_weights(backbone_and_head(1), run.result), best)


def test_a_teacher_that_moves_at_every_step_is_not_stored_again_and_again(offline, tmp_path):
    model = backbone_and_head()
    with ts.track(model, resume="key", **offline) as run:
        for epoch in run.epochs(8):
            for parameter in model[0].parameters():
                parameter.data.mul_(0.9)
            run.check(val_loss=-epoch)
    assert len(list(tmp_path.rglob("frozen-*"))) <= 1


def test_layers_that_are_frozen_in_the_block_count(offline):
    model = backbone_and_head().requires_grad_(True)
    with ts.track(model, **offline) as run:
        model[0].requires_grad_(False)
        run.check(val_loss=1)
    assert list(load_file(run.result.checkpoint)) == ["1.bias", "1.weight"]


def test_a_resume_puts_the_backbone_back_and_writes_no_second(offline, tmp_path):
    first = backbone_and_head()
    with pytest.raises(KeyError), ts.track(first, resume="key", **offline) as run:
        for epoch in run.epochs(5):
            step(first)
            run.check(val_loss=-epoch)
            if epoch == 2:
                raise KeyError
    second = backbone_and_head(1)
    with ts.track(second, resume="key", **offline) as run:
        for epoch in run.epochs(3):
            step(second)
            run.check(val_loss=-epoch)
    assert_same(second, first.state_dict())
    assert megabytes(tmp_path) < 3


@pytest.mark.parametrize("is_frozen", [False, True])
def test_tied_weights_are_stored_once_a_file(offline, tmp_path, is_frozen):
    def build():
        model = nn.Sequential(nn.Embedding(1000, 500), nn.Linear(500, 1000))
        model[1].weight = model[0].weight.requires_grad_(not is_frozen)
        return model

    with ts.track(model := build(), **offline) as run:
        run.check(val_loss=1)
    assert 2 < megabytes(tmp_path) < 2.1
    assert_same(ts.load_weights(build(), run.result), model.state_dict())


def test_a_checkpoint_that_was_copied_without_its_backbone_says_so(offline, tmp_path):
    with ts.track(backbone_and_head(), **offline) as run:
        run.check(val_loss=1)
    alone = shutil.copy(run.result.checkpoint, tmp_path)
    with pytest.raises(ts.TrackstopError, match="Copy it along"):
        ts.load_weights(backbone_and_head(), alone)


def test_a_deleted_folder_is_written_again(client, name, tmp_path, caplog):
    model = backbone_and_head()
    with ts.track(model, experiment=name, directory=tmp_path / "runs", progress=False) as run:
        for epoch in run.epochs(5):
            step(model)
            if run.check(val_loss=abs(epoch - 1)).is_best:
                best = copy_of(model)
            if epoch == 2:
                assert run.id
                run._lifecycle.loop.checkpoints.flush()
                shutil.rmtree(tmp_path / "runs", ignore_errors=True)
    (stored,) = client.search_runs([client.get_experiment_by_name(name).experiment_id])
    assert (stored.info.status, run.result.synced) == ("FINISHED", True)
    assert len(client.get_metric_history(stored.info.run_id, "val_loss")) == 5
    assert_same(ts.load_weights(backbone_and_head(1), stored.info.run_id), best)
    assert any("written again" in text for text in warnings_in(caplog))
