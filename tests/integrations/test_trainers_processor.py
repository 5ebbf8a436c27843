"""The Trainer's callback registers a model that takes text, with nothing else added."""

import mlflow
import numpy as np
import pytest
import torch
from support import language
from support.language import LABELS, TEXTS, encoded, tokenizer
from transformers import DataCollatorWithPadding, Trainer, TrainingArguments

import trackstop as ts
from trackstop.integrations.transformers import TrackstopCallback
from trackstop.packaging.options import with_default_processor


@pytest.mark.parametrize("through", ["processing_class", "data_collator"])
def test_the_version_takes_text_and_answers_as_the_best_epoch(through, client, name, tmp_path):
    torch.manual_seed(0)
    model, own = language.bert(), tokenizer()
    rows = [{**own(text), "label": at % 3} for at, text in enumerate(TEXTS)]
    scores, logits = iter([2, 1, 3]), []

    def metrics(evaluated):
        logits.append(torch.tensor(evaluated.predictions))
        return {"error": next(scores)}

    callback = TrackstopCallback(register=name, monitor="error", mode="min", progress=False)
    Trainer(
        model,
        TrainingArguments(tmp_path, learning_rate=0.05, eval_strategy="epoch", save_strategy="no"),
        train_dataset=rows,
        eval_dataset=rows,
        compute_metrics=metrics,
        callbacks=[callback],
        **{through: own if through == "processing_class" else DataCollatorWithPadding(own)},
    ).train()
    answer = mlflow.pyfunc.load_model(callback.result.model_uri).predict(TEXTS)
    score, best = logits[1].softmax(1).max(1)
    assert answer.label.tolist() == [LABELS[at] for at in best.tolist()]
    np.testing.assert_allclose(answer.score, score, rtol=1e-4)
    assert client.get_model_version(name, "1").tags["trackstop.format"] == "transformers"


@pytest.mark.parametrize(
    "options", [{"format": "pt2"}, {"example": encoded(TEXTS)}, {"postprocess": print}]
)
def test_a_user_who_has_said_what_to_serve_gets_that(options):
    assert with_default_processor(ts.Register("m", **options), tokenizer()).processor is None
