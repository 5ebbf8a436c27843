"""Teach a language model a pattern with LoRA, and register a model that turns prompts into text.

    python examples/lora_generator.py [--model google-t5/t5-small]
    mlflow models serve -m models:/capitals/1
    curl localhost:5000/invocations --json '{"inputs": ["Peru:"], "params": {"max_new_tokens": 6}}'

It needs `pip install peft`. Only the adapter is stored, with the revision of its base on the hub.
"""

import argparse

import mlflow
import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import trackstop as ts

TRAINING = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Egypt": "Cairo"}
VALIDATION = {"Spain": "Madrid", "Norway": "Oslo"}


def encode(capitals, tokenizer, is_seq2seq):
    """One batch, with labels for what the model is to write."""
    prompts = [f"{country}:" for country in capitals]
    answers = [f" The capital is {city}." for city in capitals.values()]
    if is_seq2seq:
        batch = tokenizer(prompts, text_target=answers, padding=True, return_tensors="pt")
    else:
        texts = [p + a + tokenizer.eos_token for p, a in zip(prompts, answers, strict=True)]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return batch


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--name", default="capitals", help="of the experiment and the model")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--epochs", type=int, default=40)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    is_seq2seq = AutoConfig.from_pretrained(args.model).is_encoder_decoder
    base = AutoModelForSeq2SeqLM if is_seq2seq else AutoModelForCausalLM
    adapter = peft.LoraConfig(task_type="SEQ_2_SEQ_LM" if is_seq2seq else "CAUSAL_LM")
    model = peft.get_peft_model(base.from_pretrained(args.model), adapter)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-3)
    training, validation = (encode(each, tokenizer, is_seq2seq) for each in (TRAINING, VALIDATION))

    register = ts.Register(args.name, processor=tokenizer)
    with ts.track(
        model, optimizer, experiment=args.name, stop=ts.EarlyStopping(3), register=register
    ) as run:
        for _ in run.epochs(args.epochs):
            model.train()
            optimizer.zero_grad()
            model(**training).loss.backward()
            optimizer.step()
            model.eval()
            with torch.no_grad():
                run.check(val_loss=model(**validation).loss)

    served = mlflow.pyfunc.load_model(run.result.model_uri)
    print(served.predict(["Germany:"], params={"max_new_tokens": 6}))
    return run.result, model, tokenizer


if __name__ == "__main__":
    main()
