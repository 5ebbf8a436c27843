"""Telling a process from a later one with its id, and this machine from any other."""

import hashlib
import os
from functools import cache
from pathlib import Path

import psutil


@cache
def machine() -> str | None:
    """A digest that processes share only if they can see each other; None if that is unknown."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        # A container may get the namespace number of an earlier one, but not its first process.
        surroundings = os.readlink("/proc/self/ns/pid"), _started(1)
    except (OSError, psutil.Error):
        return None
    return digest_of(f"{boot}{surroundings}")


def digest_of(text: str) -> str:
    """A short stand-in for a name that is nobody else's business."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def process(pid: int) -> tuple[int, int] | None:
    """The id of a live process with its starting time; None if there is none."""
    try:
        if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
            return None
        return pid, _started(pid)
    except psutil.Error:
        return None


def _started(pid: int) -> int:
    """In hundredths of a second after the boot, which setting the clock does not change."""
    return round((psutil.Process(pid).create_time() - psutil.boot_time()) * 100)
