"""Saved tensors in a run's folder: which saves are whole, and which may go.

A save is a folder `<kind>-<serial>` with one safetensors file, or one for each rank. Serials
rise across both kinds, and a state belongs with the latest best before it.
"""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from safetensors import safe_open

from trackstop.errors import TrackstopError
from trackstop.journal.records import require_format

Kind = Literal["best", "state"]
METADATA_KEY = "trackstop"


@dataclass(frozen=True)
class Save:
    """One save, whole or not."""

    kind: Kind
    serial: int
    path: Path

    @classmethod
    def at(cls, folder: Path, kind: Kind, serial: int) -> "Save":
        """The save with this serial in a run's folder."""
        return cls(kind, serial, folder / f"{kind}-{serial}")

    def file(self, part: int = 0, parts: int = 1) -> Path:
        """Where one of its `parts` files goes."""
        return self.path / f"{self.kind}{f'.{part}-of-{parts}' * (parts > 1)}.safetensors"

    def files(self) -> list[Path]:
        """Its files in order if it is whole, else nothing."""
        if self.file().exists():
            return [self.file()]
        try:
            count = len(list(self.path.glob(f"{self.kind}.*-of-*.safetensors")))
        except FileNotFoundError:  # Another rank has just removed it.
            return []
        files = [self.file(part, count) for part in range(count)]
        return files if all(file.exists() for file in files) else []

    def remove(self) -> None:
        """Delete it."""
        shutil.rmtree(self.path, ignore_errors=True)


def saves(folder: Path) -> list[Save]:
    """Every save in a run's folder, newest first."""
    found = []
    for path in folder.iterdir():
        if match := re.fullmatch(r"(best|state)-(\d+)", path.name):
            found.append(Save("best" if match[1] == "best" else "state", int(match[2]), path))
    return sorted(found, key=lambda save: -save.serial)


def newest(folder: Path, kind: Kind, before: Save | None = None) -> Save | None:
    """The newest whole save of a kind, or the newest that is older than `before`."""
    older = (s for s in saves(folder) if before is None or s.serial < before.serial)
    return next((save for save in older if save.kind == kind and save.files()), None)


def discard_superseded(folder: Path) -> None:
    """Keep only the newest whole best, the newest whole state and its best, and what is newer."""
    # Other ranks go on writing, so the best is looked up first: a state that becomes whole
    # after that cannot belong with an older best than one of these two.
    best = newest(folder, "best")
    state = newest(folder, "state")
    needed = newest(folder, "best", before=state) if state else None
    for save in saves(folder):
        latest = best if save.kind == "best" else state
        if latest and save.serial < latest.serial and save != needed:
            save.remove()


def resume_point(folder: Path) -> tuple[Save | None, list[Save]]:
    """The newest whole state, and the saves after it, which belong to no finished epoch."""
    state = newest(folder, "state")
    return state, [save for save in saves(folder) if state is None or save.serial > state.serial]


def header(file: Path) -> dict[str, Any]:
    """What trackstop wrote beside a file's tensors: `format`, `about` and `tree`."""
    with safe_open(file, "numpy") as opened:
        text = (opened.metadata() or {}).get(METADATA_KEY)
    if text is None:
        raise TrackstopError(f"trackstop did not write {file}: load it with safetensors itself.")
    data: dict[str, Any] = json.loads(text)
    require_format(data["format"], file)
    return data
