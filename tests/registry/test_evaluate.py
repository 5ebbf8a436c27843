"""`promote(evaluate=...)`, on pyfunc models that predict their own scores."""

import os
import shutil
import sys
from types import ModuleType

import mlflow
import numpy as np
import pytest
import torch
from support.registry import Shelf, model_files

import trackstop as ts
from trackstop.registry import claims
from trackstop.registry.history import history
from trackstop.store.connection import connect
from trackstop.store.uris import sqlite_uri

DIFFICULTY = np.random.default_rng(0).normal(5, 2, 200)


def losses(gain, seed):
    """Losses whose mean is exactly `gain` below the holder's, and noisy by 0.1."""
    noise = np.random.default_rng(seed).normal(0, 0.1, DIFFICULTY.size)
    return DIFFICULTY - gain + noise - noise.mean()


def predicted(model):
    return model.predict(np.zeros(1))


@pytest.fixture
def add(shelf, tmp_path_factory):
    def add(scores, stored=0.5, **options):
        shelf.add(stored, source=model_files(tmp_path_factory.mktemp("m"), scores), **options)

    return add


@pytest.fixture
def holder(shelf, add):
    add(DIFFICULTY, dataset="monday")
    ts.promote(shelf.name)


def test_the_same_data_decides_whatever_the_stored_scores_say(shelf, add, holder):
    add(losses(-0.5, 1), stored=0.01, dataset="truncated")
    add(losses(0.1, 2), stored=0.9, dataset="wednesday")
    outcome = ts.promote(shelf.name, evaluate=predicted)
    assert (outcome.verdict, outcome.version, outcome.previous) == ("promoted", 3, 1)
    means = {
        number: each["val_loss"] - DIFFICULTY.mean() for number, each in outcome.scores.items()
    }
    assert means == pytest.approx({1: 0, 2: 0.5, 3: -0.1})
    low, high = outcome.interval
    assert 0.07 < low < 0.1 < high < 0.13
    assert "95% interval" in outcome.reason
    assert "allowing for 2 challengers" in outcome.reason
    move = history(shelf.name).iloc[-1]
    assert (move["gain_low"], move["gain_high"], move["why"]) == (low, high, outcome.reason)
    assert move["scores"] == {number: outcome.scores[number] for number in (1, 3)}


def test_the_gain_must_exceed_min_gain_with_the_confidence(shelf, add, holder):
    add(losses(0.011, 1))

    def verdict(**options):
        return ts.promote(shelf.name, evaluate=predicted, dry_run=True, **options).verdict

    assert verdict() == "no better"
    assert verdict(confidence=0.6) == "promoted"
    assert verdict(confidence=0.6, min_gain=0.01) == "no better"


def test_the_challengers_are_the_best_of_the_ten_newest_groups(shelf, add):
    add([1], dataset="older than the holder")
    add([2], dataset="holder")
    ts.promote(shelf.name, version=2)
    for number in range(3, 13):
        add([number], fingerprint=f"night {number}")
    add([13], stored=0.3, dataset="sweep")
    add([14], stored=0.4, dataset="sweep")
    add([15], stored=0.1, dataset="sweep", status="FAILED")
    seen = []

    def evaluate(model):
        seen.append(predicted(model)[0])
        return seen[-1]

    ts.promote(shelf.name, evaluate=evaluate)
    assert sorted(seen) == [2, *range(4, 14)]
    seen.clear()
    assert ts.promote(shelf.name, evaluate=evaluate, version=1).promoted
    assert seen == [2, 1]


def test_a_refusal_names_the_newest_version_if_it_was_not_tried(shelf, add, holder):
    add(losses(-0.5, 1), stored=0.01)
    assert "not evaluated" not in ts.promote(shelf.name, evaluate=predicted).reason
    add(losses(0.5, 2), stored=0.4)
    outcome = ts.promote(shelf.name, evaluate=predicted)
    assert (outcome.verdict, outcome.challenger) == ("no better", 2)
    assert "Version 3 was not evaluated, as version 2 stands for its group" in outcome.reason


