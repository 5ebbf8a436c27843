"""What can be given as a metric."""

import numpy as np
import pytest
import torch
from support.scripted import curve, small_model
from torchmetrics import Accuracy, F1Score, MeanMetric, MetricCollection

import trackstop as ts


def scores():
    collection = MetricCollection(
        {
            "acc": Accuracy("multiclass", num_classes=3),
            "f1": F1Score("multiclass", num_classes=3, average=None),
        }
    )
    collection.update(torch.tensor([0, 1, 2, 2]), torch.tensor([0, 1, 1, 1]))
    return collection


def test_metric_objects_mappings_and_vectors_become_series(client, name):
    loss = MeanMetric()
    loss.update(torch.tensor([1.0, 2.0]))
    with ts.track(small_model(), experiment=name, progress=False) as run:
        run.log({"train": {"loss": 1, "norms": {3: np.float32(2)}}}, recall=np.array([0.5, 1]))
        run.log(train=scores(), lengths=[7])
        run.check(scores(), val_loss=loss)
        run.summary(test=scores())
    metrics = client.get_run(run.result.run_id).data.metrics
    expected = {"train/loss": 1, "train/norms/3": 2, "recall/0": 0.5, "recall/1": 1, "lengths/0": 7}
    for prefix in ("train/", "", "test/", "at_best/"):
        expected |= {f"{prefix}acc": 0.5, f"{prefix}f1/0": 1, f"{prefix}f1/1": 0.5}
    assert expected.items() <= metrics.items()
    assert curve(client, run.result.run_id, "val_loss") == [(0, 1.5)]
    assert loss.compute() == 1.5  # It has not been reset.


def test_a_nested_metric_can_be_the_monitor_and_be_weighted(offline):
    with ts.track(small_model(), monitor="val/loss", **offline) as run:
        run.check(val={"loss": ts.Weighted(0.25, 8), "f1": ts.Weighted(torch.ones(2), 8)})
    assert run.result.best_metrics == {"val/loss": 0.25, "val/f1/0": 1, "val/f1/1": 1}


@pytest.mark.parametrize(
    ("metrics", "error", "words"),
    [
        ({"val_loss": torch.ones(32)}, ValueError, "one number and not a vector"),
        ({"val_loss": 1, "long": torch.ones(101)}, ValueError, r"shape \(101,\).*log_table"),
        ({"val_loss": 1, "long": [0.0] * 101}, TypeError, "at most 100"),
        ({"val_loss": 1, "a/b": 1, "a": {"b": 2}}, ValueError, "both named 'a/b'"),
        ({"val_loss": 1, "a": {"b": "text"}}, TypeError, "'a/b'.*set_tags"),
    ],
)
def test_what_is_no_metric_is_refused_and_not_counted(offline, metrics, error, words):
    with ts.track(small_model(), **offline) as run:
        with pytest.raises(error, match=words):
            run.check(metrics)
        assert run.epoch == 0
