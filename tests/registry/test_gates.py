"""What holds a better version back: its signature, other metrics, and reviewers."""

import numpy as np
import pytest
from mlflow.entities import Metric
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema, TensorSpec
from support.registry import model_files

import trackstop as ts
from trackstop.registry.signatures import breaking_change
from trackstop.store import names


def tensor(*shape, name=None, dtype="float32"):
    return TensorSpec(np.dtype(dtype), (-1, *shape), name)


def signature(inputs, outputs=None):
    return ModelSignature(Schema(inputs), Schema(outputs or [tensor(3)]))


AGE, PAY = ColSpec("integer", "age"), ColSpec("float", "pay")


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ([tensor(8)], [tensor(8)], None),
        ([tensor(8)], [tensor(-1)], None),
        ([tensor(8)], [tensor(8, name="x")], None),
        ([tensor(8, name="a"), tensor(2, name="b")], [tensor(8, name="a")], None),
        ([AGE, PAY], [ColSpec("double", "pay"), ColSpec("long", "age")], None),
        ([AGE], [AGE, ColSpec("float", "pay", required=False)], None),
        ([tensor(8)], [tensor(10)], "float32 [-1, 10] instead of float32 [-1, 8]"),
        ([tensor(-1)], [tensor(8)], "instead of"),
        ([tensor(8)], [tensor(8, 1)], "instead of"),
        ([tensor(8)], [tensor(8, dtype="float64")], "float64"),
        ([tensor(8, name="x")], [tensor(8, name="y")], "needs the input 'y'"),
        ([tensor(8, name="x")], [tensor(8)], "needs the unnamed input"),
        ([AGE], [AGE, PAY], "needs the input 'pay'"),
        ([PAY], [ColSpec("string", "pay")], "string instead of float"),
        ([PAY], [tensor(name="pay")], "instead of float"),
    ],
)
def test_a_model_may_take_more_but_not_less(old, new, problem):
    found = breaking_change(signature(old).to_dict(), signature(new).to_dict())
    assert problem in found if problem else found is None


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ([tensor(3, name="y")], [tensor(3, name="y"), tensor(1, name="z")], None),
        ([tensor(3)], [tensor(4)], "output is float32 [-1, 4]"),
        ([tensor(3)], [tensor(3, dtype="int64")], "int64"),
        ([tensor(3)], [tensor(3, name="y")], "lacks the unnamed output"),
        ([AGE, PAY], [AGE], "lacks the output 'pay'"),
    ],
)
def test_a_model_may_add_named_outputs_but_change_none(old, new, problem):
    found = breaking_change(signature([AGE], old).to_dict(), signature([AGE], new).to_dict())
    assert problem in found if problem else found is None


def test_another_input_width_needs_force_and_keeps_out_no_other_version(shelf, tmp_path):
    def add(value, width):
        files = model_files(tmp_path / str(value), signature=signature([tensor(width)]))
        shelf.add(value, source=files)

    add(0.5, 8)
    ts.promote(shelf.name)
    add(0.1, 10)
    for options in ({}, {"version": 2}, {"evaluate": pytest.fail}):
        outcome = ts.promote(shelf.name, **options)
        assert (outcome.verdict, "[-1, 10]" in outcome.reason) == ("held back", True)
    add(0.4, 8)
    assert ts.promote(shelf.name).version == 3
    assert ts.promote(shelf.name, version=2, force=True).verdict == "forced"


def test_bounds_hold_other_metrics_as_they_were_at_the_best_check(shelf):
    shelf.add(0.5, metrics={"at_best/recall@5": 0.95, "recall@5": 0.1, "latency": 10})
    ts.promote(shelf.name)
    shelf.add(0.1, metrics={"at_best/recall@5": 0.10, "recall@5": 0.99, "latency": 10})
    shelf.add(0.2, metrics={"at_best/recall@5": 0.99, "latency": 13})
    shelf.add(0.3, metrics={"at_best/recall@5": float("nan"), "latency": 10})
    bounds = {"may_fall": {"recall@5": 0.01}, "may_rise": {"latency": 2}}
    whys = ["0.1 against the holder's 0.95", "may rise by 2", "no finite"]
    for version, why in enumerate(whys, 2):
        outcome = ts.promote(shelf.name, version=version, **bounds)
        assert (outcome.verdict, why in outcome.reason) == ("held back", True)
    assert "'tpyo'" in ts.promote(shelf.name, may_fall={"tpyo": 1}).reason
    shelf.add(0.4, metrics={"at_best/recall@5": 0.94, "latency": 12})
    outcome = ts.promote(shelf.name, **bounds)
    assert outcome.version == 5
    assert outcome.scores[5] == {"val_loss": 0.4, "recall@5": 0.94, "latency": 12}


def test_a_run_that_was_trained_on_does_not_lend_its_metrics_to_its_old_version(shelf, client):
    run_id = shelf.add(0.5, metrics={"at_best/recall": 0.2})
    model_id = client.create_logged_model(shelf.experiment_id, source_run_id=run_id).model_id
    client.log_batch(run_id, [Metric("recall", 0.9, 0, 0, model_id)])
    client.set_model_version_tag(shelf.name, "1", names.MODEL_ID, model_id)
    client.set_tag(run_id, names.BEST_VALUE, "0.45")
    ts.promote(shelf.name)
    shelf.add(0.4, metrics={"at_best/recall": 0.3})
    assert "holder's 0.9" in ts.promote(shelf.name, may_fall={"recall": 0.01}).reason


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("transition_model_version_stage", ("2", "Archived")),
        ("set_model_version_tag", ("2", "validation_status", "rejected")),
        ("set_model_version_tag", ("2", "Approval_Check", "Rejected")),
        ("set_model_version_tag", ("2", "archived", "True")),
        ("set_registered_model_alias", ("rejected", "2")),
    ],
)
def test_what_a_reviewer_refused_needs_force(shelf, client, method, arguments):
    shelf.add(0.5)
    ts.promote(shelf.name)
    shelf.add(0.1)
    client.set_model_version_tag(shelf.name, "2", "validation_status", "approved")
    assert ts.promote(shelf.name, dry_run=True).promoted
    getattr(client, method)(shelf.name, *arguments)
    for options in ({}, {"version": 2}, {"evaluate": pytest.fail}):
        assert ts.promote(shelf.name, **options).verdict == "held back"
    assert ts.promote(shelf.name, version=2, force=True).promoted


def test_the_end_of_a_logged_curve_does_not_keep_a_bound(shelf, client):
    shelf.add(0.5, metrics={"recall": 0.9})
    ts.promote(shelf.name)
    run_id = shelf.add(0.1, 0.4)
    client.log_metric(run_id, "recall", 0.1, step=0)
    client.log_metric(run_id, "recall", 0.9, step=1)
    outcome = ts.promote(shelf.name, may_fall={"recall": 0.01})
    assert (outcome.verdict, outcome.scores[2]) == ("held back", {"val_loss": 0.1})
    assert "run.check or run.summary" in outcome.reason
