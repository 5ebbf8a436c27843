"""Runs whose validation values are given in advance, and whose weights name their epoch."""

import subprocess
import sys
import textwrap

import torch
from torch import nn

import trackstop as ts


def small_model():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 2))


def stamp(model, epoch):
    """Change every weight and buffer in place, to values that only this epoch has."""
    generator = torch.Generator().manual_seed(epoch)
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.copy_(torch.rand(tensor.shape, generator=generator) + epoch)
    return model


def weights_at(epoch):
    return stamp(small_model(), epoch).state_dict()


def assert_same(actual, expected):
    """Equal bit for bit."""
    actual = actual.state_dict() if isinstance(actual, nn.Module) else actual
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def play(values, model=None, optimizer=None, *, after=None, **options):
    """Check each value, or mapping of metrics, in turn. `after(run, epoch)` ends each epoch."""
    model = small_model() if model is None else model
    with ts.track(model, optimizer, **{"progress": False, **options}) as run:
        run.model, run.decisions = model, []
        for epoch in run.epochs(len(values)):
            stamp(model, epoch)
            if options.get("register"):
                model.eval()(torch.zeros(2, 3))
            value = values[epoch]
            run.decisions.append(
                run.check(value if isinstance(value, dict) else {"val_loss": value})
            )
            if after:
                after(run, epoch)
    return run


def curve(client, run_id, key):
    """A metric's (step, value) points, in order of step."""
    return sorted((point.step, point.value) for point in client.get_metric_history(run_id, key))


def values_of(client, run_id, key):
    return [value for _, value in curve(client, run_id, key)]


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "trackstop"]


def python(source, *arguments, check=True, **options):
    """Run `source` in a fresh interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert not check or done.returncode == 0, done.stderr
    return done
