"""Files with several runs, files with rows to leave out, and a Trainer's state."""

import json
import math

import pytest

from trackstop import TrackstopError
from trackstop.reports.replay.from_files import read_files
from trackstop.reports.replay.recommend import advise


@pytest.fixture
def read(tmp_path):
    def read(content, name="metrics.csv", **options):
        (tmp_path / name).write_text(content)
        return read_files([tmp_path / name], **options)

    return read


TWO_RUNS = {
    "a column each": (
        '"Step","a - val/loss","a - val/loss__MIN","b-2 - val/loss","b-2 - val/loss__MIN"\n'
        '"0","3","9","4","9"\n"1","2","9","",""\n"2","1","9","0.5","9"\n'
    ),
    "in brackets": "epoch;val_loss (a);val_loss (b)\n0;3;4\n1;2;0,5\n2;1;\n",
    "appended": "epoch,val_loss\n0,3\n1,2\n2,1\n0,4\n1,0.5\n",
    "other columns": "epoch,val_loss\n1,3\n2,2\n3,1\nlr,val_loss,epoch\n9,4,1\n9,.5,2\n",
    "interleaved": "fold,epoch,val_loss\n0,0,3\n1,0,4\n0,1,2\n1,1,0.5\n0,2,1\n",
}


@pytest.mark.parametrize("layout", TWO_RUNS)
def test_several_runs_in_one_file_are_told_apart_with_a_note(read, layout):
    recording = read(TWO_RUNS[layout])
    assert [curve.values for curve in recording.curves] == [[3, 2, 1], [4, 0.5]]
    assert len(recording.notes) == 1
    assert recording.notes[0] in advise(recording).notes


def test_columns_that_do_not_name_the_metric_are_runs_only_on_request(read):
    content = "epoch,train/loss,val/loss\n0,3,4\n1,2,1\n"
    with pytest.raises(TrackstopError, match="--run-columns"):
        read(content, monitor="loss")
    assert [curve.values for curve in read(content, run_columns="*").curves] == [[3, 2], [4, 1]]


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("epoch,val_loss\n0,3\n1,9\n2,9\n1,2\n2,1\n", "done again: lines 3, 4"),
        ("epoch,loss\n0,9\nepoch,loss,val_loss\n1,9,3\n2,9,2\n3,9,1\n", "'val_loss': line 2"),
        ("epoch,val_loss\n0,3\n1,2\n2,1\nepoch,loss\n3,9\n", "'val_loss': line 6"),
        ("0,9\nepoch,val_loss\n1,3\n2,2\n3,1\n", "above the header: line 1"),
    ],
)
def test_no_row_is_left_out_in_silence(read, content, note):
    recording = read(content)
    assert [curve.values for curve in recording.curves] == [[3, 2, 1]]
    assert [note in each for each in recording.notes] == [True]


def test_a_trainers_state_gives_its_evaluations_during_training(read):
    history = [
        {"step": 5, "loss": 9},
        {"step": 10, "eval_loss": 2, "eval_f1": 0.5},
        {"step": 20, "eval_loss": math.nan, "eval_f1": 0.75},
        {"step": 20, "train_runtime": 1.0},
        {"step": 20, "eval_loss": 2, "eval_f1": 0.5},
    ]
    state = json.dumps({"log_history": history, "global_step": 20, "max_steps": 20})
    recording = read(state, "trainer_state.json")
    (curve,) = recording.curves
    assert (str(curve.values), curve.steps, curve.complete) == ("[2.0, nan]", [10, 20], True)
    assert "after training: 1" in recording.notes[0]
    assert read(state, "state.json", monitor="f1", mode="max").curves[0].values == [0.5, 0.75]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"log_history": [{"step": 1, "loss": 2}]}', r"one of \['loss', 'step'\]"),
        ('{"log_history": [{"eval_loss": "low"}]}', "entry 1 of the log has 'low'"),
        ('{"log_history": [', "not one whole JSON document"),
        ('{"hidden_size": 8}', "no log_history"),
    ],
)
def test_other_json_gets_a_message_that_names_the_cause(read, content, message):
    with pytest.raises(TrackstopError, match=message):
        read(content, "trainer_state.json")
