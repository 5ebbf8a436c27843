"""Fine-tune a pretrained text classifier with the Trainer, and register a model that takes text.

    python examples/text_classifier.py
    mlflow models serve -m models:/reviews/1
    curl localhost:5000/invocations --json '{"inputs": ["What a lovely evening."]}'

The callback is all that trackstop adds. It stores the Trainer's tokenizer with the best weights.
"""

import argparse
import itertools
import random
import tempfile

import mlflow
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

import trackstop as ts
from trackstop.integrations.transformers import TrackstopCallback

THINGS = ["film", "hotel", "soup", "concert", "book", "service"]
OPINIONS = [["awful", "dull", "a waste of money", "bad"], ["superb", "lovely", "a joy", "good"]]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--name", default="reviews", help="of the experiment and the model")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args(argv)

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    labels = {0: "negative", 1: "positive"}
    model = AutoModelForSequenceClassification.from_pretrained(args.model, id2label=labels)
    rows = [
        {**tokenizer(f"The {thing} was {opinion}."), "label": label}
        for label, opinions in enumerate(OPINIONS)
        for thing, opinion in itertools.product(THINGS, opinions)
    ]
    random.shuffle(rows)

    callback = TrackstopCallback(experiment=args.name, stop=ts.EarlyStopping(2), register=args.name)
    with tempfile.TemporaryDirectory() as output_dir:
        arguments = TrainingArguments(
            output_dir, num_train_epochs=args.epochs, eval_strategy="epoch", save_strategy="no"
        )
        Trainer(
            model,
            arguments,
            train_dataset=rows[8:],
            eval_dataset=rows[:8],
            processing_class=tokenizer,
            callbacks=[callback],
        ).train()

    served = mlflow.pyfunc.load_model(callback.result.model_uri)
    print(served.predict(["What a lovely evening.", "The flight was terrible."]))
    return callback.result, model, tokenizer


if __name__ == "__main__":
    main()
