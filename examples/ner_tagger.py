"""Train a BiLSTM named-entity tagger on a CoNLL file, and register the best one by entity F1.

    python examples/ner_tagger.py corpus.conll

The file has one token a line with its tag in the last column, and a blank line after each
sentence. Tags may be IO, IOB1, IOB2, BIOES or BILOU. A tenth of the documents chooses the epoch,
and another tenth, which chooses nothing, gives the test score.

The registered model takes sentences as lists of words, and returns their IOB2 tags:

    mlflow models serve -m models:/ner-tagger/1
    curl localhost:5000/invocations --json '{"inputs": [["Ann", "left", "Oslo"], ["Hello"]]}'
"""

import argparse
import random
import re
import zlib
from collections import Counter
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

import trackstop as ts

WORD_BYTES = 16
PADDING = -100


def entities(tags):
    """The (start, end, type) of each entity in one sentence's tags."""
    found, open_type = [], None
    for position, tag in enumerate(tags):
        prefix, kind = (tag[0], tag[2:]) if re.match("[BIESLU]-", tag) else ("I", tag)
        if tag != "O":
            continues = kind == open_type and prefix in "IEL"
            found.append((found.pop()[0] if continues else position, position + 1, kind))
        open_type = kind if tag != "O" and prefix in "BI" else None
    return found


def to_iob2(tags):
    """The same entities, each starting with B-."""
    result = ["O"] * len(tags)
    for start, end, kind in entities(tags):
        result[start:end] = [f"B-{kind}"] + [f"I-{kind}"] * (end - start - 1)
    return result


def read_conll(path, tag_column=-1, encoding="utf-8-sig"):
    """A list of documents, each a list of sentences, each a pair of words and IOB2 tags."""
    documents, rows, width = [[]], [], None
    for number, line in enumerate([*path.read_text(encoding).split("\n"), ""], 1):
        fields = re.findall(r"[^ \t]+", line)  # A token can hold other spaces.
        if fields and fields[0] != "-DOCSTART-":
            width = width or max(2, len(fields), tag_column + 1, 1 - tag_column)
            if len(fields) != width:
                raise ValueError(f"line {number} should have {width} columns: {line!r}")
            rows.append((fields[0], fields[tag_column]))
            continue
        if rows:
            words, tags = zip(*rows, strict=True)
            documents[-1].append((list(words), to_iob2(tags)))
            rows = []
        if fields:
            documents.append([])
    seen = {tag for document in documents for _, tags in document for tag in tags}
    if "O" not in seen or len(seen) < 2:
        raise ValueError("found no O tags or no entities; if it has both, pass --tag-column")
    return [document for document in documents if document]


def split(documents, seed):
    """Training, validation and test sentences. Names recur in a document, so those stay whole."""
    if len(documents) < 10:
        documents = [[sentence] for document in documents for sentence in document]
    if len(documents) < 10:
        raise ValueError(f"{len(documents)} sentences are too few to split; at least 10 are needed")
    shuffled, tenth = random.Random(seed).sample(documents, len(documents)), len(documents) // 10
    parts = shuffled[2 * tenth :], shuffled[:tenth], shuffled[tenth : 2 * tenth]
    return [[sentence for document in part for sentence in document] for part in parts]


def word_key(word):
    return zlib.crc32(word.lower().encode())


def encode(words):
    """One row for each word: its key, then its first bytes. It needs no vocabulary file."""
    spelt = ((word.encode() or b" ")[:WORD_BYTES].ljust(WORD_BYTES, b"\0") for word in words)
    rows = [[word_key(word), *letters] for word, letters in zip(words, spelt, strict=True)]
    return torch.tensor(rows, dtype=torch.long).view(-1, 1 + WORD_BYTES)


def encode_batch(sentences):
    """Lists of words as one padded tensor."""
    return pad_sequence([encode(words) for words in sentences], batch_first=True)


def batches(sentences, tag_names, size=16):
    """Padded pairs of encoded words and tag numbers."""
    for start in range(0, len(sentences), size):
        batch = sentences[start : start + size]
        x = encode_batch([words for words, _ in batch])
        y = [torch.tensor([tag_names.index(tag) for tag in tags]) for _, tags in batch]
        yield x, pad_sequence(y, True, PADDING)


