"""What a team does with a store, from the first run to a rollback."""

import numpy as np
import pytest
import torch

import trackstop as ts

X = torch.ones(3, 2)


def train_to(value, experiment, model_name, *, crash=False, **options):
    """Register a model whose every output is `value`, which is its score too."""
    model = torch.nn.Linear(2, 1).eval().requires_grad_(False)
    model.weight.zero_()
    options = {"experiment": experiment, "register": model_name, "progress": False, **options}
    with ts.track(model, dataset="same", **options) as run:
        for epoch in run.epochs(3):
            model.bias.fill_(value + abs(epoch - 1))
            run.log_table({"epoch": [epoch]}, "rows.json")
            run.check(val_loss=model(X).mean(), recall=0.5)
            if crash and epoch == 2:
                raise KeyError
    return run.result


def assert_whole_life(uri, experiment, model_name, tmp_path, **options):
    """Runs finish and resume elsewhere, and their models register, promote, roll back and load."""
    store = {"tracking_uri": uri}
    options = {"directory": tmp_path / "first", **store, **options}
    assert train_to(3, experiment, model_name, **options).version == 1
    assert ts.promote(model_name, **store).version == 1
    options |= {"resume": "key", "upload_every": 300}
    with pytest.raises(KeyError):
        train_to(2, experiment, model_name, crash=True, **options)
    result = train_to(2, experiment, model_name, **options | {"directory": tmp_path / "second"})
    assert (result.synced, result.version, result.best_value) == (True, 2, 2)
    assert list(ts.compare(experiment, **store)["best_value"]) == [2, 3]

    def errors(model):
        return model.predict(np.ones((40, 2), np.float32))[:, 0] + np.linspace(0, 1, 40)

    outcome = ts.promote(model_name, evaluate=errors, may_fall={}, **store)
    assert (outcome.version, outcome.scores[2]["val_loss"]) == (2, pytest.approx(2.5))
    for source in (result, f"models:/{model_name}@champion", f"models:/{model_name}/latest"):
        assert ts.load_weights(torch.nn.Linear(2, 1), source, **store).bias.item() == 2
    assert ts.rollback(model_name, reason="why not", **store).version == 1
    assert list(ts.history(model_name, **store)["what"]) == ["promote", "promote", "rollback"]
    return result
