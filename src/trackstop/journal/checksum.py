"""The checksum of an announced file or folder."""

import hashlib
import os
from pathlib import Path

import xxhash


def files_in(path: Path) -> list[Path]:
    """The files of a folder in a fixed order, without drafts that a kill has left; or the file."""
    if not path.is_dir():
        return [path]
    found = (each for each in path.rglob("*") if each.is_file() and not _is_draft(each))
    return sorted(found, key=Path.as_posix)


def checksum(path: Path) -> str:
    """A digest of the content of a file, or of the names and contents of a folder's files.

    It detects damage, not forgery, so the hash is one that keeps up with the disk.
    """
    whole = xxhash.xxh3_128()
    for file in files_in(path):
        with file.open("rb") as opened:
            content = hashlib.file_digest(opened, xxhash.xxh3_128)
        whole.update(os.fsencode(file.relative_to(path).as_posix()) + b"\0" + content.digest())
    return f"xxh3-128:{whole.hexdigest()}"


def _is_draft(file: Path) -> bool:
    return file.name.startswith(".") and file.suffix == ".tmp"
