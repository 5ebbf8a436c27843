"""A disk with no room for the journal stops neither training nor, later, delivery."""

import errno
import io
import math
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.delivered import assert_whole, points, runs, train
from support.servers import wait_for

import trackstop as ts


@pytest.fixture
def disk(monkeypatch):
    """Journals of this process take `disk.room` more bytes, the last of them in a short write."""
    disk, plain_open = SimpleNamespace(room=math.inf), Path.open

    class Journal(io.FileIO):
        def write(self, data):
            if not disk.room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            written = super().write(data[: min(len(data), disk.room)])
            disk.room -= written
            return written

    def open_(path, mode="r", *args, **kwargs):
        appending = path.name == "journal.jsonl" and "a" in mode
        return Journal(path, "a+") if appending else plain_open(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", open_)
    return disk


@pytest.mark.parametrize("room", [0, 100, 1500])
def test_records_wait_in_memory_until_there_is_room(disk, via, remote, name, warned, room):
    def after_check(index):
        if index == 3:
            assert disk.room == 0
            disk.room = math.inf

    disk.room = room
    assert train(name, after_check=after_check, **via).synced
    assert_whole(remote, name)
    assert len(warned("free some space")) == len(warned()) == 1


def test_a_disk_that_stays_full_is_an_error_at_the_end(disk, via, remote, name, warned):
    run = ts.track(torch.nn.Linear(2, 1), experiment=name, progress=False, **via)
    with pytest.raises(ts.TrackstopError, match="Free some space"), run:
        run.check(val_loss=1.0)
        disk.room = 10
        run.check(val_loss=2.0)
    assert not run.result.synced
    assert not warned("Nothing is lost")
    wait_for(lambda: [run.info.status for run in runs(remote, name)] == ["KILLED"])
    assert points(remote, runs(remote, name)[0].info.run_id, "val_loss") == [(0, 1.0)]
