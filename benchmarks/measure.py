"""What the benchmarks share: a scratch folder, a timer and a way to print a row."""

import logging
import os
import statistics
import sys
import tempfile
import time
from contextlib import chdir, contextmanager
from pathlib import Path

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
os.environ.pop("MLFLOW_TRACKING_URI", None)
sys.path.append(str(Path(__file__).parents[1] / "tests"))
logging.getLogger("alembic").setLevel(logging.WARNING)


@contextmanager
def scratch():
    """Work in a new, empty folder."""
    with tempfile.TemporaryDirectory(prefix="trackstop-bench-") as folder, chdir(folder):
        yield Path(folder)


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def median_seconds(work, repeats, between=lambda: None):
    """The median time of `work`; `between` runs untimed before each."""
    return statistics.median([(between(), seconds(work))[1] for _ in range(repeats)])


def shown(duration):
    for unit, size in (("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if abs(duration) >= size or unit == "us":
            return f"{duration / size:,.{2 if abs(duration) < 10 * size else 0}f} {unit}"
    raise AssertionError


def report(job, ours, **others):
    """Print our time, and each other one with its ratio to ours."""
    beside = "".join(
        f"; {name.replace('_', ' ')} {shown(time)} ({time / ours:,.2f}x)"
        if ours > 0
        else f"; {name} {shown(time)}"
        for name, time in others.items()
    )
    print(f"{job}: trackstop {shown(ours)}{beside}", flush=True)
