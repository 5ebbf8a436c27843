"""Compare windows and stop rules for `Average`, on the tasks that report nothing.

    python benchmarks/averaging_settings.py CACHE [--rate 0.01]

An average does not change training, so one training carries them all, and the stop rules are
replayed on its curves. CACHE is a folder that keeps the curves.
"""

import argparse
import copy
import itertools
import json
from dataclasses import replace
from pathlib import Path

import averaging_tasks as tasks
import numpy as np
import torch

import trackstop as ts

RECENCIES = (2, 3, 4, 5, 7, 10, 15)  # Step n has the weight r / (n + r - 1).
RULES = list(itertools.product((1, 2, 3), (0.005, 0.01, 0.02, 0.03, 0.05)))
SEEDS = range(10)
BASELINE = ts.EarlyStopping(7)


def rule(patience, min_delta):
    return ts.EarlyStopping(patience, min_delta=min_delta, relative=True)


def record(task):
    """Validation and test loss at each epoch, of the training weights and of each average."""
    optimizer, steps = task.optimizer(), itertools.count(1)
    models = {str(recency): copy.deepcopy(task.model) for recency in RECENCIES}
    live, *averages = [
        [each for each in model.state_dict().values() if each.is_floating_point()]
        for model in (task.model, *models.values())
    ]

    def update(*_):
        step = next(steps)
        for recency, average in zip(RECENCIES, averages, strict=True):
            torch._foreach_lerp_(average, live, recency / (step + recency - 1))

    optimizer.register_step_post_hook(update)
    models["training"] = task.model
    curves = {name: [] for name in models}
    for _ in range(200):
        task.train_epoch(optimizer)
        for name, model in models.items():
            curves[name].append([task.score(split, model)[0] for split in (1, 2)])
        rules = {name: BASELINE if name == "training" else rule(3, 0.005) for name in curves}
        if all(replay(curves[name], rules[name]).reason == "patience" for name in curves):
            break
    return curves


def replay(curve, stop):
    return ts.replay([validation for validation, _ in curve], stop)


def outcome(curve, stop):
    """Epochs, and the test loss at the best of them."""
    result = replay(curve, stop)
    return np.array([result.checks, curve[result.best_index][1]])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cache", type=Path)
    parser.add_argument("--rate", type=float, default=tasks.Task.rate)
    options = parser.parse_args()
    cache, rate = options.cache, options.rate
    cache.mkdir(exist_ok=True)
    runs = []
    for task, seed in itertools.product(tasks.CHOOSING, SEEDS):
        file = cache / f"curves-{task.__name__}-{seed}-{rate}.json"
        if not file.exists():
            file.write_text(json.dumps(record(replace(tasks.build(task, seed), rate=rate))))
        runs.append(json.loads(file.read_text()))
    print("Epochs and test loss as shares of EarlyStopping(7), by recency:", *RECENCIES)
    for patience, min_delta in RULES:
        print(f"patience {patience} at {min_delta:4.1%}:", end="")
        for recency in RECENCIES:
            ours = [outcome(run[str(recency)], rule(patience, min_delta)) for run in runs]
            theirs = [outcome(run["training"], BASELINE) for run in runs]
            epochs, loss = np.exp(np.log(np.divide(ours, theirs)).mean(0))
            print(f"  {epochs:.2f} {loss:.3f}", end="")
        print()


if __name__ == "__main__":
    main()
