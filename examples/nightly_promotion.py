"""Thirty nights of retraining on drifting data, with bad exports and a rollback.

Each night trains a model on that night's export and calls `ts.promote(evaluate=...)`, which scores
the champion and its challengers on the same freshly labelled sample. The data is simulated, so the
true loss of every model is known, and the table shows that no promotion made the champion worse.

    python examples/nightly_promotion.py
    trackstop history demand-nightly
"""

import argparse
import math
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.functional import mse_loss

import trackstop as ts

FEATURES = 8
NOISE = 0.5
# What goes wrong, by the night's place in a cycle of ten.
FAULTS = {2: "truncated export", 4: "shuffled labels"}


@dataclass
class Night:
    """What one night did. `before` and `after` are the champion's true loss on tonight's data."""

    fault: str
    outcome: ts.Promotion
    before: float
    after: float
    undone_by_rerun: bool = False


def true_weights(night):
    """The world turns a little each night."""
    return torch.cos(torch.arange(FEATURES) + 0.06 * night).unsqueeze(1)


def sample(night, rows):
    x = torch.randn(rows, FEATURES)
    return x, x @ true_weights(night) + NOISE * torch.randn(rows, 1)


def true_loss(model, night):
    """The expected squared error of a linear model on all of that night's data."""
    error = model.weight.detach().T - true_weights(night)
    return NOISE**2 + float(error.square().sum() + model.bias.detach().square())


def train(name, night, fault):
    x, y = sample(night, 12 if fault == "truncated export" else 2500)
    if fault == "shuffled labels":
        y = y[torch.randperm(len(y))]
    split = len(x) * 4 // 5
    model = nn.Linear(FEATURES, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    options = {"experiment": name, "name": f"night-{night}", "register": name, "progress": False}
    with ts.track(
        model, optimizer, stop=ts.EarlyStopping(3), dataset=f"night-{night}", **options
    ) as run:
        for _epoch in run.epochs(20):
            model.train()
            optimizer.zero_grad()
            mse_loss(model(x[:split]), y[:split]).backward()
            optimizer.step()
            model.eval()
            with torch.no_grad():
                run.check(val_loss=mse_loss(model(x[split:]), y[split:]))
    return run.result.version, model


def promote(name, night, fault):
    """The CI job. Its sample is labelled apart from the export, though it too can be cut short."""
    x, y = sample(night, 8 if fault == "truncated export" else 1000)

    def squared_errors(model):
        return (model.predict(x.numpy()) - y.numpy()) ** 2

    return ts.promote(name, evaluate=squared_errors, reason=f"night {night}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--name", default="demand-nightly", help="Of the experiment and the model.")
    parser.add_argument("--nights", type=int, default=30)
    parser.add_argument(
        "--rollback", type=int, default=17, help="Roll back on or after this night."
    )
    args = parser.parse_args(arguments)
    torch.manual_seed(0)
    models, nights, rolled_back = {}, [], False
    print("night  export            verdict     champion  true loss before, after")
    for number in range(1, args.nights + 1):
        fault = FAULTS.get(number % 10, "")
        version, models[version] = train(args.name, number, fault)
        outcome = promote(args.name, number, fault)
        before = true_loss(models[outcome.previous], number) if outcome.previous else math.inf
        night = Night(fault, outcome, before, true_loss(models[outcome.version], number))
        nights.append(night)
        print(
            f"{number:5}  {fault or 'good':16}  {outcome.verdict:10}  {outcome.version:8}"
            f"  {night.before:16.3f}  {night.after:.3f}"
        )
        if outcome.promoted and outcome.previous and number >= args.rollback and not rolled_back:
            rolled_back = True
            back = ts.rollback(
                args.name, to=outcome.previous, reason="on call: timeouts in serving"
            )
            rerun = promote(args.name, number, fault)
            night.undone_by_rerun = rerun.promoted
            print(f"       On call: {back.reason}\n       CI again: {rerun.reason}")
    worse = sum(night.after > night.before for night in nights)
    promotions = sum(night.outcome.promoted for night in nights)
    print(f"{promotions} promotions, of which {worse} made the champion worse.")
    return nights


if __name__ == "__main__":
    main()