def test_scoring_is_outside_the_turn_and_repeated_only_for_a_new_holder(shelf, client, add, holder):
    add(losses(0.2, 1), dataset="tuesday")
    seen = []

    def evaluate(model):
        tags = client.get_registered_model(shelf.name).tags
        assert not [key for key in tags if key.startswith(claims.PREFIX)]
        seen.append(round(DIFFICULTY.mean() - predicted(model).mean(), 2))
        if len(seen) == 2:
            add(losses(0.4, 2))
            ts.promote(shelf.name, version=3, force=True)
        return predicted(model)

    outcome = ts.promote(shelf.name, evaluate=evaluate, version=2)
    assert seen == [0, 0.2, 0.4]
    assert (outcome.verdict, shelf.holder()) == ("no better", 3)


@pytest.mark.parametrize("how", ["tag", "alias"])
def test_a_rejection_during_the_evaluation_is_obeyed(shelf, client, add, holder, how):
    add(losses(0.2, 1))

    def evaluate(model):
        if how == "tag":
            client.set_model_version_tag(shelf.name, "2", "validation_status", "rejected")
        else:
            client.set_registered_model_alias(shelf.name, "rejected", "2")
        return predicted(model)

    assert (ts.promote(shelf.name, evaluate=evaluate).verdict, shelf.holder()) == ("held back", 1)


def test_each_version_runs_its_own_code_though_todays_is_imported(shelf, tmp_path, monkeypatch):
    for number, scores in enumerate((DIFFICULTY, losses(0.2, 1))):
        shelf.add(0.5, source=model_files(tmp_path / str(number), scores))
        with open(tmp_path / str(number) / "code" / "shelf_model.py", "a") as code:
            code.write("\nscores = Model().predict(None)")
            code.write("\nModel.predict = lambda *_, **__: __import__('shelf_model').scores")
    ts.promote(shelf.name, version=1)
    todays = ModuleType("shelf_model")
    todays._load_pyfunc = pytest.fail
    monkeypatch.setitem(sys.modules, "shelf_model", todays)

    def evaluate(model):
        assert sys.modules["shelf_model"] is todays
        return predicted(model)

    scores = ts.promote(shelf.name, evaluate=evaluate).scores
    assert scores[1]["val_loss"] - scores[2]["val_loss"] == pytest.approx(0.2)
    assert sys.modules["shelf_model"] is todays


def test_plain_numbers_get_no_test_and_the_reason_says_so(shelf, add, holder):
    add(losses(0.001, 1))
    outcome = ts.promote(shelf.name, evaluate=lambda model: {"val_loss": predicted(model).mean()})
    assert (outcome.promoted, outcome.interval) == (True, None)
    assert "No test was made" in outcome.reason


def test_a_monitor_to_maximize_and_scores_of_any_type(shelf, add):
    for right in (150, 190):
        add(np.arange(200) < right, monitor="accuracy", mode="max")
    ts.promote(shelf.name, version=1)
    forms = [list, lambda x: x > 0, lambda x: torch.tensor(x, requires_grad=True)[:, None]]
    for form in forms:
        outcome = ts.promote(shelf.name, evaluate=lambda m, f=form: f(predicted(m)), dry_run=True)
        assert (outcome.version, outcome.scores[2]) == (2, {"accuracy": 0.95})


def test_right_answers_are_not_taken_for_the_stored_loss(shelf, add):
    for right in (190, 150):
        add(np.arange(200) < right)
    ts.promote(shelf.name, version=1)
    with pytest.raises(ts.TrackstopError, match="mode='max' if 1 is a right answer"):
        ts.promote(shelf.name, evaluate=predicted)
    outcome = ts.promote(shelf.name, evaluate=predicted, mode="max")
    assert (outcome.version, outcome.scores) == (1, {1: {"score": 0.95}, 2: {"score": 0.75}})
    errors = ts.promote(shelf.name, evaluate=lambda model: predicted(model) == 0)
    assert (errors.version, errors.scores[2]) == (1, {"val_loss": 0.25})


