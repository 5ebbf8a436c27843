"""A Transformers run stores its weights once, and not at all where the hub has them."""

import shutil
from pathlib import Path

import mlflow
import pytest
import torch
from support import language
from support.language import TEXTS, encoded, from_hub, tokenizer, with_lora
from support.packing import weights_of

import trackstop as ts
from trackstop.errors import TrackstopError
from trackstop.registry.clean import clean

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def wide(head="ForSequenceClassification"):
    """Large enough for its frozen weights to get a file of their own."""
    return language.bert(head, hidden_size=256, intermediate_size=512)


def size_of(model):
    return sum(each.nbytes for each in model.parameters())


def train(model, name, **options):
    """Three epochs with the best in the middle. Returns the result and the best weights."""
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 1e-3)
    register = ts.Register(name, processor=tokenizer())
    with ts.track(model, optimizer, register=register, progress=False, **options) as run:
        for epoch in run.epochs(3):
            optimizer.zero_grad()
            model.train()(**encoded(TEXTS)).logits.mean().backward()
            optimizer.step()
            with torch.no_grad():
                model.eval()(**encoded(TEXTS))
            if run.check(val_loss=[2, 1, 3][epoch]).is_best:
                best = weights_of(model)
    assert run.result.note is None
    return run.result, best


def stored_bytes(client, result):
    run = client.get_run(result.run_id).info.artifact_uri
    model = client.get_model_version_download_uri(*result.model_uri.split("/")[1:])
    folders = (Path(uri.removeprefix("file://")) for uri in (run, model))
    return sum(file.stat().st_size for each in folders for file in each.rglob("*.safetensors"))


def assert_loads(best, model, source, **options):
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter)
    torch.testing.assert_close(
        weights_of(ts.load_weights(model, source, **options)), best, rtol=0, atol=0
    )


def test_an_adapter_on_a_hub_revision_is_all_that_is_stored(client, name, tmp_path, monkeypatch):
    base = from_hub(wide("ForMaskedLM"), tmp_path / "hub", monkeypatch)
    model = with_lora(base, None)
    result, best = train(model, name)
    assert stored_bytes(client, result) < size_of(model) / 20
    assert_loads(best, model, result)
    assert_loads(best, model, result.model_uri)
    shutil.rmtree(tmp_path / "hub")
    with pytest.raises(TrackstopError, match=f"team/tiny at revision {language.COMMIT}"):
        ts.load_weights(model, result)


def test_a_base_that_differs_from_the_hubs_is_stored_once(client, name, tmp_path, monkeypatch):
    base = from_hub(wide(), tmp_path / "hub", monkeypatch)
    base.bert.pooler.dense.weight.data[-1, -1] += 1
    model = with_lora(base, "SEQ_CLS")
    result, best = train(model, name)
    assert 0.9 < stored_bytes(client, result) / size_of(model) < 1.2
    assert_loads(best, model, result)


def with_frozen_body():
    model = wide()
    model.bert.requires_grad_(False)
    return model


@pytest.mark.parametrize("build", [wide, with_frozen_body, lambda: with_lora(wide(), "SEQ_CLS")])
def test_the_model_is_the_only_copy_of_the_weights(build, client, name):
    model = build()
    result, best = train(model, name)
    assert 0.9 < stored_bytes(client, result) / size_of(model) < 1.05
    expected = model(**encoded(TEXTS)).logits.softmax(1).amax(1).tolist()
    served = mlflow.pyfunc.load_model(result.model_uri).predict(TEXTS)
    assert served.score.tolist() == pytest.approx(expected, abs=1e-4)
    for source in (result, result.checkpoint, result.run_id, result.model_uri):
        assert_loads(best, model, source)


def test_weights_in_a_model_can_be_registered_again_and_others_are_kept_too(client, name):
    model = with_frozen_body()
    result, best = train(model, name, keep=ts.Keep(top=2, last=True))
    for which in (2, "last"):
        other = ts.load_weights(wide(), result, which=which)
        assert not torch.equal(other.classifier.weight, best["classifier.weight"])
    again = ts.register_model(wide(), result, ts.Register(name, processor=tokenizer()))
    assert (again.run_id, again.version) == (result.run_id, 2)
    assert_loads(best, model, again)


def test_cleaning_old_versions_leaves_a_run_its_weights(client, name):
    result, _ = train(wide(), name)
    assert [old.model_id for old in clean(name, keep=0, delete=False)] == [None]
    client.delete_run(result.run_id)
    assert all(old.model_id for old in clean(name, keep=0, delete=False))


def test_weights_in_a_model_load_from_a_server(server, name):
    model = with_frozen_body()
    result, best = train(model, name, tracking_uri=server)
    assert_loads(best, model, result)
    assert_loads(best, model, result.checkpoint, tracking_uri=server)
