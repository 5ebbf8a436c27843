"""A private name that torch or cloudpickle renames may cost a feature, but never the run."""

import subprocess
import sys

import pytest
import torch
import torch._dynamo
from support import zoo
from torch import nn

import trackstop as ts
from trackstop.compat import torch as torch_compat
from trackstop.compat.fallback import warn_missing


@pytest.fixture(autouse=True)
def _warn_afresh():
    warn_missing.cache_clear()


@pytest.fixture
def train(client, name):
    """Trains three epochs, of which the second is best, and checks that its weights are kept."""

    def train(model, x, format="auto", **options):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        options |= {"experiment": name, "register": ts.Register(name, format=format)}
        with ts.track(model, optimizer, progress=False, **options) as run:
            for value in (0.9, 0.5, 0.7):
                model.train()(x).sum().backward()
                optimizer.step()
                model.eval()(x)
                if run.check(val_loss=value).is_best:
                    best = [parameter.clone() for parameter in model.parameters()]
        assert (run.result.reason, run.result.best_value) == ("completed", 0.5)
        torch.testing.assert_close(list(model.parameters()), best, rtol=0, atol=0)
        nn.init.zeros_(next(model.parameters()))
        ts.load_weights(model, run.result.checkpoint)
        torch.testing.assert_close(list(model.parameters()), best, rtol=0, atol=0)
        return run.result

    return train


def test_no_private_name_is_read_at_import():
    script = (
        "import torch; del torch._C._dynamo.eval_frame._FrameAction, torch._foreach_copy_;"
        "import trackstop; trackstop.track; trackstop.Dropout"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_compiled_model_is_still_observed_if_frames_cannot_be_skipped(train, monkeypatch, caplog):
    monkeypatch.delattr(torch._C._dynamo.eval_frame, "_FrameAction")
    result = train(torch.compile(zoo.mlp(), backend="eager"), torch.randn(4, 8))
    assert result.version == 1
    assert caplog.text.count("may be compiled once more") == 1


def test_tensors_are_copied_one_by_one_if_not_all_at_once(monkeypatch):
    monkeypatch.delattr(torch, "_foreach_copy_")
    targets = [torch.zeros(2), torch.zeros(3)]
    torch_compat.copy_all(targets, [torch.ones(2), torch.ones(3)])
    assert all(target.all() for target in targets)


def test_dropout_falls_back_to_the_public_reset_of_compiled_code(train, monkeypatch):
    monkeypatch.delattr(torch._dynamo, "reset_code_caches")
    resets = []
    # torch's public function calls the private one, and a rename would change both.
    monkeypatch.setattr(torch.compiler, "reset", lambda: resets.append(True))
    assert train(zoo.mlp(), torch.randn(4, 8), regularize=ts.Dropout(0.1)).version == 1
    assert resets


def test_inputs_are_recorded_if_fake_mode_cannot_be_asked_for(train, monkeypatch):
    monkeypatch.delattr(torch._guards, "active_fake_mode")
    assert train(zoo.mlp(), torch.randn(4, 8), format="code").version == 1


def test_a_cnn_is_bundled_if_export_cannot_be_size_oblivious(train, monkeypatch):
    import_module = torch_compat.importlib.import_module

    def without_config(module, *args):
        return import_module(module.replace("fx.experimental._config", "fx.renamed"), *args)

    monkeypatch.setattr(torch_compat.importlib, "import_module", without_config)
    result = train(zoo.cnn(), torch.randn(4, 1, 16, 16))
    assert result.version == 1 and "Packaged with its code" in result.note
    assert "takes sizes that its graph" in result.note


def test_a_wrapper_with_a_renamed_child_keeps_its_weights(train, monkeypatch, caplog):
    monkeypatch.setattr(torch_compat, "COMPILED_CHILD", "_renamed")
    train(torch.compile(zoo.mlp(), backend="eager"), torch.randn(4, 8))
    assert "saved under the compiled wrapper's names" in caplog.text


@pytest.mark.parametrize(
    "private",
    [
        "cloudpickle.cloudpickle._dynamic_class_reduce",
        "cloudpickle.Pickler._dynamic_function_reduce",
    ],
)
def test_a_rename_in_cloudpickle_costs_only_the_version(train, monkeypatch, private):
    monkeypatch.delattr(private)
    result = train(zoo.Branching(), torch.randn(4, 8), strict=False)
    assert result.version is None
    assert private.rpartition(".")[2] in result.note