def test_bounds_use_evaluated_values_or_else_comparable_stored_ones(shelf, add):
    add(DIFFICULTY, metrics={"latency": 10})
    ts.promote(shelf.name)
    add(losses(0.5, 1), metrics={"latency": 20})
    add(losses(0.2, 2), metrics={"latency": 10}, dataset="other")

    def evaluate(model):
        return {"recall": predicted(model).mean(), "val_loss": predicted(model)}

    def promote(**options):
        return ts.promote(shelf.name, evaluate=evaluate, dry_run=True, **options)

    assert promote(may_fall={"recall": 0.3}).version == 3
    assert promote(may_fall={"recall": 0.1}).verdict == "held back"
    assert promote(may_rise={"latency": 10}).version == 2
    assert promote(may_rise={"latency": 5}).verdict == "held back"


@pytest.mark.parametrize(
    ("rows", "spoil", "why"), [(8, 0, "needs 10 examples"), (200, np.nan, "not finite")]
)
def test_a_sample_that_proves_nothing_promotes_nothing(shelf, add, holder, rows, spoil, why):
    scores = losses(3, 1)
    scores[0] += spoil
    add(scores)
    outcome = ts.promote(shelf.name, evaluate=lambda model: predicted(model)[:rows])
    assert (outcome.promoted, why in outcome.reason) == (False, True)


@pytest.mark.parametrize(
    ("evaluate", "message"),
    [
        (lambda model: None, "no score"),
        (lambda model: {"recall": 1.0}, "without the monitor 'val_loss'"),
        (lambda model: np.ones((20, 3)), r"shape \(20, 3\)"),
        (lambda model: [], r"shape \(0,\)"),
        (predicted, "150 scores for version 2 and 200"),
    ],
)
def test_what_is_no_set_of_scores_is_explained(shelf, add, holder, evaluate, message):
    add(losses(1, 1)[:150])
    with pytest.raises(ts.TrackstopError, match=message):
        ts.promote(shelf.name, evaluate=evaluate)
    assert shelf.holder() == 1


def test_a_version_that_does_not_load_is_told_and_keeps_out_no_other(shelf, add, holder):
    with pytest.raises(ZeroDivisionError):
        add(losses(0.2, 1), dataset="good")
        ts.promote(shelf.name, evaluate=lambda model: 1 / 0)
    shelf.add(0.1, dataset="no files")
    with pytest.raises(ts.TrackstopError, match="version 3 cannot be loaded"):
        ts.promote(shelf.name, evaluate=predicted, version=3)
    outcome = ts.promote(shelf.name, evaluate=predicted)
    assert (outcome.version, "Version 3 could not be evaluated" in outcome.reason) == (2, True)


@pytest.mark.parametrize("through_server", [False, True])
def test_foreign_versions_load_from_the_given_store_and_leave_no_trace(
    client, home, name, tmp_path, monkeypatch, request, capfd, through_server
):
    if through_server:
        uri = request.getfixturevalue("server")
    else:
        uri = sqlite_uri(shutil.copy(home / "mlflow.db", tmp_path / "other.db"))
    store = connect(uri)
    experiment_id = Shelf(store, name).experiment_id
    model_files(tmp_path / "1", DIFFICULTY), model_files(tmp_path / "2", losses(0.2, 1))
    run_id = store.create_run(experiment_id).info.run_id
    store.log_artifacts(run_id, tmp_path / "1", "model")
    store.create_model_version(name, f"runs:/{run_id}/model", run_id)
    logged = store.create_logged_model(experiment_id, source_run_id=run_id)
    store.log_model_artifacts(logged.model_id, tmp_path / "2")
    store.create_model_version(name, logged.artifact_location, run_id, model_id=logged.model_id)
    store.set_registered_model_alias(name, "champion", "1")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")

    def state():
        uris = mlflow.get_tracking_uri(), mlflow.get_registry_uri()
        return uris, mlflow.get_active_model_id(), mlflow.active_run(), {**os.environ}, [*sys.path]

    before = state()
    with pytest.raises(ts.TrackstopError, match="mode='max'"):
        ts.promote(name, evaluate=predicted, tracking_uri=uri)
    assert not ts.promote(name, evaluate=predicted, mode="max", tracking_uri=uri).promoted
    outcome = ts.promote(name, evaluate=lambda m: {"val_loss": predicted(m)}, tracking_uri=uri)
    assert outcome.version == 2
    assert state() == before
    assert os.listdir() == []
    assert "Downloading" not in capfd.readouterr().err
