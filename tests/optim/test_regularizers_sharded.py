"""Two ranks under DDP and FSDP2 regularize as one process does."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from trackstop import L1, ElasticNet, MaxNorm
from trackstop.optim.regularizers import Regularization


def train(wrap):
    """Sizes are odd, so that shards are uneven."""
    torch.manual_seed(0)
    layers = nn.ConvTranspose1d(3, 5, 1), nn.Flatten(), nn.Linear(10, 7), nn.Linear(7, 1)
    model, x = wrap(nn.Sequential(*layers)), torch.randn(4, 3, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with torch.no_grad():
        model(x)  # Leaves FSDP2's root gathered.
    items = [ElasticNet(0.5, 0.5, reduction="mean"), L1(0.2, proximal=True), MaxNorm(0.4)]
    regularization = Regularization(items, model, [optimizer])
    regularization.attach()
    for _ in range(3):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        return model(x), regularization.metrics()


def rank_main():
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group(
        "gloo", init_method=os.environ["STORE"], rank=int(os.environ["RANK"]), world_size=2
    )
    mesh = dist.init_device_mesh("cpu", (2,))
    outputs, metrics = train(lambda model: model)
    for wrap in (nn.parallel.DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh)):
        found = train(wrap)
        torch.testing.assert_close(found[0], outputs)
        assert found[1] == pytest.approx(metrics, rel=1e-5) and metrics["zero_share"] > 0
    dist.barrier()  # A rank that leaves first can break the other's last collective.
    dist.destroy_process_group()


def test_ddp_and_fsdp2_equal_one_process(tmp_path):
    env = {**os.environ, "STORE": (tmp_path / "store").as_uri()}
    if sys.platform == "linux":
        env["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = [subprocess.Popen([sys.executable, __file__], env={**env, "RANK": r}) for r in "01"]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    rank_main()
