"""Judge TrendStopping and Prune on recorded curves, beside patience and Optuna's pruners.

    python benchmarks/stopping.py DATA trend
    python benchmarks/stopping.py DATA prune [--sweeps 40]

DATA holds `curves/*.jsonl`, or those files themselves: one curve a line, with `source`, `task`,
`metric`, `mode` and `valid`. The tasks on which the rules were designed are left out.
"""

import argparse
import json
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

import trackstop as ts

TUNING_TASKS = {
    *("criteo1tb", "imagenet_vit", "ogbg"),
    *("cifar10_3c3d", "mnist_vae", "tolstoi_char_rnn"),
    *("cifar10", "video_action"),
}
PATIENCES = (5, 7, 10, 15, 20, 30)
MIN_GAINS = (1, 0.7, 0.5, 0.35, 0.25, 0.18, 0.14, 0.1, 0.07, 0.05, 0.035, 0.02, 0.01, 0.003)
SWEEP_SIZE = 30


def read_groups(folder, tuning, keep_lines):
    """Curves by (source, task, metric), turned so that lower is better."""
    groups = defaultdict(list)
    for file in sorted([*folder.glob("*.jsonl"), *folder.glob("curves/*.jsonl")]):
        for row in map(json.loads, file.read_text(encoding="utf-8").splitlines()):
            curve = np.array(row["valid"], float) * (1 if row["mode"] == "min" else -1)
            if is_a_line(curve) and not keep_lines:
                print(f"Left out, as a straight line is no measurement: {row.get('id')}\n")
            elif (row["task"] in TUNING_TASKS) == tuning and np.isfinite(curve).any():
                groups[row["source"], row["task"], row["metric"]].append(curve)
    if not groups:
        raise SystemExit(f"{folder} holds no curves to judge.")
    return groups


def is_a_line(curve):
    """Whether every step is the same fall, as when a log's progress counter was parsed."""
    steps = np.diff(curve)
    return len(steps) > 1 and steps[0] < 0 and np.allclose(steps, steps[0], rtol=1e-3, atol=0)


def first(curve):
    return curve[np.isfinite(curve)][0]


def best(curve):
    return np.min(curve[np.isfinite(curve)], initial=np.inf)


def span(curves):
    """The best value of all, and its distance from the median first value."""
    lowest = min(map(best, curves))
    return lowest, np.median([first(curve) for curve in curves]) - lowest


def learned(curves):
    """The runs that gained a tenth of their task's span, or 5% of their own first value."""
    _, scale = span(curves)
    return [c for c in curves if first(c) - best(c) > min(0.1 * scale, 0.05 * abs(first(c)))]


def pools(keys):
    """Name and mask of all rows, of each source, and of each task's metric."""
    yield "all", np.ones(len(keys), bool)
    for source in sorted({key[0] for key in keys}):
        yield source, np.array([key[0] == source for key in keys])
    for group in sorted(set(keys)):
        yield " ".join(group[1:]), np.array([key == group for key in keys])


def table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()


def stop_one(curve, rule):
    """Checks spent, their share of the curve, and the share of its improvement missed."""
    checks = ts.replay(curve, rule).checks
    kept = min(best(curve[:checks]), first(curve))
    return checks, checks / len(curve), (kept - best(curve)) / (first(curve) - best(curve))


def savings(patience, trend, cost):
    """The share of `cost` (a column) that the trend front saves at each patience's regret.

    The front is interpolated between its settings, and ends at training in full.
    """
    front = trend[np.lexsort((trend[:, cost], trend[:, 2]))]
    cheapest = np.minimum.accumulate(front[:, cost])
    return 1 - np.interp(patience[:, 2], front[:, 2], cheapest) / patience[:, cost]


def judge_trend(groups):
    keys, curves = zip(*[(key, c) for key, g in groups.items() for c in learned(g)], strict=True)
    rules = {f"EarlyStopping({n})": ts.EarlyStopping(n) for n in PATIENCES}
    rules |= {f"TrendStopping({gain})": ts.TrendStopping(gain) for gain in MIN_GAINS}
    rules["no rule"] = None
    scores = np.array([[stop_one(curve, rule) for rule in rules.values()] for curve in curves])
    print(f"{len(curves)} of {sum(map(len, groups.values()))} curves learned.\n")
    means = zip(rules, scores.mean(0), strict=True)
    table(
        ["rule", "mean checks", "mean share of the curve", "mean regret"],
        [[name, f"{n:.1f}", f"{share:.1%}", f"{regret:.2%}"] for name, (n, share, regret) in means],
    )
    rows = []
    for name, mask in pools(keys):
        patience, trend = np.split(scores[mask].mean(0), [len(PATIENCES)])
        saved, by_share = savings(patience, trend, 0), savings(patience, trend, 1)
        figures = [*saved, saved.mean(), by_share.mean()]
        rows.append([name, mask.sum(), *(f"{each:.0%}" for each in figures)])
    print("Checks saved at the mean regret of each patience:\n")
    table(["curves", "count", *PATIENCES, "mean", "mean, by share"], rows)


