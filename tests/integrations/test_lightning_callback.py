"""The Lightning callback, under the real Trainer."""

import pickle
import signal

import mlflow
import optuna
import pytest
import torch
from integrations.lightning_toys import Doubling, Scripted, fit, loader, trainer
from integrations.reading import ending, runs_of, series, values
from lightning.pytorch.callbacks import Callback, ModelCheckpoint, WeightAveraging
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.tuner import Tuner

import trackstop as ts
from trackstop.integrations.lightning import TrackstopCallback
from trackstop.integrations.optuna import OptunaListener

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
CURVE = [1.0, 0.5, 0.6, 0.7, 0.8, 0.9]


def unshipped(tmp_path, **options):
    """A callback that only journals, and the checks that it hears of."""
    heard = []

    def listen(event):
        if isinstance(event, ts.events.Checked):
            heard.append(event)

    quiet = {"offline": True, "directory": tmp_path, "progress": False, "listeners": listen}
    return TrackstopCallback(**quiet, **options), heard


def crash_at(step, error):
    def hook(module):
        if module.global_step == step:
            raise error

    return hook


def logger_for(client, name, **options):
    return MLFlowLogger(name, tracking_uri=client.tracking_uri, **options)


@pytest.mark.parametrize(("kind", "factor"), [(Scripted, 1), (Doubling, 2)])
def test_stops_and_registers_the_best_although_steps_call_a_child(client, name, kind, factor):
    module = kind(CURVE, width=3)
    callback = TrackstopCallback(
        experiment=name, stop=ts.EarlyStopping(2), decay=ts.ExponentialDecay(0.5), register=name
    )
    fitted = fit(module, callback)
    fitted.validate(module, loader(), verbose=False)

    result = callback.result
    assert (result.reason, result.best_epoch, result.version) == ("patience", 1, 1)
    assert torch.equal(module.net.weight, module.scored[1])
    assert values(client, result.run_id, "val_loss") == [1.0, 0.5, 0.6, 0.7]
    assert values(client, result.run_id, "patience_counter") == [0, 0, 1, 2]
    assert values(client, result.run_id, "epoch") == [0, 1, 2, 3]
    assert values(client, result.run_id, "lr") == [0.1, 0.05, 0.025, 0.0125]
    assert [step for step, _ in series(client, result.run_id, "train_loss")] == [*range(1, 16, 2)]
    assert result.best_metrics == {"val_loss": 0.5, "val_acc": 0.5}
    assert client.get_run(result.run_id).data.params["width"] == "3"
    assert fitted.loggers == []
    x = torch.rand(5, 3)
    served = mlflow.pyfunc.load_model(result.model_uri).predict(x.numpy())
    torch.testing.assert_close(torch.tensor(served), factor * module.net(x))


@pytest.mark.parametrize(
    ("options", "epochs"),
    [
        ({"val_check_interval": 0.5}, [0, 0, 1, 1]),
        ({"check_val_every_n_epoch": 2}, [1, 3, 5, 7]),
        ({"min_epochs": 6}, [0, 1, 2, 3, 4, 5]),
        ({"max_epochs": -1}, [0, 1, 2, 3]),
    ],
)
def test_patience_counts_checks_and_decay_counts_epochs(tmp_path, options, epochs):
    callback, checks = unshipped(tmp_path, stop=ts.EarlyStopping(2), decay=ts.ExponentialDecay(0.5))
    fit(Scripted(CURVE), callback, **options)
    assert [check.epoch for check in checks] == epochs
    assert [check.rates for check in checks] == [(0.1 * 0.5**epoch,) for epoch in epochs]
    assert callback.result.reason == "patience"


@pytest.mark.parametrize("limit_val_batches", [0, 1])
def test_a_monitor_logged_at_the_epochs_end_is_never_an_epoch_late(tmp_path, limit_val_batches):
    class Late(Scripted):
        on_train_epoch_end = Scripted.score

        def on_validation_epoch_end(self):
            pass

    callback, checks = unshipped(tmp_path, stop=ts.EarlyStopping(2))
    fit(module := Late(CURVE), callback, limit_val_batches=limit_val_batches)
    assert [check.value for check in checks] == pytest.approx(CURVE[:4])
    assert torch.equal(module.net.weight, module.scored[1])


