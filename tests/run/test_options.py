"""Mistakes raise at once, naming the value and the fix."""

import pytest
import torch
from support.scripted import play, small_model, warnings_in

import trackstop as ts
from trackstop import events

OTHER = torch.optim.SGD(small_model().parameters(), lr=0.1)


class Opaque:
    def state_dict(self):
        return {"thing": object()}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "f1"}, "mode='max'"),
        ({"mode": "best"}, "'min' or 'max'"),
        ({"ties": "win"}, "ties='win'"),
        ({"ignore_first": -1}, "at least 0"),
        ({"experiment": " "}, "non-empty"),
        ({"experiment": "e" * 600}, "at most 256"),
        ({"register": "team/model"}, "no '/'"),
        ({"register": True}, "a model name"),
        ({"name": "two\nlines"}, "one line"),
        ({"resume": True}, "resume=True"),
        ({"params": [1]}, "a mapping"),
        ({"tags": "a"}, "a mapping"),
        ({"timeout": -1}, "timeout=-1"),
        ({"tracking_uri": "localhost:5000"}, "http://localhost:5000"),
        ({"listeners": [3]}, "callables"),
        ({"progress": "yes"}, "progress='yes'"),
        ({"stop": 7}, r"EarlyStopping\(patience=7\)"),
        ({"stop": ts.EarlyStopping}, r"EarlyStopping\(patience=7\)"),
        ({"stop": ts.PlateauDecay()}, "decay="),
        ({"stop": ts.Prune(same="fold")}, "one of the params"),
        ({"decay": 0.9}, "ExponentialDecay"),
        ({"decay": ts.ExponentialDecay(min_lr=[0, 0])}, "each of the 1 parameter groups"),
        ({"decay": torch.optim.lr_scheduler.StepLR(OTHER, 2)}, "an optimizer that is given"),
        ({"state": {"n": 3}}, "state_dict"),
        ({"state": {"n": Opaque()}}, "state/n/thing holds a object"),
    ],
)
def test_a_wrong_option_raises_before_anything_is_written(tmp_path, options, message):
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises((ValueError, ts.TrackstopError), match=message):
        ts.track(model, optimizer, directory=tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_decay_needs_the_optimizer():
    with pytest.raises(ValueError, match=r"ts.track\(model, optimizer"):
        ts.track(small_model(), decay=ts.ExponentialDecay())


def test_a_misspelt_monitor_raises_at_the_first_check(offline):
    with pytest.raises(ValueError, match=r"no 'val_los'.*\['val_loss'\]"):
        play([0.5], monitor="val_los", mode="min", **offline)


def test_a_decay_that_can_never_fire_is_reported_before_training(caplog):
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ts.track(model, optimizer, stop=ts.EarlyStopping(3), decay=ts.PlateauDecay(patience=10))
    (warning,) = warnings_in(caplog)
    assert "can never take effect" in warning


def test_a_run_is_used_only_inside_its_block(offline):
    run = ts.track(small_model(), **offline)
    with pytest.raises(ts.TrackstopError, match="inside `with"):
        run.log(loss=1)
    with run:
        with pytest.raises(ts.TrackstopError, match="after the `with`"):
            _ = run.result
        with pytest.raises(ts.TrackstopError, match="no best"):
            run.restore_best()
        with pytest.raises(TypeError, match="name=value"):
            run.check(0.5)
        with pytest.raises(ValueError, match="step=-1"):
            run.log(loss=1, step=-1)
    with pytest.raises(ts.TrackstopError, match=r"run\.log inside"):
        run.log(accuracy=1)
    with pytest.raises(ts.TrackstopError, match="entered once"), run:
        pass


def test_a_rule_object_serves_many_runs(offline):
    rule = ts.EarlyStopping(2)
    play([0.1], stop=rule, **offline)
    second = play([0.9, 0.8, 0.7], stop=rule, **offline).result
    assert (second.reason, second.best_value) == ("completed", 0.7)


def test_listeners_hear_each_event_in_order(offline):
    heard = []
    run = play([0.5, 0.6, 0.7], stop=ts.EarlyStopping(1), listeners=[heard.append], **offline)
    assert [type(event).__name__ for event in heard] == [
        "Started",
        *["EpochStarted", "Checked", "Improved", "PatienceCounted"],
        *["EpochStarted", "Checked", "PatienceCounted", "Stopped"],
        "Finished",
    ]
    assert heard[-1] == events.Finished(run.result)
