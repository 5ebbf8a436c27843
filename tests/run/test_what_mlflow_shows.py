"""Params, tags and metrics, and which run they go to."""

import argparse
import gc
import os
import weakref

import mlflow
import numpy as np
import pytest
import torch
from support.scripted import assert_same, curve, play, python, small_model, values_of, weights_at

import trackstop as ts


def test_every_check_logs_its_curves(client, name):
    model = small_model()
    groups = [{"params": model[0].parameters()}, {"params": model[3].parameters(), "lr": 1.0}]
    checks = [{"val_loss": v, "accuracy": a} for v, a in [(0.5, 0.7), (0.2, 0.8), (0.3, 0.9)]]
    run = play(
        checks,
        model,
        torch.optim.SGD(groups, lr=0.1),
        experiment=name,
        name="first",
        tags={"team": "vision"},
        params=argparse.Namespace(net={"hidden": 4}, hf_token="abc", tokenizer="bert"),
        stop=ts.EarlyStopping(5),
        decay=ts.ExponentialDecay(0.5),
        register=name,
    )
    expected = {
        "val_loss": [0.5, 0.2, 0.3],
        "accuracy": [0.7, 0.8, 0.9],
        "epoch": [0, 1, 2],
        "patience_counter": [0, 0, 1],
        "lr": [0.1, 0.05, 0.025],
        "lr/1": [1.0, 0.5, 0.25],
        "best_val_loss": [0.5, 0.2, 0.2],
        "best_epoch": [0, 1, 1],
        "at_best/accuracy": [0.7, 0.8, 0.8],
    }
    stored = client.get_run(run.result.run_id)
    curves = {key: curve(client, run.result.run_id, key) for key in stored.data.metrics}
    assert curves == {key: list(enumerate(values)) for key, values in expected.items()}
    params = {"net.hidden": "4", "hf_token": "***", "tokenizer": "bert", "stop.patience": "5"}
    params |= {"decay.rate": "0.5", "optimizer": "SGD", "optimizer.lr": "0.1"}
    assert params.items() <= stored.data.params.items()
    tags = {"team": "vision", "trackstop.monitor": "val_loss", "trackstop.mode": "min"}
    assert tags.items() <= stored.data.tags.items()
    assert {"mlflow.user", "mlflow.source.name", "mlflow.note.content"} <= stored.data.tags.keys()
    assert stored.info.run_name == "first"
    (output,) = stored.outputs.model_outputs
    on_model = {m.key: m.value for m in client.get_logged_model(output.model_id).metrics}
    assert on_model == {key: values[1] for key, values in expected.items()}
    assert run.result.best_metrics == checks[1]
    assert_same(ts.load_weights(small_model(), f"models:/{output.model_id}"), weights_at(1))
    assert_same(ts.load_weights(small_model(), f"models:/{name}/latest"), weights_at(1))


def test_each_logged_key_counts_its_own_steps(client, name):
    with ts.track(small_model(), experiment=name) as run:
        run.log(a=1, b=10)
        run.log({"a": 2})
        run.log(a=3, step=7)
        run.log(a=4, b=20)
        run.summary(test_accuracy=0.9)
    assert curve(client, run.result.run_id, "a") == [(0, 1), (1, 2), (7, 3), (8, 4)]
    assert curve(client, run.result.run_id, "b") == [(0, 10), (1, 20)]
    assert curve(client, run.result.run_id, "test_accuracy") == [(0, 0.9)]


def test_tensors_are_logged_as_they_were_and_hold_no_graph(client, name):
    with ts.track(small_model(), experiment=name) as run:
        leaf = torch.ones((), requires_grad=True)
        loss, total = leaf * 2, torch.tensor([1.0])
        alive = weakref.ref(loss)
        run.log(loss=loss, half=torch.tensor(0.5).bfloat16(), np=np.float32(0.25), total=total)
        run.check(val_loss=loss)
        total += 1
        del loss
        gc.collect()
        assert alive() is None
        for call in (run.log, run.check, run.summary):
            with pytest.raises(ValueError, match=r"'pair' has shape \(2, 2\)"):
                call(val_loss=1.0, pair=torch.ones(2, 2))
            with pytest.raises(TypeError, match="'word'"):
                call(val_loss=1.0, word="0.5")
    metrics = client.get_run(run.result.run_id).data.metrics
    assert {
        "loss": 2,
        "half": 0.5,
        "np": 0.25,
        "total": 1,
        "val_loss": 2,
    }.items() <= metrics.items()


