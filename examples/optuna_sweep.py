"""Search a network's width and rate with Optuna, each trial as a child run, and promote the best.

python examples/optuna_sweep.py --jobs 2
"""

import argparse

import mlflow
import optuna
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

import trackstop as ts
from trackstop.integrations.optuna import OptunaListener

images, labels = load_digits(return_X_y=True)
X, Y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)


def objective(trial, parent_id, args):
    hidden = trial.suggest_int("hidden", 8, 256, log=True)
    model = nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 10))
    optimizer = torch.optim.Adam(model.parameters(), trial.suggest_float("lr", 1e-4, 0.1, log=True))
    with ts.track(
        model,
        optimizer,
        run_id=parent_id,  # Named, because other threads do not see MLflow's active run.
        nested=True,
        name=f"trial-{trial.number}",
        params=trial.params,
        stop=ts.EarlyStopping(patience=5),
        register=args.name,
        listeners=OptunaListener(trial),
        progress=False,
    ) as run:
        for _epoch in run.epochs(args.epochs):
            for batch in torch.randperm(1400).split(64):
                optimizer.zero_grad()
                cross_entropy(model(X[batch]), Y[batch]).backward()
                optimizer.step()
            with torch.no_grad():
                run.check(val_loss=cross_entropy(model(X[1400:]), Y[1400:]))
    return run.result.best_value  # A pruned trial has raised TrialPruned by now.


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--name", default="digits-sweep", help="of the experiment and model")
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args(argv)

    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(3, n_warmup_steps=2))
    experiment = mlflow.get_experiment_by_name(args.name)
    experiment_id = experiment.experiment_id if experiment else mlflow.create_experiment(args.name)
    with mlflow.start_run(experiment_id=experiment_id, run_name="sweep") as parent:
        parent_id = parent.info.run_id
        study.optimize(lambda t: objective(t, parent_id, args), args.trials, n_jobs=args.jobs)

    print(ts.compare(args.name)[["name", "best_value", "reason", "version"]])
    print(ts.promote(args.name).reason)


if __name__ == "__main__":
    main()
