"""Two ranks under DDP and FSDP2 average as one process does, and resume bit for bit."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import trackstop as ts

pytestmark = pytest.mark.long

X = torch.linspace(-1, 1, 12).view(4, 3)


def layers():
    """Sizes are odd, so that shards are uneven."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 1))


def train(wrap, folder, crash_at=None, **options):
    """The outputs at each check, and the run. The best is the third of four checks."""
    model = wrap(layers())
    optimizer, outputs = torch.optim.SGD(model.parameters(), 0.3, momentum=0.9), []
    options |= {"offline": True, "directory": folder, "progress": False}
    with ts.track(model, optimizer, average=ts.Average(), **options) as run:
        for epoch in run.epochs(4):
            for _ in range(18):
                optimizer.zero_grad()
                (model(X) - X[:, :1].cos()).square().mean().backward()
                optimizer.step()
            with run.averaged(), torch.no_grad():
                outputs.append(model(X))  # Leaves FSDP2's root gathered.
                if epoch == crash_at:
                    raise InterruptedError
                run.check(val_loss=abs(epoch - 2))
        # As the callbacks do for a framework's checkpoint, which holds whole tensors.
        with torch.no_grad():
            trained = model(X)
            with run.averaged():
                average = run._lifecycle.loop.portable_average(gather=True)
            for weight in model.parameters():
                weight.zero_()
            run._training.averager.load_state_dict(average)
            assert torch.equal(model(X), trained)
        with run.averaged(), torch.no_grad():
            assert torch.equal(model(X), outputs[-1])
    with torch.no_grad():
        assert torch.equal(model(X), outputs[-2])
    return outputs, average["tensors"], run


def rank_main(folder):
    from torch.distributed.fsdp import fully_shard

    rank = int(os.environ["RANK"])
    dist.init_process_group(
        "gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2
    )
    mesh = dist.init_device_mesh("cpu", (2,))

    def sharded(model):
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    alone = train(lambda model: model, folder / str(rank), distributed=False)
    for key, wrap in {"ddp": nn.parallel.DistributedDataParallel, "fsdp": sharded}.items():
        whole = train(wrap, folder)
        torch.testing.assert_close(whole[:2], alone[:2])
        with contextlib.suppress(InterruptedError):
            train(wrap, folder, crash_at=2, resume=key)
        dist.barrier()
        outputs, _, run = train(wrap, folder, resume=key)
        torch.testing.assert_close(outputs, whole[0][2:], rtol=0, atol=0)
        torch.testing.assert_close(ts.load_weights(layers(), run.result)(X), outputs[0])
    dist.barrier()  # A rank that leaves first can break the other's last collective.
    dist.destroy_process_group()


def test_ddp_and_fsdp2_average_as_one_process_and_resume(tmp_path):
    env = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    command = [sys.executable, __file__, tmp_path]
    ranks = [subprocess.Popen(command, env=env | {"RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    rank_main(Path(sys.argv[1]))
