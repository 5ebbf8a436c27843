"""Where among a run's artifacts a file may go."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from urllib.parse import unquote

from trackstop.errors import require
from trackstop.store import names

_LONGEST_NAME = 255
_LONGEST_PATH = 800  # S3 takes 1024 bytes, with the run's own prefix.
# Stores read these as parts of a URI, or as the separator of another system.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f\\#?]|^[A-Za-z]:|://")
_AMONG_CHECKPOINTS = r"best[^/]*\.safetensors|last|saved|rank-\d+|frozen-[0-9a-f]+"
_RESERVED = re.compile(rf"{names.NOTES}(/.*)?|{names.CHECKPOINTS}(/({_AMONG_CHECKPOINTS})(/.*)?)?")


def inside_artifacts(option: str, given: str | os.PathLike[str] | None) -> str:
    """A relative path in its plain form; "" for the root.

    >>> inside_artifacts("file", "./plots//loss.png")
    'plots/loss.png'
    """
    if given is None:
        return ""
    require(isinstance(given, str | os.PathLike), option, given, "a relative path")
    path = given if isinstance(given, str) else PurePath(given).as_posix()
    decoded = path
    while (once_more := unquote(decoded)) != decoded:  # As a server does, before it checks.
        decoded = once_more
    stays_inside = not decoded.startswith("/") and ".." not in decoded.split("/")
    require(stays_inside, option, given, "a path within the run's artifacts, such as 'plots/a.png'")
    is_text = path.encode(errors="replace").decode() == path
    expected = "a path with '/' between its parts, and no '\\', '#', '?', drive or control code"
    require(is_text and not _UNSAFE.search(decoded), option, given, expected)
    parts = [part for part in path.split("/") if part not in ("", ".")]
    fits = all(len(part.encode()) <= _LONGEST_NAME for part in parts)
    expected = f"at most {_LONGEST_PATH} bytes, and {_LONGEST_NAME} in each part"
    require(fits and len(path.encode()) <= _LONGEST_PATH, option, given, expected)
    return "/".join(parts)


def artifact_file(option: str, given: str | os.PathLike[str]) -> str:
    """The path of one of the user's files, which must not replace one of trackstop's."""
    path = inside_artifacts(option, given)
    require(bool(path) and not str(given).endswith("/"), option, given, "a path with a file name")
    expected = f"another path: {names.NOTES}/ and this part of {names.CHECKPOINTS}/ are trackstop's"
    require(not _RESERVED.fullmatch(path), option, given, expected)
    return path


def files_under(folder: Path, skipped: Path) -> dict[str, Path]:
    """A folder's files by relative name, without those in the folder `skipped`."""
    files, skipped = {}, skipped.resolve()
    for parent, subfolders, file_names in os.walk(folder, onerror=_raise):
        subfolders[:] = [name for name in subfolders if Path(parent, name).resolve() != skipped]
        for name in sorted(file_names):
            if (file := Path(parent, name)).is_file():
                files[file.relative_to(folder).as_posix()] = file
    return files


class TakenPaths:
    """The paths that have been logged. No store can have a file and a folder of one name."""

    def __init__(self) -> None:
        self._files: set[str] = set()
        self._folders: set[str] = set()

    def require_free(self, paths: Iterable[str]) -> None:
        """Refuse a file where a folder is, or below a file."""
        for path in paths:
            taken = [path] if path in self._folders else self._files.intersection(_parents(path))
            for name in taken:
                raise ValueError(
                    f"{path!r} cannot be logged, because {name!r} would be both a file and a "
                    "folder among the run's artifacts: choose another path."
                )

    def add(self, paths: Iterable[str]) -> None:
        """Note files."""
        for path in paths:
            self._files.add(path)
            self._folders.update(_parents(path))


def _parents(path: str) -> list[str]:
    return [path[:index] for index, character in enumerate(path) if character == "/"]


def _raise(error: OSError) -> None:
    raise error
