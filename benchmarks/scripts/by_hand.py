"""The usual MLflow script, logging once an epoch. Usage: RUNS [REQUIREMENT...]."""

import copy
import sys

import mlflow
import task

mlflow.set_experiment("race")
for number in range(int(sys.argv[1])):
    model, optimizer = task.build()
    with mlflow.start_run():
        mlflow.log_params({"number": number, "patience": task.PATIENCE})
        best, misses = float("inf"), 0
        for epoch in range(task.EPOCHS):
            train_loss, val_loss = task.epoch(model, optimizer)
            misses += 1
            if val_loss < best:
                best, misses, weights = val_loss, 0, copy.deepcopy(model.state_dict())
            mlflow.log_metrics(
                {"train_loss": train_loss, "val_loss": val_loss, "misses": misses}, epoch
            )
            if misses == task.PATIENCE:
                break
        model.load_state_dict(weights)
        mlflow.pytorch.log_model(
            model.eval(),
            name="model",
            input_example=task.X[:2].numpy(),
            registered_model_name="race",
            pip_requirements=sys.argv[2:] or None,
        )
