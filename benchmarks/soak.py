"""Random kills of trainer and shipper, and outages, against a real `mlflow server`.

Run it with `python benchmarks/soak.py [--kills N] [--seed N]`. The seed fixes the sequence of
faults; where exactly each lands also depends on the machine's timing.
"""

import argparse
import hashlib
import multiprocessing
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, chdir, suppress
from pathlib import Path

import measure  # noqa: F401 - sets the environment and the path.

import psutil
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from support import proxy as faults
from support.delivered import is_alive, points, runs, shippers, versions
from support.servers import mlflow_server, wait_for

import trackstop as ts

EPOCHS, BATCHES = 60, 4
FAULTS = (
    "checks lost",
    "checks doubled",
    "logged points lost",
    "logged points doubled",
    "unreadable checkpoints",
    "duplicate runs",
    "duplicate versions",
    "trainings unfinished or unregistered",
    "final weights that differ",
    "trainers that failed",
    "processes left",
)
OUTAGES = (faults.status(503), faults.status(429), faults.hang, faults.lose_answer, None)

# Trainers are forked from a process that has done the imports, which makes a kill cheap.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["torch._dynamo", "torch.export", "trackstop.run.track"])


def network():
    layers = [torch.nn.Linear(16, 512), torch.nn.ReLU(), torch.nn.Dropout(0.1)]
    return torch.nn.Sequential(*layers, torch.nn.Linear(512, 1))


