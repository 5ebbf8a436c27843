"""Scripts that ran without a callback run with it."""

import pytest
import torch
from integrations import transformers_toys
from integrations.lightning_toys import Scripted, fit
from integrations.reading import series
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from support.scripted import warnings_in
from torch.utils.data import IterableDataset

import trackstop as ts
from trackstop.integrations import lightning, transformers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
CURVE = [1.0, 0.5, 0.6, 0.7]


@pytest.mark.parametrize("with_logger", [False, True])
def test_the_module_sees_only_its_own_loggers(client, name, tmp_path, with_logger):
    loggers, seen = [CSVLogger(tmp_path)] if with_logger else [], []
    callback = lightning.TrackstopCallback(experiment=name)
    module = Scripted(CURVE, lambda module: seen.append(list(module.loggers)))
    fit(module, callback, logger=loggers or False, max_epochs=1)
    assert seen == [loggers] * 4
    assert [step for step, _ in series(client, callback.result.run_id, "train_loss")] == [1, 3]


@pytest.mark.parametrize("order", [1, -1])
def test_other_callbacks_work_in_either_order(offline, order):
    ours, stopper = lightning.TrackstopCallback(**offline), callbacks.EarlyStopping("val_loss")
    both = [ours, callbacks.LearningRateMonitor(), stopper][::order]
    fitted = fit(Scripted(CURVE), *both, max_epochs=2)
    assert ours.result.best_value == fitted.early_stopping_callback.best_score == 0.5


@pytest.mark.parametrize("order", [1, -1])
def test_the_module_keeps_the_average_of_swa(offline, caplog, order):
    def trained(*more):
        torch.manual_seed(0)
        both = [callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2), *more][::order]
        fit(module := Scripted(CURVE), *both, max_epochs=4)
        return module

    module = trained(lightning.TrackstopCallback(**offline))
    assert torch.equal(module.net.weight, trained().net.weight)
    assert "SWA" in warnings_in(caplog)[0]
    stopped = trained(lightning.TrackstopCallback(stop=ts.EarlyStopping(1), **offline))
    assert torch.equal(stopped.net.weight, stopped.scored[1])


def test_a_module_without_the_default_monitor_is_only_logged(offline, caplog):
    class Unscored(Scripted):
        def score(self):
            pass

    callback = lightning.TrackstopCallback(**offline)
    fit(Unscored([]), callback, max_epochs=2, num_sanity_val_steps=0)
    assert (callback.result.reason, callback.result.best_value) == ("completed", None)
    assert ["val_acc" in warning for warning in warnings_in(caplog)] == [True]


def test_the_batch_size_is_the_one_that_trained(client, name, tmp_path):
    def run_out_of_memory(module, _, inputs):
        if module.training and len(inputs["x"]) > 6:
            raise RuntimeError("CUDA out of memory.")

    callback = transformers.TrackstopCallback(experiment=name)
    sizes = {"per_device_train_batch_size": 7, "auto_find_batch_size": True}
    built = transformers_toys.trainer(tmp_path, CURVE, callback, num_train_epochs=1, **sizes)
    built.model.register_forward_pre_hook(run_out_of_memory, with_kwargs=True)
    built.train()
    assert client.get_run(callback.result.run_id).data.params["per_device_train_batch_size"] == "6"


class Stream(IterableDataset):
    def __iter__(self):
        return iter(transformers_toys.ROWS)


def test_a_resume_on_a_stream_counts_its_epochs_on(offline, tmp_path):
    def epochs(checkpoint=None):
        heard = []
        callback = transformers.TrackstopCallback(listeners=heard.append, **offline)
        built = transformers_toys.trainer(
            tmp_path, [1.0] * 9, callback, max_steps=20, save_strategy="epoch"
        )
        built.train_dataset = Stream()
        built.train(checkpoint and str(tmp_path / checkpoint))
        return [event.epoch for event in heard if isinstance(event, ts.events.Checked)]

    assert epochs() == [0, 1, 2, 3, 4]
    assert epochs("checkpoint-8") == [2, 3, 4]
    assert epochs("checkpoint-16") == [4]
