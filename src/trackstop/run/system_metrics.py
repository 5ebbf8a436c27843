"""`system_metrics`: running the sampler beside a training, and recording what it prints."""

import json
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trackstop.errors import require_number
from trackstop.journal import records
from trackstop.run.recorder import Recorder

_log = logging.getLogger("trackstop")

_SAMPLER = Path(__file__).parents[1] / "system" / "sampler.py"
_FIRST_SAMPLE_SECONDS = 2


def mlflow_wants_them() -> bool:
    """Whether MLflow's switch is on; `mlflow.enable_system_metrics_logging` sets it too."""
    return os.environ.get("MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING", "").lower() in ("true", "1")


@contextmanager
def sampling(recorder: Recorder) -> Iterator[None]:
    """Record the machine's load during the block, as MLflow's variables say."""
    seconds = _setting("MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL", 10)
    samples = max(1, int(_setting("MLFLOW_SYSTEM_METRICS_SAMPLES_BEFORE_LOGGING", 1)))
    try:
        sampler = subprocess.Popen(
            [sys.executable, "-P", str(_SAMPLER), str(seconds), str(samples)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
    except OSError as error:
        _log.warning("trackstop: system metrics are not recorded (%s).", error)
        yield
        return
    has_sample = threading.Event()
    reader = threading.Thread(target=_record, args=[sampler, recorder, has_sample], daemon=True)
    with sampler:
        reader.start()
        try:
            yield
            has_sample.wait(_FIRST_SAMPLE_SECONDS)
            if status := sampler.poll():
                _log.warning(
                    "trackstop: system metrics are missing, because their sampler ended with "
                    "status %d. To see why, run `python -P %s 1 1`.",
                    *(status, _SAMPLER),
                )
        finally:
            sampler.kill()
            reader.join()


def _setting(variable: str, default: float) -> float:
    text = os.environ.get(variable) or default
    try:
        value: object = float(text)
    except ValueError:
        value = text
    require_number(variable, value, 0, ends="(]")
    return float(text)


def _record(
    sampler: subprocess.Popen[bytes], recorder: Recorder, has_sample: threading.Event
) -> None:
    """Each key counts its own steps, also across a resume."""
    node = os.environ.get("MLFLOW_SYSTEM_METRICS_NODE_ID")
    prefix, counts = f"system/{node}/" if node else "system/", recorder.history.points
    for line in sampler.stdout or ():
        if line.startswith(b"{") and line.endswith(b"\n"):
            sample = {prefix + key: value for key, value in json.loads(line).items()}
            now = records.now()
            points = [(key, counts.get(key, 0), now, value) for key, value in sample.items()]
            recorder.append(records.Points(points))
            has_sample.set()
    sampler.wait()
    has_sample.set()