def digest(model):
    tensors = model.state_dict().values()
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def train(key, uri, on_epoch=None, **options):
    """The user's script. It leaves the digest of its final weights in a file."""
    os.dup2(os.open("trainers.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, x = network(), torch.randn(BATCHES * 32 + 64, 16)
    y, loss_of = x.sin().sum(1, keepdim=True), torch.nn.functional.mse_loss
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    names = {"experiment": key, "resume": key, "register": key, "tracking_uri": uri, **options}
    with ts.track(
        model, optimizer, decay=ts.ExponentialDecay(0.99), progress=False, **names
    ) as run:
        for epoch in run.epochs(EPOCHS):
            if on_epoch:
                on_epoch(epoch)
            model.train()
            for batch in torch.randperm(BATCHES * 32).chunk(BATCHES):
                optimizer.zero_grad()
                loss = loss_of(model(x[batch]), y[batch])
                loss.backward()
                optimizer.step()
                run.log(train_loss=loss)
                time.sleep(0.04)  # Stands for the work of a larger model.
            with torch.no_grad():
                run.check(val_loss=loss_of(model.eval()(x[-64:]), y[-64:]))
    Path(f"{key}.digest").write_text(digest(model))


class Soak:
    """Trains key after key through the proxy, with kills and outages."""

    def __init__(self, proxy, seed):
        self.proxy, self.random = proxy, random.Random(seed)
        self.done, self.found = Counter(), Counter(dict.fromkeys(FAULTS, 0))

    def finish(self, key, kills):
        """Rerun the script until it ends by itself, making at most so many kills."""
        while True:
            trainer = context.Process(target=train, args=[key, self.proxy.url])
            trainer.start()
            while trainer.is_alive() and kills > 0:
                kills -= self.disturb(trainer)
            trainer.join()
            if trainer.exitcode != -9:
                self.found["trainers that failed"] += trainer.exitcode != 0
                return
            self.open_checkpoints()

    def disturb(self, trainer):
        """Perhaps an outage, then a kill: at a random time, or in the middle of a request."""
        choose = self.random
        victim, seconds = choose.choice(["trainer", "shipper"]), choose.uniform(0, 1.5)
        outage, spared, acted = choose.random() < 0.3, choose.randrange(14), choose.random() < 0.5
        fault, in_request = choose.choice(OUTAGES), choose.random() < 0.6
        arrived, killed = threading.Event(), threading.Event()

        def hold(exchange):
            if acted:
                exchange.forward()
            arrived.set()
            killed.wait()

        with ExitStack() as stack:
            stack.callback(killed.set)
            if outage:
                self.done["outages"] += 1
                with self.proxy.inject(fault) if fault else self.proxy.refusing():
                    trainer.join(2 * seconds)
            if in_request:
                stack.enter_context(self.proxy.inject(faults.Exchange.pass_on, times=spared))
                stack.enter_context(self.proxy.inject(hold, times=1))
                wait_for(lambda: arrived.is_set() or not trainer.is_alive())
            else:
                trainer.join(seconds)
            if not self.kill(trainer, victim):
                return False
        self.done[f"kills of the {victim}"] += 1
        self.done["of them in a request"] += in_request
        return True

    def kill(self, trainer, victim):
        with suppress(psutil.NoSuchProcess):
            if victim == "trainer" and trainer.is_alive():
                trainer.kill()
                trainer.join()
                return trainer.exitcode == -9
            for shipper in shippers(trainer.pid) if trainer.is_alive() else ():
                shipper.kill()
                return True
        return False

    def open_checkpoints(self):
        for file in Path("mlruns/trackstop").glob("*/*/[!.]*.safetensors"):
            try:
                load_file(file)
            except (SafetensorError, OSError):  # Unless a shipper has just cleared it away.
                self.found["unreadable checkpoints"] += file.exists()

    def compare(self, client, key):
        """Count how what MLflow has of `key` differs from the unbroken run."""
        (unbroken,), found, made = (
            runs(client, "unbroken"),
            runs(client, key),
            versions(client, key),
        )
        self.found["duplicate runs"] += len(found) - 1
        self.found["duplicate versions"] += max(len(made) - 1, 0)
        finished = made and found[0].info.status == "FINISHED"
        self.found["trainings unfinished or unregistered"] += not finished
        for what, metric in {"checks": "val_loss", "logged points": "train_loss"}.items():
            wanted = Counter(points(client, unbroken.info.run_id, metric))
            assert len(wanted) in (EPOCHS, EPOCHS * BATCHES)
            got = Counter(points(client, found[0].info.run_id, metric))
            self.found[f"{what} lost"] += (wanted - got).total()
            self.found[f"{what} doubled"] += (got - wanted).total()
        # A trainer may be killed once MLflow has all, and before it has left its digest.
        files = (Path(f"{each}.digest") for each in (key, "unbroken"))
        digests = {file.read_text() for file in files if file.exists()}
        if finished:
            uploaded = network()
            ts.load_weights(uploaded, f"models:/{key}/latest", tracking_uri=client.tracking_uri)
            digests.add(digest(uploaded))
        self.found["final weights that differ"] += len(digests) > 1

    @property
    def kills(self):
        return self.done["kills of the trainer"] + self.done["kills of the shipper"]


def orphans(folder):
    """The shippers that work in `folder` and are not this process's own."""
    everything = psutil.process_iter(["cwd", "cmdline", "ppid"])
    here = (p for p in everything if p.info["cwd"] == str(folder) and p.info["ppid"] != os.getpid())
    return [p for p in here if "shipper.worker" in " ".join(p.info["cmdline"]) and is_alive(p)]


def soak(folder, kills, seed):
    from mlflow import MlflowClient

    with mlflow_server(folder) as server, faults.Proxy(server) as proxy, chdir(folder):
        state, keys = Soak(proxy, seed), []
        state.finish("unbroken", 0)
        while state.kills < kills:
            keys.append(f"soak-{len(keys)}")
            state.finish(keys[-1], kills - state.kills)
            print(f"{state.kills} kills, {len(keys)} trainings", file=sys.stderr, flush=True)
        state.done["runs left for sync"] = len(ts.sync())
        state.done["trainings"] = len(keys)
        with suppress(AssertionError):
            wait_for(lambda: not orphans(folder), 30)
        state.found["processes left"] = len(orphans(folder))
        if state.found["trainers that failed"]:
            print(Path("trainers.log").read_text(), file=sys.stderr)
        for key in keys:
            state.compare(MlflowClient(server), key)
    return state


def main(arguments=None, soak=soak, description=__doc__):
    """Print the counts; return 1 if anything was lost, doubled or left behind."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options, began = parser.parse_args(arguments), time.monotonic()
    os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
    with tempfile.TemporaryDirectory() as folder:
        state = soak(Path(folder).resolve(), options.kills, options.seed)
    for what, count in [*sorted(state.done.items()), *state.found.items()]:
        print(f"{what:40}{count:6g}")
    print(f"{'seconds':40}{time.monotonic() - began:6.0f}")
    return int(state.found.total() > 0)


if __name__ == "__main__":
    sys.exit(main())
