"""The Transformers callback, under the real Trainer."""

import copy

import mlflow
import optuna
import pytest
import torch
from integrations.reading import ending, runs_of, series, values
from integrations.transformers_toys import ROWS, Net, trainer
from transformers import TrainerCallback

import trackstop as ts
from trackstop.integrations.transformers import TrackstopCallback

CURVE = [1.0, 0.5, 0.6, 0.7, 0.8, 0.9]


def unshipped(tmp_path, **options):
    return TrackstopCallback(offline=True, directory=tmp_path / "runs", progress=False, **options)


def test_stops_and_registers_the_best_and_counts_no_other_evaluation(client, name, tmp_path):
    callback = TrackstopCallback(experiment=name, stop=ts.EarlyStopping(2), register=name)
    built = trainer(tmp_path, [0.1, *CURVE], callback, eval_on_start=True, hub_token="hush")
    built.train()
    built.evaluate()

    result = callback.result
    assert (result.reason, result.best_epoch, result.version) == ("patience", 1, 1)
    assert torch.equal(built.model.linear.weight, built.scored[2])
    assert values(client, result.run_id, "eval_error") == [1.0, 0.5, 0.6, 0.7]
    assert values(client, result.run_id, "patience_counter") == [0, 0, 1, 2]
    assert values(client, result.run_id, "epoch") == [0, 1, 2, 3]
    assert series(client, result.run_id, "evaluate/eval_error") == [(0, 0.1), (16, 0.8)]
    assert [step for step, _ in series(client, result.run_id, "loss")] == [*range(2, 17, 2)]
    params = client.get_run(result.run_id).data.params
    assert params["learning_rate"] == "0.1"
    assert "hush" not in str(params)
    x = torch.rand(5, 3)
    served = mlflow.pyfunc.load_model(result.model_uri).predict({"x": x.numpy()})
    torch.testing.assert_close(torch.tensor(served["logits"]), built.model(x)["logits"])


@pytest.mark.parametrize(
    ("options", "arguments", "best"),
    [
        ({}, {"greater_is_better": True}, 0),
        ({"monitor": "error", "mode": "min"}, {"greater_is_better": True}, 1),
        ({"monitor": "eval_error", "mode": "min"}, {"metric_for_best_model": None}, 1),
    ],
)
def test_the_monitor_decides_the_weights_whatever_the_trainer_loads(
    tmp_path, options, arguments, best
):
    callback = unshipped(tmp_path, **options)
    saving = {"save_strategy": "epoch", "load_best_model_at_end": True, "num_train_epochs": 3}
    built = trainer(tmp_path, CURVE, callback, **saving, **arguments)
    built.train()
    assert callback.result.best_epoch == best
    assert torch.equal(built.model.linear.weight, built.scored[best])


def test_by_default_the_loss_is_monitored_and_each_train_is_a_run(tmp_path):
    arguments = {"metric_for_best_model": None, "greater_is_better": None, "num_train_epochs": 1}
    built = trainer(tmp_path, CURVE, **arguments)
    built.add_callback(callback := unshipped(tmp_path))
    for _ in range(2):
        built.train()
        assert callback.result.best_value == built.state.log_history[-2]["eval_loss"]


def test_several_data_sets_make_one_check(tmp_path):
    stop = ts.EarlyStopping(1, monitor="eval_b_error", mode="min")
    callback = unshipped(tmp_path, monitor="a_error", mode="min", stop=stop)
    sets = {"eval_dataset": {"a": ROWS, "b": ROWS}, "metric_for_best_model": None}
    trainer(tmp_path, [0.9, 0.5, 0.8, 0.6], callback, **sets).train()
    assert (callback.result.reason, callback.result.best_value) == ("patience", 0.8)


