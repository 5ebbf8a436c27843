"""Whole processes: a script that trains, logs and registers; a sweep; the import; the help page."""

import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

from measure import median_seconds, report, scratch, seconds

SCRIPTS = Path(__file__).with_name("scripts")


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def race(job, contenders, repeats):
    """Each contender takes its turn in each round: in a new folder, then again in that folder."""
    times = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, (script, *arguments) in contenders.items():
            with scratch():
                command = (SCRIPTS / script, *arguments)
                times[name].append([seconds(partial(python, *command)) for _ in range(2)])
    for column, store in enumerate(["a new store", "an existing store"]):
        medians = {name: statistics.median(t[column] for t in ts) for name, ts in times.items()}
        report(f"{job}, {store}", medians.pop("ours"), **medians)


def main():
    contenders = {
        "ours": ["with_trackstop.py", 1],
        "hand-written": ["by_hand.py", 1],
        "hand-written_with_requirements": ["by_hand.py", 1, "torch"],
        "lightning": ["with_lightning.py", "register"],
        "lightning_without_a_registered_model": ["with_lightning.py"],
        "training_alone": ["task.py"],
    }
    race("A whole script", contenders, 3)
    sweep = {
        "ours": ["with_trackstop.py", 20],
        "hand-written_with_requirements": ["by_hand.py", 20, "torch"],
    }
    race("20 registered runs", sweep, 3)
    timed = "import time; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"
    ours, mlflow = (
        statistics.median(float(python("-c", timed.format(name))) for _ in range(5))
        for name in ("trackstop", "mlflow")
    )
    report("import", ours, mlflow=mlflow)
    ours, mlflow = (
        median_seconds(partial(python, "-m", name, "--help"), 5) for name in ("trackstop", "mlflow")
    )
    report("--help", ours, mlflow=mlflow)


if __name__ == "__main__":
    main()
