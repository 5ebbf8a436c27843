"""Train real tasks to their stop with `Average`, beside patience and plateau decay.

    python benchmarks/averaging.py CACHE DATA runs [--tasks mnist ner]
    python benchmarks/averaging.py CACHE DATA sweep

Every run is live, through `ts.track`. CACHE is a folder that keeps each finished run's figures,
and DATA holds `wikigold/wikigold.conll.txt`. The test split chooses nothing.
"""

import argparse
import itertools
import json
import random
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from measure import scratch

import averaging_tasks as tasks
import numpy as np
from stopping import table

import trackstop as ts

SEEDS = range(5)
LIMIT = 200
SHORT = ts.EarlyStopping(2, min_delta=0.01, relative=True)
RECIPES = {
    "patience": {"stop": ts.EarlyStopping(7)},
    "plateau": {"stop": ts.EarlyStopping(7), "decay": ts.PlateauDecay()},
    "short rule": {"stop": SHORT},
    "average": {"stop": SHORT, "average": ts.Average()},
}
SWEEPS = {
    "patience": RECIPES["patience"],
    "average and prune": {"stop": [SHORT, ts.Prune()], "average": ts.Average()},
}
SWEEP_SIZE = 30
FIGURES = ("epochs", "test_loss", "wall", "processor")


def train(task, **options):
    """One run. Its times include entering and leaving the block."""
    optimizer, epochs = task.optimizer(), 0
    wall, processor = time.perf_counter(), time.process_time()
    with ts.track(task.model, optimizer, progress=False, **options) as run:
        for _ in run.epochs(LIMIT):
            task.train_epoch(optimizer)
            epochs += 1
            with run.averaged() if "average" in options else nullcontext():
                run.check(val_loss=task.score(1)[0])
    wall, processor = time.perf_counter() - wall, time.process_time() - processor
    test_loss, test_errors = task.score(2)
    return {
        "epochs": epochs,
        "wall": wall,
        "processor": processor,
        "val_loss": run.result.best_value,
        "test_loss": test_loss,
        "test_errors": test_errors,
        "reason": run.result.reason,
    }


def cached(file, work):
    if not file.exists():
        file.write_text(json.dumps(work()))
    return json.loads(file.read_text())


def share(runs, others, figure):
    """The geometric mean of the ratios, pair by pair."""
    ratios = [run[figure] / other[figure] for run, other in zip(runs, others, strict=True)]
    return np.exp(np.mean(np.log(ratios)))


def shares(runs, others):
    return [f"{share(runs, others, figure):.3f}" for figure in FIGURES]


def mean_errors(runs):
    errors = [run["test_errors"] for run in runs]
    return "" if None in errors else f"{np.mean(errors):.1%}"


def one_run(task, seed, data, options):
    return train(tasks.build(task, seed, data), offline=True, **options)


def compare_recipes(cache, data, chosen):
    runs = {task.__name__: {recipe: [] for recipe in RECIPES} for task in chosen}
    for task, seed, recipe in itertools.product(chosen, SEEDS, RECIPES):
        file = cache / f"run-{task.__name__}-{seed}-{recipe}.json"
        figures = cached(file, partial(one_run, task, seed, data, RECIPES[recipe]))
        runs[task.__name__][recipe].append(figures)
    pooled = {recipe: [run for task in runs.values() for run in task[recipe]] for recipe in RECIPES}
    for baseline in ("patience", "plateau"):
        print(f"As shares of {baseline}:\n")
        rows = [[recipe, *shares(pooled[recipe], pooled[baseline])] for recipe in RECIPES]
        table(["recipe", *FIGURES], rows)
        rows = []
        for name, task in runs.items():
            ours, theirs = task["average"], task[baseline]
            wins = sum(a["test_loss"] < b["test_loss"] for a, b in zip(ours, theirs, strict=True))
            epochs = np.mean([run["epochs"] for run in theirs])
            errors = map(mean_errors, (theirs, ours))
            rows.append([name, f"{epochs:.0f}", *shares(ours, theirs), wins, *errors])
        table(["average on", "their epochs", *FIGURES, "seeds won", "their errors", "ours"], rows)


def one_sweep(task, seed, way):
    """Random rates, batches and dropout on one split. Both ways get the same trials in turn."""
    draw, trials = random.Random(seed), []
    for _ in range(SWEEP_SIZE):
        trial = tasks.build(task, seed)
        trial.rate, trial.batch = 10 ** draw.uniform(-3.5, -1.5), draw.choice([32, 64, 128])
        dropout = draw.uniform(0, 0.5)
        for layer in trial.model.modules():
            if isinstance(layer, tasks.nn.Dropout):
                layer.p = dropout
        trials.append(train(trial, experiment=f"{task.__name__} {seed} {way}", **SWEEPS[way]))
    # A pruned run is not registered, so it cannot win.
    winner = min(
        (each for each in trials if each["reason"] != "pruned"), key=lambda t: t["val_loss"]
    )
    totals = {key: sum(each[key] for each in trials) for key in ("epochs", "wall", "processor")}
    return winner | totals | {"pruned": sum(each["reason"] == "pruned" for each in trials)}


def compare_sweeps(cache, chosen):
    rows, sweeps = [], {way: [] for way in SWEEPS}
    for task in chosen:
        for way, found in sweeps.items():
            file = cache / f"sweep-{task.__name__}-{way}.json"
            found.append(cached(file, partial(one_sweep, task, 0, way)))
        theirs, ours = (found[-1:] for found in sweeps.values())
        counts = theirs[0]["epochs"], ours[0]["pruned"]
        rows.append(
            [task.__name__, *counts, *shares(ours, theirs), *map(mean_errors, (theirs, ours))]
        )
    rows.append(["all", "", "", *shares(*reversed(sweeps.values())), "", ""])
    print(f"Sweeps of {SWEEP_SIZE} with Average and Prune, as shares of EarlyStopping(7):\n")
    table(["task", "their epochs", "pruned", *FIGURES, "their errors", "ours"], rows)


def main():
    by_name = {task.__name__: task for task in tasks.REPORTING}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cache", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("what", choices=["runs", "sweep"])
    parser.add_argument("--tasks", nargs="+", choices=by_name)
    options = parser.parse_args()
    cache, data = options.cache.resolve(), options.data.resolve()
    cache.mkdir(exist_ok=True)
    chosen = [by_name[name] for name in options.tasks or ()]
    with scratch():
        # A process's first run pays for imports, and a store's first for its tables.
        train(tasks.build(tasks.cells, 0), offline=options.what == "runs", **RECIPES["average"])
        if options.what == "runs":
            compare_recipes(cache, data, chosen or tasks.REPORTING)
        else:
            compare_sweeps(cache, chosen or [tasks.mnist, tasks.diamonds, tasks.tweets])


if __name__ == "__main__":
    main()