def sweep_with_rules(stop, curves):
    """Run the curves in turn; each sees the earlier ones up to where they stopped."""
    done = []
    for curve in curves:
        checks = ts.replay(curve, stop, siblings=done).checks
        done.append(curve[:checks].tolist())
    return [len(each) for each in done]


def sweep_with_optuna(make_pruner, curves):
    """The same in a real Optuna study, with EarlyStopping(20) beside the pruner."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        study_name=repr(first(curves[0])),  # Hyperband draws its brackets from the name.
        sampler=optuna.samplers.RandomSampler(0),
        pruner=make_pruner(optuna.pruners, max(map(len, curves))),
    )
    spent = []
    for curve in curves:
        trial = study.ask()
        for checks in range(1, ts.replay(curve, ts.EarlyStopping(20)).checks + 1):
            trial.report(curve[checks - 1], checks)
            if trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, best(curve[:checks]))
        spent.append(checks)
    return spent


def sweepers():
    """The ways to run a sweep. The first is the baseline."""
    ways = {f"EarlyStopping({n})": partial(sweep_with_rules, ts.EarlyStopping(n)) for n in (7, 20)}
    for caution in (0.7, 1, 1.3, 1.6):
        rules = [ts.EarlyStopping(20), ts.Prune(caution)]
        ways[f"Prune({caution})"] = partial(sweep_with_rules, rules)
    pruners = {
        "median": lambda p, _: p.MedianPruner(),
        "halving at 2, 4, 8": lambda p, _: p.SuccessiveHalvingPruner(2, reduction_factor=2),
        "halving at 4, 8, 16": lambda p, _: p.SuccessiveHalvingPruner(4, reduction_factor=2),
        "halving at 8, 16, 32": lambda p, _: p.SuccessiveHalvingPruner(8, reduction_factor=2),
        "Hyperband": lambda p, longest: p.HyperbandPruner(max_resource=longest),
    }
    return ways | {f"Optuna {name}": partial(sweep_with_optuna, p) for name, p in pruners.items()}


def score_sweep(sweeper, curves):
    """Checks spent, and the regret of the winner."""
    spent = sweeper(curves)
    lowest, scale = span(curves)
    winner = min(best(curve[:checks]) for curve, checks in zip(curves, spent, strict=True))
    return sum(spent), (winner - lowest) / scale


def judge_prune(groups, sweeps):
    random, ways = np.random.default_rng(0), sweepers()
    groups = {key: group for key, group in groups.items() if len(group) >= SWEEP_SIZE}
    means = []
    for group in groups.values():
        draws = [[group[i] for i in random.permutation(len(group))] for _ in range(sweeps)]
        scores = [[score_sweep(way, d[:SWEEP_SIZE]) for way in ways.values()] for d in draws]
        means.append(np.mean(scores, 0))
    checks, regret = np.moveaxis(np.array(means), 2, 0)
    shares = checks / checks[:, :1]
    rows = [
        [name, *map("{:.2f}, {:.2%}".format, shares[mask].mean(0), regret[mask].mean(0))]
        for name, mask in pools(list(groups))
    ]
    print(f"Checks as a share of EarlyStopping(7)'s, and regret; {sweeps} sweeps a metric:\n")
    table(["curves", *ways], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("rule", choices=["trend", "prune"])
    parser.add_argument("--sweeps", type=int, default=40, help="sweeps drawn for each metric")
    parser.add_argument("--tuning", action="store_true", help="use the tuning tasks instead")
    parser.add_argument("--keep-lines", action="store_true", help="keep exactly straight curves")
    options = parser.parse_args()
    groups = read_groups(options.data, options.tuning, options.keep_lines)
    if options.rule == "trend":
        judge_trend(groups)
    else:
        judge_prune(groups, options.sweeps)


if __name__ == "__main__":
    main()
