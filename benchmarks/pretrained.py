"""What registering a fine-tuned model adds to untracked training, beside doing it by hand.

    python benchmarks/pretrained.py [repeats]

By hand is `save_pretrained` at each best, and `mlflow.transformers.log_model` with requirements
given. Each training is a process of its own, in a new folder whose SQLite store exists. Its time
runs from the loaded model to the end of the process, and so includes the imports of trackstop and
MLflow. The three sides take turns. distilgpt2 and DistilBERT are downloaded if they are not cached.
"""

import json
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path

from measure import scratch

from trackstop.store.connection import connect

SCRIPT = Path(__file__).parent / "scripts" / "fine_tune.py"
JOBS = {"lora": "LoRA on distilgpt2", "full": "DistilBERT in full"}
SIDES = ("untracked", "by hand", "trackstop")
MB = 1e6


def train(job, side, home):
    """The seconds, peak memory and stored bytes of one training, and its shipper's memory."""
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
    return ended - report["began"], report["peak"], stored, report["children"]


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
            medians = {
                side: [statistics.median(each) for each in zip(*rows, strict=True)]
                for side, rows in trials.items()
            }
            base_time, base_peak, *_ = medians.pop("untracked")
            print(f"{title}: untracked {base_time:.1f} s and {base_peak / MB:,.0f} MB")
            for side, (seconds, peak, stored, shipper) in medians.items():
                beside = f", and {shipper / MB:,.0f} MB in the shipper" if shipper else ""
                print(
                    f"  {side}: adds {seconds - base_time:.2f} s, stores {stored / MB:,.1f} MB, "
                    f"adds {(peak - base_peak) / MB:,.0f} MB of peak memory{beside}",
                    flush=True,
                )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2)
