"""Runs that each released format has stored still open, whole.

To add a sample: run this file with a folder as its argument, and tests/ on PYTHONPATH.
"""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import mlflow
import pytest
import torch
from support.scripted import assert_same, play, small_model, values_of, weights_at
from support.training import train

import trackstop as ts
from trackstop.journal.folder import RunFolder
from trackstop.journal.records import FORMAT

SAMPLES = sorted((Path(__file__).parents[1] / "samples").glob("format-*"))
CONTINUED = Path(__file__).parents[1] / "samples" / "continued-from-format-1"
UNFINISHED = {"experiment": "sample-unfinished", "resume": "key"}


def store_sample(folder):
    def fail(*here):
        if here == (3, "middle"):
            raise InterruptedError

    def log(run, epoch):
        run.log(train_loss=epoch, odd=float("nan"))
        run.summary(test_loss=0.25)

    options = {"offline": True, "directory": folder}
    play([0.9, 0.5, 0.7], experiment="sample", register="sample", after=log, **options)
    with suppress(InterruptedError):
        train(fail, **UNFINISHED, **options)


@pytest.fixture(params=SAMPLES, ids=lambda sample: sample.name)
def sample(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "runs")


def test_every_format_has_a_sample():
    assert [sample.name for sample in SAMPLES] == [f"format-{n + 1}" for n in range(FORMAT)]


def test_a_finished_run_is_delivered_and_served(client, sample):
    (run,) = [run for run in ts.sync(sample) if run.experiment == "sample"]
    assert values_of(client, run.run_id, "val_loss") == [0.9, 0.5, 0.7]
    assert values_of(client, run.run_id, "train_loss") == [0, 1, 2]
    assert client.get_run(run.run_id).data.metrics["test_loss"] == 0.25
    uri, x = f"models:/sample/{run.version}", torch.ones(5, 3)
    model = ts.load_weights(small_model(), uri).eval()
    assert_same(model, weights_at(1))
    served = mlflow.pyfunc.load_model(uri).predict(x.numpy())
    assert served == pytest.approx(model(x).detach().numpy(), abs=1e-4)


def test_an_unfinished_run_resumes(sample):
    unbroken = train(offline=True, directory=sample / "unbroken")
    resumed = train(offline=True, directory=sample, **UNFINISHED)
    assert resumed.trained == [3, 4, 5, 6, 7]
    assert resumed.result.best_epoch == unbroken.result.best_epoch
    # Another processor rounds differently, which Adam magnifies in weights that have no effect.
    assert resumed.result.best_value == pytest.approx(unbroken.result.best_value, rel=0.05)


def test_an_unfinished_run_is_delivered_as_it_is_and_again_when_it_has_finished(client, sample):
    (run,) = [run for run in ts.sync(sample) if run.experiment == UNFINISHED["experiment"]]
    assert client.get_run(run.run_id).data.tags["trackstop.best_epoch"] == "2"
    ts.load_weights(small_model(), run.run_id)
    resumed = train(directory=sample, **UNFINISHED)
    assert (resumed.result.run_id, resumed.result.synced) == (run.run_id, True)
    assert len(values_of(client, run.run_id, "train_loss")) == 32
    assert_same(ts.load_weights(small_model(), run.run_id), resumed.model.state_dict())


def test_a_receipt_of_format_1_still_describes_its_run():
    folder = RunFolder(CONTINUED)
    history = folder.delivered_history()
    assert (history.start.resume_key, history.end.best.value) == ("key", 0.5)
    assert folder.address().run_id == json.loads(folder.receipt.read_text())["run_id"]
    assert not folder.is_pending()


@pytest.mark.parametrize("loop", ["plain", "epochs", "framework"])
def test_a_state_dict_of_format_1_goes_on_at_its_epoch_and_rate(offline, loop):
    model, heard = small_model(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.8)
    options = {"decay": ts.ExponentialDecay(0.5), "stop": ts.EarlyStopping(9)}
    run = ts.track(model, optimizer, listeners=heard.append, **options, **offline)
    run.load_state_dict(json.loads((CONTINUED / "state_dicts.json").read_text())[loop])
    with run:
        for epoch in run.epochs(4) if loop == "epochs" else range(2, 4):
            if loop == "framework":
                run._follow_epoch(epoch, 5)
            run.check(val_loss=0.1)
    checks = [event for event in heard if isinstance(event, ts.events.Checked)]
    assert [(check.epoch, *check.rates) for check in checks] == [(2, 0.2), (3, 0.1)]


def test_a_later_format_is_refused_and_left_alone(sample):
    (journal,) = sample.glob("key-*/journal.jsonl")
    journal.write_text(text := journal.read_text().replace('"format":', '"format":99', 1))
    with pytest.raises(ts.TrackstopError, match="upgrade"):
        train(offline=True, directory=sample, **UNFINISHED)
    assert journal.read_text() == text


if __name__ == "__main__":
    destination, sys.argv = sys.argv[1], ["train.py"]
    store_sample(destination)
