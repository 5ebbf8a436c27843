"""The cuts that the figure marks, from the journals of real runs."""

import pytest
import torch
from torch.optim import lr_scheduler

import trackstop as ts
from trackstop.journal import records
from trackstop.journal.file import read_records
from trackstop.shipper.worker.curves import Curves

EPOCHS, STEPS = 8, 4


@pytest.fixture
def cuts(offline):
    """Trains on a curve that stalls after its third check, and returns the figure's cuts."""

    def train(decay_of, *, own=None, checks_per_epoch=1):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)
        made, values = decay_of(optimizer), iter([3, 2, *[1] * 100])
        with ts.track(model, optimizer, decay=None if own else made, **offline) as run:
            for _ in run.epochs(EPOCHS):
                for _ in range(checks_per_epoch):
                    for _ in range(STEPS):
                        optimizer.step()
                        if own == "step":
                            made.step()
                    run.check(val_loss=next(values))
                if own == "epoch":
                    made.step()
        (journal,) = offline["directory"].glob("*/journal.jsonl")
        read, curves = [record for record, _ in read_records(journal)], Curves()
        for record in read:
            curves.add(record)
        return curves.for_figure(read[0], read[-1]).cuts

    return train


def test_each_of_several_plateau_cuts_in_a_row_is_marked_with_its_rate(cuts):
    found = cuts(lambda _: ts.PlateauDecay(0.5, patience=1))
    assert found == [(4, 0.5), (5, 0.25), (6, 0.125), (7, 0.0625)]


def test_a_cut_is_found_amid_smooth_decay(cuts):
    found = cuts(lambda _: [ts.ExponentialDecay(0.9), ts.PlateauDecay(0.5, patience=3)])
    assert [check for check, _ in found] == [6]


@pytest.mark.parametrize(
    ("scheduler", "own", "checks_per_epoch"),
    [
        (lambda o: lr_scheduler.OneCycleLR(o, 1.0, EPOCHS * STEPS + 1), "step", 1),
        (lambda o: lr_scheduler.OneCycleLR(o, 1.0, EPOCHS + 1), "epoch", 1),
        (lambda o: ts.Schedule(lr_scheduler.OneCycleLR(o, 1.0, 33), every="step"), None, 1),
        (lambda o: lr_scheduler.CosineAnnealingLR(o, EPOCHS), None, 3),
        (lambda o: lr_scheduler.ExponentialLR(o, 0.5), None, 1),
        (lambda _: [ts.LinearWarmup(6), ts.ExponentialDecay(0.5)], None, 1),
    ],
)
def test_smooth_schedules_and_warm_ups_have_no_cuts(cuts, scheduler, own, checks_per_epoch):
    assert cuts(scheduler, own=own, checks_per_epoch=checks_per_epoch) == []


@pytest.mark.parametrize("own", [None, "epoch"])
def test_the_steps_of_a_scheduler_are_cuts(cuts, own):
    assert cuts(lambda o: lr_scheduler.StepLR(o, 3, 0.5), own=own) == [(3, 0.5), (6, 0.25)]


def test_torchs_plateau_scheduler_cuts_too(cuts):
    found = cuts(lambda o: lr_scheduler.ReduceLROnPlateau(o, factor=0.5, patience=0))
    assert found == [(4, 0.5), (5, 0.25), (6, 0.125), (7, 0.0625)]


def test_steps_reach_the_figure_and_checks_without_recorded_changes_have_no_cuts():
    curves = Curves()
    for index, rate in enumerate([1.0, 0.1]):
        fields = {"index": index, "epoch": 0, "value": 1.0, "rates": (rate,), "step": 50 * index}
        fields |= {"patience_counter": 0, "best_value": 1.0, "best_epoch": 0, "is_best": False}
        curves.add(records.Check(**fields, metrics={}, best_metrics={}, regularization={}))
    shown = curves.for_figure(records.Start(monitor="loss", mode="min"), records.End("done", ""))
    assert (shown.steps, shown.cuts) == ([0, 50], [])
