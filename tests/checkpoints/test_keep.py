"""`Keep` and `which=`."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.scripted import assert_same, play, small_model, stamp, weights_at

import trackstop as ts

VALUES = [0.9, 0.5, 0.7, math.nan, 0.4, 0.6, 0.8]


def loaded(source, which, **options):
    return ts.load_weights(small_model(), source, which=which, **options)


@pytest.mark.parametrize("store", ["default", "server", "offline"])
def test_the_best_checks_and_the_last_weights_load(client, name, request, tmp_path, store):
    uri = request.getfixturevalue("server") if store == "server" else None
    options = {"offline": store == "offline", "tracking_uri": uri, "directory": tmp_path}
    run = play(VALUES, keep=ts.Keep(3, last=True), experiment=name, **options)
    assert_same(run.model, weights_at(4))
    result = run.result
    for source in filter(None, [result, result.run_id, result.checkpoint]):
        for which, epoch in {"best": 4, 1: 4, 2: 1, 3: 5, "last": 6}.items():
            assert_same(loaded(source, which, tracking_uri=uri), weights_at(epoch))
        with pytest.raises(ts.TrackstopError, match=r"Keep\(top=4\)"):
            loaded(source, 4, tracking_uri=uri)
    assert_same(loaded(result.last_checkpoint, "best", tracking_uri=uri), weights_at(6))


@settings(max_examples=15)
@given(
    values=st.lists(st.integers(0, 9), min_size=3, max_size=9, unique=True),
    top=st.integers(2, 4),
    mode=st.sampled_from(["min", "max"]),
    crash=st.integers(0, 8),
)
def test_the_ranks_are_right_across_a_resume(tmp_path_factory, values, top, mode, crash):
    folder = tmp_path_factory.mktemp("runs")
    options = {"offline": True, "directory": folder, "resume": "key", "mode": mode}
    options["keep"] = ts.Keep(top)
    with pytest.raises(ZeroDivisionError):
        play(values, after=lambda run, epoch: 1 / (epoch - crash % len(values)), **options)
    result = play(values, **options).result
    epochs = sorted(range(len(values)), key=values.__getitem__, reverse=mode == "max")[:top]
    for rank, epoch in enumerate(epochs, 1):
        assert_same(loaded(result, rank), weights_at(epoch))
    assert len(list(folder.glob("*/*/best.safetensors"))) == len(epochs)


def test_ignored_checks_have_no_rank(offline):
    result = play([0.1, 0.5, 0.7], keep=ts.Keep(3), ignore_first=1, **offline).result
    assert_same(loaded(result, 2), weights_at(2))
    with pytest.raises(ts.TrackstopError, match="rank 3"):
        loaded(result, 3)


def test_a_run_with_no_check_keeps_its_last(client, name):
    with ts.track(model := small_model(), experiment=name, progress=False) as run:
        stamp(model, 3)
    for source in (run.result, run.result.run_id):
        assert_same(loaded(source, "last"), weights_at(3))
        with pytest.raises(ts.TrackstopError, match='which="last"'):
            loaded(source, "best")


def test_the_last_weights_are_kept_after_an_error_only_if_asked_for(offline):
    for keep in (ts.Keep(), ts.Keep(last=True)):
        with pytest.raises(KeyError), ts.track(model := small_model(), keep=keep, **offline) as run:
            stamp(model, 3)
            raise KeyError
        assert (run.result.last_checkpoint is not None) == keep.last
    assert_same(loaded(run.result, "last"), weights_at(3))


def test_each_checkpoint_has_its_own_attributes(offline):
    model = torch.nn.Linear(1, 1)
    model.temperature = 9.0
    with ts.track(model, keep=ts.Keep(2, last=True), **offline) as run:
        for model.temperature in (1.0, 2.0, 3.0):
            run.check(val_loss=model.temperature)
    assert [ts.load_weights(model, run.result, w).temperature for w in (1, 2, "last")] == [1, 2, 3]


@pytest.mark.parametrize("which", [0, -1, "first", 1.5, True, None])
def test_a_wrong_choice_is_refused(which):
    with pytest.raises(ValueError, match="a rank from 1"):
        loaded("0" * 32, which)
