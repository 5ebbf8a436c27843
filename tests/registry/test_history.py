"""Rollbacks, moves by hand, and the record of them."""

import json
import time
from datetime import UTC, datetime

import pandas as pd
import pytest

import trackstop as ts
from trackstop.registry.history import history
from trackstop.registry.moves import Move
from trackstop.registry.versions import ALIASES_THEN


def champions(shelf, *values):
    for value in values:
        shelf.add(value)
        assert ts.promote(shelf.name).promoted


def by_hand(shelf, version):
    shelf.client.set_registered_model_alias(shelf.name, "champion", str(version))


def moves(shelf):
    table = history(shelf.name)
    return [
        (what, None if pd.isna(version) else version)
        for what, version in zip(table["what"], table["version"], strict=True)
    ]


@pytest.mark.parametrize("how", ["rollback", "by hand", "alias removed"])
def test_only_later_versions_are_promoted_after_a_person_stepped_in(shelf, client, how):
    champions(shelf, 0.5)
    shelf.add(0.11)
    champions(shelf, 0.10)
    if how == "rollback":
        ts.rollback(shelf.name)
    elif how == "by hand":
        by_hand(shelf, 1)
    else:
        client.delete_registered_model_alias(shelf.name, "champion")
    holder = shelf.holder()
    for options in ({"dry_run": True}, {}, {"version": 2}, {"version": 3}):
        assert ts.promote(shelf.name, **options).verdict == "held back"
    assert ts.promote(shelf.name, evaluate=pytest.fail).verdict == "held back"
    assert shelf.holder() == holder
    champions(shelf, 0.4)
    assert (shelf.holder(), ts.promote(shelf.name).promoted) == (4, False)
    assert ts.promote(shelf.name, version=2, force=True).promoted


@pytest.mark.parametrize("evidence", ["its tag", "a refusal"])
def test_a_move_by_hand_is_placed_between_the_versions_around_it(shelf, client, evidence):
    champions(shelf, 0.5, 0.1)
    shelf.add(0.2)
    if evidence == "its tag":
        client.set_model_version_tag(shelf.name, "3", ALIASES_THEN, '{"champion": 2}')
    else:
        assert not ts.promote(shelf.name).promoted
    by_hand(shelf, 1)
    shelf.add(0.3)
    client.set_model_version_tag(shelf.name, "4", ALIASES_THEN, '{"champion": 1}')
    assert ts.promote(shelf.name).version == 4


def test_what_was_rolled_back_from_one_alias_does_not_get_another(shelf):
    champions(shelf, 0.5, 0.1)
    ts.rollback(shelf.name)
    outcome = ts.promote(shelf.name, alias="prod-eu")
    assert (outcome.version, "rolled back from @champion" in outcome.reason) == (1, True)


@pytest.mark.parametrize(("first", "second"), [(4, 3), (3, 4)])
def test_a_rollback_undoes_a_move_by_hand_to_an_earlier_holder(shelf, first, second):
    for value in (0.4, 0.3, 0.2, 0.1):
        shelf.add(value)
    ts.promote(shelf.name, version=first)
    ts.promote(shelf.name, version=second, force=True)
    by_hand(shelf, first)
    assert ts.rollback(shelf.name).version == second
    expected = [("promote", first), ("force", second), ("by hand", first), ("rollback", second)]
    assert moves(shelf) == expected


def test_a_rollback_to_a_version_is_safe_to_repeat(shelf):
    champions(shelf, 0.5, 0.4, 0.3, 0.2)
    outcomes = [ts.rollback(shelf.name, to=2) for _ in range(3)]
    assert [(each.promoted, each.version) for each in outcomes] == [(True, 2), *[(False, 2)] * 2]
    assert len(history(shelf.name)) == 5
    shelf.add(0.1)
    with pytest.raises(ts.TrackstopError, match="never held"):
        ts.rollback(shelf.name, to=5)
    assert ts.rollback(shelf.name).version == 1


def test_the_history_tells_when_who_what_why_and_the_scores(shelf, monkeypatch):
    assert history(shelf.name).empty
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "ann")
    champions(shelf, 0.5)
    shelf.add(0.4)
    outcome = ts.promote(shelf.name, reason='job "7", https://bot:hunter2@ci/7')
    by_hand(shelf, 1)
    _, promotion, hand = history(shelf.name).to_dict("records")
    assert pd.Timestamp.now(UTC) - promotion.pop("when") < pd.Timedelta(minutes=10)
    assert pd.isna([promotion.pop("gain_low"), promotion.pop("gain_high")]).all()
    assert promotion == {
        "who": "ann",
        "what": "promote",
        "version": 2,
        "previous": 1,
        "why": outcome.reason,
        "reason": 'job "7", https://ci/7',
        "score": 0.4,
        "previous_score": 0.5,
        "scores": {2: {"val_loss": 0.4}, 1: {"val_loss": 0.5}},
    }
    assert (hand["what"], hand["version"], hand["who"]) == ("by hand", 1, None)
    assert pd.isna(hand["when"])


def test_a_history_of_the_first_release_is_read_and_obeyed(shelf, client):
    for value in (0.5, 0.45, 0.11, 0.10):
        shelf.add(value)
    stored = [("promote", 1, None), ("promote", 4, 2), ("rollback", 2, 4)]
    at = datetime.now(UTC).isoformat(timespec="milliseconds")
    for serial, (action, version, previous) in enumerate(stored, 1):
        move = {"action": action, "version": version, "previous": previous, "at": at, "score": 0.5}
        key = f"trackstop.history.champion.{serial:04}.v{version}"
        client.set_registered_model_tag(shelf.name, key, json.dumps(move))
    by_hand(shelf, 2)
    assert moves(shelf) == [("promote", 1), ("by hand", 2), ("promote", 4), ("rollback", 2)]
    assert not ts.promote(shelf.name).promoted
    time.sleep(0.002)  # Those moves tell only their time, in milliseconds.
    champions(shelf, 0.4)
    assert [ts.rollback(shelf.name).version for _ in range(2)] == [2, 1]


def test_a_move_with_many_metrics_fits_a_tag_and_keeps_the_monitor():
    metrics = {"val_loss": 0.1} | {f"recall/class {i}": 1 / 3 for i in range(1000)}
    text = Move("promote", 2, 1, None, 0.1, why="x" * 900, scores={2: metrics, 1: metrics}).as_tag()
    assert len(text) <= 5000
    assert Move.parse("key", text).scores[1]["val_loss"] == 0.1
