"""examples/ner_tagger.py reads CoNLL files as they come, learns, and registers its model."""

import random
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.packing import post

SCRIPT = Path(__file__).parents[2] / "examples" / "ner_tagger.py"
ner = SimpleNamespace(**runpy.run_path(str(SCRIPT)))
WORDS = ["Ann", "Lee", "Bob", "left", "Köln"]
IOB2 = ["B-PER", "I-PER", "B-PER", "O", "B-LOC"]


def conll(tags=IOB2, row="{} {}"):
    return "\n".join(map(row.format, WORDS, tags))


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (conll(), {}),
        (conll(["I-PER", "I-PER", "B-PER", "O", "I-LOC"]), {}),
        (conll(["B-PER", "E-PER", "S-PER", "O", "S-LOC"]), {}),
        (conll(["B-PER", "L-PER", "U-PER", "O", "U-LOC"]), {}),
        ("-DOCSTART- -X- -X- O\n\n" + conll(row="{} NNP I-NP {}") + "\n\n\n-DOCSTART- O\n", {}),
        ("\ufeff" + conll(row="{}\t{}\t\r") + "\n \r\n", {}),
        (conll(row="{} {} 0.9"), {"tag_column": 1}),
    ],
)
def test_every_spelling_reads_alike(text, options, tmp_path):
    (path := tmp_path / "data.conll").write_bytes(text.encode())
    assert ner.read_conll(path, **options) == [[(WORDS, IOB2)]]


@pytest.mark.parametrize("tags", ["I-PER I-PER I-LOC O I-LOC", "PER PER LOC O LOC"])
def test_io_tags_end_an_entity_where_the_type_changes(tags):
    assert ner.entities(tags.split()) == [(0, 2, "PER"), (2, 3, "LOC"), (4, 5, "LOC")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"Ann B-PER\nleft\n", "line 2 should have 2 columns"),
        (b"Ann B-PER NNP\nleft O VBD\n", "--tag-column"),
        (conll().encode("latin-1"), "--encoding"),
        (conll().encode(), "too few"),
    ],
)
def test_a_file_that_cannot_be_used_gets_a_message(content, message, tmp_path, capsys):
    (path := tmp_path / "data.conll").write_bytes(content)
    with pytest.raises(SystemExit):
        ner.main([str(path)])
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_no_document_is_in_two_parts():
    parts = ner.split([[(number, 0), (number, 1)] for number in range(30)], seed=0)
    assert [len({number for number, _ in part}) for part in parts] == [24, 3, 3]
    assert sum(map(len, parts)) == 60


def test_padding_does_not_change_a_sentences_scores():
    sentences, tag_names = [(WORDS[:2], IOB2[:2]), (WORDS, IOB2)], sorted(set(IOB2))
    model = ner.Tagger(sentences, tag_names, 4).eval()
    x, _ = next(ner.batches(sentences, tag_names))
    torch.testing.assert_close(model(x)[0, :2], model(ner.encode(WORDS[:2])[None])[0])


def test_the_script_learns_and_registers_a_model_that_tags_new_text(tmp_path, client, name):
    import mlflow

    rng = random.Random(0)
    people = ["Ann I-PER\nLee I-PER", "Bob I-PER"]
    places = ["Oslo I-LOC", "New I-LOC\nYork I-LOC"]
    sentences = [f"{rng.choice(people)}\nleft O\n{rng.choice(places)}\n\n" for _ in range(60)]
    (path := tmp_path / "tiny.conll").write_text("".join(sentences))
    options = ["--name", name, "--epochs", "8", "--hidden", "16", "--lr", "0.02"]
    done = subprocess.run([sys.executable, SCRIPT, path, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Epoch 7: validation F1 1.000, test F1 1.000" in done.stdout  # Ties are gains.

    version = client.get_model_version(name, "1")
    rates = [point.value for point in client.get_metric_history(version.run_id, "lr")]
    assert rates == pytest.approx([0.02 * 0.9**epoch for epoch in range(8)])
    assert client.get_run(version.run_id).data.metrics["test_f1"] == 1
    model = mlflow.pyfunc.load_model(client.get_model_version_download_uri(name, "1"))
    request = [["Bob", "left", "New", "York"], [], ["Ann", "Lee", "left", "Oslo"], ["Bob", "left"]]
    assert post(model, {"inputs": request}) == [
        ["B-PER", "O", "B-LOC", "I-LOC"],
        [],
        ["B-PER", "I-PER", "O", "B-LOC"],
        ["B-PER", "O"],
    ]
