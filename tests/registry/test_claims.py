"""Promoters that race, die or stall."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from support.registry import Shelf

import trackstop as ts
from trackstop.registry import claims
from trackstop.registry.aliases import Alias
from trackstop.store.connection import connect


def history(shelf):
    return [
        (m.previous, m.version) for _, m in Alias.read(shelf.client, shelf.name, "champion").moves
    ]


def claims_left(shelf):
    tags = shelf.client.get_registered_model(shelf.name).tags
    return [key for key in tags if key.startswith(claims.PREFIX)]


@pytest.fixture
def shelf(client, name):
    """Version 1 is the champion; 2 is better, and 3 better still."""
    shelf = Shelf(client, name)
    for value in (0.5, 0.4, 0.3):
        shelf.add(value)
    ts.promote(name, version=1)
    return shelf


@pytest.mark.parametrize("through_server", [False, True])
def test_racing_promoters_leave_the_best_and_a_true_history(client, name, request, through_server):
    uri = request.getfixturevalue("server") if through_server else client.tracking_uri
    shelf = Shelf(connect(uri), name)
    for value in (0.6, 0.5, 0.4, 0.3, 0.2, 0.1):
        shelf.add(value)
    wanted = [1, 2, 3, 4, 5, 6, 6, None]
    start = threading.Barrier(len(wanted))

    def race(version):
        start.wait()
        return ts.promote(name, version=version, tracking_uri=uri)

    with ThreadPoolExecutor(len(wanted)) as pool:
        won = sorted((o for o in pool.map(race, wanted) if o.promoted), key=lambda o: o.version)
    holders = [outcome.version for outcome in won]
    assert shelf.holder() == holders[-1] == 6
    assert history(shelf) == [(o.previous, o.version) for o in won]
    assert history(shelf) == list(zip([None, *holders], holders, strict=False))
    assert not claims_left(shelf)


def test_the_claim_of_a_dead_promoter_expires(shelf, client, monkeypatch):
    monkeypatch.setattr(claims, "LEASE", 0.2)
    client.set_registered_model_tag(shelf.name, claims.PREFIX + "dead", "")
    assert ts.promote(shelf.name).version == 3
    assert not claims_left(shelf)


@pytest.mark.parametrize(
    ("stalls", "rival", "moves"),
    [
        ("before", 3, [(None, 1), (1, 3)]),
        ("after", 3, [(None, 1), (1, 2), (2, 3)]),
        ("after", None, [(None, 1), (1, 2)]),
    ],
)
def test_a_promoter_that_stalls_past_its_lease_mends_what_it_did(
    shelf, client, monkeypatch, stalls, rival, moves
):
    monkeypatch.setattr(claims, "LEASE", 0.1)
    point = MlflowClient.set_registered_model_alias

    def stall(*arguments):
        monkeypatch.setattr(MlflowClient, "set_registered_model_alias", point)
        if stalls == "after":
            point(*arguments)
        if rival:
            assert ts.promote(shelf.name, version=rival).promoted
        else:
            with claims.claim(client, shelf.name):
                pass
        if stalls == "before":
            point(*arguments)

    monkeypatch.setattr(MlflowClient, "set_registered_model_alias", stall)
    outcome = ts.promote(shelf.name, version=2)
    assert (outcome.promoted, outcome.version) == (rival is None, rival or 2)
    assert shelf.holder() == outcome.version
    assert history(shelf) == moves


def test_a_failure_before_the_record_frees_the_lock_and_can_be_rolled_back(shelf, monkeypatch):
    def fail(*_):
        raise MlflowException("lost http://ann:secret@127.0.0.1")

    with monkeypatch.context() as patch:
        patch.setattr(Alias, "record", fail)
        with pytest.raises(ts.TrackstopError, match="lost http://127"):
            ts.promote(shelf.name)
    assert not claims_left(shelf)
    assert (shelf.holder(), ts.rollback(shelf.name).version) == (3, 1)
    moves = Alias.read(shelf.client, shelf.name, "champion").timeline
    assert [move.action for move in moves] == ["promote", "promote", "rollback"]