def test_the_averaged_weights_that_were_scored_are_the_ones_kept(tmp_path):
    class Averaged(Scripted):
        def validation_step(self, batch, index):
            if index == 0 and not self.trainer.sanity_checking:
                self.score()

        def on_validation_epoch_end(self):
            pass

    callback, _ = unshipped(tmp_path, stop=ts.EarlyStopping(2))
    fit(module := Averaged(CURVE), callback, WeightAveraging())
    assert torch.equal(module.net.weight, module.scored[1])


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("hooks", ["validation", "validation_epoch"])
def test_weights_that_any_callback_swaps_in_are_kept_whatever_its_place(tmp_path, hooks, place):
    def scale(factor):
        return lambda self, trainer, module: module.net.weight.data.mul_(factor)

    members = {f"on_{hooks}_start": scale(0.5), f"on_{hooks}_end": scale(2)}
    scored = []

    class Recording(Scripted):
        def validation_step(self, batch, index):
            scored.append(self.net.weight.detach().clone())

    callbacks = [unshipped(tmp_path)[0]]
    callbacks.insert(place, type("Average", (Callback,), members)())
    fit(module := Recording(CURVE), *callbacks, max_epochs=3, limit_val_batches=1)
    assert torch.equal(module.net.weight, scored[-2])


def test_a_misspelt_monitor_raises_in_the_first_epoch_and_lists_the_keys(tmp_path):
    callback, _ = unshipped(tmp_path, monitor="valid_loss")
    with pytest.raises(ValueError, match=r"'valid_loss'.*val_loss"):
        fit(module := Scripted(CURVE), callback)
    assert (len(module.scored), callback.result.reason) == (1, "error")


def test_each_fit_is_a_new_run_and_the_callback_still_pickles(tmp_path):
    callback = TrackstopCallback(stop=ts.EarlyStopping(2), offline=True, directory=tmp_path)
    fit(Scripted([0.1, 0.2, 0.3]), callback)
    callback = pickle.loads(pickle.dumps(callback))
    fit(Scripted([0.9, 0.8, 0.7]), callback, max_epochs=3)
    assert (callback.result.reason, callback.result.best_epoch) == ("completed", 2)


def test_neither_a_dev_run_nor_a_tuner_is_a_run(tmp_path):
    callback, checks = unshipped(tmp_path / "runs")
    fit(Scripted(CURVE), callback, fast_dev_run=True)
    module, tuned = Scripted(CURVE * 9, lr=0.1), trainer(callback, max_epochs=2)
    Tuner(tuned).lr_find(module, loader(), loader(), num_training=3, update_attr=False)
    assert not (tmp_path / "runs").exists()
    tuned.fit(module, loader(), loader())
    assert [check.epoch for check in checks] == [0, 1]


@pytest.mark.parametrize(("with_logger", "interval"), [(False, 0.5), (True, 1.0)])
def test_a_checkpoint_keeps_the_counter_the_best_and_the_one_run(
    client, name, tmp_path, with_logger, interval
):
    def attempt(module, **more):
        place = {} if with_logger else {"experiment": name}
        callback = TrackstopCallback(
            stop=ts.EarlyStopping(3), decay=ts.ExponentialDecay(0.5), **place
        )
        logger = with_logger and logger_for(client, name)
        saver = ModelCheckpoint(tmp_path, save_last=True, enable_version_counter=False)
        fit(module, saver, callback, logger=logger, val_check_interval=interval, **more)
        return callback.result

    hook = crash_at(int(12 * interval) + 1, RuntimeError("crash"))
    with pytest.raises(RuntimeError, match="crash"):
        attempt(first := Scripted([1.0, 0.9, 0.95], hook, max_epochs=10))
    [run] = runs_of(client, name)
    assert ending(client, run.info.run_id) == ("FAILED", "error")

    second = Scripted([0.96, 0.97, 0.1], max_epochs=20)
    result = attempt(second, ckpt_path=tmp_path / "last.ckpt")
    assert [run.info.run_id for run in runs_of(client, name)] == [result.run_id]
    assert ending(client, run.info.run_id) == ("FINISHED", "patience")
    assert values(client, result.run_id, "val_loss") == [1.0, 0.9, 0.95, 0.96, 0.97]
    assert values(client, result.run_id, "patience_counter") == [0, 0, 1, 2, 3]
    epochs = [int(check * interval) for check in range(5)]
    assert values(client, result.run_id, "epoch") == epochs
    assert values(client, result.run_id, "lr") == [0.1 * 0.5**epoch for epoch in epochs]
    assert torch.equal(second.net.weight, first.scored[1])


