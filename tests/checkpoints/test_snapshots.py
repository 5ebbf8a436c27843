"""Snapshots, their files, and the thread that writes them."""

import threading
from collections import Counter, deque

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from support.scripted import assert_same, python, small_model, stamp, weights_at
from torch import nn

import trackstop as ts
from trackstop.checkpoints import statefile
from trackstop.checkpoints.files import Checkpoint, list_checkpoints, newest
from trackstop.checkpoints.frozen import FrozenWeights
from trackstop.checkpoints.retention import Retention
from trackstop.checkpoints.snapshot import Snapshot
from trackstop.checkpoints.writer import CheckpointWriter, Write
from trackstop.journal.folder import RunFolder
from trackstop.journal.history import History
from trackstop.run.recorder import Recorder

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def through_a_file(state, file):
    snapshot = Snapshot()
    snapshot.take(state)
    statefile.write(file, snapshot.tree, snapshot.tensors(), {})
    return statefile.read(file)


def test_plain_state_survives_with_its_types(tmp_path):
    state = {1: (None, True, -(2**100), float("inf"), "é"), (1, 2): [Counter([3, 3]), {4}, b"\0"]}
    state |= {"tensor": deque([1.5], 3), "d": [torch.bfloat16, torch.device("cpu"), np.float32(2)]}
    assert repr(through_a_file(state, tmp_path / "file")) == repr(state)


def test_every_kind_of_tensor_survives(tmp_path):
    base = torch.arange(12.0).reshape(3, 4)
    state = {"base": base, "view": base.T, "row": base[1], "none": base[:0], "0-d": base.sum()}
    state |= {"mask": base > 3, "wide": base.cdouble(), "half": base.bfloat16(), "a/b": base + 1}
    state |= {"coo": base.to_sparse(), "a": {"b": base + 2}, "array": np.arange(3, dtype=np.uint32)}
    torch.testing.assert_close(through_a_file(state, tmp_path / "file"), state, rtol=0, atol=0)


def test_a_kind_of_value_from_a_later_release_asks_for_an_upgrade(tmp_path):
    statefile.write(tmp_path / "file", {"new kind": [1]}, {}, {})
    with pytest.raises(ts.TrackstopError, match="upgrade"):
        statefile.read(tmp_path / "file")


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 4), nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight
        self.norm = torch.compile(nn.BatchNorm1d(4), backend="eager")
        self.spectral = nn.utils.spectral_norm(nn.Linear(2, 2))
        self.bfloat16()


def test_tied_weights_buffers_and_bf16_survive(tmp_path):
    model = Awkward()
    with ts.track(torch.compile(model, backend="eager"), offline=True, directory=tmp_path) as run:
        stamp(model, 1)
        with torch.inference_mode():
            run.check(val_loss=0.6)
        best = {key: value.clone() for key, value in stamp(model, 2).state_dict().items()}
        run.check(val_loss=0.5)
        stamp(model, 3)
    assert_same(model, best)
    assert model.head.weight is model.embed.weight
    assert_same(ts.load_weights(Awkward(), run.result), best)
    plain = {key.replace("_orig_mod.", ""): value for key, value in best.items()}
    del plain["head.weight"]  # It is stored once.
    assert_same(load_file(run.result.checkpoint), plain)


def test_buffers_are_reused_and_tied_weights_copied_once():
    snapshot, model = Snapshot(), Awkward()
    snapshot.take(model.state_dict())
    first = {name: tensor.data_ptr() for name, tensor in snapshot.tensors().items()}
    snapshot.take(stamp(model, 1).state_dict())
    assert {name: tensor.data_ptr() for name, tensor in snapshot.tensors().items()} == first
    assert first["embed.weight"] == first["head.weight"]


@settings(max_examples=30)
@given(st.lists(st.sampled_from(["best", "state", "write"]), max_size=25))
def test_on_a_slow_disk_nothing_waits_and_the_latest_state_keeps_its_best(tmp_path_factory, moves):
    folder, turns, write = tmp_path_factory.mktemp("run"), threading.Semaphore(0), statefile.write
    recorder = Recorder(RunFolder(folder), History())
    writer = CheckpointWriter(Retention(folder, recorder).update, FrozenWeights(nn.ReLU(), folder))
    weight = torch.zeros(())
    best = state = best_of_state = None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(statefile, "write", lambda *args: turns.acquire() and write(*args))
        for number, move in enumerate(moves):
            weight.fill_(number)
            if move == "write":
                turns.release()
                continue
            about = {"index": number, "epoch": number, "value": 0.0, "metrics": {}}
            writer.submit(Write(Checkpoint.at(folder, move, number), about), {"w": weight})
            best = number if move == "best" else best
            state, best_of_state = (number, best) if move == "state" else (state, best_of_state)
        turns.release(10)
        writer.flush()

    def stored(save):
        return save and statefile.read(save.file())["w"].item()

    last = newest(folder, "state")
    assert (stored(newest(folder, "best")), stored(last)) == (best, state)
    assert last is None or stored(newest(folder, "best", before=last)) == best_of_state
    assert len(list_checkpoints(folder)) <= 3
    on_disk = {each.path.name for each in list_checkpoints(folder)}
    assert History.of(folder / "journal.jsonl").files.keys() == on_disk
    assert len(writer._snapshots["best"]) <= 2 + ("state" in moves)
    writer.close()
    recorder.close()


def test_a_process_exits_cleanly_right_after_a_large_run(tmp_path):
    source = """
        import sys, threading, torch, trackstop as ts
        model = torch.nn.ParameterList(torch.ones(10**6) for _ in range(50))
        with ts.track(model, offline=True, directory=sys.argv[1]) as run:
            run.check(val_loss=1)
        print([thread.name for thread in threading.enumerate() if thread.daemon])
    """
    assert python(source, tmp_path).stdout == "[]\n"


@cuda
@pytest.mark.parametrize("headroom", [0.0, 1.0], ids=["on the device", "through pinned memory"])
def test_a_gpu_snapshot_is_not_torn_by_later_steps(tmp_path, monkeypatch, headroom):
    monkeypatch.setattr("trackstop.checkpoints.gpu._HEADROOM", headroom)
    model = nn.ParameterList(torch.zeros(2**22, device="cuda") for _ in range(16))
    before = torch.cuda.memory_allocated()
    with ts.track(model, offline=True, directory=tmp_path) as run, torch.no_grad():
        for value in (0.9, 0.8, 0.5, 0.7):
            torch._foreach_add_(list(model), 1)
            run.check(val_loss=value)
    for tensor in [*model, *load_file(run.result.checkpoint).values()]:
        assert (tensor == 3).all()
    del tensor
    assert torch.cuda.memory_allocated() == before


@cuda
def test_logging_a_cuda_tensor_does_not_synchronise(tmp_path):
    from trackstop.journal.file import read_records

    total = torch.zeros((), device="cuda")
    with ts.track(small_model().cuda(), offline=True, directory=tmp_path) as run:
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(5000):
                run.log(total=total.add_(1))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    (journal,) = tmp_path.glob("*/journal.jsonl")
    points = [
        point for record, _ in read_records(journal) for point in getattr(record, "points", [])
    ]
    assert [value for *_, value in points] == list(range(1, 5001))


@cuda
def test_a_gpu_model_is_restored(tmp_path):
    model = small_model().cuda()
    with ts.track(model, offline=True, directory=tmp_path) as run:
        for epoch, value in enumerate([0.5, 0.6]):
            stamp(model, epoch)
            run.check(val_loss=torch.tensor(value, device="cuda"))
    assert_same(model.cpu(), weights_at(0))
