"""Where a run comes from: its script, command, code, packages and machine.

Neither the changes to the code nor the environment's variables are read into it.
"""

import getpass
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from trackstop.store import names
from trackstop.store.masking import mask_command, mask_known, mask_text
from trackstop.store.uris import redact
from trackstop.system.shell import shell_command

_GIT_SECONDS = 5
_LONGEST_TEXT = 4000
# What training and MLflow write into the working tree.
_NOT_CODE = re.compile(r"(^|/)(mlflow\.db[^/]*$|(mlruns|mlartifacts|__pycache__)/)")
_INSTALLED = re.compile(r"([^-]+)-([^-]+)(-py[^-]+)?\.(dist|egg)-info")
# In `git status --porcelain=v2`, the fields before the path, by the kind of the entry.
_FIELDS_BEFORE_PATH = {"1": 8, "u": 10, "?": 1}


def source_tags() -> dict[str, str]:
    """MLflow's usual tags for the user and the script."""
    kind = "NOTEBOOK" if _is_notebook() else "LOCAL"
    tags = {"mlflow.source.name": _script(), "mlflow.source.type": kind}
    with suppress(OSError, KeyError):  # A container's user may have no name.
        tags["mlflow.user"] = getpass.getuser()
    return tags


def attempt_tags(secrets: Iterable[str]) -> dict[str, str]:
    """What may be different when the run is resumed. `secrets` are those among the params."""
    tags = _git_tags(Path.cwd() if _is_notebook() else Path(_script()).absolute().parent)
    if not _is_notebook():
        words = mask_command([mask_known(word, secrets) for word in sys.argv])
        tags[names.COMMAND] = shell_command(*words)[:_LONGEST_TEXT]
    return tags | _machine_tags() | _gpu_tags()


def installed_packages() -> str:
    """A line `name==version` for each package that Python would import.

    The names of their folders say that, a hundred times faster than their metadata does.
    """
    versions: dict[str, str] = {}
    for folder in sys.path:
        with suppress(OSError):
            for match in filter(None, map(_INSTALLED.fullmatch, os.listdir(folder or "."))):
                versions.setdefault(re.sub(r"[_.]+", "-", match[1]).lower(), match[2])
    return "".join(f"{name}=={versions[name]}\n" for name in sorted(versions))


def _script() -> str:
    return sys.argv[0] if sys.argv and sys.argv[0] else "<console>"


def _is_notebook() -> bool:
    return "ipykernel" in sys.modules and "ipykernel" in _script()


def _git(folder: Path, *words: str) -> str:
    """Git's answer; "" if there is none, as outside a repository."""
    command = ["git", "--no-optional-locks", *words]
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(
            command, cwd=folder, capture_output=True, timeout=_GIT_SECONDS, check=True
        )
        return done.stdout.decode(errors="replace").strip()
    return ""


def _git_tags(folder: Path) -> dict[str, str]:
    status = _git(folder, "status", "--porcelain=v2", "--branch", "--no-renames", "-unormal", "-z")
    entries = list(filter(None, status.split("\0")))
    headers = dict(entry.split(" ", 2)[1:] for entry in entries if entry.startswith("# "))
    facts = {
        # Looking for changes can take too long in a huge tree, but this cannot.
        "commit": headers.get("branch.oid") or _git(folder, "rev-parse", "--verify", "HEAD"),
        "branch": headers.get("branch.head", ""),
    }
    if not facts["commit"]:
        return {}
    facts["repoURL"] = redact(_origin(folder))
    of_files = [entry for entry in entries if entry[0] in _FIELDS_BEFORE_PATH]
    paths = [entry.split(" ", _FIELDS_BEFORE_PATH[entry[0]])[-1] for entry in of_files]
    changed = [path for path in paths if not _NOT_CODE.search(path)]
    if status:
        facts["dirty"] = "true" if changed else "false"
    tags = {
        f"mlflow.source.git.{name}": fact
        for name, fact in facts.items()
        if fact not in ("", "(initial)", "(detached)")
    }
    return tags | ({names.CHANGED_FILES: mask_text(_listing(changed))} if changed else {})


@cache
def _origin(folder: Path) -> str:
    return _git(folder, "remote", "get-url", "origin")


def _listing(paths: list[str]) -> str:
    shown = "\n".join(paths)
    if len(shown) <= _LONGEST_TEXT:
        return shown
    lines = shown[:_LONGEST_TEXT].split("\n")[:-1]
    return "\n".join([*lines, f"and {len(paths) - len(lines)} more"])


@cache
def _machine_tags() -> dict[str, str]:
    processors = _fields_of(Path("/proc/cpuinfo"), "model name") or [platform.machine()]
    return {
        names.PYTHON: platform.python_version(),
        names.TORCH: str(torch.__version__),
        names.PLATFORM: f"{platform.system()} {platform.release()} {platform.machine()}",
        names.CPU: f"{os.cpu_count()} x {processors[0]}",
        names.MEMORY: f"{psutil.virtual_memory().total / 2**30:.1f} GiB",
    }


def _gpu_tags() -> dict[str, str]:
    """Asking torch would start CUDA in a script that has not, which breaks a later fork."""
    if torch.cuda.is_initialized():
        gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    else:
        files = Path("/proc/driver/nvidia/gpus").glob("*/information")
        gpus = [model for file in files for model in _fields_of(file, "Model")]
    counted = [f"{gpus.count(model)} x {model}" for model in dict.fromkeys(gpus)]
    return {names.GPU: ", ".join(counted)} if gpus else {}


def _fields_of(file: Path, name: str) -> list[str]:
    """The values of the lines `name: value` in a file of Linux's /proc."""
    with suppress(OSError):
        return re.findall(rf"^{name}\s*:\s*(.+)$", file.read_text(errors="replace"), re.MULTILINE)
    return []
