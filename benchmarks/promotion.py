"""How often `promote(evaluate=...)` promotes a challenger that is no better, and one that is.

Simulated scores go through the test that `promote` uses. Run it with
`python benchmarks/promotion.py [--trials N]`.
"""

import argparse

import numpy as np

from trackstop.registry.paired import paired_gain

TARGET = 0.05
CONFIDENCE = 0.95


def normal(random, shape, gain):
    """Losses that share each example's difficulty. The differences have a deviation of 1."""
    losses = random.normal(0, 0.5**0.5, shape) + random.normal(0, 2, (shape[0], 1, shape[2]))
    losses[:, 1:] -= gain
    return losses


def skewed(random, shape, gain):
    """Log-normal losses with a mean of 1, as a cross-entropy has: most are small, a few huge."""
    difficulty = random.normal(0, 0.7, (shape[0], 1, shape[2]))
    losses = np.exp(random.normal(0, 0.7, shape) + difficulty - 0.49)
    losses[:, 1:] *= 1 - gain
    return losses


def zero_or_one(random, shape, gain):
    """Errors of classifiers that are wrong on a tenth of the examples, half of them the same."""
    rates = np.full((shape[1], 1), 0.05 - gain)
    rates[0] = 0.05
    hard = random.random((shape[0], 1, shape[2])) < 0.05
    return (hard | (random.random(shape) < rates / 0.95)).astype(float)


def rarely_far_worse(random, shape, gain):
    """The test's worst case: equal means, but only the challengers have a long tail."""
    losses = random.exponential(1 - gain, shape)
    losses[:, 0] = random.normal(1, 0.5, (shape[0], shape[2]))
    return losses


# Each kind of score, and a real gain in its units.
SCORES = {
    "normal": (normal, 0.1),
    "skewed": (skewed, 0.15),
    "0 or 1": (zero_or_one, 0.03),
    "rarely far worse": (rarely_far_worse, 0.1),
}


def promoted_share(losses_of, examples, challengers, trials, gain=0.0, seed=0):
    """The share of trials with a promotion. With a `gain`, one challenger has it and must win."""
    random, promoted = np.random.default_rng(seed), 0
    at_once = max(1, 500_000 // (examples * (challengers + 1)))
    for done in range(0, trials, at_once):
        shape = (min(at_once, trials - done), 2 if gain else challengers + 1, examples)
        losses = losses_of(random, shape, gain)
        gains = losses[:, :1] - losses[:, 1:]
        promoted += paired_gain(gains, CONFIDENCE, challengers).exceeds(0).any(-1).sum()
    return promoted / trials


def main(trials):
    print(f"Promoted, in {trials:,} trials each, with 1 and with 10 challengers")
    print(f"{'scores':18}{'examples':>9}{'equally good':>16}{'gain':>7}{'with that gain':>18}")
    worst = 0
    for name, (losses_of, gain) in SCORES.items():
        for examples in (30, 200, 1000, 3000):
            false = [promoted_share(losses_of, examples, n, trials) for n in (1, 10)]
            power = [promoted_share(losses_of, examples, n, trials, gain) for n in (1, 10)]
            worst = max(worst, *false)
            print(
                f"{name:18}{examples:9,}{false[0]:8.1%}{false[1]:8.1%}"
                f"{gain:7g}{power[0]:9.1%}{power[1]:9.1%}",
                flush=True,
            )
    verdict = "met" if worst <= TARGET else "MISSED"
    print(f"False promotions: at most {worst:.1%} (target {TARGET:.0%}: {verdict})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=4000)
    main(**vars(parser.parse_args()))
