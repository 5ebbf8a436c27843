"""How long the loop stands still for a new best or a resume state. It needs no MLflow."""

import itertools
import multiprocessing
import shutil
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

from measure import median_seconds, report, scratch, seconds, shown

import psutil
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import trackstop as ts

MB = 1_000_000
CPU_SIZES = [(1, 10), (40, 5000), (400, 100), (400, 5000), (2000, 100)]
OFFLINE = {"offline": True, "directory": "runs", "progress": False}


def model_of(megabytes, tensors, device):
    size = megabytes * MB // 4 // tensors
    return nn.ParameterList(torch.ones(size, device=device) for _ in range(tensors))


def settled(work, device):
    """Count the time that the GPU's stream stands still, too."""

    def call():
        work()
        if device == "cuda":
            torch.cuda.current_stream().synchronize()

    return call


def pause():
    time.sleep(0.05)


def resident():
    return psutil.Process().memory_info().rss


def peers(model, device, repeats):
    pending = []
    options = {}
    if device == "cuda":  # With its pinned memory kept from one save to the next.
        options["async_stager"] = DefaultStager(StagingOptions(True, False, False, True))

    def finish():
        while pending:
            pending.pop().result()
        shutil.rmtree("dcp", ignore_errors=True)

    def save_async():
        answer = dcp.async_save(model.state_dict(), checkpoint_id="dcp", no_dist=True, **options)
        pending.append(getattr(answer, "upload_completion", answer))

    times = {
        "torch_save": median_seconds(lambda: torch.save(model.state_dict(), "model.pt"), 3),
        "async_save": median_seconds(settled(save_async, device), repeats, finish),
    }
    finish()
    return times


def stalls(megabytes, tensors, device="cpu", repeats=9):
    model, better = model_of(megabytes, tensors, device), itertools.count(0, -1)
    job = f"{megabytes:,} MB in {tensors:,} tensors on {device}"
    buffers = [torch.zeros_like(tensor) for tensor in model]
    copy = settled(lambda: torch._foreach_copy_(buffers, list(model.state_dict().values())), device)
    before = resident()
    with ts.track(model, **OFFLINE) as run:
        check = settled(lambda: run.check(val_loss=next(better)), device)
        written = run._lifecycle.loop.checkpoints.flush
        time.sleep(megabytes / 200)  # The first epoch.
        first = seconds(check)
        turns = [
            [median_seconds(work, 1, lambda: (written(), pause())) for work in (check, copy)]
            for _ in range(2 * repeats)
        ]
        idle, floor = map(statistics.median, zip(*turns, strict=True))
        keeping_up = resident() - before
        busy = median_seconds(check, 6 * repeats, pause)
        written()
        copies = [f"{size / megabytes / MB:.2f}" for size in (keeping_up, resident() - before)]
    report(f"{job}, a new best", idle, copy=floor, **peers(model, device, repeats))
    report(f"{job}, a new best every 50 ms", busy, copy=floor)
    report(f"{job}, the first best", first)
    if megabytes > 100:
        print(f"{job}: extra copies {copies[0]} when writes keep up, else {copies[1]}", flush=True)


def resume_stalls(megabytes, tensors):
    model = model_of(megabytes, tensors, "cpu")
    optimizer = torch.optim.Adam(model.parameters())
    sum(parameter.sum() for parameter in model).backward()
    optimizer.step()
    theirs = median_seconds(
        lambda: torch.save([model.state_dict(), optimizer.state_dict()], "all.pt"), 3
    )
    with ts.track(model, optimizer, resume="key", **OFFLINE) as run:
        epochs = run.epochs(100)
        next(epochs), next(epochs)
        ours = median_seconds(lambda: next(epochs), 5, run._lifecycle.loop.checkpoints.flush)
    report(
        f"{megabytes:,} MB in {tensors:,} tensors with Adam, resume state", ours, torch_save=theirs
    )


def cuda_logging(steps=2000):
    model, x = (
        nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(8))).cuda(),
        torch.ones(4096, 2048).cuda(),
    )

    def train(log):
        for _ in range(steps):
            loss = model(x).mean()
            loss.backward()
            log(loss=loss)

    def per_step(log):
        return seconds(settled(lambda: train(log), "cuda")) / steps

    with ts.track(model, **OFFLINE) as run:
        logs = [lambda loss: None, run.log, lambda loss: loss.item()]
        rounds = [[per_step(log) for log in logs] for _ in range(3)]
    bare, ours, item = map(statistics.median, zip(*rounds, strict=True))
    added = f"trackstop adds {ours / bare - 1:.2%}; item() {item / bare - 1:.2%}"
    print(f"a CUDA tensor on a step of {shown(bare)}: {added}")


def in_scratch(benchmark, *arguments):
    warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")
    with scratch():
        benchmark(*arguments)


def main():
    jobs = [(stalls, *size) for size in CPU_SIZES]
    jobs += [(resume_stalls, *size) for size in [(1, 10), (40, 5000), (400, 100)]]
    if torch.cuda.is_available():
        jobs += [(stalls, 4000, 300, "cuda"), (cuda_logging,)]
    else:
        print("No GPU: its rows are not measured.", flush=True)
    for job in jobs:  # A process each: memory that one job freed would hide the next one's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(in_scratch, *job).result()


if __name__ == "__main__":
    main()
