from datetime import UTC, datetime, timedelta

import pytest
from mlflow import MlflowClient
from support.registry import Shelf

import trackstop as ts
from trackstop.registry import runs
from trackstop.registry.aliases import Alias
from trackstop.store import names


def champion(shelf, value, **options):
    shelf.add(value, **options)
    assert ts.promote(shelf.name).promoted


def summary(outcome):
    return outcome.promoted, outcome.version, outcome.previous


def test_only_a_better_comparable_version_takes_the_alias(shelf):
    champion(shelf, 0.30)
    shelf.add(0.30)
    shelf.add(0.35)
    shelf.add(0.01, monitor="mae")
    shelf.add(0.02, dataset="easy")
    shelf.add(0.90, mode="max")
    whys = ["already", "no better", "no better", "mae", "'easy'", "(max)"]
    for version, why in enumerate(whys, 1):
        refusal = ts.promote(shelf.name, version=version)
        assert summary(refusal) == (False, 1, 1)
        assert why in refusal.reason
    assert "cannot be compared" in ts.promote(shelf.name).reason
    assert shelf.holder() == 1
    shelf.add(0.25)
    shelf.add(0.25)
    assert summary(ts.promote(shelf.name)) == (True, 7, 1)
    assert shelf.holder() == 7


@pytest.mark.parametrize(("mode", "old", "new"), [("min", 0.8, 0.7), ("max", 0.7, 0.8)])
def test_the_gain_must_exceed_min_gain(shelf, mode, old, new):
    champion(shelf, old, mode=mode)
    shelf.add(new, mode=mode)
    assert "gains 0.1, not more than min_gain 0.1" in ts.promote(shelf.name, min_gain=0.1).reason
    assert ts.promote(shelf.name, min_gain=0.099).promoted


def test_failed_interrupted_pruned_and_deleted_runs_are_not_eligible(shelf, client):
    shelf.add(0.1, status="FAILED")
    shelf.add(0.1, status="KILLED")
    shelf.add(0.1, reason="pruned")
    client.set_tag(shelf.add(0.1), names.STOP_REASON, "interrupted")
    client.delete_run(shelf.add(0.1))
    client.create_model_version(shelf.name, "file:///elsewhere")
    whys = ["FAILED", "KILLED", "pruned", "interrupted", "deleted", "no score"]
    for version, why in enumerate(whys, 1):
        assert why in ts.promote(shelf.name, version=version, force=True).reason
    assert summary(ts.promote(shelf.name)) == (False, None, None)
    shelf.add(0.5, reason="my_own_rule", status="RUNNING")
    outcome = ts.promote(shelf.name)
    assert summary(outcome) == (True, 7, None)
    assert "Passed over version 1 (val_loss 0.1): its run is FAILED" in outcome.reason


def test_a_deleted_experiment_takes_its_versions_out(shelf, client):
    shelf.add(0.1)
    client.delete_experiment(shelf.experiment_id)
    assert "deleted" in ts.promote(shelf.name).reason


def test_runs_are_looked_up_in_batches(shelf, monkeypatch):
    for _ in range(9):
        shelf.add(0.1, status="FAILED")
    shelf.add(0.5)
    calls, search = [], MlflowClient.search_runs
    monkeypatch.setattr(runs, "_RUNS_PER_REQUEST", 5)
    monkeypatch.delattr(MlflowClient, "get_run")
    monkeypatch.setattr(
        MlflowClient, "search_runs", lambda *a, **k: calls.append(k) or search(*a, **k)
    )
    assert ts.promote(shelf.name).version == 10
    assert len(calls) == 2


def test_a_first_promotion_among_mixed_monitors_needs_a_version(shelf):
    shelf.add(0.5)
    shelf.add(0.9, monitor="accuracy", mode="max")
    shelf.add(0.4)
    refusal = ts.promote(shelf.name)
    assert not refusal.promoted
    assert "accuracy (max)" in refusal.reason
    assert ts.promote(shelf.name, version=1).promoted
    assert ts.promote(shelf.name).version == 3


def test_a_foreign_holder_yields_only_to_force_and_can_be_rolled_back_to(shelf, client):
    client.create_model_version(shelf.name, "file:///elsewhere")
    client.set_registered_model_alias(shelf.name, "champion", "1")
    shelf.add(0.1)
    assert "did not register" in ts.promote(shelf.name).reason
    assert not ts.promote(shelf.name, version=2).promoted
    assert summary(ts.promote(shelf.name, version=2, force=True)) == (True, 2, 1)
    assert summary(ts.rollback(shelf.name)) == (True, 1, 2)


