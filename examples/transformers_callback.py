"""Train a small BERT with the Transformers Trainer, stop it early, and load the best model.

    python examples/transformers_callback.py

Nothing is downloaded: the model starts from random weights, and reads each digit as 64 tokens.
"""

import argparse
import tempfile

import mlflow
import numpy as np
from sklearn.datasets import load_digits
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainingArguments,
    set_seed,
)

import trackstop as ts
from trackstop.integrations.transformers import TrackstopCallback


def accuracy(evaluated):
    return {"accuracy": (evaluated.predictions.argmax(1) == evaluated.label_ids).mean()}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--name", default="digits-bert", help="of the experiment and model")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--rows", type=int, default=1200, help="to train on")
    args = parser.parse_args(argv)

    set_seed(0)
    images, labels = load_digits(return_X_y=True)
    tokens = np.arange(64) * 3 + images.astype(np.int64) // 6  # A pixel's place and its shade.
    rows = [{"input_ids": row, "label": label} for row, label in zip(tokens, labels, strict=True)]
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = BertConfig(vocab_size=192, num_hidden_layers=1, num_labels=10, **sizes)

    callback = TrackstopCallback(
        experiment=args.name, stop=ts.EarlyStopping(patience=3), register=args.name
    )
    with tempfile.TemporaryDirectory() as output_dir:
        arguments = TrainingArguments(
            output_dir,
            num_train_epochs=args.epochs,
            learning_rate=3e-3,
            per_device_train_batch_size=32,
            per_device_eval_batch_size=300,
            eval_strategy="epoch",
            metric_for_best_model="accuracy",  # The callback monitors it.
            save_strategy="no",  # The callback keeps the best weights.
            disable_tqdm=True,
        )
        Trainer(
            BertForSequenceClassification(config),
            arguments,
            train_dataset=rows[: args.rows],
            eval_dataset=rows[1200:1500],
            compute_metrics=accuracy,
            callbacks=[callback],
        ).train()

    best = mlflow.pyfunc.load_model(callback.result.model_uri)
    logits = best.predict({"input_ids": tokens[1500:]})["logits"]
    print(f"Test accuracy: {(logits.argmax(1) == labels[1500:]).mean():.1%}")


if __name__ == "__main__":
    main()
