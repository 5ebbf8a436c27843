"""Transformers and PEFT models are stored with their processor, and take text or images."""

import base64
import io
import json

import mlflow
import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers
from PIL import Image
from support import language
from support.language import LABELS, TEXTS, encoded, from_hub, generated, tokenizer, with_lora
from support.packing import as_pyfunc, contents, pack, post

import trackstop as ts
from trackstop.errors import TrackstopError
from trackstop.packaging.options import Register, with_default_processor

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    modules = str(tmp_path / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    return tmp_path / "model"


def store(model, folder, inputs=None, **options):
    register = Register("model", **{"processor": tokenizer(), **options})
    assert pack(model, folder, register=register, **inputs or encoded(TEXTS)).remarks() is None
    return as_pyfunc(folder)


def components(folder):
    return mlflow.transformers.load_model(str(folder), return_type="components")


def weight_files(folder):
    return sorted(file.name for file in folder.rglob("*.safetensors"))


def test_a_classifier_takes_texts_of_any_kind_and_loads_as_usual(folder):
    secret = "hf_" + "aB3dE6gH9j" * 3 + "kLmN"
    net = language.bert(hub_token=secret)
    model = store(net, folder, encoded(TEXTS) | {"labels": torch.arange(5) % 3})
    scores, best = net(**encoded(TEXTS)).logits.softmax(1).max(1)
    answer = model.predict(TEXTS)
    assert answer.label.tolist() == [LABELS[at] for at in best.tolist()]
    np.testing.assert_allclose(answer.score, scores.detach(), rtol=1e-4)
    assert post(model, {"inputs": "5"})[0]["label"] == answer.label[3]  # It is no number.
    assert len(post(model, "review\n" + "very " * 100)) == 1  # It has too many tokens.
    assert secret.encode() not in contents(folder) and b"good film" not in contents(folder)
    assert mlflow.transformers.load_model(str(folder))(TEXTS[0])[0]["label"] == answer.label[0]
    assert type(mlflow.pytorch.load_model(str(folder))) is type(net)


def test_a_regression_answers_with_all_its_targets(folder):
    net = language.bert(problem_type="regression")
    [answer] = post(store(net, folder), {"inputs": TEXTS[:1]})
    expected = net(**encoded(TEXTS[:1])).logits[0].tolist()
    assert answer == {"label": list(LABELS.values()), "score": pytest.approx(expected, abs=1e-5)}


def test_settings_that_were_assigned_to_the_tokenizer_are_kept(folder):
    own = tokenizer()
    own.truncation_side, own.model_input_names = "left", ["input_ids", "attention_mask"]
    store(language.bert(), folder, processor=own)
    loaded = components(folder)["tokenizer"]
    assert (loaded.truncation_side, loaded.model_input_names) == ("left", own.model_input_names)


def test_a_classifier_of_pairs_takes_two_columns(folder):
    net, inputs = language.bert(), encoded(TEXTS, TEXTS[::-1], types=True)
    model = store(net, folder, inputs)
    answer = model.predict(pd.DataFrame({"text_pair": TEXTS[::-1], "text": TEXTS}))
    expected = net(**inputs).logits.softmax(1).amax(1).detach()
    np.testing.assert_allclose(answer.score, expected, rtol=1e-4)


def test_lora_on_a_hub_revision_stores_only_the_adapter_and_can_train_on(folder, monkeypatch):
    net = with_lora(from_hub(language.gpt2(), folder.parent / "hub", monkeypatch), "CAUSAL_LM")
    model = store(net, folder, example=TEXTS, store_example=True)
    assert weight_files(folder) == ["adapter_model.safetensors"]
    assert model.metadata.flavors["transformers"]["base_model_revision"] == language.COMMIT
    expected = [generated(net, text, 4) for text in TEXTS]
    assert post(model, {"inputs": TEXTS, "params": {"max_new_tokens": 4}}) == expected != TEXTS
    assert model.predict(TEXTS[0]) == [generated(net, TEXTS[0], 19)]  # Its context ends there.
    assert model.input_example == TEXTS[:3]
    loaded = components(folder)["model"]
    assert isinstance(loaded, peft.PeftModel) and generated(loaded, TEXTS[0], 4) == expected[0]
    loaded(**encoded(TEXTS)).logits.sum().backward()
    trained = [name for name, each in loaded.named_parameters() if each.grad is not None]
    assert trained and all("lora_" in name for name in trained)


def test_an_adapter_keeps_labels_that_the_hubs_config_lacks(folder, monkeypatch):
    plain = language.bert("Model", id2label=None)
    cls = transformers.BertForSequenceClassification
    base = from_hub(plain, folder.parent / "hub", monkeypatch, cls, id2label=LABELS)
    net = with_lora(base, "SEQ_CLS")
    model = store(net, folder)
    assert weight_files(folder) == ["adapter_model.safetensors"]
    expected = [LABELS[at] for at in net(**encoded(TEXTS)).logits.argmax(1).tolist()]
    assert model.predict(TEXTS).label.tolist() == expected
    assert components(folder)["model"].config.id2label == LABELS


def test_a_base_that_only_has_the_hubs_name_is_stored(folder, monkeypatch):
    base = from_hub(language.gpt2(), folder.parent / "hub", monkeypatch)
    base.transformer.wpe.weight.data[-1, -1] += 1e-3  # No validated text is that long.
    model = store(with_lora(base, "CAUSAL_LM"), folder)
    assert "base_model_revision" not in model.metadata.flavors["transformers"]
    loaded = components(folder)["model"]
    assert torch.equal(loaded.transformer.wpe.weight, base.transformer.wpe.weight)


@pytest.mark.parametrize("is_adapted", [False, True])
def test_an_encoder_decoder_answers_with_text(folder, is_adapted):
    net = with_lora(language.t5(), "SEQ_2_SEQ_LM") if is_adapted else language.t5()
    net.generation_config.max_new_tokens, net.generation_config.suppress_tokens = 3, [0, 1, 2, 3, 4]
    model = store(net, folder, encoded(TEXTS) | {"labels": encoded(TEXTS)["input_ids"]})
    expected = [generated(net, text, 3) for text in TEXTS]
    assert post(model, {"inputs": TEXTS}) == expected and all(expected)
    pipeline = mlflow.transformers.load_model(str(folder))
    assert type(pipeline.model) is type(net)
    assert pipeline(TEXTS[:1]) == [{"generated_text": expected[0]}]


def test_tags_masks_and_features_are_served(folder):
    tagger = language.bert("ForTokenClassification", id2label={0: "B-X", 1: "B-Y"})
    [entities] = post(store(tagger, folder / "tags"), {"inputs": TEXTS[:1]})
    tags = tagger(**encoded(TEXTS[:1])).logits[0, 1:-1].argmax(1)
    assert [(e["word"], e["label"]) for e in entities] == [
        (word, "XY"[tag]) for word, tag in zip(TEXTS[0].split(), tags, strict=True)
    ]
    filler = language.bert("ForMaskedLM")
    best = filler.eval()(**encoded(["a [MASK]"])).logits[0, 2].argmax()
    assert store(filler, folder / "masks").predict(["a [MASK]"]) == [tokenizer().decode(best)]
    encoder = language.bert("Model")
    [states] = store(encoder, folder / "states", task="feature-extraction").predict(TEXTS[:1])
    np.testing.assert_allclose(states, encoder(**encoded(TEXTS[:1]))[0][0].detach(), atol=1e-5)


def test_an_image_classifier_takes_encoded_images(folder):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.ViTConfig(num_hidden_layers=1, id2label=LABELS, **sizes)
    net = transformers.ViTForImageClassification(config)
    processor = transformers.ViTImageProcessorPil(size={"height": 8, "width": 8})
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (20, 30, 3), "uint8"))
    inputs = dict(processor([image], return_tensors="pt"))
    image.save(file := io.BytesIO(), "PNG")
    model = store(net, folder, inputs, processor=processor)
    [answer] = post(model, {"inputs": [base64.b64encode(file.getvalue()).decode()]})
    score, best = net(**inputs).logits[0].softmax(0).max(0)
    assert answer == {"label": LABELS[int(best)], "score": pytest.approx(score.item())}


