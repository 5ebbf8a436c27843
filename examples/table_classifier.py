"""Train on a table with a scaler and a categorical column, and register a model that takes it.

    python examples/table_classifier.py
    mlflow models serve -m models:/wine/1

The served model takes JSON, CSV or a DataFrame with these columns in any order, and answers with
the names of the classes.
"""

import argparse

import mlflow
import numpy as np
import torch
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn

import trackstop as ts


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--name", default="wine", help="of the experiment and the model")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    wine = load_wine(as_frame=True)
    table = wine.data.assign(hue=np.where(wine.data.hue > 0.95, "light", "dark"))
    rest, test, y_rest, y_test = train_test_split(table, wine.target, random_state=0)
    train, validation, y_train, y_validation = train_test_split(rest, y_rest, random_state=0)
    encoder = make_column_transformer((OneHotEncoder(), ["hue"]), remainder=StandardScaler())
    encoder.fit(train)

    def preprocess(rows):
        return torch.tensor(encoder.transform(rows), dtype=torch.float32)

    def postprocess(logits):
        return wine.target_names[logits.argmax(1).numpy()]

    def loss(rows, labels):
        return nn.functional.cross_entropy(model(preprocess(rows)), torch.tensor(labels.values))

    model = nn.Sequential(nn.Linear(14, 32), nn.ReLU(), nn.Linear(32, 3))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    register = ts.Register(args.name, train.head(), preprocess=preprocess, postprocess=postprocess)
    with ts.track(
        model, optimizer, experiment=args.name, stop=ts.EarlyStopping(3), register=register
    ) as run:
        for _ in run.epochs(30):
            model.train()
            optimizer.zero_grad()
            loss(train, y_train).backward()
            optimizer.step()
            model.eval()
            with torch.no_grad():
                run.check(val_loss=loss(validation, y_validation))

    with mlflow.start_run(run.result.run_id):
        scored = mlflow.models.evaluate(
            run.result.model_uri,
            test.assign(cultivar=wine.target_names[y_test]),
            targets="cultivar",
            model_type="classifier",
        )
    print(f"Test accuracy: {scored.metrics['accuracy_score']:.1%}")
    return run.result, scored.metrics["accuracy_score"]


if __name__ == "__main__":
    main()
