"""Stored scores are compared only if they come from the same data."""

import pytest
from support.proxy import Proxy, status
from support.registry import Shelf

import trackstop as ts
from trackstop.store.connection import connect


@pytest.mark.parametrize(
    ("holder", "challenger", "verdict"),
    [
        ({"fingerprint": "a"}, {"fingerprint": "a"}, "promoted"),
        ({"fingerprint": "a"}, {"fingerprint": "b"}, "not comparable"),
        ({"fingerprint": "a"}, {}, "promoted"),
        ({}, {"fingerprint": "b"}, "promoted"),
        ({"fingerprint": "a", "dataset": "v1"}, {"fingerprint": "b", "dataset": "v1"}, "promoted"),
        ({"fingerprint": "a", "dataset": "v1"}, {"fingerprint": "a"}, "not comparable"),
        ({"dataset": "monday"}, {"dataset": "tuesday"}, "not comparable"),
        ({}, {"monitor": "mae"}, "not comparable"),
    ],
)
def test_a_label_decides_and_else_the_fingerprints(shelf, holder, challenger, verdict):
    shelf.add(0.4, **holder)
    ts.promote(shelf.name)
    shelf.add(0.1, **challenger)
    assert ts.promote(shelf.name, version=2, dry_run=True).verdict == verdict
    outcome = ts.promote(shelf.name)
    assert (outcome.verdict, shelf.holder()) == (verdict, 2 if verdict == "promoted" else 1)
    assert ("evaluate=" in outcome.reason) == (verdict == "not comparable")


def test_a_truncated_export_neither_wins_nor_keeps_out_later_versions(shelf):
    shelf.add(0.40, fingerprint="whole")
    ts.promote(shelf.name)
    shelf.add(0.01, fingerprint="8 rows")
    assert "different data" in ts.promote(shelf.name).reason
    shelf.add(0.45, fingerprint="whole")
    outcome = ts.promote(shelf.name)
    assert (outcome.verdict, outcome.challenger) == ("no better", 3)
    assert "Version 2 cannot be compared" in outcome.reason
    shelf.add(0.35, fingerprint="whole")
    outcome = ts.promote(shelf.name)
    assert outcome.scores == {4: {"val_loss": 0.35}, 1: {"val_loss": 0.40}}
    assert (outcome.version, ts.promote(shelf.name).verdict) == (4, "no better")


@pytest.mark.parametrize("has_holder", [False, True])
def test_challengers_from_different_data_are_not_ranked_against_each_other(shelf, has_holder):
    shelf.add(0.5)
    if has_holder:
        ts.promote(shelf.name)
    shelf.add(0.40, fingerprint="whole")
    shelf.add(0.01, fingerprint="8 rows")
    assert ts.promote(shelf.name).verdict == "not comparable"
    assert ts.promote(shelf.name, version=2).promoted


def test_a_run_that_may_not_be_read_is_an_error_and_not_a_deleted_run(server, name):
    shelf = Shelf(connect(server), name)
    shelf.add(0.5)
    with Proxy(server) as proxy:
        # As basic auth answers: a search hides the run, and asking for it is refused.
        proxy.inject(status(200, {}), on="runs/search")
        with proxy.inject(status(403, "Permission denied"), on="runs/get"):
            with pytest.raises(ts.TrackstopError, match=r"Permission denied.*version 1.*READ"):
                ts.promote(name, tracking_uri=proxy.url)
            assert shelf.holder() is None
        proxy.inject(status(404, {"error_code": "RESOURCE_DOES_NOT_EXIST"}), on="runs/get")
        assert "its run was deleted" in ts.promote(name, tracking_uri=proxy.url).reason
        proxy.inject(status(403, "Permission denied"), on="registered-models/get")
        with pytest.raises(ts.TrackstopError, match="lacks a permission"):
            ts.rollback(name, tracking_uri=proxy.url)
