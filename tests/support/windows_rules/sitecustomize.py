"""Windows' rule for open files, on Linux: none can be deleted, replaced or moved.

With this folder on PYTHONPATH, the rule holds among all the processes that are started so.
"""

import os
from contextlib import suppress
from glob import glob

os.environ.setdefault("WINDOWS_RULES_FAMILY", str(os.getpid()))
_FIRST = int(os.environ["WINDOWS_RULES_FAMILY"])


def _family(pid):
    yield pid
    for listing in glob(f"/proc/{pid}/task/*/children"):
        with suppress(OSError), open(listing) as children:
            for child in children.read().split():
                yield from _family(int(child))


def _open_files():
    for pid in {os.getpid(), *_family(_FIRST)}:
        for descriptor in glob(f"/proc/{pid}/fd/*"):
            with suppress(OSError):
                if os.path.isfile(descriptor):
                    yield os.readlink(descriptor)


def _require_closed(path, folder):
    start = "." if folder is None else f"/proc/self/fd/{folder}"
    full = os.path.realpath(os.path.join(start, os.fsdecode(path)))
    # Lock files and SQLite's journal belong to libraries that have other code for Windows.
    if os.path.exists(full) and not full.endswith((".lock", "-journal")):
        for file in _open_files():
            if file == full or file.startswith(full + os.sep):
                raise PermissionError(13, "[WinError 32] The file is used by another process", path)


def _deleting(delete):
    def guarded(path, *, dir_fd=None):
        _require_closed(path, dir_fd)
        delete(path, dir_fd=dir_fd)

    return guarded


def _moving(move):
    def guarded(source, target, *, src_dir_fd=None, dst_dir_fd=None):
        _require_closed(source, src_dir_fd)
        _require_closed(target, dst_dir_fd)
        move(source, target, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)

    return guarded


os.unlink, os.remove = _deleting(os.unlink), _deleting(os.remove)
os.rename, os.replace = _moving(os.rename), _moving(os.replace)
