"""One fine-tuning of six improving epochs: untracked, stored by hand, or with trackstop."""

import json
import resource
import sys
import time
from contextlib import nullcontext
from importlib import metadata

import peft
import psutil
import torch
import transformers

JOB, SIDE = sys.argv[1:]
EPOCHS, ROWS = 6, 8

torch.manual_seed(0)
name = {"lora": "distilbert/distilgpt2", "full": "distilbert/distilbert-base-uncased"}[JOB]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
texts = [
    f"Review {row}: the film was {'wonderful' if row % 2 else 'dreadful'}, and I said so to "
    "everyone whom I met on the long way home."
    for row in range(2 * ROWS)
]
if JOB == "lora":
    task, tokenizer.pad_token = "text-generation", tokenizer.eos_token
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), adapter)
else:
    task = "text-classification"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 2e-5)
training, validation = (
    dict(tokenizer(rows, padding=True, return_tensors="pt"))
    for rows in (texts[:ROWS], texts[ROWS:])
)
for batch in (training, validation):
    batch["labels"] = batch["input_ids"] if JOB == "lora" else torch.arange(ROWS) % 2

began = time.time()
tracking = nullcontext()
if SIDE == "trackstop":
    import trackstop as ts

    register = ts.Register("model", processor=tokenizer)
    tracking = ts.track(model, optimizer, register=register, progress=False)
with tracking as run:
    for epoch in range(EPOCHS):
        model.train()(**training).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            model.eval()(**validation)
        if SIDE == "trackstop":
            run.check(val_loss=-epoch)  # Each is a new best.
        elif SIDE == "by hand":
            model.save_pretrained("best")
if SIDE == "trackstop":
    assert run.result.version == 1 and run.result.note is None, run.result
elif SIDE == "by hand":
    import mlflow

    mlflow.transformers.log_model(
        {"model": model, "tokenizer": tokenizer},
        name="model",
        task=task,
        registered_model_name="model",
        pip_requirements=[f"{each}=={metadata.version(each)}" for each in ("transformers", "peft")],
    )

peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
children = sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))
print(json.dumps({"began": began, "peak": peak, "children": children}))
