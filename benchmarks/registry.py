"""`compare` and `promote` over 5,000 runs, beside one paged `search_runs`.

Run it with `python benchmarks/registry.py [--runs N] [--repeats N]`.
"""

import argparse
import gc
import random
import sqlite3
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import measure  # noqa: F401 - sets the environment and the path.

from support.servers import mlflow_server

import trackstop as ts
from trackstop.store import names
from trackstop.store.connection import connect, every
from trackstop.store.uris import sqlite_uri

TARGET = 1.3
NAME = "sweep"


def run_rows(experiment_id, number, value):
    """The rows of one registered run, by table, with about as much in it as a real one."""
    run_id, model = {"run_uuid": f"{number:032x}"}, {"name": NAME, "version": number}
    score = {names.MONITOR: "val_loss", names.MODE: "min", names.STOP_REASON: "patience"}
    score |= {names.BEST_VALUE: repr(value), names.BEST_EPOCH: "9", names.FORMAT: "pt2"}
    score |= {names.TOKEN: f"{number:032x}", names.MODEL_ID: f"m-{number:032x}"}
    tags = {**score, names.MODEL_NAME: NAME, names.MODEL_VERSION: number, "mlflow.user": "ann"}
    params = {f"fixed.{i}": i for i in range(12)} | {f"swept.{i}": value * i for i in (1, 2, 3)}
    metrics = ["val_loss", "train_loss", "best_val_loss", "best_epoch", "epoch", "lr"]
    run = {"name": f"run-{number}", "status": "FINISHED", "lifecycle_stage": "active"}
    run |= {"experiment_id": experiment_id, "start_time": number, "user_id": "ann"}
    version = {"run_id": run_id["run_uuid"], "status": "READY", "current_stage": "None"}
    version |= {"creation_time": number, "last_updated_time": number, "source": "model"}
    point = {"value": value, "step": 9, "timestamp": 0, "is_nan": False}
    return {
        "runs": [run_id | run | {"artifact_uri": "artifacts"}],
        "tags": [run_id | {"key": k, "value": v} for k, v in tags.items()],
        "params": [run_id | {"key": k, "value": v} for k, v in params.items()],
        "latest_metrics": [run_id | point | {"key": key} for key in metrics],
        "model_versions": [model | version],
        "model_version_tags": [model | {"key": k, "value": v} for k, v in score.items()],
    }


def build(file, runs):
    """Fill a store by SQL, as the client would take minutes. Returns the experiment's id."""
    client = connect(sqlite_uri(file), create=True)
    experiment_id = client.create_experiment(NAME, artifact_location=str(file.parent))
    client.create_registered_model(NAME)
    tables, values = defaultdict(list), random.Random(0)
    for number in range(1, runs + 1):
        for table, rows in run_rows(experiment_id, number, values.random()).items():
            tables[table] += rows
    with closing(sqlite3.connect(file)) as database, database:
        for table, rows in tables.items():
            columns, slots = ", ".join(rows[0]), ", ".join(f":{key}" for key in rows[0])
            database.executemany(f"INSERT INTO {table} ({columns}) VALUES ({slots})", rows)
    return experiment_id


def timed(label, uri, experiment_id, runs, repeats):
    """Time the jobs in turn, so that a busy machine slows them alike, and print the best times."""
    client = connect(uri)
    aliases = (f"{label}-{i}" for i in range(repeats))
    jobs = {
        "search_runs": lambda: (
            len([*every(client.search_runs, experiment_ids=[experiment_id])]) == runs
        ),
        "compare": lambda: len(ts.compare(NAME, tracking_uri=uri)) == runs,
        "promote": lambda: ts.promote(NAME, alias=next(aliases), tracking_uri=uri).promoted,
    }
    times = defaultdict(list)
    for _ in range(repeats):
        for job, call in jobs.items():
            gc.collect()
            start = time.perf_counter()
            assert call(), job
            times[job].append(time.perf_counter() - start)
    floor = min(times.pop("search_runs"))
    print(f"{label}, {runs:,} runs: paged search_runs {floor:.2f} s")
    for job, seconds in times.items():
        ratio = min(seconds) / floor
        verdict = "met" if ratio <= TARGET else "MISSED"
        print(f"  {job} {min(seconds):.2f} s, {ratio:.2f} times (at most {TARGET}: {verdict})")


def main(runs=5000, repeats=3):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "mlflow.db")
        experiment_id = build(file, runs)
        timed("SQLite", sqlite_uri(file), experiment_id, runs, repeats)
        with mlflow_server(Path(folder)) as url:
            timed("HTTP", url, experiment_id, runs, repeats)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5000)
    parser.add_argument("--repeats", type=int, default=3)
    main(**vars(parser.parse_args()))
