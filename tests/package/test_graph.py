"""An export is kept only if it is right, and is made from a plain copy of the model."""

import logging
import random
import threading

import numpy as np
import pytest
import torch
from support import zoo
from support.packing import Watched, contents, holds, pack, served, signature, weights_of
from torch import nn
from torch.nn.utils import prune

from trackstop.errors import TrackstopError
from trackstop.packaging.options import Register

GRAPH = Register("model", format="pt2")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


class Custom(nn.Module):
    def __init__(self, step=lambda self, x: self.linear(x)):
        super().__init__()
        self.linear, self.step = nn.Linear(8, 3), step

    def forward(self, x):
        return self.step(self, x)


def assert_serves(folder, model, *shape):
    x = torch.randn(*shape or (5, 8))
    with torch.no_grad():
        np.testing.assert_allclose(served(folder).predict(x.numpy()), model(x), atol=1e-6)


UNFAITHFUL = {
    "batch of one": lambda m, x: m.linear(x) * (2 if x.shape[0] == 1 else 1),
    "large batch": lambda m, x: m.linear(x) * (2 if x.shape[0] > 700 else 1),
    "one length": lambda m, x: m.linear(x) * (2 if x.shape[1] == 17 else 1),
    "short": lambda m, x: m.linear(x) * (2 if x.shape[1] < 4 else 1),
    "long": lambda m, x: m.linear(x) * (2 if x.shape[1] > 100 else 1),
    "odd": lambda m, x: m.linear(x) * (2 if x.shape[1] % 2 else 1),
    "loop": lambda m, x: sum(m.linear(step) for step in x.unbind(1)),
    "len": lambda m, x: m.linear(x).view(len(x), -1),
    "values": lambda m, x: m.linear(x) if x.sum() > 0 else -m.linear(x),
    "python's random numbers": lambda m, x: m.linear(x) + random.random(),
    "knows of export": lambda m, x: m.linear(x) + torch.compiler.is_exporting(),
}


@pytest.mark.parametrize("kind", UNFAITHFUL)
def test_a_graph_that_differs_from_the_model_is_refused_in_silence(folder, kind, capfd):
    with pytest.raises(TrackstopError, match=r"pt2 cannot represent the model: .*format='auto'"):
        pack(Custom(UNFAITHFUL[kind]), folder, torch.randn(6, 12, 8), register=GRAPH)
    assert not folder.exists()
    assert capfd.readouterr() == ("", "")


FAITHFUL = {
    "nan": (lambda m, x: m.linear(x).log(), [-1, -1, 8]),
    "dropout left on": (lambda m, x: nn.functional.dropout(m.linear(x)), [-1, -1, 8]),
    "flattened by view": (lambda m, x: m.linear(x.view(-1, 12, 8)), [-1, 12, 8]),
    "writes to its input": (lambda m, x: m.linear(x.mul_(2)), [-1, -1, 8]),
    "limited length": (lambda m, x: x + torch.ones(50, 8)[: x.shape[1]], [-1, -1, 8]),
    "squeezed": (lambda m, x: m.linear(x).mean((1, 2), keepdim=True).squeeze(), [-1, -1, 8]),
    "selects by value": (lambda m, x: m.linear(x)[x[..., 0] > 0], [-1, -1, 8]),
}


@pytest.mark.parametrize("kind", FAITHFUL)
def test_a_right_graph_is_accepted_with_its_free_sizes(folder, kind):
    step, shape = FAITHFUL[kind]
    pack(Custom(step), folder, torch.randn(6, 12, 8), register=GRAPH)
    assert signature(folder) == {"x": shape}


@pytest.mark.parametrize("batch_first", [True, False])
def test_attention_is_free_in_batch_and_length_even_from_a_batch_of_one(folder, batch_first):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=batch_first)
    model = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    pack(model, folder, torch.randn((1, 8, 8) if batch_first else (8, 1, 8)), register=GRAPH)
    for shape in [(1, 1, 8), (5, 20, 8), (20, 1, 8)]:
        assert_serves(folder, model, *shape)


