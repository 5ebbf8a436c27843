"""Usage: RUNS."""

import sys

import task

import trackstop as ts

for number in range(int(sys.argv[1])):
    model, optimizer = task.build()
    options = {"params": {"number": number}, "stop": ts.EarlyStopping(task.PATIENCE)}
    with ts.track(model, optimizer, experiment="race", register="race", **options) as run:
        for _ in run.epochs(task.EPOCHS):
            train_loss, val_loss = task.epoch(model, optimizer)
            run.check(train_loss=train_loss, val_loss=val_loss)
    assert run.result.version
