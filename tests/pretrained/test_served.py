"""Each kind of model is trained, and served where neither trackstop nor its source can be found."""

import base64
import io
import random
import runpy
import subprocess
from contextlib import ExitStack
from pathlib import Path

import mlflow
import numpy as np
import pytest
import torch
from sklearn.datasets import load_sample_images, load_wine
from support.serving import clean_environment, serving
from torch import nn

import trackstop as ts

pytestmark = pytest.mark.pretrained

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(script, *arguments):
    return runpy.run_path(str(EXAMPLES / script))["main"](list(arguments))


def folder_of(result):
    return Path(mlflow.artifacts.download_artifacts(result.model_uri))


def stored_megabytes(client, result):
    run = Path(client.get_run(result.run_id).info.artifact_uri.removeprefix("file://"))
    files = [file for folder in (run, folder_of(result)) for file in folder.rglob("*")]
    return sum(file.stat().st_size for file in files if "__pycache__" not in file.parts) / 1e6


@pytest.fixture
def serve(client, tmp_path):
    """Starts a server for a result's model, and returns the function that posts to it."""
    with ExitStack() as servers:

        def start(result):
            assert result.note is None
            model, folder = folder_of(result), tmp_path / "environment"
            variables = start.variables = clean_environment(model / "requirements.txt", folder)
            return servers.enter_context(serving(model, folder, variables))

        yield start


def test_a_table_gets_class_names(serve, name):
    result, _ = run_example("table_classifier.py", "--name", name)
    wine = load_wine(as_frame=True)
    table = wine.data.assign(hue=np.where(wine.data.hue > 0.95, "light", "dark")).iloc[:, ::-1]
    post = serve(result)
    answers = post(table.to_csv(index=False))
    assert answers == post({"dataframe_records": table.to_dict("records")})
    assert np.mean(np.array(answers) == wine.target_names[wine.target]) > 0.95


def test_texts_get_labels_from_a_trainers_model(serve, client, name):
    result, model, tokenizer = run_example("text_classifier.py", "--name", name, "--epochs", "1")
    texts = ["A lovely evening.", "It was bad, dull and far too long.", "42"]
    logits = model.eval()(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    scores, best = logits.softmax(1).max(1)
    assert serve(result)({"inputs": texts}) == [
        {"label": model.config.id2label[at], "score": pytest.approx(score, abs=1e-5)}
        for at, score in zip(best.tolist(), scores.tolist(), strict=True)
    ]
    assert stored_megabytes(client, result) < 1.02 * model.num_parameters() * 4 / 1e6


@pytest.mark.parametrize(
    ("base", "megabytes"), [("distilbert/distilgpt2", 3), ("google-t5/t5-small", 5)]
)
def test_prompts_get_text_from_an_adapter(base, megabytes, serve, client, name):
    options = ["--name", name, "--model", base, "--epochs", "12"]
    result, model, tokenizer = run_example("lora_generator.py", *options)
    prompts = ["Peru:", "New Zealand:"]

    def generated(model, prompt):
        ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=6)
        return tokenizer.decode(ids[0], skip_special_tokens=True)

    expected = [generated(model.eval(), prompt) for prompt in prompts]
    with model.disable_adapter():
        assert [generated(model, prompt) for prompt in prompts] != expected
    assert serve(result)({"inputs": prompts, "params": {"max_new_tokens": 6}}) == expected
    assert stored_megabytes(client, result) < megabytes
    loaded = mlflow.transformers.load_model(result.model_uri)
    assert generated(loaded.model, prompts[0]) == expected[0]
    assert loaded.tokenizer.pad_token == tokenizer.pad_token
    assert loaded.model.get_nb_trainable_parameters() == model.get_nb_trainable_parameters()


def test_encoded_images_get_labels_from_a_timm_model(serve, name):
    import timm
    from PIL import Image

    torch.manual_seed(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    classes, files = ["temple", "flower"], []
    for photo in load_sample_images().images:
        for margin in (0, 40, 80):
            Image.fromarray(photo[margin:, margin:]).save(file := io.BytesIO(), "JPEG")
            files.append(file.getvalue())

    def preprocess(contents):
        return torch.stack([transform(Image.open(io.BytesIO(c)).convert("RGB")) for c in contents])

    def postprocess(logits):
        return [classes[at] for at in logits.argmax(1)]

    x, y = preprocess(files), torch.arange(6) // 3
    optimizer = torch.optim.Adam(model.fc.parameters(), 0.01)
    register = ts.Register(name, files[:2], preprocess=preprocess, postprocess=postprocess)
    with ts.track(model, optimizer, register=register) as run:
        for _ in run.epochs(3):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model.eval()(x), y).backward()
            optimizer.step()
            with torch.no_grad():
                run.check(val_loss=nn.functional.cross_entropy(model(x), y))
    answers = serve(run.result)({"inputs": [base64.b64encode(file).decode() for file in files]})
    assert answers == postprocess(model(x)) == ["temple"] * 3 + ["flower"] * 3


def test_words_get_tags(serve, name, tmp_path):
    rng, people, places = random.Random(0), ["Ann", "Bob"], ["Oslo", "Lima"]
    lines = [
        f"{rng.choice(people)} B-PER\nleft O\n{rng.choice(places)} B-LOC\n\n" for _ in range(60)
    ]
    (path := tmp_path / "tiny.conll").write_text("".join(lines))
    result = run_example(
        "ner_tagger.py", str(path), "--name", name, "--epochs", "5", "--lr", "0.02"
    )
    answers = serve(result)({"inputs": [["Bob", "left", "Lima"], ["Ann", "left"]]})
    assert answers == [["B-PER", "O", "B-LOC"], ["B-PER", "O"]]


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.gains = nn.Linear(4, 4), nn.Linear(2, 4), [2.0, 3.0]

    def forward(self, x):
        mean, log_deviation = self.encoder(x).chunk(2, 1)
        return self.decoder(mean + log_deviation.exp() * torch.randn_like(mean))

    def decode(self, z):
        return self.decoder(z) * self.gains[0]


def test_a_vae_keeps_its_decode(serve, name):
    model, x = Vae().eval(), torch.randn(5, 4)
    with ts.track(model, register=ts.Register(name, methods=["decode"])) as run, torch.no_grad():
        run.check(val_loss=(model(x) - x).square().mean())
    assert np.shape(serve(run.result)({"inputs": x[:3].tolist()})) == (3, 4)
    script = (
        "import mlflow, sys, torch; model = mlflow.pytorch.load_model(sys.argv[1]);"
        "print(model.decode(torch.eye(2)).tolist())"
    )
    command = ["python", "-c", script, folder_of(run.result)]
    decoded = subprocess.check_output(command, env=serve.variables, text=True)
    assert decoded.strip() == str(model.decode(torch.eye(2)).tolist())