def test_a_dry_run_changes_nothing(shelf, client):
    shelf.add(0.1)
    assert summary(ts.promote(shelf.name, dry_run=True)) == (True, 1, None)
    model = client.get_registered_model(shelf.name)
    assert (model.aliases, model.tags) == ({}, {})


def test_rollback_walks_the_history_not_the_version_numbers(shelf, client):
    champion(shelf, 0.5)
    shelf.add(0.9)
    champion(shelf, 0.4)
    champion(shelf, 0.3)
    assert ts.promote(shelf.name, alias="champion-eu", version=2).promoted
    assert summary(ts.rollback(shelf.name, dry_run=True)) == (True, 3, 4)
    steps = [summary(ts.rollback(shelf.name)) for _ in range(3)]
    assert steps == [(True, 3, 4), (True, 1, 3), (False, 1, 1)]
    assert (shelf.holder(), shelf.holder("champion-eu")) == (1, 2)
    moves = [move for _, move in Alias.read(client, shelf.name, "champion").moves]
    assert [(m.action, m.version, m.score) for m in moves] == [
        ("promote", 1, 0.5),
        ("promote", 3, 0.4),
        ("promote", 4, 0.3),
        ("rollback", 3, 0.4),
        ("rollback", 1, 0.5),
    ]
    assert datetime.now(UTC) - datetime.fromisoformat(moves[0].at) < timedelta(minutes=10)


def test_the_next_promotion_does_not_undo_a_rollback(shelf):
    champion(shelf, 0.5)
    champion(shelf, 0.1)
    ts.rollback(shelf.name)
    assert "rolled back" in ts.promote(shelf.name).reason
    champion(shelf, 0.4)
    assert summary(ts.promote(shelf.name, version=2)) == (False, 3, 3)
    assert summary(ts.promote(shelf.name, version=2, force=True)) == (True, 2, 3)
    assert [ts.rollback(shelf.name).version for _ in range(2)] == [3, 1]


def test_rollback_skips_deleted_versions_and_follows_moves_by_hand(shelf, client):
    for value in (0.5, 0.4, 0.3, 0.2):
        champion(shelf, value)
    shelf.add(0.9)
    client.set_registered_model_alias(shelf.name, "champion", "5")
    assert summary(ts.rollback(shelf.name)) == (True, 4, 5)
    client.delete_model_version(shelf.name, "4")  # The alias goes with it.
    client.delete_model_version(shelf.name, "3")
    assert summary(ts.rollback(shelf.name)) == (True, 2, None)
    client.set_registered_model_alias(shelf.name, "champion", "1")
    assert not ts.rollback(shelf.name).promoted


@pytest.mark.parametrize("odd", ["Ann's", 'a"b', "a'b\"c", "a\\", "x' OR name LIKE '%", "é;%_ --"])
def test_names_with_quotes_stay_text(client, name, odd):
    Shelf(client, name + "".join(c if c.isalnum() else "x" for c in odd)).add(0.1)
    shelf = Shelf(client, name + odd)
    shelf.add(0.5)
    shelf.add(0.4)
    assert ts.promote(shelf.name).version == 2
    assert list(ts.compare(shelf.name)["best_value"]) == [0.4, 0.5]


@pytest.mark.parametrize(
    "options",
    [
        {"alias": "latest"},
        {"alias": "v2"},
        {"alias": "a b"},
        {"min_gain": -1},
        {"min_gain": float("nan")},
        {"version": 0},
        {"force": True},
        {"evaluate": "module:function"},
        {"confidence": 95},
        {"mode": "max"},
        {"may_fall": 0.01},
        {"may_rise": {"latency": -1}},
        {"reason": "x" * 501},
    ],
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}="):
        ts.promote("model", **options)


def test_what_is_missing_or_damaged_is_an_error(shelf, client):
    with pytest.raises(ts.TrackstopError, match="no registered model 'tpyo'"):
        ts.rollback("tpyo")
    with pytest.raises(ts.TrackstopError, match="no version 7"):
        ts.promote(shelf.name, version=7)
    client.set_registered_model_tag(shelf.name, "trackstop.history.champion.0001.v1", "{")
    with pytest.raises(ts.TrackstopError, match="damaged"):
        ts.rollback(shelf.name)