def test_ignored_checks_are_logged_but_never_best(client, name):
    values = [0.1, 0.9, 0.8, 0.7, 0.6, 0.65, 0.66, 0.0]
    run = play(values, experiment=name, ignore_first=3, stop=ts.EarlyStopping(2))
    assert (run.result.best_value, run.result.reason) == (0.6, "patience")
    assert values_of(client, run.result.run_id, "val_loss") == values[:7]


def test_inside_an_active_run_the_first_training_logs_to_it_and_later_ones_nest(client, name):
    experiment = client.create_experiment(name)
    with mlflow.start_run(experiment_id=experiment) as outer:
        mlflow.set_tag("mlflow.note.content", "Mine.")
        environment = dict(os.environ)
        first, second = play([0.5]).result, play([0.4]).result
        assert mlflow.active_run().info.run_id == first.run_id == outer.info.run_id
        assert client.get_run(first.run_id).info.status == "RUNNING"
        assert dict(os.environ) == environment
    with mlflow.start_run(experiment_id=experiment) as other:
        third = play([0.3], nested=True).result
    assert client.get_run(first.run_id).data.tags["mlflow.note.content"] == "Mine."
    for child, parent in [(second, outer), (third, other)]:
        stored = client.get_run(child.run_id)
        assert stored.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert (stored.info.status, stored.info.experiment_id) == ("FINISHED", experiment)


def test_mlflows_variables_are_honoured(client, name, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", name)
    named = client.get_run(play([0.5]).result.run_id)
    assert client.get_experiment(named.info.experiment_id).name == name
    prepared = client.create_run(named.info.experiment_id).info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", prepared)
    assert play([0.5]).result.run_id == prepared
    assert client.get_run(prepared).info.status == "FINISHED"


def test_mlflows_setters_are_honoured_over_http(server, name):
    done = python(
        """
        import sys, mlflow, torch, trackstop as ts
        mlflow.set_tracking_uri(sys.argv[1])
        experiment = mlflow.set_experiment(sys.argv[2])
        model = torch.nn.Linear(2, 1)
        with ts.track(model, register=sys.argv[2]) as run:
            model.eval()(torch.ones(3, 2))
            run.check(val_loss=1)
        assert mlflow.get_run(run.result.run_id).info.experiment_id == experiment.experiment_id
        assert torch.equal(ts.load_weights(torch.nn.Linear(2, 1), run.result).weight, model.weight)
        print(run.result.version)
        """,
        server,
        name,
    )
    assert done.stdout == "1\n"


def test_the_trainer_never_imports_mlflow_and_the_package_imports_nothing_heavy(client, name):
    done = python(
        """
        import sys, trackstop as ts
        ts.replay([1.0, 2.0], ts.EarlyStopping(1))
        import trackstop.cli
        assert not {"torch", "mlflow", "numpy"} & sys.modules.keys()
        import torch
        model = torch.nn.Linear(2, 1)
        name = sys.argv[1]
        with ts.track(model, experiment=name, register=name, stop=ts.EarlyStopping(3)) as run:
            model.eval()(torch.ones(3, 2))
            run.check(val_loss=0.25)
        assert "mlflow" not in sys.modules
        """,
        name,
    )
    assert done.stdout == ""
    assert done.stderr.startswith("epoch 0  val_loss 0.25  best 0.25 (epoch 0)  patience 0/3\n")
    for expected in ("ran to its end", f"models:/{name}/1", "trackstop ui"):
        assert expected in done.stderr


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("0" * 32, "Check the name"),
        ("models:/absent@champion", "Check the name"),
        ("a/b.pt", "no file"),
    ],
)
def test_loading_what_is_not_there_says_so(client, source, message):
    with pytest.raises(ts.TrackstopError, match=message):
        ts.load_weights(small_model(), source)


def test_loading_into_another_model_names_the_difference(offline):
    result = play([0.5], **offline).result
    with pytest.raises(ts.TrackstopError, match=r"only in the model: .'bias', 'weight'"):
        ts.load_weights(torch.nn.Linear(3, 4), result)