def test_a_checkpoint_with_no_epochs_left_gives_the_best_and_a_changed_one_needs_a_new_run(
    tmp_path,
):
    saver = ModelCheckpoint(tmp_path, save_last=True)
    fit(first := Scripted(CURVE, width=3), unshipped(tmp_path)[0], saver, max_epochs=3)
    again = {"ckpt_path": saver.last_model_path, "max_epochs": 3}
    fit(second := Scripted([], width=3), callback := unshipped(tmp_path)[0], **again)
    assert callback.result.best_epoch == 1
    assert torch.equal(second.net.weight, first.scored[1])

    again["max_epochs"] = 4
    with pytest.raises(ts.TrackstopError, match=r"(?s)width: 3 -> 4.*resume=False"):
        fit(Scripted([2.0], width=4), callback, **again)
    fit(Scripted([2.0], width=4), callback := unshipped(tmp_path, resume=False)[0], **again)
    assert (callback.result.best_epoch, callback.result.best_value) == (3, 2.0)


def test_beside_an_mlflow_logger_each_key_has_one_writer(client, name, caplog):
    class Tested(Scripted):
        def test_step(self, batch):
            self.log("test_loss", 0.25)

    module = Tested(CURVE, optimizer="sgd", api_key="secret", notes="n" * 300, net={"width": 3})
    callback = TrackstopCallback(stop=ts.EarlyStopping(2))
    shared = trainer(callback, logger=logger_for(client, name))
    shared.validate(module, loader(), verbose=False)
    shared.fit(module, loader(), loader())
    shared.test(module, loader(), verbose=False)

    [run] = runs_of(client, name)
    run_id, params = run.info.run_id, run.data.params
    assert (run_id, run.info.status) == (callback.result.run_id, "FINISHED")
    assert values(client, run_id, "val_loss") == [1.0, 0.5, 0.6, 0.7]
    assert values(client, run_id, "epoch") == [0, 1, 2, 3]
    assert len(series(client, run_id, "train_loss")) == 8
    assert {"test_loss", "validate/val_loss"} <= run.data.metrics.keys()
    assert (params["optimizer"], params["api_key"], len(params["notes"])) == ("sgd", "***", 300)
    assert not [record for record in caplog.records if record.name == "trackstop"]


def test_files_and_later_tests_reach_the_run(client, name):
    class Tested(Scripted):
        def test_step(self, batch):
            self.log("test_loss", 3.0)

        def on_train_epoch_end(self):
            mlflow.log_text("sample", "sample.txt")

    callback = TrackstopCallback(experiment=name, progress=False)
    module, built = Tested([1.0, 2.0, 2.0]), trainer(callback, max_epochs=1)
    built.fit(module, loader(), loader())
    built.test(module, loader(), verbose=False)
    built.validate(module, loader(), verbose=False)
    (run,) = runs_of(client, name)
    assert (run.info.run_id, run.info.status) == (callback.run.id, "FINISHED")
    assert (run.data.metrics["test_loss"], "validate/val_loss" in run.data.metrics) == (3, True)
    assert "validate/test_loss" not in run.data.metrics
    assert values(client, run.info.run_id, "val_loss") == [1.0]
    assert "sample.txt" in [file.path for file in client.list_artifacts(run.info.run_id)]


def test_sigterm_is_left_to_lightning_and_the_loggers_run_ends_as_killed(client, name):
    def hook(module):
        if module.global_step == 5:
            signal.raise_signal(signal.SIGTERM)

    before, callback = signal.getsignal(signal.SIGTERM), TrackstopCallback(register=name)
    with pytest.raises(SystemExit):
        fit(module := Scripted(CURVE, hook), callback, logger=logger_for(client, name))
    assert module.global_step == 6  # The step was finished.
    assert ending(client, callback.result.run_id) == ("KILLED", "interrupted")
    assert (callback.result.best_epoch, callback.result.version) == (0, None)
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_pruned_trial_does_not_fail_the_loggers_run(client, name):
    trial = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0.9)).ask()
    callback = TrackstopCallback(listeners=OptunaListener(trial))
    with pytest.raises(optuna.TrialPruned):
        fit(Scripted(CURVE), callback, logger=logger_for(client, name))
    assert ending(client, callback.result.run_id) == ("FINISHED", "pruned")


def test_a_module_with_nothing_to_serve_is_refused_before_training(tmp_path):
    module = Scripted(CURVE)
    module.other = torch.nn.Linear(1, 1)
    with pytest.raises(ts.TrackstopError, match="Define forward"):
        fit(module, unshipped(tmp_path, register="never")[0])
    assert module.global_step == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "f1"}, "needs a direction"),
        ({"stop": 3}, "EarlyStopping"),
        ({"register": "a/b"}, "model name"),
        ({"patience": 3}, "'patience' is not valid"),
        ({"resume": "key"}, "no key is needed"),
    ],
)
def test_wrong_options_raise_when_the_callback_is_built(options, message):
    with pytest.raises(ValueError, match=message):
        TrackstopCallback(**options)
