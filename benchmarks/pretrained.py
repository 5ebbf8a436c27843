"""What registering a fine-tuned model adds to untracked training, beside doing it by hand.

    python benchmarks/pretrained.py [repeats]

By hand is `save_pretrained` at each best, and `mlflow.transformers.log_model` with requirements
given. Each training is a process of its own, in a new folder whose SQLite store exists. Its time
runs from a warmed-up model to the end of the process, and so includes the imports of trackstop and
MLflow. That time is cut into stages, and each counts with its quickest repeat: noise only ever adds
time, while background work slows the same epoch in every repeat. The three sides
take turns. If untracked training gets much less than a whole core, the machine is too busy for any
figure but the processor times. distilgpt2 and DistilBERT are downloaded if they are not cached.
"""

import json
import shutil
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path

from measure import scratch

import numpy as np

from trackstop.store.connection import connect

SCRIPT = Path(__file__).parent / "scripts" / "fine_tune.py"
JOBS = {"lora": "LoRA on distilgpt2", "full": "DistilBERT in full"}
SIDES = ("untracked", "by hand", "trackstop")
MB = 1e6
# Which of a training's stages belong together. Epochs and checks take turns.
STAGES = {
    "start": slice(0, 1),
    "epochs": slice(1, -2, 2),
    "checks": slice(2, -2, 2),
    "end": slice(-2, -1),
    "exit": slice(-1, None),
}


def train(job, side, home):
    """The figures of one training, in seconds and bytes."""
    work = home / "work"
    work.mkdir()
    shutil.copy(home / "empty.db", work / "mlflow.db")
    done = subprocess.run([sys.executable, SCRIPT, job, side], cwd=work, capture_output=True)
    ended = time.time()
    if done.returncode:
        sys.exit(done.stderr.decode())
    report = json.loads(done.stdout.splitlines()[-1])
    stored = sum(file.stat().st_size for file in (work / "mlruns").rglob("*") if file.is_file())
    shutil.rmtree(work)
    stages = np.diff([*report.pop("marks"), ended])
    return report | {"stages": stages, "stored": stored}


def least(trials):
    return {name: np.min([trial[name] for trial in trials], axis=0) for name in trials[0]}


def show(side, own, untracked):
    added = own["stages"] - untracked["stages"]
    foreground = own["foreground"] - untracked["foreground"]
    parts = ", ".join(f"{name} {added[stages].sum():.2f}" for name, stages in STAGES.items())
    print(
        f"  {side}: adds {added.sum():.2f} s ({parts}), stores {own['stored'] / MB:,.1f} MB, "
        f"adds {(own['peak'] - untracked['peak']) / MB:,.0f} MB of peak memory\n"
        f"    processor time before the exit: {foreground:.1f} s more in the training thread, "
        f"{own['background']:.1f} s beside it; {own['shipper'] / MB:,.0f} MB in other processes",
        flush=True,
    )


def main(repeats):
    with scratch() as home:
        # Artifacts go to mlruns/ of the folder in which a store was made.
        (home / "work").mkdir()
        with chdir(home / "work"):
            connect(create=True)
        shutil.move(home / "work" / "mlflow.db", home / "empty.db")
        shutil.rmtree(home / "work")
        for job, title in JOBS.items():
            trials = {side: [] for side in SIDES}
            for _ in range(repeats):
                for side in SIDES:
                    trials[side].append(train(job, side, home))
            untracked = least(trials.pop("untracked"))
            seconds, peak = untracked["stages"].sum(), untracked["peak"]
            share = untracked["foreground"] / untracked["stages"][:-1].sum()
            print(f"{title}: untracked {seconds:.1f} s, {peak / MB:,.0f} MB, {share:.0%} of a core")
            for side, own in trials.items():
                show(side, least(own), untracked)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2)
