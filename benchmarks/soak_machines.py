"""Machines that are lost with their disks, and two holders of one key, against `mlflow server`.

Run it with `python benchmarks/soak_machines.py [--kills N] [--seed N]`, where each fault counts as
a kill. A machine is a trainer, its shipper and a folder of their own.
"""

import itertools
import shutil
import signal
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path

import measure  # noqa: F401 - sets the environment and the path.

import psutil
import soak
from mlflow import MlflowClient
from support import proxy as faults
from support.delivered import runs
from support.servers import mlflow_server, wait_for

import trackstop as ts

UPLOAD_SECONDS = 3.0
LANES = 3  # Trainings at once, since most of the time goes into waiting.


def note_epoch(file, epoch):
    with open(file, "a") as notes:
        notes.write(f"{epoch} {time.time()}\n")


class Machine:
    numbers = itertools.count()

    def __init__(self, key, uri, folder=None):
        name = f"{key}.{next(self.numbers)}"
        self.folder, self.notes = folder or Path(f"{name}.disk"), Path(f"{name}.epochs")
        self.notes.touch()
        options = {"directory": self.folder, "upload_every": UPLOAD_SECONDS, "timeout": 60}
        options["keep"] = ts.Keep(top=2)
        options["on_epoch"] = partial(note_epoch, self.notes)
        self.trainer = soak.context.Process(target=soak.train, args=[key, uri], kwargs=options)
        self.trainer.start()

    @property
    def epochs(self):
        """When each epoch began."""
        lines = map(str.split, self.notes.read_text().splitlines())
        return {int(epoch): float(began) for epoch, began in lines}

    @property
    def is_near_its_end(self):
        """Then a second job might meet a finished run, and rightly start a new one."""
        return max(self.epochs) > soak.EPOCHS - 5

    def seconds_since(self, epoch):
        """What it had trained since that epoch began, without any time that it was suspended."""
        began = self.epochs
        lengths = [later - earlier for earlier, later in itertools.pairwise(began.values())]
        return sum(each >= epoch for each in list(began)[:-1]) * statistics.median(lengths or [0])

    def await_training(self):
        wait_for(lambda: self.epochs or not self.trainer.is_alive(), 300)
        return self.trainer.is_alive()

    def processes(self):
        with suppress(psutil.NoSuchProcess):
            trainer = psutil.Process(self.trainer.pid)
            return [trainer, *trainer.children(recursive=True)]
        return []

    def signal_all(self, number):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def lose(self):
        self.signal_all(signal.SIGKILL)
        self.trainer.join()
        shutil.rmtree(self.folder, ignore_errors=True)


