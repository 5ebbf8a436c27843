"""A Transformers Trainer whose evaluation metric is scripted."""

import torch
from torch import nn
from transformers import PrinterCallback, Trainer, TrainingArguments

ROWS = [{"x": row, "labels": row.sum()} for row in torch.arange(24.0).reshape(8, 3) / 24]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 1)

    def forward(self, x, labels=None):
        logits = self.linear(x)[:, 0]
        loss = {} if labels is None else {"loss": (logits - labels).square().mean()}
        return {**loss, "logits": logits}


def trainer(folder, curve, *callbacks, eval_dataset=ROWS, **arguments):
    """Each evaluation gives the next of `curve` as `eval_error`, or raises it."""
    model, curve = Net(), list(curve)

    def metrics(_):
        if isinstance(error := curve.pop(0), BaseException):
            raise error
        built.scored.append(model.linear.weight.detach().clone())
        return {"error": error, "remark": "not a number"}

    defaults = {
        "num_train_epochs": 10,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.1,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "logging_steps": 2,
        "metric_for_best_model": "error",
        "greater_is_better": False,
        "disable_tqdm": True,
        "use_cpu": True,
    }
    built = Trainer(
        model,
        TrainingArguments(str(folder), **defaults | arguments),
        train_dataset=ROWS,
        eval_dataset=eval_dataset,
        compute_metrics=metrics,
        callbacks=list(callbacks),
    )
    built.remove_callback(PrinterCallback)
    built.scored = []
    return built
