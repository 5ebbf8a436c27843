"""What a new best costs when 99% of the weights are frozen, beside one of the whole model."""

import itertools
import multiprocessing
import statistics
import threading
import time
from concurrent.futures import ProcessPoolExecutor

from measure import scratch, seconds, shown

import psutil
import torch
from torch import nn

import trackstop as ts

SIZES = [(400, 100), (400, 1000), (2000, 100)]
BESTS = 9


def costs(megabytes, tensors, frozen):
    """The medians of the stall, the time until written and the bytes written; the peak memory."""
    model = nn.ParameterList(torch.ones(megabytes * 250_000 // tensors) for _ in range(tensors))
    for weight in list(model)[: tensors * 99 // 100 if frozen else 0]:
        weight.requires_grad_(False)
    process, better, rounds, over = psutil.Process(), itertools.count(0, -1), [], threading.Event()
    with scratch():
        with ts.track(nn.Linear(1, 1), offline=True, progress=False) as run:  # Does the imports.
            run.check(val_loss=0)
        memory = [process.memory_info().rss]

        def watch():
            while not over.wait(0.05):
                memory.append(process.memory_info().rss)

        threading.Thread(target=watch).start()
        with ts.track(model, offline=True, progress=False) as run:
            time.sleep(megabytes / 100)  # The first epoch.
            for _ in range(BESTS):
                before = process.io_counters().write_chars
                stall = seconds(lambda: run.check(val_loss=next(better)))
                writing = seconds(run._lifecycle.loop.checkpoints.flush)
                rounds.append((stall, stall + writing, process.io_counters().write_chars - before))
                time.sleep(0.1)
        over.set()
    return *map(statistics.median, zip(*rounds, strict=True)), max(memory) - memory[0]


def in_megabytes(size):
    return f"{size / 1e6:,.0f} MB"


def main():
    for size in SIZES:
        sides = []
        for frozen in (False, True):  # A process each: freed memory would hide the next one's.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                sides.append(pool.submit(costs, *size, frozen).result())
        print("{:,} MB in {:,} tensors".format(*size))
        rows = {"stall": shown, "until written": shown, "written": in_megabytes}
        rows["memory"] = in_megabytes
        for (what, show), full, frozen in zip(rows.items(), *sides, strict=True):
            print(f"  {what}: full {show(full)}, frozen {show(frozen)} ({full / frozen:.0f}x)")


if __name__ == "__main__":
    main()
