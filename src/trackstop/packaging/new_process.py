"""Verifying a package in a process that cannot import trackstop or the user's code."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from trackstop.packaging import manifest, runner
from trackstop.packaging.comparison import Probe, describe_mismatch
from trackstop.packaging.formats.protocol import FormatError
from trackstop.packaging.options import Register
from trackstop.packaging.requirements import OwnCode, top_level
from trackstop.packaging.sizes import ProbedModel
from trackstop.system.imports import environment_with_import_paths

_SUBJECT = "the bundle, away from your source and any GPU,"


def verify_in_new_process(
    folder: Path, probed: ProbedModel, probes: Sequence[Probe], register: Register
) -> None:
    """Raise `FormatError` unless it gives the outputs of `probes` and the raw path's answers."""
    own_code = OwnCode(register.requirements)
    own_modules = {top_level(name) for name in list(sys.modules) if own_code.includes(name)}
    exchanges = probed.raw.exchanges if probed.raw else []
    job = runner.Job(
        inputs=[(probe.template, probe.inputs) for probe in probes],
        requests=[exchange.request for exchange in exchanges],
        methods=list(register.methods),
        hidden_modules=[*own_modules, "trackstop"],
    )
    report = _run(folder, job)
    for cache in list(folder.rglob("__pycache__")):
        shutil.rmtree(cache)
    for outcome, probe in zip(report["outcomes"], probes, strict=False):
        if mismatch := describe_mismatch(_SUBJECT, outcome, probe):
            raise FormatError(mismatch)
    if report["failure"]:
        raise FormatError(f"{_SUBJECT} fails ({report['failure']})")
    for answer, exchange in zip(report["answers"], exchanges, strict=True):
        if not exchange.is_answered_by(answer):
            raise FormatError(f"{_SUBJECT} answers the example otherwise than your own code does")


def _run(folder: Path, job: runner.Job) -> runner.Report:
    with tempfile.TemporaryDirectory() as scratch:
        job_file, report_file = Path(scratch, "job"), Path(scratch, "report")
        torch.save(job, job_file)
        script = [sys.executable, "-P", runner.__file__]
        process = subprocess.run(
            [
                *script,
                folder.absolute(),
                manifest.module_name(manifest.LOADER),
                job_file,
                report_file,
            ],
            cwd=scratch,
            env=environment_with_import_paths() | {"CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        if process.returncode:
            last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise FormatError(
                f"the process that loads it ended with {process.returncode} ({last_line})"
            )
        report: runner.Report = torch.load(report_file, weights_only=False)
        return report
