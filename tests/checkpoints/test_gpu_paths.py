"""What trackstop does for a GPU, on CPU tensors and with stand-ins for CUDA's own calls."""

import math
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from support.scripted import assert_same, play, small_model, weights_at

import trackstop as ts
from trackstop.checkpoints import gpu
from trackstop.checkpoints.frozen_value import _digest_on_device
from trackstop.run.values import Pending

GB = 2**30


def statistics(peak):
    return {
        "reserved_bytes": {"all": {"current": peak}},
        "allocated_bytes": {"all": {"peak": peak}},
    }


def without_statistics(device):
    raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")


@pytest.fixture
def cuda(monkeypatch):
    """Has the CPU pass for a GPU, and lists the calls that show which way a copy took."""
    calls = []

    class Event:
        def __init__(self, blocking=False):
            self.query = lambda: "waited" in calls

        def record(self, stream):
            calls.append("marked")

        def synchronize(self):
            calls.append("waited")

    def stream(device):
        calls.append("own stream")
        return SimpleNamespace(device=device, record_event=lambda event: event)

    stand_ins = {"Event": Event, "Stream": stream, "current_stream": lambda device: None}
    stand_ins |= {"device": nullcontext, "stream": nullcontext, "is_initialized": lambda: True}
    stand_ins |= {"is_current_stream_capturing": lambda: False}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(gpu, "holds", lambda device: True)
    monkeypatch.setattr(torch._C, "_host_emptyCache", lambda: calls.append("freed"), raising=False)
    return calls


@pytest.mark.parametrize(
    ("free", "stats", "is_staged"),
    [
        (60 * GB, lambda device: statistics(20 * GB), True),
        (10 * GB, lambda device: statistics(70 * GB), False),
        (60 * GB, without_statistics, False),
        (60 * GB, lambda device: {}, False),
    ],
    ids=["room on the device", "no room", "an allocator that raises", "one without statistics"],
)
def test_each_way_off_the_device_gives_the_best(cuda, offline, monkeypatch, free, stats, is_staged):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 80 * GB))
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", stats)
    run = play([0.9, 0.5, 0.7], resume="key", **offline)
    assert_same(run.model, weights_at(1))
    assert_same(ts.load_weights(small_model(), run.result), weights_at(1))
    assert ("own stream" in cuda, "waited" in cuda, cuda[-1]) == (is_staged, True, "freed")


def test_a_logged_value_waits_only_when_it_is_read(cuda):
    value = Pending(torch.tensor([0.25]))
    assert (value.ready(), cuda) == (False, ["marked"])
    assert (float(value), value.ready()) == (0.25, True)


def test_a_value_from_a_device_that_has_failed_is_nan(cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda.Event, "synchronize", without_statistics)
    assert math.isnan(float(Pending(torch.ones(()))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("offset", [0, 1])
def test_the_digest_on_a_device_shows_any_change(dtype, offset):
    torch.manual_seed(0)
    weight = (torch.rand(64 * 4100 + offset) * 200).to(dtype)[offset:].view(64, 4100)
    digests = [_digest_on_device(weight), _digest_on_device(weight)]
    for place in ((0, 0), (31, 77), (63, 4099)):
        weight[place] += 2
        digests.append(_digest_on_device(weight))
    weight[[1, 2]] = weight[[2, 1]]
    assert len({*digests, _digest_on_device(weight)}) == 5
