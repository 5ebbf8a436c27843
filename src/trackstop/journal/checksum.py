"""The checksum of announced files."""

import os
from collections.abc import Sequence
from pathlib import Path

import xxhash

from trackstop.controllers.combined import Best
from trackstop.journal.records import FileReady, Role

_CHUNK_BYTES = 1 << 16


def names_in(folder: Path) -> list[str]:
    """The relative names of a folder's files in a fixed order, without drafts left by a kill."""
    files = (each for each in folder.rglob("*") if each.is_file() and not _is_draft(each))
    return sorted(file.relative_to(folder).as_posix() for file in files)


def checksum(folder: Path, names: Sequence[str]) -> str:
    """A digest of the names and contents of these files. Others in the folder do not count.

    It detects damage, not forgery, so the hash is one that keeps up with the disk.
    """
    whole = xxhash.xxh3_128()
    for name in names:
        content = xxhash.xxh3_128()
        with open(os.path.join(folder, name), "rb", buffering=0) as file:
            while chunk := file.read(_CHUNK_BYTES):
                content.update(chunk)
        whole.update(os.fsencode(name) + b"\0" + content.digest())
    return f"xxh3-128:{whole.hexdigest()}"


def file_record(
    role: Role, folder: Path, names: Sequence[str], best: Best | None = None
) -> FileReady:
    """The record that announces these files, of a folder that lies directly in the run's."""
    return FileReady(role, folder.name, list(names), checksum(folder, names), best)


def is_intact(folder: Path, announced: FileReady) -> bool:
    """Whether the folder has these files, as they were announced."""
    try:
        return checksum(folder, announced.names) == announced.checksum
    except FileNotFoundError:
        return False


def _is_draft(file: Path) -> bool:
    return file.name.startswith(".") and file.suffix == ".tmp"
