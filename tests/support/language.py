"""Tiny Transformers models with a real tokenizer, and a hub cache that needs no download."""

import torch
import transformers
from transformers import BertTokenizer

WORDS = ["good", "bad", "film", "plot", "very", "not", "a", "the", "5", "say", "it", "is"]
TEXTS = ["a good film", "the plot is very bad", "not bad", "5", "say it is a very good plot"]
LABELS = {0: "poor", 1: "fair", 2: "fine"}
COMMIT = "1234567890" * 4


def tokenizer(special=("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")):
    return BertTokenizer(vocab={token: at for at, token in enumerate([*special, *WORDS])})


def bert(head="ForSequenceClassification", **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=17,
        num_hidden_layers=1,
        max_position_embeddings=24,
        initializer_range=0.5,
        **{"id2label": LABELS, **sizes, **settings},
    )
    return getattr(transformers, f"Bert{head}")(config)


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=17,
        n_positions=24,
        n_embd=16,
        n_layer=1,
        n_head=2,
        bos_token_id=2,
        eos_token_id=0,
    )
    config.initializer_range = 0.5
    return transformers.GPT2LMHeadModel(config)


def t5():
    config = transformers.T5Config(
        vocab_size=17,
        d_model=16,
        d_kv=4,
        d_ff=16,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    config.initializer_factor = 5.0
    return transformers.T5ForConditionalGeneration(config)


def encoded(*texts, types=False):
    batch = tokenizer()(*texts, padding=True, return_token_type_ids=types, return_tensors="pt")
    return dict(batch)


def from_hub(model, cache, monkeypatch, cls=None, **options):
    """`model` as it would be had it been downloaded."""
    from huggingface_hub import constants

    repository = cache / "models--team--tiny"
    model.save_pretrained(repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return (cls or type(model)).from_pretrained("team/tiny", **options)


def with_lora(model, task, **options):
    """With an adapter that changes the outputs from the start."""
    import peft

    config = peft.LoraConfig(task_type=task, r=2, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@torch.no_grad()
def generated(model, text, count):
    ids = model.eval().generate(**encoded([text]), max_new_tokens=count)[0]
    return tokenizer().decode(ids, skip_special_tokens=True)
