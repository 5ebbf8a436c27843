"""How late metrics reach a server on loopback while checkpoints of 400 MB are on their way."""

import statistics
import threading
import time

from measure import scratch, shown

import torch
from mlflow import MlflowClient
from support.servers import mlflow_server
from torch import nn

import trackstop as ts

SECONDS = 25


def delays(uri, upload_every):
    """The time from each `log` to its arrival, and how many copies were uploaded meanwhile."""
    model = nn.ParameterList(torch.ones(1_000_000) for _ in range(100))
    client, logged, late, over = MlflowClient(uri), [], [], threading.Event()

    def watch(run_id):
        while not over.wait(0.1):
            arrived = client.get_run(run_id).data.metrics.get("tick", -1)
            late.extend(time.monotonic() - each for each in logged[len(late) : int(arrived) + 1])

    with ts.track(model, tracking_uri=uri, upload_every=upload_every, progress=False) as run:
        (watcher := threading.Thread(target=watch, args=[run.id])).start()
        for step in range(SECONDS * 10):
            logged.append(time.monotonic())
            run.log(tick=step)
            if step % 30 == 0:
                run.check(val_loss=-step)
            time.sleep(0.1)
        over.set()
        watcher.join()
        copies = run._lifecycle._run.folder.log.read_text().count("MLflow has a copy")
    return late, copies


def main():
    with scratch() as folder, mlflow_server(folder) as uri:
        for upload_every in (None, 0):
            late, copies = delays(uri, upload_every)
            median, worst = shown(statistics.median(late)), shown(max(late))
            print(f"{copies} uploads of 400 MB: a point arrives after {median}, at worst {worst}")


if __name__ == "__main__":
    main()
