"""Under DDP every rank is restored as validated, and the ranks' rows make one fingerprint."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.quirks import Quirky, X

import trackstop as ts
from trackstop.journal.folder import RunFolder

pytestmark = pytest.mark.long

SCRIPT = """
import sys, torch, trackstop as ts
from pathlib import Path
from support.quirks import Quirky, X, halved, package_of

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
model = Quirky()
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with ts.track(parallel, optimizer, register="m", offline=True, directory=folder) as run:
    for epoch in run.epochs(3):
        model.temperature = 0.5**epoch
        parallel.train()(torch.randn(4, 4)).mean().backward()
        optimizer.step()
        with halved(model, "copy"), torch.no_grad():
            parallel.eval()(X.roll(epoch, 0)[rank::2])
            outputs = model.forward(X)
        if run.check(val_loss=abs(epoch - 1)).is_best:
            seen = outputs
torch.testing.assert_close(model(X), seen)
assert package_of(run).exists(), run.result.note
torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It names Linux's loopback interface.")
def test_two_ranks_restore_the_validated_model_and_share_one_fingerprint(tmp_path, offline):
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    env = {**os.environ, "PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([sys.executable, "-c", SCRIPT, rank, tmp_path], env=env) for rank in "01"
    ]
    try:
        assert [rank.wait(100) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    with ts.track(model := Quirky().eval(), **offline) as run, torch.no_grad():
        model(X)
        run.check(val_loss=1)
    journals = list(tmp_path.rglob("journal.jsonl"))
    together, alone = (RunFolder(each.parent).history().end.fingerprint for each in journals)
    assert together == alone is not None
