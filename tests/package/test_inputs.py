"""The inputs are learned from the user's loop without disturbing it."""

import copy
import io
import json
from collections import UserDict, namedtuple

import numpy as np
import pytest
import torch
from support import zoo
from support.packing import Watched, pack, served, signature, weights_of
from torch import nn
from torch._dynamo.testing import CompileCounter

from trackstop.errors import TrackstopError
from trackstop.model.unwrap import plain_key, unwrap
from trackstop.packaging.options import Register

REGISTER = Register("model")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 3)

    def forward(self, x):
        return self.linear(x)


def test_unwrap_strips_wrappers_in_any_order():
    inner = Net()
    assert unwrap(torch.compile(nn.DataParallel(inner))) is inner
    assert unwrap(nn.DataParallel(torch.compile(inner))) is inner
    assert plain_key("_orig_mod.a._orig_mod.my_orig_mod") == "a.my_orig_mod"


@pytest.mark.parametrize("build", [Net, zoo.mlp])
@pytest.mark.parametrize("how", ["wrapper", "inner", "in_place", "function"])
def test_compiled_models_are_observed_with_no_extra_compilation(build, how):
    def train(observe):
        torch._dynamo.reset()
        counter, model = CompileCounter(), build()
        options = {"backend": counter, "fullgraph": True}
        if how == "in_place":
            model.compile(backend=counter)
            called = model
        else:
            called = torch.compile((lambda x: model(x)) if how == "function" else model, **options)
        packager = observe and Watched(called if how == "wrapper" else model, REGISTER)
        for epoch in range(3):
            with torch._dynamo.config.patch(error_on_recompile=epoch > 0):
                model.train()
                called(torch.randn(4, 8)).sum().backward()
                model.eval()
                with torch.no_grad():
                    called(torch.randn(5, 8))
            if observe:
                [seen] = packager.check().outline["tensors"].values()
                assert seen["shape"] == [5, 8]
        return counter.frame_count

    assert train(observe=True) == train(observe=False)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("training", [True, False])
def test_any_style_of_validation_serves(folder, mode, training):
    model = Net().train(training)
    packager = Watched(model, REGISTER)
    with mode():
        model(torch.randn(1, 8))
        assert packager.package(weights_of(model), folder).format == "pt2"
    assert signature(folder) == {"x": [-1, 8]}


def test_half_precision_inputs_under_autocast_are_served_in_the_models_type(folder):
    model = Net()
    with torch.autocast("cpu"):
        pack(model, folder, torch.randn(4, 8).bfloat16())
    x = torch.randn(2, 8)
    np.testing.assert_array_equal(served(folder).predict(x.numpy()), model(x).detach())


def test_copies_and_saves_made_inside_the_block_carry_no_hook():
    model = zoo.mlp()
    model.register_forward_pre_hook(print)
    first, second = Watched(model, REGISTER), Watched(model, REGISTER)
    saved = io.BytesIO()
    torch.save(model, saved)
    assert b"trackstop" not in saved.getvalue()
    assert list(copy.deepcopy(model)._forward_pre_hooks.values()) == [print]
    for packager in (first, second, first):
        packager.close()
    assert list(model._forward_pre_hooks.values()) == [print]
    assert not model._forward_pre_hooks_with_kwargs and not vars(model._forward_pre_hooks)


def test_stand_in_tensors_are_not_taken_for_inputs():
    model = Net().eval()
    packager = Watched(model, REGISTER)
    torch.vmap(model)(torch.randn(4, 8))
    torch.export.export(model, (torch.randn(4, 8),))
    assert packager.check().registration.missing_inputs()


def test_a_model_called_only_through_a_submodule_gets_the_fix(folder):
    model = Net()
    packager = Watched(model, REGISTER)
    model.linear(torch.randn(4, 8))
    assert "ts.Register(name, example=batch)" in packager.check().registration.missing_inputs()
    with pytest.raises(TrackstopError, match="The inputs of Net are unknown"):
        packager.package(weights_of(model), folder)


@pytest.mark.parametrize(
    "example",
    [torch.ones(1, 8), np.ones((1, 8)), (np.ones((2, 8), "float32"),), {"x": torch.ones(1, 8)}],
)
def test_an_example_replaces_the_observed_inputs(folder, example):
    model = Net()
    packager = Watched(model, Register("model", example))
    assert packager.check().registration.missing_inputs() is None
    assert packager.package(weights_of(model), folder).format == "pt2"
    assert served(folder).predict(np.ones((5, 8), "float32")).shape == (5, 3)


def test_an_example_that_the_model_refuses_is_reported(folder):
    model = Net()
    with pytest.raises(TrackstopError, match=r"x of shape \(2, 9\).*cannot be multiplied"):
        Watched(model, Register("model", torch.ones(2, 9))).package(weights_of(model), folder)
    assert not folder.exists()


