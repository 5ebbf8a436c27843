"""Stored best weights become a version of their own run, which is otherwise left as it was."""

import shutil
from pathlib import Path

import mlflow
import numpy as np
import pytest
import torch
from support.quirks import Quirky, X, train

import trackstop as ts
from trackstop.checkpoints.sources import load_best
from trackstop.store import names

GAIN = [1.0]


class ReadsGlobal(Quirky):
    def forward(self, x):
        return super().forward(x) * GAIN[0]


def trained(model, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    with ts.track(model, optimizer, **{"progress": False, **options}) as run:
        seen = train(run, model, optimizer, best=1, quirks=["number"])
    return run.result, seen


def assert_serves(result, seen):
    served = mlflow.pyfunc.load_model(result.model_uri).predict(X.numpy())
    np.testing.assert_allclose(served, seen, atol=1e-5)


def test_a_run_without_register_gains_a_version_that_can_be_promoted(client, name):
    first, seen = trained(Quirky(), experiment=name, dataset="fold 1", params={"width": 3})
    before = client.get_run(first.run_id)
    history = client.get_metric_history(first.run_id, "val_loss")

    result = ts.register_model(Quirky(), first.run_id, name)

    assert (result.run_id, result.version, result.best_epoch) == (first.run_id, 1, 1)
    assert (result.reason, result.message) == (first.reason, first.message)
    assert_serves(result, seen)
    after = client.get_run(first.run_id)
    assert (after.info.status, after.info.end_time) == (before.info.status, before.info.end_time)
    assert (after.data.metrics, after.data.params) == (before.data.metrics, before.data.params)
    changed = [key for key, tag in before.data.tags.items() if after.data.tags[key] != tag]
    assert changed == ["mlflow.note.content"]
    assert len(client.get_metric_history(first.run_id, "val_loss")) == len(history)
    assert ts.load_weights(Quirky(), first).temperature == 0.6
    tags = client.get_model_version(name, "1").tags
    assert (tags[names.BEST_VALUE], tags[names.DATASET]) == ("0.0", "fold 1")
    assert tags[names.FINGERPRINT] == before.data.tags[names.FINGERPRINT]
    ts.promote(name)
    assert str(client.get_model_version_by_alias(name, "champion").version) == "1"


def test_a_refused_model_is_held_to_its_witness_and_registers_once_mended(client, name):
    model = ReadsGlobal()
    options = {"experiment": name, "register": name, "resume": name, "progress": False}
    with (
        pytest.raises(ts.TrackstopError, match="differs by up to"),
        ts.track(model, **options) as run,
    ):
        seen = train(run, model, torch.optim.SGD(model.parameters(), 0.02), best=1)
        GAIN[0] = 2.0
    with pytest.raises(ts.TrackstopError, match="differs by up to"):
        ts.register_model(model, run.result, name)
    with pytest.raises(ts.TrackstopError, match="differs by up to"), ts.track(model, **options):
        pass  # A retried job must not succeed without a model.
    GAIN[0] = 1.0
    assert_serves(result := ts.register_model(model, run.result, name), seen)
    assert names.NOT_REGISTERED not in client.get_run(result.run_id).data.tags
    with ts.track(model, **options) as rerun:
        pass
    assert (rerun.result.model_uri, rerun.result.note) == (result.model_uri, None)


def test_an_offline_run_is_delivered_first_and_a_copied_file_gets_a_run(
    client, name, offline, tmp_path
):
    first, seen = trained(Quirky(), experiment=name, **offline)
    copied = shutil.copy(first.checkpoint, tmp_path / "weights.safetensors")
    result = ts.register_model(Quirky(), first, ts.Register(name, example=X))
    assert len(client.get_metric_history(result.run_id, "val_loss")) == 4
    second = ts.register_model(Quirky(), copied, name)
    assert (second.version, second.best_value) == (2, 0) and second.run_id != result.run_id
    assert_serves(second, seen)


def test_attributes_load_as_validated_and_those_that_were_not_stored_are_named(offline):
    with ts.track(model := Quirky().eval(), **offline) as run:
        model.bank, model.temperature = np.zeros(2**17), 2.0
        model(X)
        model.temperature = 0.5
        run.check(val_loss=1)
    fresh = Quirky()
    fresh.bank = np.ones(2**17)
    assert load_best(fresh, [Path(run.result.checkpoint)], as_validated=True) == ["bank"]
    assert fresh.temperature == 2.0
