"""What logging adds to a training step, and how soon every point is stored."""

import statistics
import time
from contextlib import contextmanager, redirect_stderr
from functools import partial
from pathlib import Path

from measure import report, scratch, seconds, shown

import mlflow
import torch
from ignite.handlers.mlflow_logger import MLflowLogger as IgniteLogger
from lightning.pytorch.loggers import MLFlowLogger as LightningLogger
from mlflow.entities import Metric
from support.servers import mlflow_server
from torch import nn

import trackstop as ts
from trackstop.store.connection import connect

STEPS, PEER_STEPS, ROUNDS = 10_000, 400, 5


class Training:
    """A real step of about 0.44 ms on the machine that the targets were set on."""

    def __init__(self):
        self.model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)
        self.x, self.y = torch.randn(256, 64), torch.randint(10, (256,))

    def per_step(self, steps, log=lambda metrics, step: None):
        began = time.perf_counter()
        for step in range(steps):
            loss = nn.functional.cross_entropy(self.model(self.x), self.y)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            value = loss.item()
            log({"loss": value, "a": value + 1, "b": value + 2, "c": value + 3}, step)
        return (time.perf_counter() - began) / steps


@contextmanager
def ours(training, uri, **options):
    options = {
        "tracking_uri": uri,
        "experiment": "ours",
        "progress": False,
        "timeout": 60,
        **options,
    }
    with ts.track(training.model, training.optimizer, **options) as run:
        yield lambda metrics, step: run.log(metrics)
    assert run.result.synced or options.get("offline")


@contextmanager
def fluent(training, uri, synchronous):
    mlflow.set_tracking_uri(uri)
    with mlflow.start_run():
        yield partial(mlflow.log_metrics, synchronous=synchronous)


@contextmanager
def lightning(training, uri):
    logger = LightningLogger(tracking_uri=uri)
    yield logger.log_metrics
    logger.finalize()


@contextmanager
def ignite(training, uri):
    with IgniteLogger(uri) as logger:
        yield logger.log_metrics


def added(training, logger, uri, steps):
    """The time that a logger adds to each step: in the loop, and until all is stored."""
    before = training.per_step(1000)
    began = time.perf_counter()
    with logger(training, uri) as log:
        in_loop = training.per_step(steps, log)
    in_all = (time.perf_counter() - began) / steps
    bare = (before + training.per_step(1000)) / 2
    return in_loop - bare, in_all - bare, bare


def per_point_of_log_batch(uri, batches=20):
    client = connect(uri)
    run_id = client.create_run("0").info.run_id

    def send():
        for batch in range(batches):
            steps = range(batch * 250, batch * 250 + 250)
            now = int(time.time() * 1000)
            client.log_batch(run_id, [Metric(k, s / 7, now, s) for s in steps for k in "abcd"])

    return seconds(send) / (batches * 1000)


def burst(training, uri, calls, **options):
    with ours(training, uri, **options) as log:
        for step in range(calls):
            log(dict.fromkeys("abcd", step / 7), step)


def side_by_side(store, uri):
    training = Training()
    burst(training, uri, 10)  # Starts the shipper, as MLflow's import has been paid for too.
    peers = {
        "mlflow": partial(fluent, synchronous=True),
        "mlflow_async": partial(fluent, synchronous=False),
        "lightning": lightning,
        "ignite": ignite,
    }
    theirs = {name: added(training, peer, uri, PEER_STEPS) for name, peer in peers.items()}
    rounds = [added(training, ours, uri, STEPS) for _ in range(ROUNDS)]
    in_loop, in_all, bare = map(statistics.median, zip(*rounds, strict=True))
    job = f"{store}, four metrics on a step of {shown(bare)}"
    report(f"{job}, added to the loop", in_loop, **{name: t[0] for name, t in theirs.items()})
    report(f"{job}, added until stored", in_all, **{name: t[1] for name, t in theirs.items()})
    floor = per_point_of_log_batch(uri)
    stored = seconds(partial(burst, training, uri, 10_000)) / 40_000
    report(f"{store}, a point of a burst of 40,000", stored, log_batch=floor)
    for calls in (25, 25_000):
        burst(training, uri, calls, offline=True, directory="offline")
        took = seconds(partial(ts.sync, "offline"))
        report(f"{store}, sync of {4 * calls:,} points", took, log_batch=4 * calls * floor)


def calls_alone():
    """Means over many calls, so the time that goes into writing the journal is in them."""
    model = Training().model
    for count in (1, 4, 100, 1000):
        floats = {f"m{i}": i / 7 for i in range(count)}
        tensors = {key: torch.tensor(value) for key, value in floats.items()}
        calls = 200_000 // count
        with ts.track(model, offline=True, directory="alone", progress=False) as run:
            for kind, metrics in (("floats", floats), ("tensors", tensors)):
                took = seconds(lambda: [run.log(**metrics) for _ in range(calls)])  # noqa: B023
                report(f"log of {count:,} {kind}", took / calls)
            run.check(val_loss=0)
            took = seconds(lambda: [run.check(floats, val_loss=1) for _ in range(300)])  # noqa: B023
            report(f"check of {count:,} more metrics, no new best", took / 300)


def displays():
    import os
    import pty
    import threading

    def checks(progress):
        options = {"offline": True, "directory": "alone", "stop": ts.EarlyStopping(10**6)}
        with ts.track(nn.Linear(1, 1), progress=progress, **options) as run:
            return seconds(lambda: [run.check(val_loss=1) for _ in run.epochs(20_000)]) / 20_000

    screen, terminal = pty.openpty()
    threading.Thread(
        target=lambda: all(iter(partial(os.read, screen, 9999), b"")), daemon=True
    ).start()
    silent = checks(False)
    for kind, target in (("live display", os.dup(terminal)), ("plain lines", "lines.txt")):
        with open(target, "w") as stream, redirect_stderr(stream):
            took = checks(None)
        report(f"an epoch with one check and the {kind}", took, silent=silent)


def main():
    with scratch() as folder:
        calls_alone()
        displays()
        connect(create=True)
        side_by_side("SQLite", f"sqlite:///{folder / 'mlflow.db'}")
        Path("server").mkdir()
        with mlflow_server(folder / "server") as url:
            side_by_side("HTTP", url)


if __name__ == "__main__":
    main()
