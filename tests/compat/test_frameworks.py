"""The callbacks under a Lightning or Transformers that has renamed its private names."""

import mlflow
import pytest
import torch
from compat.renaming import nothing_said_yet, rename  # noqa: F401
from integrations import lightning_toys, transformers_toys
from integrations.conftest import _mlflow_as_it_was  # noqa: F401
from integrations.reading import ending, runs_of, values
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.core.mixins import HyperparametersMixin
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.loggers import utilities as logger_utilities
from support.scripted import warnings_in
from transformers import Trainer
from transformers.integrations.integration_utils import MLflowCallback

import trackstop as ts
from trackstop.integrations import lightning, transformers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
CURVE = [1.0, 0.5, 0.6, 0.7, 0.8, 0.9]


def stops_with_the_best(callback, weight, scored):
    result = callback.result
    return (result.reason, result.best_epoch) == ("patience", 1) and torch.equal(weight, scored[1])


@pytest.mark.parametrize("method", ["_run_epoch", "_evaluate", "_finalize_training", None])
def test_a_trainer_that_cannot_be_wrapped_still_stops_with_the_best(
    offline, tmp_path, monkeypatch, caplog, method
):
    if method:
        rename(monkeypatch, method, Trainer)
    else:
        monkeypatch.setattr(transformers, "calling_trainer", lambda: None)
    callback = transformers.TrackstopCallback(stop=ts.EarlyStopping(2), **offline)
    built = transformers_toys.trainer(tmp_path, [0.1, *CURVE], callback, eval_on_start=True)
    built.train()
    assert stops_with_the_best(callback, built.model.linear.weight, built.scored[1:])
    built.evaluate()
    (warning,) = warnings_in(caplog)
    assert (method or "no Trainer") in warning
    assert "an exception does not end the run" in warning


def test_without_the_wrappers_several_data_sets_still_make_one_check(
    offline, tmp_path, monkeypatch
):
    def train(monitor):
        stop = ts.EarlyStopping(1, monitor="eval_b_error", mode="min")
        callback = transformers.TrackstopCallback(monitor=monitor, mode="min", stop=stop, **offline)
        sets = dict.fromkeys("ab", transformers_toys.ROWS)
        arguments = {"eval_dataset": sets, "metric_for_best_model": None}
        transformers_toys.trainer(tmp_path, [0.9, 0.5, 0.8, 0.6], callback, **arguments).train()
        return callback.result

    rename(monkeypatch, "_evaluate", Trainer)
    result = train("a_error")
    assert (result.reason, result.best_value) == ("patience", 0.8)
    with pytest.raises(ValueError, match=r"'eval_misspelt'.*eval_a_error"):
        train("misspelt")


def test_a_logger_that_cannot_be_kept_from_ending_its_run_still_shares_it(
    client, name, tmp_path, monkeypatch, caplog
):
    rename(monkeypatch, "_auto_end_run", MLflowCallback)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", name)
    callback = transformers.TrackstopCallback(stop=ts.EarlyStopping(2))
    built = transformers_toys.trainer(tmp_path, CURVE, callback, report_to="mlflow")
    built.train()
    [run] = runs_of(client, name)
    assert ending(client, run.info.run_id) == ("FINISHED", "patience")
    assert values(client, run.info.run_id, "eval_error") == CURVE[:4]
    assert mlflow.active_run() is None
    (warning,) = warnings_in(caplog)
    assert "_auto_end_run, so the logger ends its run" in warning
    # Its __del__ needs the renamed attribute, and may run after the renaming is undone.
    for each in built.callback_handler.callbacks:
        each._auto_end_run = False


def test_hyperparameters_that_may_be_private_are_not_logged(client, name, monkeypatch, caplog):
    rename(monkeypatch, "_log_hyperparams", HyperparametersMixin, LightningModule, logger_utilities)
    callback = lightning.TrackstopCallback(experiment=name, stop=ts.EarlyStopping(2))
    lightning_toys.fit(module := lightning_toys.Scripted(CURVE, width=3), callback)
    assert stops_with_the_best(callback, module.net.weight, module.scored)
    assert "width" not in client.get_run(callback.result.run_id).data.params
    (warning,) = warnings_in(caplog)
    assert "only if you pass them in params=" in warning


@pytest.mark.parametrize("known", [True, False])
def test_the_loggers_prefix_is_used_if_it_is_known(client, name, monkeypatch, caplog, known):
    if not known:
        rename(monkeypatch, "_prefix", MLFlowLogger)
    logger = MLFlowLogger(name, tracking_uri=client.tracking_uri, prefix="a")
    callback = lightning.TrackstopCallback(stop=ts.EarlyStopping(2))
    lightning_toys.fit(lightning_toys.Scripted(CURVE), callback, logger=logger)
    metrics = client.get_run(logger.run_id).data.metrics
    assert {"val_loss", "a-train_loss" if known else "train_loss"} <= metrics.keys()
    said = ["prefix= is ignored" in warning for warning in warnings_in(caplog)]
    assert said == ([] if known else [True])


@pytest.mark.parametrize("attribute", ["_run_id", "_initialized"])
def test_a_logger_that_cannot_go_back_to_its_run_does_not_stop_a_resume(
    client, name, tmp_path, monkeypatch, caplog, attribute
):
    def attempt(module, **more):
        logger = MLFlowLogger(name, tracking_uri=client.tracking_uri)
        saver = ModelCheckpoint(tmp_path, save_last=True, enable_version_counter=False)
        callback = lightning.TrackstopCallback(stop=ts.EarlyStopping(2))
        lightning_toys.fit(module, saver, callback, logger=logger, **more)
        return callback

    rename(monkeypatch, attribute, MLFlowLogger)
    run_id = attempt(first := lightning_toys.Scripted(CURVE), max_epochs=3).result.run_id
    second = lightning_toys.Scripted(CURVE[3:])
    callback = attempt(second, ckpt_path=tmp_path / "last.ckpt")
    assert stops_with_the_best(callback, second.net.weight, first.scored)
    assert values(client, run_id, "val_loss") == CURVE[:4]
    assert [run.info.status for run in runs_of(client, name)] == ["FINISHED", "FINISHED"]
    (warning,) = warnings_in(caplog)
    assert f"{attribute}, so after a resume the logger has a new run" in warning
