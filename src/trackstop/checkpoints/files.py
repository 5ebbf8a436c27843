"""Checkpoints as they lie in a run's folder. The shipper reads them too, so this needs no torch.

A checkpoint is a folder `<kind>-<serial>` with one safetensors file, or one for each rank. Serials
rise across both kinds, and a state belongs with the latest best before it.
"""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NotRequired, Self, TypedDict

from safetensors import safe_open

from trackstop.controllers.combined import Best
from trackstop.controllers.comparison import Mode
from trackstop.errors import TrackstopError
from trackstop.journal.checksum import file_record
from trackstop.journal.records import FileReady, require_format

Kind = Literal["best", "state"]
METADATA_KEY = "trackstop"


class Details(TypedDict, total=False):
    """What best weights say of their model, so that another process can restore and package it.

    Attributes:
        attributes: Those that had changed since the block was entered; see `stored_attributes`.
        in_validation: The earlier values of those that were set between validation and the check.
        inputs: The outline of the validated call.
        monitor: The metric that chose them.
        mode: Its direction.
    """

    attributes: list[dict[str, Any]]
    in_validation: list[dict[str, Any]]
    inputs: Any
    monitor: str
    mode: Mode


class Header(TypedDict):
    """What trackstop writes beside a file's tensors.

    Attributes:
        about: For best weights, the fields of their `Best`.
        tree: The structure of the state; see `statefile.pack`.
    """

    format: int
    about: dict[str, Any]
    tree: object
    details: NotRequired[Details]


@dataclass(frozen=True)
class Checkpoint:
    """The best weights or a resume state on disk, whole or not."""

    kind: Kind
    serial: int
    path: Path

    @classmethod
    def at(cls, folder: Path, kind: Kind, serial: int) -> Self:
        """The checkpoint with this serial in a run's folder."""
        return cls(kind, serial, folder / f"{kind}-{serial}")

    def file(self, part: int = 0, parts: int = 1) -> Path:
        """Where one of its `parts` files goes."""
        if parts == 1:
            return self.path / f"{self.kind}.safetensors"
        return self.path / f"{self.kind}.{part}-of-{parts}.safetensors"

    def files(self) -> list[Path]:
        """Its files in order if it is whole, else nothing."""
        if self.file().exists():
            return [self.file()]
        try:
            count = len(list(self.path.glob(f"{self.kind}.*-of-*.safetensors")))
        except FileNotFoundError:  # It has just been removed.
            return []
        files = [self.file(part, count) for part in range(count)]
        return files if all(file.exists() for file in files) else []

    def best(self) -> Best:
        """The check that these best weights belong to."""
        return Best(**read_header(self.files()[0])["about"])

    def details(self) -> Details:
        """What these best weights say of their model."""
        return read_header(self.files()[0]).get("details", {})

    def announcement(self) -> FileReady:
        """The record that says that it is whole. This reads all of it, for the checksum."""
        best = self.best() if self.kind == "best" else None
        return file_record(self.kind, self.path, [file.name for file in self.files()], best)

    def remove(self) -> None:
        """Delete it."""
        shutil.rmtree(self.path, ignore_errors=True)


def list_checkpoints(folder: Path) -> list[Checkpoint]:
    """Every checkpoint in a run's folder, newest first."""
    found = []
    for path in folder.iterdir():
        if match := re.fullmatch(r"(best|state)-(\d+)", path.name):
            found.append(Checkpoint("best" if match[1] == "best" else "state", int(match[2]), path))
    return sorted(found, key=lambda checkpoint: checkpoint.serial, reverse=True)


def newest(folder: Path, kind: Kind, before: Checkpoint | None = None) -> Checkpoint | None:
    """The newest whole checkpoint of a kind, or the newest that is older than `before`."""
    for checkpoint in list_checkpoints(folder):
        old_enough = before is None or checkpoint.serial < before.serial
        if checkpoint.kind == kind and old_enough and checkpoint.files():
            return checkpoint
    return None


def read_header(file: Path) -> Header:
    """The header of a file that trackstop wrote."""
    with safe_open(file, "numpy") as opened:
        text = (opened.metadata() or {}).get(METADATA_KEY)
    if text is None:
        raise TrackstopError(f"trackstop did not write {file}: load it with safetensors itself.")
    header: Header = json.loads(text)
    require_format(header["format"], file)
    return header
