"""Train one network on scikit-learn's digits with each regularizer, and compare them in a table.

    python examples/regularization.py

The training loop is the same for all six; only `regularize=` differs. The network is large and
the training set small, so that there is overfitting to prevent.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

import trackstop as ts

REGULARIZERS = {
    "none": None,
    "L1": ts.L1(1e-3, proximal=True),
    "L2": ts.L2(1e-3),
    "elastic net": ts.ElasticNet(1e-4, 5e-4),
    "max-norm": ts.MaxNorm(1.0),
    "dropout": ts.Dropout(0.5),
}


def digits():
    """Training, validation and test pairs: 400, 400 and 997 images."""
    x, y = load_digits(return_X_y=True)
    x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    return [(x[part], y[part]) for part in order.tensor_split([400, 800])]


@torch.no_grad()
def evaluate(model, x, y):
    """The loss, with no penalty in it, and the accuracy."""
    logits = model.eval()(x)
    return nn.functional.cross_entropy(logits, y).item(), (
        logits.argmax(1) == y
    ).float().mean().item()


def train(name, data, args):
    """One run; returns its row of the table."""
    (x, y), validation, test = data
    torch.manual_seed(args.seed)
    width = args.hidden
    model = nn.Sequential(
        nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    with ts.track(
        model,
        optimizer,
        experiment=args.experiment,
        name=name,
        params={"hidden": width, "seed": args.seed},
        stop=ts.EarlyStopping(patience=20),
        regularize=REGULARIZERS[name],
    ) as run:
        for _ in run.epochs(args.epochs):
            model.train()
            for batch in torch.randperm(len(x)).split(32):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
                optimizer.step()
            loss, accuracy = evaluate(model, *validation)
            run.check(val_loss=loss, val_accuracy=accuracy)
        run.restore_best()
        test_loss, test_accuracy = evaluate(model, *test)
        run.summary(test_loss=test_loss, test_accuracy=test_accuracy)
    weights = torch.cat([layer.weight.detach().flatten() for layer in model[::2]])
    return (
        f"{name:<12}{run.result.best_epoch:>11}{run.result.best_value:>10.3f}{test_loss:>11.3f}"
        f"{test_accuracy:>15.1%}{weights.norm():>13.1f}{(weights == 0).float().mean():>8.1%}"
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--experiment", default="regularization")
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    data = digits()
    rows = [train(name, data, args) for name in REGULARIZERS]
    print("\nregularizer  best epoch  val loss  test loss  test accuracy  weight norm   zeros")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
