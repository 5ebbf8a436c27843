"""A million logged points and 10,000 checks: memory and time, live and after an outage.

Run it with `python benchmarks/scale.py [--checks N]`; there are 100 points to a check. Time is
the processor time of each process, so that other work on the machine does not bend the line.
"""

import argparse
import sqlite3
import sys
import tempfile
import time
from contextlib import ExitStack, chdir, closing
from itertools import pairwise
from pathlib import Path

import measure  # noqa: F401 - sets the environment and the path.

import psutil
import torch
from support.delivered import folder_in, shippers
from support.proxy import Proxy, status
from support.servers import mlflow_server, wait_for

import trackstop as ts
from trackstop.journal.receipt import Receipt

POINTS_PER_CHECK = 100
PARTS = 4
# From the first quarter to the last: megabytes of growth, and the ratio of the times.
MOST_GROWTH, MOST_SLOWDOWN = 25, 1.5


def sample(process):
    return sum(process.cpu_times()[:2]), process.memory_info().rss / 1e6


def train_part(run, part, checks):
    for index in range(part * checks, (part + 1) * checks):
        for step in range(POINTS_PER_CHECK):
            run.log(train_loss=1 / (index + step + 1))
        run.check(val_loss=1 / (index + 1))  # Each is a new best.


def timed(proxy, name, checks, *, outage):
    """The run's result, and samples of trainer and shipper around each quarter of the work."""
    me, ends = psutil.Process(), []
    options = {"experiment": name, "tracking_uri": proxy.url, "directory": name, "timeout": 60}
    with ts.track(torch.nn.Linear(64, 64), progress=False, **options) as run, ExitStack() as down:
        folder = folder_in(Path(name))

        def delivered(offset):
            wait_for(lambda: Receipt.load(folder.receipt).offset >= offset, 3600)
            return sample(shippers()[0])

        shipper, trainer = [delivered(folder.journal.stat().st_size)], [sample(me)]
        if outage:
            down.enter_context(proxy.inject(status(503)))
        for part in range(PARTS):
            began = time.process_time()
            train_part(run, part, checks // PARTS)
            # Only the loop's time counts: the proxy works in this process too.
            trainer.append((trainer[-1][0] + time.process_time() - began, sample(me)[1]))
            ends.append(folder.journal.stat().st_size)
            if not outage:
                shipper.append(delivered(ends[-1]))
        down.close()
        shipper += [delivered(end) for end in ends if outage]
    return run.result, {"trainer": trainer, "shipper": shipper}


def count(store, run_id, key):
    with closing(sqlite3.connect(store)) as database:
        query = "select count(*), count(distinct step) from metrics where run_uuid = ? and key = ?"
        return database.execute(query, (run_id, key)).fetchone()


def report(who, samples):
    """Print one process's quarters, and return whether they are flat and linear."""
    clocks, megabytes = zip(*samples, strict=True)
    seconds = [after - before for before, after in pairwise(clocks)]
    growth, slowdown = megabytes[-1] - megabytes[1], seconds[-1] / seconds[0]
    print(f"  {who} seconds   ", *(f"{each:7.2f}" for each in seconds), f"  x{slowdown:.2f}")
    print(f"  {who} megabytes ", *(f"{each:7.0f}" for each in megabytes[1:]), f"  {growth:+.0f}")
    return growth <= MOST_GROWTH and slowdown <= MOST_SLOWDOWN


def main(arguments=None):
    """Print the figures of each quarter; return 1 if a target is missed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", type=int, default=10_000)
    checks, met = parser.parse_args(arguments).checks // PARTS * PARTS, []
    for name in ("live", "outage"):
        with (
            tempfile.TemporaryDirectory() as folder,
            mlflow_server(Path(folder)) as server,
            Proxy(server) as proxy,
            chdir(folder),
        ):
            began = time.monotonic()
            result, samples = timed(proxy, name, checks, outage=name == "outage")
            seconds = time.monotonic() - began
            arrived = [count("mlflow.db", result.run_id, key) for key in ("train_loss", "val_loss")]
        print(f"{name}: {arrived[0][0]:,} points and {arrived[1][0]:,} checks in {seconds:.0f} s")
        met += [result.synced, arrived == [(checks * POINTS_PER_CHECK,) * 2, (checks,) * 2]]
        met += [report(who, samples[who]) for who in samples]
    print("targets met" if all(met) else "a target is missed")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