def test_decay_multiplies_the_trainers_own_schedule(tmp_path, caplog):
    callback = unshipped(tmp_path, decay=ts.PlateauDecay(0.5, patience=1))
    built = trainer(tmp_path, CURVE, callback, num_train_epochs=4, logging_steps=1)
    built.train()
    rates = [entry["learning_rate"] for entry in built.state.log_history if "loss" in entry]
    linear = [0.1 * (1 - step / 16) for step in range(16)]
    assert rates == pytest.approx([*linear[:12], *(rate / 2 for rate in linear[12:])])
    assert not [record for record in caplog.records if record.name == "trackstop"]


def test_other_callbacks_see_the_rates_with_their_cuts(tmp_path):
    seen = []

    class Reader(TrainerCallback):
        def on_epoch_end(self, args, state, control, lr_scheduler, **_):
            seen.append(copy.copy(lr_scheduler).get_last_lr()[0])

    callback = unshipped(tmp_path, decay=ts.ExponentialDecay(0.5))
    arguments = {"num_train_epochs": 3, "lr_scheduler_type": "constant"}
    trainer(tmp_path, CURVE, callback, Reader(), **arguments).train()
    assert seen == [0.1, 0.05, 0.025]


def test_with_decay_the_trainers_schedule_is_checkpointed_and_given_back(tmp_path):
    def attempt(curve):
        callback = unshipped(tmp_path, decay=ts.ExponentialDecay(0.5))
        arguments = {"num_train_epochs": 3, "logging_steps": 1, "save_strategy": "epoch"}
        return trainer(tmp_path, curve, callback, **arguments)

    with pytest.raises(RuntimeError, match="crash"):
        attempt([1.0, RuntimeError("crash")]).train()
    (second := attempt(CURVE)).train(resume_from_checkpoint=True)
    rates = [entry["learning_rate"] for entry in second.state.log_history if "loss" in entry]
    assert rates == pytest.approx([0.1 * (1 - n / 12) * 0.5 ** (n // 4) for n in range(12)])
    assert type(second.lr_scheduler) is torch.optim.lr_scheduler.LambdaLR
    assert second.lr_scheduler.last_epoch == 12


@pytest.mark.parametrize(
    ("arguments", "epochs"),
    [
        ({"save_strategy": "epoch", "report_to": "mlflow"}, [0, 1, 2, 3, 4]),
        (
            {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
            | {"restore_callback_states_from_checkpoint": True},
            [0, 0, 1, 1, 2],
        ),
    ],
)
def test_a_checkpoint_keeps_the_counter_the_best_and_the_one_run(
    client, name, tmp_path, monkeypatch, arguments, epochs
):
    def attempt(curve, **more):
        callback = TrackstopCallback(stop=ts.EarlyStopping(3), decay=ts.ExponentialDecay(0.5))
        constant = {"lr_scheduler_type": "constant"}
        return callback, trainer(tmp_path, curve, callback, **arguments, **constant, **more)

    client.create_experiment(name)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", name)
    callback, first = attempt([1.0, 0.9, 0.95, RuntimeError("crash")])
    with pytest.raises(RuntimeError, match="crash"):
        first.train()
    run_id = callback.result.run_id
    assert ending(client, run_id) == ("FAILED", "error")

    callback, second = attempt([0.95, 0.96, 0.97, 0.9], eval_on_start=True, num_train_epochs=20)
    second.train(resume_from_checkpoint=True)
    second.evaluate()
    [run] = runs_of(client, name)
    assert callback.result.run_id == run_id == run.info.run_id
    assert ending(client, run_id) == ("FINISHED", "patience")
    assert values(client, run_id, "eval_error") == [1.0, 0.9, 0.95, 0.96, 0.97]
    assert values(client, run_id, "patience_counter") == [0, 0, 1, 2, 3]
    assert values(client, run_id, "epoch") == epochs
    assert values(client, run_id, "lr") == [0.1 * 0.5**epoch for epoch in epochs]
    assert "trackstop.refused" not in run.data.tags
    assert mlflow.active_run() is None
    assert torch.equal(second.model.linear.weight, first.scored[1])


def test_a_stopped_run_goes_on_with_more_patience(tmp_path):
    def attempt(curve, patience):
        callback = unshipped(tmp_path, stop=ts.EarlyStopping(patience))
        return trainer(tmp_path, curve, callback, save_strategy="epoch")

    (first := attempt(CURVE, 1)).train()
    (second := attempt(CURVE[3:], 3)).train(resume_from_checkpoint=True)
    assert (len(first.scored), len(second.scored)) == (3, 2)
    assert torch.equal(second.model.linear.weight, first.scored[1])


def test_a_prune_by_the_trainers_own_search_is_a_prune(tmp_path):
    curve, callback = [1.0, 0.9, 1.0, 0.5], unshipped(tmp_path)
    built = trainer(tmp_path, curve, callback, num_train_epochs=2)
    built.model_init = Net
    built.hyperparameter_search(
        lambda trial: {},
        lambda metrics: metrics["eval_error"],
        n_trials=2,
        backend="optuna",
        pruner=optuna.pruners.ThresholdPruner(lower=0.6),
    )
    assert callback.result.reason == "pruned"


def test_ctrl_c_ends_the_loggers_run_as_killed(client, name, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", name)
    callback = TrackstopCallback(register=name)
    with pytest.raises(KeyboardInterrupt):
        trainer(tmp_path, [1.0, KeyboardInterrupt()], callback, report_to="mlflow").train()
    assert ending(client, callback.result.run_id) == ("KILLED", "interrupted")
    assert (callback.result.best_epoch, callback.result.version) == (0, None)


def test_a_just_in_time_checkpoint_is_an_interruption(tmp_path):
    class Preempted(TrainerCallback):
        def on_evaluate(self, *args, **kwargs):
            manager.is_checkpoint_requested = True  # What SIGTERM leads to, after three seconds.

    callback = unshipped(tmp_path)
    built = trainer(tmp_path, CURVE, callback, Preempted(), enable_jit_checkpoint=True)
    [manager] = [
        c.jit_manager for c in built.callback_handler.callbacks if hasattr(c, "jit_manager")
    ]
    built.train()
    assert callback.result.reason == "interrupted"


def test_rules_without_evaluation_are_refused_before_training(tmp_path):
    built = trainer(tmp_path, [], unshipped(tmp_path, stop=ts.EarlyStopping()), eval_strategy="no")
    with pytest.raises(ValueError, match="eval_strategy='no'"):
        built.train()
    assert built.state.global_step == 0


@pytest.mark.parametrize("logger", ["none", "shared", "elsewhere"])
def test_figures_and_test_metrics_reach_the_run(client, name, tmp_path, monkeypatch, logger):
    class Samples(TrainerCallback):
        def on_epoch_end(self, *_, **__):
            callback.run.log_text("sample", "sample.txt")

    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", f"{name}-2" if logger == "elsewhere" else name)
    callback = TrackstopCallback(experiment=name, progress=False)
    arguments = {"num_train_epochs": 1, "report_to": "none" if logger == "none" else "mlflow"}
    built = trainer(tmp_path, [1.0, 2.0, 3.0], callback, Samples(), **arguments)
    built.train()
    built.evaluate(ROWS, metric_key_prefix="holdout")
    built.predict(ROWS)
    callback.run.set_tags({"tested": True})

    (run,) = runs_of(client, name)
    run_id = run.info.run_id
    assert (run_id, run.info.status, run.data.tags["tested"]) == (
        callback.run.id,
        "FINISHED",
        "True",
    )
    assert values(client, run_id, "eval_error") == [1.0]
    assert series(client, run_id, "holdout_error") == [(4, 2.0)]
    assert series(client, run_id, "test_error") == [(4, 3.0)]
    assert "sample.txt" in [file.path for file in client.list_artifacts(run_id)]
    if logger == "elsewhere":
        assert 1.0 in [each.data.metrics.get("eval_error") for each in runs_of(client, f"{name}-2")]