def test_a_resumed_run_packages_from_an_outline_without_values(folder):
    model, x = zoo.TwoTowers(), torch.randn(500, 8)
    before = Watched(model, REGISTER)
    model(x, None, category=torch.randint(20, (500,)), temperature=2.0)
    before.close()
    state = json.dumps(before.outline)
    assert len(state) < 600 and f"{x.max():.3f}"[:-1] not in state
    after = Watched(model, REGISTER)
    after.registration.resume(json.loads(state))
    assert after.registration.missing_inputs() is None
    assert after.package(weights_of(model), folder).format == "pt2"


class TakesBatch(Net):
    def forward(self, batch):
        return self.linear(batch.x if isinstance(batch, tuple) else batch["x"])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x, y: UserDict(x=x, label=y, files=["patient-1.png"] * 4),
        namedtuple("Batch", ["x", "y"]),
    ],
)
def test_a_whole_batch_as_input_loses_its_labels_and_texts(folder, wrap):
    pack(TakesBatch(), folder, wrap(torch.randn(4, 8), torch.arange(4)))
    assert signature(folder) == {"x": [-1, 8]}
    assert "patient" not in (folder / "data" / "manifest.json").read_text()


class Conditioned(Net):
    def forward(self, x, labels=None):
        return self.linear(x) + (0 if labels is None else labels[:, None])


def test_labels_that_change_the_prediction_stay_an_input(folder):
    pack(Conditioned(), folder, torch.randn(4, 8), labels=torch.arange(4))
    assert signature(folder) == {"x": [-1, 8], "labels": [-1]}


def test_a_transformer_is_served_without_labels_loss_or_cache(folder):
    _, batch = zoo.text(4, 9)
    assert pack(zoo.gpt(), folder, **batch, labels=batch["input_ids"]).format == "pt2"
    assert list(signature(folder)) == ["input_ids", "attention_mask"]
    assert signature(folder, "outputs") == {"logits": [-1, -1, 20]}


def test_an_encoder_decoder_takes_decoder_inputs_in_place_of_labels(folder):
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(vocab_size=20, decoder_start_token_id=0, **sizes))
    pack(model, folder, **zoo.text(4, 9)[1], labels=torch.randint(20, (4, 5)))
    assert signature(folder) == {name: [-1, -1] for name in [*zoo.TEXT, "decoder_input_ids"]}


def test_lengths_given_as_a_list_stay_an_input(folder):
    model = zoo.BiLSTM()
    pack(model, folder, torch.randint(20, (4, 9)), [9, 3, 5, 2])
    tokens, lengths = torch.randint(20, (2, 6)), [4, 6]
    answer = served(folder).predict({"tokens": tokens.numpy(), "lengths": np.array(lengths)})
    np.testing.assert_allclose(answer, model(tokens, lengths).detach(), atol=1e-6)


def test_a_number_that_changes_between_calls_is_an_input_and_the_others_are_fixed(folder):
    class Annealed(Net):
        def forward(self, x, epoch, gain):
            return self.linear(x) * gain / (1 + epoch)

    model, x = Annealed().eval(), torch.randn(4, 8)
    packager = Watched(model, REGISTER)
    for epoch in range(3):
        model(x, epoch, gain=2.0)
    packager.package(weights_of(model), folder)
    assert signature(folder) == {"x": [-1, 8], "epoch": []}
    answer = served(folder).predict({"x": x.numpy(), "epoch": np.array(7)})
    np.testing.assert_allclose(answer, model(x, 7, 2.0).detach(), atol=1e-6)


def test_a_model_that_reads_text_is_refused_with_the_reason(folder):
    class Reader(Net):
        def forward(self, texts):
            return self.linear(torch.ones(len(texts), 8))

    with pytest.raises(TrackstopError, match=r"no tensor without texts \(list\)"):
        pack(Reader(), folder, ["one", "two"])


def test_a_step_that_lightning_routes_through_forward_is_not_taken_for_it():
    import lightning
    from lightning.pytorch.strategies.strategy import _ForwardRedirection

    class Module(Net, lightning.LightningModule):
        def validation_step(self, batch, index):
            return self(batch[0])

    model = Module().eval()
    packager = Watched(model, REGISTER)
    batch = (torch.randn(4, 8), torch.arange(4))
    _ForwardRedirection()(nn.DataParallel(model), model, "validation_step", batch, 0)
    assert packager.check().outline["tensors"]["x"]["shape"] == [4, 8]


def test_fabrics_wrapper_is_left_behind(folder):
    from lightning import Fabric

    model = Fabric(accelerator="cpu", precision="bf16-mixed").setup(Net())
    assert pack(model, folder, torch.randn(4, 8)).format == "pt2"
    assert list(served(folder).module.state_dict()) == ["linear.weight", "linear.bias"]


def test_validation_by_generating_leaves_the_training_call_to_serve():
    model, (_, batch) = zoo.gpt(), zoo.text(2, 4)
    packager = Watched(model, REGISTER)
    model(**batch)
    model.eval().generate(batch["input_ids"], max_new_tokens=2)
    assert list(packager.check().outline["tensors"]) == list(batch)


def test_torchscript_is_refused_before_training():
    with pytest.raises(TrackstopError, match=r"before torch\.jit\.script"):
        Watched(unwrap(torch.jit.script(zoo.mlp())), REGISTER)