class Lane(soak.Soak):
    """Trains key after key, each on one machine after another."""

    def __init__(self, proxy, client, seed):
        super().__init__(proxy, seed)
        self.client, self.repeats = client, []
        self.found["rivals that trained beside a holder"] = 0
        for of_a_disk_that_stays in ("unreadable checkpoints", "processes left"):
            del self.found[of_a_disk_that_stays]

    def finish(self, key, kills):
        machine = self.start(key)
        while machine.await_training() and kills > 0:
            machine.trainer.join(self.random.uniform(0, 2 * UPLOAD_SECONDS))
            if not machine.trainer.is_alive():
                break
            faults_by_weight = {self.kill_all: 8, self.kill_in_upload: 6, self.terminate: 2}
            faults_by_weight |= {self.two_at_once: 2, self.stale_copy: 1, self.rival: 1}
            faults_by_weight[self.freeze] = 0.7
            (fault,) = self.random.choices([*faults_by_weight], [*faults_by_weight.values()])
            self.done[fault.__doc__] += 1
            kills -= 1
            if (machine := fault(key, machine)) is None:
                return
        machine.trainer.join()
        self.found["trainers that failed"] += machine.trainer.exitcode != 0

    def start(self, key, folder=None):
        return Machine(key, self.proxy.url, folder)

    def go_on(self, key, lost, count=1):
        """Start the next machine, unless the lost one got to the end: that would train afresh."""
        lost.lose()
        if runs(self.client, key)[0].info.status == "FINISHED":
            return None
        machines = [self.start(key) for _ in range(count)]
        wait_for(lambda: sum(each.trainer.is_alive() for each in machines) < 2, 300)
        machine = max(machines, key=lambda m: (m.trainer.is_alive(), m.trainer.exitcode == 0))
        machine.await_training()
        if machine.epochs:  # What is done again, but for one epoch.
            self.repeats.append(lost.seconds_since(min(machine.epochs) + 1))
        return machine

    def kill_all(self, key, machine):
        """machines lost"""
        return self.go_on(key, machine)

    def kill_in_upload(self, key, machine):
        """machines lost in an upload"""
        arrived = threading.Event()

        def keep_half(exchange):
            exchange.body = exchange.body[: len(exchange.body) // 2]
            exchange.headers.replace_header("Content-Length", str(len(exchange.body)))
            exchange.forward()
            arrived.set()
            exchange.await_lifting()

        with (
            self.proxy.inject(faults.Exchange.pass_on, on="PUT", times=self.random.randrange(4)),
            self.proxy.inject(keep_half, on="PUT", times=1),
        ):
            wait_for(lambda: arrived.is_set() or not machine.trainer.is_alive())
            machine.signal_all(signal.SIGKILL)
        return self.go_on(key, machine)

    def terminate(self, key, machine):
        """machines lost after SIGTERM"""
        processes = machine.processes()
        machine.trainer.terminate()
        machine.trainer.join()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return self.go_on(key, machine)

    def two_at_once(self, key, machine):
        """two successors at once"""
        return self.go_on(key, machine, count=2)

    def rival(self, key, machine):
        """rivals of a live holder"""
        if machine.is_near_its_end:
            return self.go_on(key, machine)
        holder = psutil.Process(machine.trainer.pid)
        holder.suspend()  # So that it does not finish; its shipper lives.
        rival = self.start(key)
        self.found["rivals that trained beside a holder"] += rival.await_training()
        rival.lose()
        holder.resume()
        return machine

    def stale_copy(self, key, machine):
        """stale copies synced"""
        copy = machine.folder.with_suffix(".copy")
        with suppress(shutil.Error):  # Files come and go meanwhile.
            shutil.copytree(machine.folder, copy, dirs_exist_ok=True)
        machine.trainer.join(1)
        ts.sync(copy)
        shutil.rmtree(copy)
        return machine

    def freeze(self, key, machine):
        """holders back from the dead"""
        if machine.is_near_its_end:
            return self.go_on(key, machine)
        machine.signal_all(signal.SIGSTOP)
        successor = self.start(key)
        successor.await_training()
        successor.trainer.join(self.random.uniform(0, 10))
        machine.signal_all(signal.SIGCONT)
        machine.trainer.join()
        self.found["rivals that trained beside a holder"] += machine.trainer.exitcode == 0
        return successor

    @property
    def kills(self):
        return self.done.total()


def soak_machines(folder, kills, seed):
    def work(number):
        with faults.Proxy(server) as proxy:
            lane, keys = Lane(proxy, MlflowClient(server), seed * LANES + number), []
            share = len(range(number, kills, LANES))
            while lane.kills < share:
                keys.append(f"lane-{number}-{len(keys)}")
                lane.finish(keys[-1], share - lane.kills)
                print(f"lane {number}: {lane.kills} faults", file=sys.stderr, flush=True)
        for key in keys:
            lane.compare(lane.client, key)
            (run, *_) = runs(lane.client, key)
            left = lane.client.list_artifacts(run.info.run_id, "checkpoint/saved")
            lane.found["finished runs with a state left"] += bool(left)
        lane.done["trainings"] = len(keys)
        return lane

    with mlflow_server(folder) as server, chdir(folder), ThreadPoolExecutor(LANES) as pool:
        Machine("unbroken", server).trainer.join()
        total, *others = pool.map(work, range(LANES))
        for lane in others:
            total.done.update(lane.done)
            total.found.update(lane.found)
            total.repeats += lane.repeats
        total.found["repeats beyond an interval and an epoch"] = sum(
            seconds > UPLOAD_SECONDS for seconds in total.repeats
        )
        total.done["longest repeat beyond an epoch, seconds"] = round(max(total.repeats), 1)
        if total.found.total():
            shutil.copytree(folder, kept := folder.with_suffix(".kept"))
            print(f"The files are kept in {kept}.", file=sys.stderr)
    return total


if __name__ == "__main__":
    sys.exit(soak.main(soak=soak_machines, description=__doc__))
