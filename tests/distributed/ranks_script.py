"""What each of two gloo ranks does, under torchrun. Usage: SCENARIO NAME FOLDER."""

import json
import os
import signal
import sys
import tempfile
import time
from contextlib import chdir, suppress
from dataclasses import asdict
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import trackstop as ts

scenario, name, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
# Keys of its own for each attempt: torchrun's store outlives a restart.
store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), is_master=False)
dist.init_process_group(
    "gloo", store=dist.PrefixStore(f"{attempt}", store), rank=rank, world_size=2
)


class Crash(Exception):
    pass


def build():
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Linear(5, 1))


def whole(model):
    state = getattr(model, "module", model).state_dict()
    return {
        k: (v.full_tensor() if hasattr(v, "full_tensor") else v).tolist() for k, v in state.items()
    }


def train(label, *, sharded=False, at=lambda epoch: None, value=None, epochs=6, **options):
    torch.manual_seed(0)
    model = build()
    if sharded:
        fully_shard(model[0])
        fully_shard(model)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    torch.manual_seed(1 + rank)
    decay, report = ts.PlateauDecay(0.5, patience=1), {"decisions": [], "rates": [], "weights": []}
    options = {"experiment": f"{name}-{label}", "register": f"{name}-{label}", **options}
    try:
        with ts.track(model, optimizer, decay=decay, progress=False, **options) as run:
            for epoch in run.epochs(epochs):
                for _ in range(2):
                    x = torch.randn(8, 3)
                    loss = (model.train()(x) - x[:, :1]).square().mean()
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                    if rank == 0 or epoch % 2:
                        run.log(train_loss=loss)
                    at(epoch)
                with torch.no_grad():
                    loss = model.eval()(torch.randn(4, 3)).square().mean()
                report["decisions"].append(
                    asdict(run.check(val_loss=value(epoch) if value else loss))
                )
                report["rates"].append(optimizer.param_groups[0]["lr"])
                report["weights"].append(whole(model))
    finally:
        with suppress(UnboundLocalError):
            report["result"] = asdict(run.result)
        (folder / f"{label}.{rank}.json").write_text(json.dumps(report))
    (folder / f"{label}.{rank}.json").write_text(json.dumps(report | {"final": whole(model)}))


def crash(epoch):
    if epoch == 4:
        raise Crash


def disagree(epoch):
    return [1.0, [0.9, 0.5, 0.6, 0.7, 0.8, 0.1][epoch]][rank]


def kill(epoch):
    if (epoch, rank, attempt) == (4, 1, 0):
        os.kill(os.getpid(), signal.SIGKILL)


def terminate(epoch):
    if (epoch, rank) == (2, 1):
        os.kill(os.getpid(), signal.SIGTERM)


if scenario == "together":
    train("disagree", value=disagree, stop=ts.EarlyStopping(2))
    train("weighted", value=lambda _: ts.Weighted([1.0, 5.0][rank], [3, 1][rank]), epochs=1)
    train("clock", at=lambda _: time.sleep(0.1 * rank), stop=ts.TimeLimit(0.5), epochs=100)
    with suppress(SystemExit):
        train("terminated", at=terminate)
    for kind, sharded in (("ddp", False), ("fsdp", True)):
        train(f"{kind}-unbroken", sharded=sharded)
        with suppress(Crash):
            train(f"{kind}-failed", sharded=sharded, at=crash)
        with suppress(Crash):
            train(f"{kind}-resumed", sharded=sharded, at=crash, resume="key")
        train(f"{kind}-resumed", sharded=sharded, resume="key")
        train(f"{kind}-again", sharded=sharded, resume="key", experiment=f"{name}-{kind}-resumed")
    if sys.platform == "linux":
        store_uri = f"sqlite:///{Path('mlflow.db').absolute()}"
        for machines, at in (("first", crash), ("second", lambda epoch: None)):
            # This path leads each rank to a folder of its own, as on machines that share no disk.
            apart = {"directory": "/proc/self/cwd/runs", "tracking_uri": store_uri}
            with chdir(tempfile.mkdtemp(machines, dir=folder)), suppress(Crash):
                train("apart", at=at, resume="key", upload_every=300, **apart)
    try:
        with ts.track(build(), offline=True, progress=False) as lopsided:
            for _ in lopsided.epochs(2):
                if rank == 0:
                    lopsided.check(val_loss=1)
    except ts.TrackstopError as error:
        (folder / f"lopsided.{rank}.json").write_text(json.dumps(str(error)))
    if rank == 0:
        with ts.track(build(), experiment=f"{name}-alone", distributed=False) as alone:
            alone.check(val_loss=1)
elif scenario == "restart":
    train("restart", at=kill, resume="key")
elif scenario == "raise":
    train("raise", at=crash if rank == 1 else lambda epoch: None)
dist.barrier()
dist.destroy_process_group()
