"""Files that are whole or absent, whenever the process is killed."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

_READER_SECONDS = 2


def once_closed(change: Callable[[], object]) -> None:
    """Replace or delete a file. Windows refuses that while any reader has it open."""
    deadline = time.monotonic() + _READER_SECONDS
    while True:
        try:
            change()
        except PermissionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.005)
        else:
            return


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name to write to, which replaces `path` once it is safely on disk."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        temporary.touch()
        mode = temporary.stat().st_mode
        yield temporary
        temporary.chmod(mode)  # safetensors makes files private, whatever the umask says.
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        once_closed(partial(temporary.replace, path))
    finally:
        temporary.unlink(missing_ok=True)