def test_a_graph_of_nodes_and_edges_keeps_its_indices_valid(folder):
    class Neighbours(Custom):
        def forward(self, x, edges):
            return self.linear(x.index_add(0, edges[0], x[edges[1]]))

    pack(Neighbours(), folder, torch.randn(30, 8), torch.randint(30, (2, 50)), register=GRAPH)
    assert signature(folder)["x"] == [-1, 8] and signature(folder)["edges"][1] == -1


def test_a_graph_that_needs_another_librarys_operator_is_refused(folder):
    @torch.library.custom_op("packaging_test::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_fake(torch.empty_like)
    with pytest.raises(TrackstopError, match=r"operator packaging_test\.double"):
        pack(Custom(lambda m, x: double(x)), folder, torch.randn(4, 8), register=GRAPH)


def test_the_given_weights_are_packaged_and_nothing_else_changes(folder):
    model = zoo.mlp()
    watcher = Watched(model, GRAPH)
    model(torch.randn(6, 8))
    best, expected = weights_of(model), zoo.mlp().eval()
    expected.load_state_dict(best)
    for parameter in model.parameters():
        parameter.data.add_(1)

    def state():
        numbers = (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist())
        modes = [module.training for module in model.modules()]
        return numbers, random.getstate(), modes, str(weights_of(model))

    before = state()
    watcher.package(best, folder)
    assert state() == before
    assert_serves(folder, expected)
    torch.testing.assert_close(dict(served(folder).module.state_dict()), best, rtol=0, atol=0)


def test_no_data_and_no_source_path_reach_the_archive(folder):
    data = torch.randn(1000, 8)
    last_row = data[2]
    model = Custom(lambda m, x: m.linear(x - m.centre - m.shift - last_row))
    model.register_buffer("centre", data[0], persistent=False)
    model.shift, model.unused = data[1], data
    pack(model, folder, data[3:9], register=GRAPH)
    assert holds(folder, data[:3]) and not holds(folder, data[3:])
    assert __file__.encode() not in contents(folder)


def test_tied_weights_are_stored_once(folder):
    model = zoo.Tied()
    pack(model, folder, torch.randint(20, (4, 5)), register=GRAPH)
    assert contents(folder).count(model.embed.weight.detach().numpy().tobytes()) == 1


def test_hooks_that_shape_the_output_stay_and_watchers_go(folder):
    model, seen = zoo.mlp(), []
    prune.l1_unstructured(model[0], "weight", 0.5)
    nn.utils.spectral_norm(model[4])
    model.register_forward_pre_hook(lambda _, args: (args[0] * 2,))
    model[2].register_forward_hook(lambda _, args, output: output.clamp(max=50))
    model[0].register_forward_hook(lambda _, args, output: seen.append(output.sum().item()))
    pack(model, folder, torch.randn(4, 8), register=GRAPH)
    assert len(seen) == 3 and len(model[0]._forward_hooks) == 1
    x = torch.randn(5, 8) * 1000
    np.testing.assert_allclose(served(folder).predict(x.numpy()), model(x).detach(), rtol=1e-5)


def test_a_hook_that_the_model_relies_on_reads_the_copy(folder):
    class Tapped(Custom):
        def __init__(self):
            super().__init__()
            self.taps = {}
            self.linear.register_forward_hook(lambda _, a, out: self.taps.update(first=out))

        def forward(self, x):
            return self.linear(x).tanh() + self.taps["first"]

    model = Tapped()
    pack(model, folder, torch.randn(4, 8))
    assert model.taps["first"].shape == (4, 3)
    assert_serves(folder, model)


def test_extra_state_locks_and_compiled_parts_come_through(folder):
    class Scaled(Custom):
        scale = 1

        def get_extra_state(self):
            return {"scale": self.scale}

        def set_extra_state(self, state):
            self.scale = state["scale"]

    model = Scaled(lambda m, x: m.linear(x) * m.scale)
    model.lock, model.log = threading.Lock(), logging.getLogger(__name__)
    model.linear = torch.compile(model.linear, backend="eager")
    weights = weights_of(model) | {"_extra_state": {"scale": 3}}
    Watched(model, Register("model", torch.ones(1, 8), "pt2")).package(weights, folder)
    model.scale = 3
    assert_serves(folder, model)


def test_weights_of_another_structure_are_refused(folder):
    with pytest.raises(TrackstopError, match=r"only in the model: \['linear.bias'"):
        Watched(Custom(), Register("model", torch.ones(1, 8))).package({}, folder)


def test_an_average_is_packaged_however_it_is_called(folder):
    model = Custom()
    average = torch.optim.swa_utils.AveragedModel(model)
    watcher = Watched(average, GRAPH)
    average.module(torch.randn(4, 8))
    watcher.package(weights_of(average), folder)
    assert signature(folder) == {"x": [-1, 8]}
    assert_serves(folder, model)


def test_accelerates_mixed_precision_is_left_behind(folder, monkeypatch):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    model, plain = zoo.mlp(), zoo.mlp().eval()
    plain.load_state_dict(model.state_dict())
    AcceleratorState._reset_state(reset_partial_state=True)  # An earlier test may have set it.
    try:
        prepared = Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
        pack(prepared, folder, torch.randn(4, 8), register=GRAPH)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert "_original_forward" in vars(model)
    assert_serves(folder, plain)


@pytest.mark.parametrize("format", ["pt2", "code"])
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_parallel_model_is_packaged_without_its_process_group(
    folder, parallel, format, monkeypatch
):
    from torch.distributed.fsdp import fully_shard

    model, plain = zoo.Tied(), zoo.Tied()
    plain.load_state_dict(model.state_dict())
    tokens = torch.randint(20, (4, 5))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if torch.backends.mps.is_built() else "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrap = fully_shard if parallel == "fsdp" else nn.parallel.DistributedDataParallel
        wrapped = wrap(model)
        watcher = Watched(wrapped, Register("model", format=format))
        wrapped(tokens).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    watcher.package(plain.state_dict(), folder)
    np.testing.assert_array_equal(served(folder).predict(tokens.numpy()), plain(tokens).detach())


@pytest.mark.parametrize("format", ["pt2", "code"])
def test_what_forward_sends_to_a_gpu_by_name_stays_on_the_cpu(folder, format):
    device, name = torch.device("cuda"), "cuda:0"
    model = Custom(lambda m, x: m.linear(x.to(device)) + torch.ones(3, device=name).to(m.device))
    model.device = "cuda"
    # A parameter that is off the CPU and unread, as those of a model on a GPU are.
    best = weights_of(model)
    model.linear.to("meta")
    Watched(model, Register("model", torch.ones(2, 8), format)).package(best, folder)
    answer = served(folder).predict(np.zeros((1, 8), "float32"))
    np.testing.assert_allclose(answer[0], best["linear.bias"] + 1)


def test_a_full_disk_is_reported_and_leaves_nothing(folder, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch.export, "save", full)
    with pytest.raises(TrackstopError, match="No space left"):
        pack(Custom(), folder, torch.randn(4, 8))
    assert not folder.exists()


def test_threads_package_while_others_train(tmp_path):
    formats = []

    def trial(index):
        model = zoo.mlp()
        for _ in range(150 * index):
            model(torch.randn(4, 8)).sum().backward()
        formats.append(pack(model, tmp_path / str(index), torch.randn(4, 8), register=GRAPH).format)

    threads = [threading.Thread(target=trial, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert formats == ["pt2"] * 4


def test_convnext_is_a_graph_that_takes_a_single_image(folder):
    from transformers import ConvNextConfig, ConvNextModel

    model = ConvNextModel(ConvNextConfig(num_stages=2, hidden_sizes=[4, 8], depths=[1, 1]))
    pack(model, folder, torch.randn(4, 3, 32, 32), register=GRAPH)
    image = torch.randn(1, 3, 48, 48)
    outputs = served(folder).predict(image.numpy())
    torch.testing.assert_close(torch.tensor(outputs["pooler_output"]), model(image).pooler_output)


@pytest.mark.parametrize("format", ["pt2", "code"])
def test_a_buffer_that_forward_replaces_is_stored_as_it_was_whatever_its_name(folder, format):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("0", torch.zeros(()))

        def forward(self, x):
            setattr(self, "0", getattr(self, "0") + 1)
            return x + getattr(self, "0")

    model = Counting()
    Watched(model, Register("model", torch.ones(2, 8), format)).package(weights_of(model), folder)
    assert served(folder).predict(torch.zeros(2, 8).numpy()).max() == 1
