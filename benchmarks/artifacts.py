"""How long the loop stands still for an artifact, beside MLflow's own call to a server."""

import os
import statistics
import time
from pathlib import Path

from measure import report, scratch, seconds

import mlflow
import numpy as np
import torch
from matplotlib.figure import Figure
from support.servers import mlflow_server
from torch import nn

import trackstop as ts


def jobs():
    """For each: how often it is timed, the method that both sides have, and its arguments."""
    Path("small.bin").write_bytes(os.urandom(10_000))
    Path("large.bin").write_bytes(os.urandom(100_000_000))
    pixels = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    figure = Figure()
    figure.subplots().plot(np.arange(100))
    rows = {"prompt": ["a few words"] * 10, "score": np.linspace(0, 1, 10)}
    return {
        "1 kB of text": (100, "log_text", lambda n: ("x" * 1000, f"text/{n}.txt")),
        "a small mapping": (100, "log_dict", lambda n: ({"a": [1, 2, 3]}, f"dict/{n}.json")),
        "a file of 10 kB": (100, "log_artifact", lambda n: ("small.bin", f"small/{n}")),
        "an image of 64 x 64": (100, "log_image", lambda n: (pixels, f"image/{n}.png")),
        "ten more rows of a table": (100, "log_table", lambda n: (rows, "rows.json")),
        "a figure": (10, "log_figure", lambda n: (figure, f"figure/{n}.png")),
        "a file of 100 MB": (3, "log_artifact", lambda n: ("large.bin", f"large/{n}")),
    }


def train(duration):
    layer, until = nn.Linear(256, 256), time.perf_counter() + duration
    while time.perf_counter() < until:
        layer(torch.ones(64, 256)).sum().backward()


def stall(owner, repeats, method, arguments):
    """The median time of a call, with 20 ms of training after each."""
    times = []
    for number in range(repeats):
        given = arguments(number)
        times.append(seconds(lambda given=given: getattr(owner, method)(*given)))
        train(0.02)
    return statistics.median(times)


def main():
    with scratch() as folder, mlflow_server(folder) as url:
        mlflow.set_tracking_uri(url)
        for job, how in jobs().items():
            with mlflow.start_run():
                theirs = stall(mlflow, *how)
            with ts.track(nn.Linear(1, 1), progress=False) as run:
                assert run.id
                ours = stall(run, *how)
            with ts.track(nn.Linear(1, 1), progress=False):
                routed = stall(mlflow, *how)
            report(job, ours, mlflows_call_in_the_block=routed, mlflow=theirs)


if __name__ == "__main__":
    main()
