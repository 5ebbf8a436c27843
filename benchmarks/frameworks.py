"""Each adapter beside the framework's own early stopping, checkpointing and MLflow logging.

    python benchmarks/frameworks.py

All sides train the same small network on digits for the same number of steps. Both tracked sides
log the training loss every tenth step and the validation loss each epoch to a local SQLite store,
keep the best weights and load them at the end; neither registers a model. Times are of the whole
call, so trackstop's include the wait for delivery. The sides take turns, after a warm-up round.
"""

import contextlib
import io
import logging
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import measure  # noqa: F401 - sets the environment and the path.

import lightning as L
import mlflow
import optuna
import torch
import transformers
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import MLFlowLogger
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

import trackstop as ts
from trackstop.integrations import lightning as ts_lightning
from trackstop.integrations import transformers as ts_transformers
from trackstop.integrations.optuna import OptunaListener

SIDES = ("bare", "own", "trackstop")
LOG_EVERY, BATCH, TRIALS = 10, 32, 3
images, labels = load_digits(return_X_y=True)
X, Y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
TRAIN = list(zip(X[:1280].split(BATCH), Y[:1280].split(BATCH), strict=True))
VALIDATION = X[1280:], Y[1280:]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))

    def forward(self, x, labels):
        return {"loss": cross_entropy(self.layers(x), labels)}


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        self.log("train_loss", loss := self.net(*batch)["loss"])
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.net(*batch)["loss"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def options(epochs: int) -> dict:
    """A patience that never runs out, so that all sides do the same training."""
    return {"stop": ts.EarlyStopping(epochs), "progress": False}


def with_lightning(side: str, epochs: int, folder: str) -> None:
    """One `fit`."""
    module, logger, callbacks = Module(), False, []
    if side == "own":
        logger = MLFlowLogger("Default", tracking_uri=mlflow.get_tracking_uri())
        saver = ModelCheckpoint(folder, monitor="val_loss", save_weights_only=True)
        callbacks = [EarlyStopping("val_loss", patience=epochs), saver]
    elif side == "trackstop":
        callbacks = [ts_lightning.TrackstopCallback(**options(epochs))]
    loaders = (torch.utils.data.DataLoader(rows, None) for rows in (TRAIN, [VALIDATION]))
    L.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=callbacks,
        logger=logger,
        log_every_n_steps=LOG_EVERY,
        enable_checkpointing=side == "own",
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, *loaders)
    if side == "own":
        module.load_state_dict(torch.load(saver.best_model_path)["state_dict"])


def with_transformers(side: str, epochs: int, folder: str) -> None:
    """One `train`."""
    settings, callbacks = {"save_strategy": "no"}, []
    if side == "own":
        settings = {"save_strategy": "best", "save_only_model": True, "save_total_limit": 1}
        settings |= {"load_best_model_at_end": True, "report_to": "mlflow"}
        callbacks = [transformers.EarlyStoppingCallback(epochs)]
    elif side == "trackstop":
        callbacks = [ts_transformers.TrackstopCallback(**options(epochs))]
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=epochs,
        learning_rate=1e-3,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=1024,
        eval_strategy="epoch",
        metric_for_best_model="loss",
        logging_steps=LOG_EVERY,
        disable_tqdm=True,
        **settings,
    )
    rows = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)]
    data = {"train_dataset": rows[:1280], "eval_dataset": rows[1280:]}
    transformers.Trainer(Net(), arguments, callbacks=callbacks, **data).train()


def validations(model: Net, epochs: int, log=lambda loss, step: None):
    """Train, and yield the validation loss of each epoch."""
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(epochs):
        for step, batch in enumerate(TRAIN, epoch * len(TRAIN)):
            optimizer.zero_grad()
            (loss := model(*batch)["loss"]).backward()
            optimizer.step()
            if step % LOG_EVERY == 0:
                log(loss.item(), step)
        with torch.no_grad():
            value = model(*VALIDATION)["loss"].item()
        yield value


def with_optuna(side: str, epochs: int, folder: str) -> None:
    """A few trials, whose pruner is asked at each epoch and never prunes."""

    def bare(trial):
        return min(validations(Net(), epochs))

    def own(trial):
        model, best, file = Net(), float("inf"), Path(folder, "best.pt")
        losses = validations(model, epochs, lambda x, at: mlflow.log_metric("train_loss", x, at))
        with mlflow.start_run(nested=True):
            for epoch, value in enumerate(losses):
                mlflow.log_metric("val_loss", value, epoch)
                if value < best:
                    best = value
                    torch.save(model.state_dict(), file)
                trial.report(value, epoch)
                if trial.should_prune():
                    raise optuna.TrialPruned
            model.load_state_dict(torch.load(file))
        return best

    def trackstop(trial):
        model, listener = Net(), OptunaListener(trial)
        with ts.track(model, nested=True, listeners=listener, **options(epochs)) as run:
            for value in validations(model, epochs, lambda x, at: run.log(train_loss=x, step=at)):
                run.check(val_loss=value)
        return run.result.best_value

    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=TRIALS))
    with contextlib.nullcontext() if side == "bare" else mlflow.start_run():
        study.optimize({"bare": bare, "own": own, "trackstop": trackstop}[side], TRIALS)


def seconds(train, side: str, epochs: int) -> float:
    """How long one side takes."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        train(side, epochs, folder)
        return time.perf_counter() - start


def main(epochs: int = 30, rounds: int = 3) -> None:
    """Print one row for each framework: median seconds, and own over trackstop."""
    for noisy in ("lightning.pytorch", "mlflow", "alembic", "optuna", "transformers"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    print(f"{'framework':<14}{'bare s':>8}{'own s':>8}{'trackstop s':>13}{'ratio':>7}")
    before = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        contextlib.chdir(home),
        warnings.catch_warnings(action="ignore"),
        contextlib.ExitStack() as undo,
    ):
        mlflow.set_tracking_uri(f"sqlite:///{Path(home, 'mlflow.db').as_posix()}")
        undo.callback(mlflow.set_tracking_uri, before)
        for train in (with_lightning, with_transformers, with_optuna):
            lengths = [2] + [epochs] * rounds
            times = [[seconds(train, side, length) for side in SIDES] for length in lengths]
            bare, own, ours = map(statistics.median, zip(*times[1:], strict=True))
            name = train.__name__.removeprefix("with_")
            print(f"{name:<14}{bare:>8.2f}{own:>8.2f}{ours:>13.2f}{own / ours:>7.2f}")


if __name__ == "__main__":
    main()
