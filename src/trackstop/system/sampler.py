"""A program that prints the machine's load as JSON lines, under MLflow's names for system metrics.

It is run by its path, with the seconds between samples and the samples in a line, and it ends with
its standard input or its parent.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

_MEGABYTE = 1e6
_MEBIBYTE = 1 << 20
_FIRST_SECONDS = 0.2  # So that a short run has a sample too.
_GPU_FIELDS = "index,utilization.gpu,memory.used,memory.total,power.draw,power.limit"


def sample(network_at_start: tuple[int, int]) -> dict[str, float]:
    """The load now. The processor's is the mean since the last call."""
    memory, disk = psutil.virtual_memory(), psutil.disk_usage(os.sep)
    received, sent = (now - then for now, then in zip(_network(), network_at_start, strict=True))
    return {
        "cpu_utilization_percentage": psutil.cpu_percent(),
        "system_memory_usage_megabytes": memory.used / _MEGABYTE,
        "system_memory_usage_percentage": 100 * memory.used / memory.total,
        "disk_usage_percentage": disk.percent,
        "disk_usage_megabytes": disk.used / _MEGABYTE,
        "disk_available_megabytes": disk.free / _MEGABYTE,
        "network_receive_megabytes": received / _MEGABYTE,
        "network_transmit_megabytes": sent / _MEGABYTE,
        **_gpus(),
    }


def _network() -> tuple[int, int]:
    counters = psutil.net_io_counters()
    return (counters.bytes_recv, counters.bytes_sent) if counters else (0, 0)


def _gpus() -> dict[str, float]:
    """NVIDIA's tool comes with its driver, and reads the GPUs without opening a context on them."""
    figures: dict[str, float] = {}
    if tool := shutil.which("nvidia-smi"):
        query = [tool, f"--query-gpu={_GPU_FIELDS}", "--format=csv,noheader,nounits"]
        with suppress(OSError, subprocess.SubprocessError, ValueError):
            answer = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True)
            for line in answer.stdout.splitlines():
                figures |= _gpu(*line.split(","))
    return figures


def _gpu(index: str, *fields: str) -> dict[str, float]:
    """A field that the GPU does not report reads "[N/A]"."""
    busy, used, total, watts, most_watts = fields
    figures = {}
    with suppress(ValueError):
        figures["utilization_percentage"] = float(busy)
    with suppress(ValueError, ZeroDivisionError):
        figures["memory_usage_megabytes"] = float(used) * _MEBIBYTE / _MEGABYTE
        figures["memory_usage_percentage"] = 100 * float(used) / float(total)
    with suppress(ValueError, ZeroDivisionError):
        figures["power_usage_watts"] = float(watts)
        figures["power_usage_percentage"] = 100 * float(watts) / float(most_watts)
    return {f"gpu_{index.strip()}_{key}": value for key, value in figures.items()}


def main(seconds: float, samples_in_line: int) -> None:
    """Print the first sample alone, and then the mean of each few."""
    parent, ended = os.getppid(), threading.Event()

    def await_end_of_input() -> None:
        os.read(0, 1)
        ended.set()

    threading.Thread(target=await_end_of_input, daemon=True).start()
    network = _network()
    psutil.cpu_percent()
    ended.wait(min(seconds, _FIRST_SECONDS))
    _print_mean([sample(network)])
    samples = []
    while not ended.wait(seconds) and os.getppid() == parent:
        samples.append(sample(network))
        if len(samples) == samples_in_line:
            _print_mean(samples)
            samples = []


def _print_mean(samples: list[dict[str, float]]) -> None:
    means = {
        key: round(statistics.fmean(each[key] for each in samples if key in each), 1)
        for key in samples[-1]
    }
    print(json.dumps(means), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
