"""What `Average` adds to a step, beside torch's AveragedModel with its fastest update.

    python benchmarks/averaging_cost.py

The sides take turns. Each times a stretch of steps of an optimizer that changes nothing, in a run
of its own, and a run with no average is subtracted from all. Both average BatchNorm's statistics.
"""

import statistics
from contextlib import ExitStack

from measure import median_seconds, report, scratch, seconds, shown

import torch
from regularizers import NoUpdate
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import ResNetConfig, ResNetForImageClassification

import trackstop as ts

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STRETCH, ROUNDS = 20, 15
SIDES = {"none": None, "window": ts.Average(), "ema": ts.Average(0.999), "torch": None}


def resnet18():
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    return ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes))


def layers(count, width):
    return lambda: nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


MODELS = {
    "3 layers of 256": layers(3, 256),
    "300 layers of 64": layers(300, 64),
    "6 layers of 2,048": layers(6, 2048),
    "ResNet-18": resnet18,
}


def finished(work):
    """`work`, and the wait for its kernels."""
    return lambda: (work(), torch.cuda.synchronize() if DEVICE == "cuda" else None)


def stretch_of(model, side, runs):
    """A function that makes a stretch of steps, and its run."""
    optimizer = NoUpdate(model.parameters())
    run = ts.track(model, optimizer, average=SIDES[side], offline=True, progress=False)
    runs.enter_context(run)
    theirs = None
    if side == "torch":
        theirs = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999), use_buffers=True)

    def stretch():
        for _ in range(STRETCH):
            optimizer.step()
            if theirs:
                theirs.update_parameters(model)

    stretch(), stretch()
    return finished(stretch), run


def swap(run):
    with run.averaged():
        pass


def added_to_a_step(name, build):
    with ExitStack() as runs:
        models = {side: build().to(DEVICE) for side in SIDES}
        sides = {side: stretch_of(models[side], side, runs) for side in SIDES}
        rounds = [{side: seconds(sides[side][0]) for side in SIDES} for _ in range(ROUNDS)]
        added = {
            side: statistics.median(each[side] - each["none"] for each in rounds) / STRETCH
            for side in SIDES
        }
        run = sides["window"][1]
        swapping = median_seconds(finished(lambda: swap(run)), 7)
        kept = sum(each.nbytes for each in run.state_dict()["average"]["tensors"].values())
    report(f"{name}, Average()", added["window"], AveragedModel=added["torch"])
    report(f"{name}, Average(0.999)", added["ema"], AveragedModel=added["torch"])
    copies = kept / sum(each.nbytes for each in models["window"].parameters())
    print(f"{name}: averaged() takes {shown(swapping)}; the average is {copies:.3f} copies")
    return added


def resnet_step(batch, side):
    model = resnet18().to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    x = torch.randn(batch, 3, side, side, device=DEVICE)
    labels = torch.randint(1000, (batch,), device=DEVICE)

    def step():
        optimizer.zero_grad()
        model(x, labels=labels).loss.backward()
        optimizer.step()

    step()
    return median_seconds(finished(step), 5)


def main():
    with scratch():
        added = {name: added_to_a_step(name, build) for name, build in MODELS.items()}["ResNet-18"]
    for batch, side in ((32, 32), (16, 224)):
        step = resnet_step(batch, side)
        shares = (added[each] / step for each in ("window", "ema", "torch"))
        print(
            f"A ResNet-18 step on {batch} images of {side} x {side} takes {shown(step)}: Average() "
            "adds {:.2%}, Average(0.999) {:.2%} and AveragedModel {:.2%}".format(*shares)
        )


if __name__ == "__main__":
    main()
