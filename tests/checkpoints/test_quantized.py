"""Quantized weights and optimizer state. The libraries' own are tried where they are installed."""

import contextlib

import mlflow
import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import trackstop as ts
from trackstop.checkpoints.subclasses import put_together, taken_apart

INPUTS = torch.linspace(-1, 1, 8 * 128).reshape(8, 128)


class TwoAverages(torch.optim.Optimizer):
    """Keeps its state in a tensor subclass, as 8-bit optimizers do."""

    def step(self):
        for weight in self.param_groups[0]["params"]:
            empty = TwoTensor(torch.zeros_like(weight), torch.zeros_like(weight))
            averages = self.state[weight].setdefault("averages", empty)
            averages.a.lerp_(weight.grad, 0.5), averages.b.lerp_(weight.grad, 0.1)
            weight.data -= 0.01 * (averages.a + averages.b)


def subclassed_state():
    model = nn.Linear(128, 2)
    return model, TwoAverages(model.parameters(), {"lr": 1.0})


def with_head(body):
    model = nn.Sequential(body, nn.Linear(128, 2)).to("cpu")
    return model, torch.optim.Adam(model[1].parameters(), 0.01)


def four_bits():
    layers = pytest.importorskip("bitsandbytes").nn
    return with_head(layers.Linear4bit(128, 128, compress_statistics=False, quant_type="nf4"))


def eight_bits():
    layers = pytest.importorskip("bitsandbytes").nn
    return with_head(layers.Linear8bitLt(128, 128, has_fp16_weights=False))


def torchao_weights():
    quantization = pytest.importorskip("torchao.quantization")
    body = nn.Sequential(nn.Linear(128, 128)).requires_grad_(False)
    quantization.quantize_(body, quantization.Int8WeightOnlyConfig())
    return with_head(body)


def train(build, crash_at=None, **options):
    """The model, its outputs at each check, and the run. The best is the second check."""
    torch.manual_seed(0)
    (model, optimizer), outputs = build(), []
    with contextlib.suppress(KeyError), ts.track(model, optimizer, **options) as run:
        for epoch in run.epochs(4):
            if epoch == crash_at:
                raise KeyError
            model.train().zero_grad()
            model(INPUTS).square().mean().backward()
            optimizer.step()
            with torch.no_grad():
                outputs.append(model.eval()(INPUTS))
            run.check(val_loss=abs(epoch - 1))
    return model, outputs, run


@pytest.mark.parametrize("build", [subclassed_state, four_bits, eight_bits, torchao_weights])
def test_it_is_restored_loaded_and_resumed(offline, build):
    model, outputs, run = train(build, **offline)
    assert torch.equal(model(INPUTS), outputs[1])
    other, _ = build()  # With other random weights, and so other scales.
    assert torch.equal(ts.load_weights(other, run.result).eval()(INPUTS), outputs[1])
    train(build, crash_at=3, resume="quantized", **offline)
    model, (last,), _ = train(build, resume="quantized", **offline)
    assert torch.equal(last, outputs[3])
    assert torch.equal(model(INPUTS), outputs[1])


@pytest.mark.parametrize("build", [four_bits, eight_bits])
def test_it_is_registered(client, name, build):
    _, outputs, run = train(build, register=name)
    served = mlflow.pyfunc.load_model(run.result.model_uri).predict(INPUTS.numpy())
    torch.testing.assert_close(torch.from_numpy(served), outputs[1])


def test_a_file_can_name_no_class_but_a_tensor():
    saved = taken_apart(TwoTensor(torch.ones(1), torch.ones(1)))
    with pytest.raises(ts.TrackstopError, match="has not imported"):
        put_together(saved | {"tensor subclass": ("pathlib", "Path")})
