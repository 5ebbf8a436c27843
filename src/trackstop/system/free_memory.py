"""How much memory this process can still take."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
# The files with a group's limit and its use, and the line of memory.stat with its file cache.
_CGROUP_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
_CGROUP_V2 = "memory.max", "memory.current", "inactive_file"


def available_bytes() -> int:
    """The least that the machine, a container or batch job, and `ulimit` leave."""
    return min(psutil.virtual_memory().available, *_left_by_groups(), *_left_by_ulimit(), 2**62)


def _left_by_groups() -> Iterator[int]:
    for group, (limit, used, cache) in _groups():
        with suppress(OSError, ValueError, KeyError):  # A group without a limit says "max".
            left = int((group / limit).read_text()) - int((group / used).read_text())
            statistics = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
            yield left + int(statistics[cache])


def _groups() -> Iterator[tuple[Path, tuple[str, str, str]]]:
    """This process's control groups, and those around them."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers in ("", "memory"):
                path = Path(name.lstrip("/"))
                for each in (path, *path.parents):
                    yield _CGROUPS / controllers / each, _CGROUP_V1 if controllers else _CGROUP_V2


def _left_by_ulimit() -> Iterator[int]:
    if sys.platform != "linux":
        return
    process = psutil.Process()
    used = process.memory_info()
    for resource, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
        limit, _ = process.rlimit(resource)
        if limit != psutil.RLIM_INFINITY:
            yield limit - size
