"""Elastic net on each step: trackstop's gradient hook beside the same penalty through autograd.

    python benchmarks/regularizers.py

Both sides add the penalty's gradient to existing gradients. The optimizer's update, which is the
same on both, is left out.
"""

import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

from trackstop.optim.regularizers import ElasticNet, Regularization

L1, L2 = 1e-5, 1e-4
SHAPES = [(3, 64), (3, 256), (100, 64), (1000, 32), (100, 512), (6, 2048)]  # Layers, width.
TARGETS = {"cpu": 2, "cuda": 10}


class NoUpdate(torch.optim.SGD):
    """Runs the step's hooks, and nothing else."""

    def step(self, closure=None):
        """Leave the weights as they are."""


def measure(layers: int, width: int, device: str, seconds: float = 1.0) -> tuple[float, float]:
    """Median seconds per step through autograd and through trackstop, taking turns."""
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))).to(device)
    weights = [layer.weight for layer in model]
    plain, hooked = NoUpdate(model.parameters()), NoUpdate(model.parameters())
    Regularization([ElasticNet(L1, L2)], model, [hooked]).attach()

    def autograd() -> None:
        absolute = sum(weight.abs().sum() for weight in weights)
        squares = sum(weight.square().sum() for weight in weights)
        (L1 * absolute + L2 * squares).backward()
        plain.step()

    def timed(step: Callable[[], None]) -> float:
        start = time.perf_counter()
        step()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    autograd()
    expected = weights[0].grad.clone()
    model.zero_grad(set_to_none=False)
    hooked.step()
    torch.testing.assert_close(weights[0].grad, expected, rtol=1e-5, atol=0)

    pairs, end = [], time.perf_counter() + seconds
    while len(pairs) < 9 or time.perf_counter() < end:
        pairs.append((timed(autograd), timed(hooked.step)))
    theirs, ours = map(statistics.median, zip(*pairs, strict=True))
    return theirs, ours


def main() -> None:
    """Print one row for each device and size."""
    print(f"{'device':<7}{'tensors':>8}{'weights':>12}{'autograd ms':>13}", end="")
    print(f"{'trackstop ms':>14}{'ratio':>7}{'target':>8}")
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        for layers, width in SHAPES:
            theirs, ours = measure(layers, width, device)
            print(f"{device:<7}{layers:>8}{layers * width**2:>12,}{theirs * 1e3:>13.3f}", end="")
            print(f"{ours * 1e3:>14.3f}{theirs / ours:>7.1f}{TARGETS[device]:>8}")


if __name__ == "__main__":
    main()
