"""The drop-in for the classic class."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.scripted import assert_same, small_model, stamp, values_of, weights_at

import trackstop as ts
from trackstop.classic import EarlyStopping


@settings(max_examples=40)
@given(st.lists(st.integers(-4, 4), min_size=1), st.integers(0, 3), st.sampled_from([0, 1, 1.5]))
def test_it_decides_as_the_classic_class_does(tmp_path_factory, losses, patience, delta):
    stopper = EarlyStopping(patience, delta=delta, trace_func=lambda _: None)
    folder, model = tmp_path_factory.getbasetemp(), torch.nn.Identity()
    lowest, counter, stop = math.inf, 0, False
    for loss in losses:
        stopper(loss, model, folder)
        lowest, counter = (loss, 0) if loss <= lowest - delta else (lowest, counter + 1)
        stop |= counter > 0 and counter >= patience
        assert (stopper.counter, stopper.early_stop) == (counter, stop)
        assert (stopper.best_score, stopper.val_loss_min) == (-lowest, lowest)


def test_nan_never_overwrites_the_checkpoint(tmp_path, capsys):
    stopper, model = EarlyStopping(patience=2, verbose=True), small_model()
    for epoch, loss in enumerate([math.nan, torch.tensor(0.5), math.nan, -math.inf]):
        stopper(loss, stamp(model, epoch), str(tmp_path))
    assert stopper.early_stop
    assert_same(torch.load(tmp_path / "checkpoint.pth"), weights_at(1))
    assert [file.name for file in tmp_path.iterdir()] == ["checkpoint.pth"]
    assert "EarlyStopping counter: 2 out of 2" in capsys.readouterr().out


def test_the_other_spelling_and_a_failed_save(tmp_path):
    said, model = [], stamp(small_model(), 0)
    stopper = EarlyStopping(verbose=True, path=tmp_path / "best.pt", trace_func=said.append)
    stopper(0.5, model)
    model.state_dict = lambda: {"unpicklable": lambda: None}
    with pytest.raises(Exception, match=r"(?i)pickle|local object"):
        stopper(0.4, model)
    assert said[0].startswith("Validation loss decreased (inf --> 0.500000)")
    assert stopper.val_loss_min == 0.5
    assert_same(torch.load(tmp_path / "best.pt"), weights_at(0))


def test_with_a_run_it_gets_the_curve_and_the_model_across_a_resume(client, name, tmp_path):
    def train(losses, first):
        model = small_model()
        with ts.track(model, experiment=name, register=name, resume="key") as run:
            stopper = EarlyStopping(patience=3, run=run)
            for epoch, loss in enumerate(losses, first):
                stamp(model, epoch).eval()(torch.zeros(2, 3))
                stopper(loss, model, tmp_path)
                if stopper.early_stop:
                    break
            else:
                raise InterruptedError
        return run.result

    with pytest.raises(InterruptedError):
        train([0.9, 0.9, 0.5, 0.6], 0)
    result = train([0.7, 0.8, 0.1], 4)
    assert (result.reason, result.best_epoch, result.version) == ("patience", 2, 1)
    assert values_of(client, result.run_id, "patience_counter") == [0, 0, 0, 1, 2, 3]
    assert_same(torch.load(tmp_path / "checkpoint.pth"), weights_at(2))


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link.pt").symlink_to(tmp_path / "target.pt")
    EarlyStopping(path=tmp_path / "link.pt")(0.5, stamp(small_model(), 0))
    assert_same(torch.load(tmp_path / "target.pt"), weights_at(0))


@pytest.mark.parametrize(("ties", "stops"), [("improve", False), ("miss", True)])
def test_a_flat_curve_stops_only_if_ties_miss(tmp_path, ties, stops):
    stopper = EarlyStopping(2, path=tmp_path / "best.pt", ties=ties)
    assert stopper.best_val_loss is None
    for loss in (0.7, 0.6, 0.6, 0.6):
        stopper(loss, torch.nn.Linear(1, 1))
    assert (stopper.early_stop, stopper.best_val_loss) == (stops, 0.6)