class Tagger(nn.Module):
    """Word vectors and a character convolution, read by a BiLSTM. It carries its vocabulary."""

    def __init__(self, sentences, tag_names, hidden):
        super().__init__()
        counts = Counter(word_key(word) for words, _ in sentences for word in words)
        # Words seen once count as unknown, which teaches the model what to do with new ones.
        known = sorted({0, *(key for key, count in counts.items() if count > 1)})
        self.register_buffer("known", torch.tensor(known))
        self.tag_names = tag_names
        self.words = nn.Embedding(len(known), 64)
        self.characters = nn.Embedding(256, 32, padding_idx=0)
        self.spelling = nn.Conv1d(32, 96, 3, padding=1)
        self.lstm = nn.LSTM(64 + 96, hidden, batch_first=True, bidirectional=True)
        self.dropout = nn.Dropout(0.4)
        self.head = nn.Linear(2 * hidden, len(tag_names))
        nn.init.normal_(self.words.weight, std=0.1)

    def forward(self, x):
        keys, letters = x[..., 0].contiguous(), x[..., 1:]
        slots = torch.searchsorted(self.known, keys).clamp(max=len(self.known) - 1)
        words = self.words(slots * (self.known[slots] == keys))
        spelling = self.spelling(self.characters(letters.flatten(0, 1)).mT).amax(2)
        features = self.dropout(torch.cat([words, spelling.unflatten(0, keys.shape)], 2))
        lengths = letters.any(2).sum(1).clamp(min=1).cpu()
        states, _ = self.lstm(pack_padded_sequence(features, lengths, True, enforce_sorted=False))
        scores = self.head(self.dropout(pad_packed_sequence(states, True, 0, x.shape[1])[0]))
        return scores * letters.any(2, keepdim=True)  # Zero for padding.

    def tags(self, scores):
        """The best tag of each word, without the padding."""
        best = (sentence[sentence.any(1)].argmax(1).tolist() for sentence in scores)
        return [[self.tag_names[tag] for tag in sentence] for sentence in best]


@torch.no_grad()
def entity_f1(model, sentences):
    """Micro F1 over entities: both the span and the type must be right."""
    model.eval()
    rows = [row for x, _ in batches(sentences, model.tag_names) for row in model.tags(model(x))]
    hits = total = 0
    for row, (_, tags) in zip(rows, sentences, strict=True):
        predicted = set(entities(row))
        actual = set(entities(tags))
        hits, total = hits + len(predicted & actual), total + len(predicted) + len(actual)
    return 2 * hits / max(total, 1)


def train(training, validation, test, args):
    """Train, register the best epoch, and return the result with its test score."""
    torch.manual_seed(args.seed)
    shuffler = random.Random(args.seed)
    tag_names = sorted({tag for _, tags in training + validation + test for tag in tags})
    model = Tagger(training, tag_names, args.hidden)
    optimizer = torch.optim.Adam(model.parameters(), args.lr)
    with (
        ts.track(
            model,
            optimizer,
            experiment=args.name,
            params={**vars(args), "path": args.path.name, "tag_names": " ".join(tag_names)},
            dataset=f"{args.path.name}, split {args.seed}",
            monitor="val_f1",
            mode="max",
            ties="improve",  # F1 can stay at exactly 0 for the first epochs.
            stop=ts.EarlyStopping(patience=3),
            decay=ts.ExponentialDecay(0.9),
            register=ts.Register(
                args.name,
                example=[words for words, _ in validation[:3]],
                preprocess=encode_batch,
                postprocess=model.tags,
            ),
        ) as run
    ):
        for _ in run.epochs(args.epochs):
            model.train()
            for x, y in batches(shuffler.sample(training, len(training)), tag_names):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(x).mT, y, ignore_index=PADDING)
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 5)
                optimizer.step()
                run.log(train_loss=loss)
            run.check(val_f1=entity_f1(model, validation))
        run.restore_best()
        test_f1 = entity_f1(model, test)
        run.summary(test_f1=test_f1)
    return run.result, test_f1


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path, help="the CoNLL file")
    parser.add_argument("--tag-column", type=int, default=-1, help="from 0 (default: the last)")
    parser.add_argument("--encoding", default="utf-8-sig", help="of the file (default: UTF-8)")
    parser.add_argument("--name", default="ner-tagger", help="of the experiment and the model")
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--hidden", type=int, default=100)
    parser.add_argument("--lr", type=float, default=0.005)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    try:
        parts = split(read_conll(args.path, args.tag_column, args.encoding), args.seed)
    except UnicodeError as error:
        parser.error(f"{args.path}: {error}; pass --encoding")
    except (OSError, LookupError, ValueError) as error:
        parser.error(f"{args.path}: {error}")
    print("Sentences: {} to train, {} to validate, {} to test".format(*map(len, parts)))
    result, test_f1 = train(*parts, args)
    print(
        f"Epoch {result.best_epoch}: validation F1 {result.best_value:.3f}, test F1 {test_f1:.3f}"
    )
    return result


if __name__ == "__main__":
    main()
