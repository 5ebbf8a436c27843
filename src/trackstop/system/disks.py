"""What is known of the disk under a folder."""

import os
from pathlib import Path

import psutil

_PASSING_FILE_SYSTEMS = {
    **dict.fromkeys(["tmpfs", "ramfs"], "lies in memory"),
    **dict.fromkeys(
        ["overlay", "overlayfs", "fuse.fuse-overlayfs", "aufs"], "is a container's own"
    ),
}


def why_it_will_not_last(folder: Path) -> str | None:
    """The sign that `folder` goes when this job ends, as a clause; None if there is none."""
    if os.environ.get("KUBERNETES_SERVICE_HOST"):
        return "this is a Kubernetes pod"
    if os.environ.get("CI", "").lower() not in ("", "0", "false", "no"):
        return "this is a CI job"
    if passing := _PASSING_FILE_SYSTEMS.get(_file_system(folder)):
        return f"its file system {passing}"
    return None


def on_same_disk(one: Path, other: Path) -> bool:
    """Whether both lie on one file system. Neither need exist yet."""
    return _device(one) == _device(other)


def _device(path: Path) -> int:
    path = path.absolute()
    return next(each.stat().st_dev for each in (path, *path.parents) if os.path.exists(each))


def _file_system(folder: Path) -> str:
    try:
        mounts = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    except OSError:
        return ""
    path = folder.resolve()
    return next((mounts[each] for each in (path, *path.parents) if each in mounts), "")
