"""A file that is not as it was written is never used."""

import shutil
from pathlib import Path

import pytest
from support.scripted import assert_same, play, small_model, stamp, warnings_in, weights_at

import trackstop as ts

DAMAGE = {
    "empty": lambda data: b"",
    "half": lambda data: data[: len(data) // 2],
    "zeroed tail": lambda data: data[:-20] + bytes(20),
    "another score": lambda data: data.replace(b"0.5", b"0.1"),
}


def damage(file, how="zeroed tail"):
    before = Path(file).read_bytes()
    after = DAMAGE[how](before)
    assert after != before
    Path(file).write_bytes(after)


def crashed(values, **options):
    with pytest.raises(ZeroDivisionError):
        play([*values, 1], after=lambda run, epoch: 1 / (len(values) - epoch), **options)


@pytest.mark.parametrize("how", DAMAGE)
def test_damaged_weights_are_not_loaded(client, name, how):
    result = play([0.5], experiment=name).result
    damage(result.checkpoint, how)
    for source in (result, result.run_id):
        with pytest.raises(ts.TrackstopError, match="is damaged"):
            ts.load_weights(model := stamp(small_model(), 7), source)
        assert_same(model, weights_at(7))


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("kind", ["best", "state"])
def test_a_resume_names_the_damaged_file_and_the_way_out(offline, tmp_path, kind, how):
    crashed([0.9, 0.5, 0.7], resume="key", **offline)
    (file,) = tmp_path.glob(f"runs/*/{kind}-*/*")
    damage(file, how)
    with pytest.raises(ts.TrackstopError, match=f"{file} is damaged.*delete the state"):
        play([0.9, 0.5, 0.7, 0.8], resume="key", **offline)
    for state in tmp_path.glob("runs/*/state-*"):
        shutil.rmtree(state)
    run = play([0.9, 0.5, 0.7, 0.8], resume="key", **offline)
    assert len(run.decisions) == 4
    assert_same(ts.load_weights(small_model(), run.result), weights_at(1))


def test_a_damaged_state_falls_back_to_the_one_before(offline, tmp_path, caplog):
    crashed([0.5, 0.6], resume="key", **offline)
    (older,) = tmp_path.glob("runs/*/state-*")
    shutil.copytree(older, tmp_path / "older")
    crashed([0.5, 0.6, 0.7], resume="key", **offline)
    damage(*tmp_path.glob("runs/*/state-*/*"))
    shutil.copytree(tmp_path / "older", older)  # As if a kill had come before its deletion.
    assert len(play([0.5, 0.6, 0.7, 0.8], resume="key", **offline).decisions) == 2
    assert "goes on from before it" in warnings_in(caplog)[0]


@pytest.mark.parametrize("kind", ["best", "state"])
def test_a_damaged_file_falls_back_to_the_copy_in_mlflow(client, name, tmp_path, kind):
    options = {"experiment": name, "resume": "key", "directory": tmp_path, "upload_every": 300}
    crashed([0.9, 0.5, 0.7], **options)
    damage(*tmp_path.glob(f"*/{kind}-*/*"))
    run = play([0.9, 0.5, 0.7, 0.8], **options)
    assert len(run.decisions) == 1
    assert_same(run.model, weights_at(1))
