"""Models of many kinds, each with a way to make batches and the format that it should get."""

from collections import namedtuple
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


@dataclass
class Animal:
    """`batch(rows, length)` returns ``(args, kwargs)``; `inputs` is the expected signature."""

    build: Callable
    batch: Callable
    format: str
    inputs: dict
    lengths: tuple = (12, 5, 40)


def mlp():
    layers = [nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.5), nn.Linear(16, 3)]
    return nn.Sequential(*layers)


def cnn():
    stem = [nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)]
    head = [nn.Conv2d(4, 4, 3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)]
    return nn.Sequential(*stem, *head)


def fixed_cnn():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(50, 3))


class BiLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 6)
        self.lstm = nn.LSTM(6, 5, bidirectional=True, batch_first=True)
        self.head = nn.Linear(10, 3)

    def forward(self, tokens, lengths=None):
        steps = self.embed(tokens)
        if lengths is None:
            return self.head(self.lstm(steps)[0].mean(1))
        packed = pack_padded_sequence(steps, lengths, batch_first=True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0].sum(1))


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 64}
    config = BertConfig(vocab_size=20, num_hidden_layers=1, num_attention_heads=2, **sizes)
    return BertForSequenceClassification(config)


def gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    ids = {"bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=20, n_positions=64, n_embd=8, n_layer=1, n_head=2, **ids)
    )


Heads = namedtuple("Heads", ["logits", "score"])


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(8, 3), nn.Embedding(20, 3)

    def forward(self, features, mask, category, temperature=1.0):
        logits = (self.left(features) + self.right(category)) / temperature
        return Heads(logits if mask is None else logits * mask, logits.sum(1))


def soften(x):
    return x.tanh()


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 3)

    def forward(self, x):
        return self.linear(x) if x.sum() > 0 else soften(self.linear(-x))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 6), nn.Linear(6, 20, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.embed(tokens).cumsum(1))


class Variational(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(8, 4), nn.Linear(2, 8)

    def forward(self, x):
        mean, log_variance = self.encode(x).chunk(2, dim=1)
        sample = mean + torch.randn_like(mean) * log_variance.exp()
        return {"decoded": self.decode(sample), "mean": mean}


def weight_norm():
    return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(8, 3)), nn.Tanh())


def rows(n, _):
    return (torch.randn(n, 8),), {}


def images(n, side):
    return (torch.randn(n, 1, side, side),), {}


def tokens(n, length):
    return (torch.randint(20, (n, length)),), {}


def padded(n, length):
    return (torch.randint(20, (n, length)), torch.randint(1, length + 1, (n,))), {}


def text(n, length):
    mask = (torch.arange(length) < torch.randint(1, length + 1, (n, 1))).long()
    return (), {"input_ids": torch.randint(20, (n, length)), "attention_mask": mask}


def towers(n, _):
    return (torch.randn(n, 8), None), {"category": torch.randint(20, (n,)), "temperature": 2.0}


TABLE, SEQUENCE = {None: (-1, 8)}, {None: (-1, -1)}
TEXT = {"input_ids": (-1, -1), "attention_mask": (-1, -1)}
ZOO = {
    "mlp": Animal(mlp, rows, "pt2", TABLE),
    "cnn": Animal(cnn, images, "pt2", {None: (-1, 1, -1, -1)}, (16, 9, 40)),
    "fixed_cnn": Animal(fixed_cnn, images, "pt2", {None: (-1, 1, 12, 12)}, (12, 12, 12)),
    "bilstm": Animal(BiLSTM, tokens, "code", SEQUENCE),
    "packed": Animal(BiLSTM, padded, "code", {"tokens": (-1, -1), "lengths": (-1,)}),
    "bert": Animal(bert, text, "pt2", TEXT),
    "gpt": Animal(gpt, text, "pt2", TEXT),
    "towers": Animal(TwoTowers, towers, "pt2", {"features": (-1, 8), "category": (-1,)}),
    "branching": Animal(Branching, rows, "code", TABLE),
    "tied": Animal(Tied, tokens, "pt2", SEQUENCE),
    "bf16": Animal(
        lambda: mlp().bfloat16(), lambda n, _: ((torch.randn(n, 8).bfloat16(),), {}), "pt2", TABLE
    ),
    "weight_norm": Animal(weight_norm, rows, "pt2", TABLE),
    "variational": Animal(Variational, rows, "pt2", TABLE),
    "compiled": Animal(lambda: torch.compile(mlp(), backend="eager"), rows, "pt2", TABLE),
}
