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
torch.set_num_threads(1)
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
trained = [each for each in model.parameters() if each.requires_grad]
optimizer = torch.optim.AdamW(trained, 2e-5, fused=True)
training, validation = (
    dict(tokenizer(rows, padding=True, return_tensors="pt"))
    for rows in (texts[:ROWS], texts[ROWS:])
)
for batch in (training, validation):
    batch["labels"] = batch["input_ids"] if JOB == "lora" else torch.arange(ROWS) % 2


def train_and_validate():
    model.train()(**training).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        model.eval()(**validation)


train_and_validate()  # Touching memory for the first time takes seconds, and never as many.
marks = [time.time()]
own_before, all_before = time.thread_time(), time.process_time()
tracking = nullcontext()
if SIDE == "trackstop":
    import trackstop as ts

    register = ts.Register("model", processor=tokenizer)
    tracking = ts.track(model, optimizer, register=register, progress=False)
with tracking as run:
    marks.append(time.time())
    for epoch in range(EPOCHS):
        train_and_validate()
        marks.append(time.time())
        if SIDE == "trackstop":
            run.check(val_loss=-epoch)  # Each is a new best.
        elif SIDE == "by hand":
            model.save_pretrained("best")
        marks.append(time.time())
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
children = psutil.Process().children(recursive=True)
own_thread = time.thread_time() - own_before
other_threads = time.process_time() - all_before - own_thread
report = {
    "marks": [*marks, time.time()],
    "peak": peak,
    "shipper": sum(child.memory_info().rss for child in children),
    "foreground": own_thread,
    "background": other_threads + sum(sum(child.cpu_times()[:2]) for child in children),
}
print(json.dumps(report))
