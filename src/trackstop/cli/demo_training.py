"""What `trackstop demo` trains: small networks on scikit-learn's handwritten digits."""

import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from trackstop.controllers.stopping import EarlyStopping
from trackstop.errors import TrackstopError
from trackstop.optim.averaging import Average
from trackstop.run.track import track
from trackstop.store.uris import redact

# Of both the experiment and the model; not one that the user's own work is likely to have.
NAME = "digits-demo"
CHAMPION = f"models:/{NAME}@champion"
# These two train alike. The second stops on the average of its weights, and keeps that.
PLAIN, AVERAGED = "dropout", "averaged"
_TRAINING, _VALIDATION = 1077, 360  # Of 1,797 images; the rest are the test.


@dataclass(frozen=True)
class Config:
    """The settings of one run. `noise` is the share of its training labels that are random."""

    hidden: int
    dropout: float
    images: int = _TRAINING
    noise: float = 0.0


CONFIGS = {
    "overfit": Config(hidden=512, dropout=0.0, images=200, noise=0.2),
    "wide": Config(hidden=256, dropout=0.0),
    PLAIN: Config(hidden=256, dropout=0.4),
    AVERAGED: Config(hidden=256, dropout=0.4),
}


@dataclass(frozen=True)
class Outcome:
    """How long a run trained, and the test loss of the model that it kept."""

    epochs: int
    test_loss: float


def splits() -> list[tuple[Tensor, Tensor]]:
    """Images and labels for training, validation and the test."""
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    return [(x[rows], y[rows]) for rows in order.tensor_split([_TRAINING, _TRAINING + _VALIDATION])]


def train(name: str, config: Config, tracking_uri: str) -> Outcome:
    """Train one configuration until its validation loss stops falling, and register it."""
    (x, y), (x_val, y_val), (x_test, y_test) = splits()
    torch.manual_seed(0)
    y = torch.where(torch.rand(len(y)) < config.noise, torch.randint_like(y, 10), y)
    model = nn.Sequential(
        nn.Linear(64, config.hidden),
        nn.ReLU(),
        nn.Dropout(config.dropout),
        nn.Linear(config.hidden, 10),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    average = Average() if name == AVERAGED else None
    with track(
        model,
        optimizer,
        experiment=NAME,
        name=name,
        params=config,
        stop=EarlyStopping(2, min_delta=0.01, relative=True) if average else EarlyStopping(7),
        average=average,
        register=NAME,
        tracking_uri=tracking_uri,
    ) as run:
        for _epoch in run.epochs(60):
            model.train()
            for rows in torch.randperm(config.images).split(32):
                optimizer.zero_grad()
                loss = cross_entropy(model(x[rows]), y[rows])
                loss.backward()
                optimizer.step()
                run.log(train_loss=loss)
            model.eval()
            with run.averaged() if average else nullcontext(), torch.no_grad():
                logits = model(x_val)
                accuracy = (logits.argmax(1) == y_val).float().mean()
                run.check(val_loss=cross_entropy(logits, y_val), val_accuracy=accuracy)
    if run.result.version is None:
        why = run.result.note or "MLflow has not got the run; see `trackstop sync`."
        raise TrackstopError(f"The run {name!r} was not registered: {why}")
    return Outcome(run.epoch + 1, cross_entropy(model(x_test), y_test).item())


def champion_accuracy(tracking_uri: str) -> float:
    """The champion's accuracy on the test split, from a process that did not train it."""
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        env={**os.environ, "MLFLOW_TRACKING_URI": tracking_uri},
        capture_output=True,
        text=True,
    )
    if child.returncode:
        raise TrackstopError(f"{CHAMPION} did not load:\n{redact(child.stderr)}")
    return float(child.stdout.split()[-1])


if __name__ == "__main__":
    import mlflow

    x_test, y_test = splits()[2]
    predicted = mlflow.pyfunc.load_model(CHAMPION).predict(x_test.numpy()).argmax(1)
    print((predicted == y_test.numpy()).mean())