def with_other_head():
    net = language.bert()
    net.classifier = torch.nn.Sequential(torch.nn.Linear(16, 3))
    return net


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), {}, "Linear is not a class of Transformers"),
        (with_other_head, {}, "'classifier.weight' is not as its class builds it"),
        (lambda: language.bert("Model"), {}, "pass task='feature-extraction'"),
        (language.bert, {"task": "summarization"}, "cannot do 'summarization'"),
        (language.bert, {"example": torch.zeros(2, 3)}, "must be a list of texts"),
        (language.bert, {"processor": None, "format": "transformers"}, "needs its tokenizer"),
        (language.bert, {"processor": tokenizer(list("bcdefghij"))}, "do not belong together"),
    ],
)
def test_what_cannot_be_stored_so_is_told_before_training(build, options, message, offline):
    register = Register("model", **{"processor": tokenizer(), **options})
    with (
        pytest.raises(TrackstopError, match=message),
        ts.track(build(), register=register, **offline),
    ):
        pytest.fail("Training has begun.")


def test_another_tokenizer_than_validations_is_refused(folder):
    other = tokenizer(("[PAD]", "[UNK]", "[SEP]", "[CLS]", "[MASK]"))
    with pytest.raises(TrackstopError, match="encoded by another tokenizer"):
        store(language.bert(), folder, processor=other)
    assert not folder.exists()


def test_a_patched_model_is_refused_or_if_nobody_chose_the_format_takes_tensors(folder):
    net = language.bert()
    net.classifier.register_forward_hook(lambda module, args, output: 2 * output)
    with pytest.raises(TrackstopError, match="does not answer as it did at the best check"):
        store(net, folder)
    register = with_default_processor("model", tokenizer())
    package = pack(net, folder, register=register, **encoded(TEXTS))
    assert package.format != "transformers" and "So it takes tensors" in package.remarks()
    assert json.loads((folder / "data" / "manifest.json").read_text())["version"] == 1
