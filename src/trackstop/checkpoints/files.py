"""Checkpoints as they lie in a run's folder. The shipper reads them too, so this needs no torch.

A checkpoint is a folder `<kind>-<serial>` with one safetensors file, or one for each rank. Serials
rise across all kinds, and a state belongs with the weights before it. Frozen weights lie in folders
`frozen-<name>`, to which checkpoints link.
"""

import json
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NotRequired, Self, TypedDict, cast

from safetensors import SafetensorError, safe_open

from trackstop.checkpoints.integrity import CHECKSUM_KEY, METADATA_KEY, DamagedFileError, is_sound
from trackstop.controllers.combined import Best
from trackstop.controllers.comparison import Mode
from trackstop.errors import TrackstopError
from trackstop.journal.checksum import file_record
from trackstop.journal.records import FileReady, require_format

Kind = Literal["best", "top", "last", "state"]
"""The weights of a check that was the best, or among the best; the last weights; a resume state."""

FrozenLinks = dict[str, tuple[str, str]]
"""For each frozen weight, the name of the folder that holds it, and its digest."""

FROZEN_FILE = "frozen.safetensors"
_FROZEN_FOLDER = re.compile(r"frozen-[0-9a-f]+")


class Details(TypedDict, total=False):
    """What best weights say of their model, so that another process can restore and package it.

    Attributes:
        attributes: Those that had changed since the block was entered; see `stored_attributes`.
        in_validation: The earlier values of those that were set between validation and the check.
        inputs: The outline of the validated call.
        monitor: The metric that chose them.
        mode: Its direction.
        top: How many of the best checks the run keeps, if more than one.
    """

    attributes: list[dict[str, Any]]
    in_validation: list[dict[str, Any]]
    inputs: Any
    monitor: str
    mode: Mode
    top: int


class Header(TypedDict):
    """What trackstop writes beside a file's tensors.

    Attributes:
        about: For a check's weights, the fields of their `Best`; for frozen ones, their digests.
        tree: The structure of the state; see `statefile.pack`.
        tied: For each tensor that is stored under another name, that name.
        frozen: The model's weights that lie in other files.
    """

    format: int
    about: dict[str, Any]
    tree: object
    details: NotRequired[Details]
    tied: NotRequired[dict[str, str]]
    frozen: NotRequired[FrozenLinks]


@dataclass(frozen=True)
class Checkpoint:
    """Weights or a resume state on disk, whole or not."""

    kind: Kind
    serial: int
    path: Path

    @classmethod
    def at(cls, folder: Path, kind: Kind, serial: int) -> Self:
        """The checkpoint with this serial in a run's folder."""
        return cls(kind, serial, folder / f"{kind}-{serial}")

    @classmethod
    def of_file(cls, file: Path) -> Self | None:
        """The checkpoint that a file belongs to, if it has the name that trackstop gave it."""
        if not (match := re.fullmatch(r"(best|last|state)(\.\d+-of-\d+)?\.safetensors", file.name)):
            return None
        return cls(cast(Kind, match[1]), 0, file.parent)

    def file(self, part: int = 0, parts: int = 1) -> Path:
        """Where one of its `parts` files goes."""
        if parts == 1:
            return self.path / f"{self._stem}.safetensors"
        return self.path / f"{self._stem}.{part}-of-{parts}.safetensors"

    def files(self) -> list[Path]:
        """Its files in order if it is whole, else nothing."""
        if self.file().exists():
            return [self.file()]
        try:
            count = len(list(self.path.glob(f"{self._stem}.*-of-*.safetensors")))
        except FileNotFoundError:  # It has just been removed.
            return []
        files = [self.file(part, count) for part in range(count)]
        return files if all(file.exists() for file in files) else []

    def best(self) -> Best:
        """The check that these weights belong to."""
        return Best(**read_header(self.files()[0])["about"])

    def details(self) -> Details:
        """What these best weights say of their model."""
        return read_header(self.files()[0]).get("details", {})

    def frozen_names(self) -> list[str]:
        """The folders of the frozen weights that it links to."""
        links = (read_header(file).get("frozen", {}) for file in self.files())
        return sorted({name for each in links for name, _ in each.values()})

    def checksums(self) -> list[str | None]:
        """Those inside its files. Files of an earlier release have none."""
        return list(map(inner_checksum, self.files()))

    def damaged_file(self) -> Path | None:
        """In a run's folder: the first of the files that it needs which fails its checksum."""
        for file in self.files():
            if not is_sound(file):
                return file
        linked = (frozen_file(self.path.parent, name) for name in self.frozen_names())
        return next((file for file in linked if not is_sound(file)), None)

    def announcement(self) -> FileReady:
        """The record that says that it is whole. This reads all of it, for the checksum."""
        best = self.best() if self.kind in ("best", "top") else None
        return file_record(self.kind, self.path, [file.name for file in self.files()], best)

    def remove(self) -> None:
        """Delete it."""
        shutil.rmtree(self.path, ignore_errors=True)

    @property
    def _stem(self) -> str:
        """The weights of all checks have one name, since their ranks change."""
        return "best" if self.kind == "top" else self.kind


def list_checkpoints(folder: Path) -> list[Checkpoint]:
    """Every checkpoint in a run's folder, newest first."""
    found = []
    for path in folder.glob("*-*"):
        if match := re.fullmatch(r"(best|top|last|state)-(\d+)", path.name):
            found.append(Checkpoint(cast(Kind, match[1]), int(match[2]), path))
    return sorted(found, key=lambda checkpoint: checkpoint.serial, reverse=True)


def newest(folder: Path, kind: Kind, before: Checkpoint | None = None) -> Checkpoint | None:
    """The newest whole checkpoint of a kind, or the newest that is older than `before`."""
    for checkpoint in list_checkpoints(folder):
        old_enough = before is None or checkpoint.serial < before.serial
        if checkpoint.kind == kind and old_enough and checkpoint.files():
            return checkpoint
    return None


def ranked(whole: Iterable[Checkpoint], before: Checkpoint | None = None) -> list[Checkpoint]:
    """The best checks that are kept as of `before`, given the whole checkpoints, newest first."""
    older = [each for each in whole if before is None or each.serial < before.serial]
    weights = [each for each in older if each.kind in ("best", "top")]
    best = next((each for each in weights if each.kind == "best"), None)
    if best is None:
        return []
    details = best.details() if len(weights) > 1 else {}
    top, sign = details.get("top", 1), -1 if details.get("mode") == "max" else 1
    if top == 1:
        return [best]
    # A check has two checkpoints once its shards have been joined, and the newer counts.
    checks = {each: each.best() for each in reversed(weights)}
    by_check = {check.index: each for each, check in checks.items()}
    del by_check[checks[best].index]
    rest = sorted(by_check.values(), key=lambda each: (sign * checks[each].value, each.serial))
    return [best, *rest][:top]


def whole_checkpoints(folder: Path) -> list[Checkpoint]:
    """The checkpoints in a run's folder that have all their files, newest first."""
    return [each for each in list_checkpoints(folder) if each.files()]


def frozen_file(folder: Path, name: str) -> Path:
    """The file that a link names."""
    if not _FROZEN_FOLDER.fullmatch(name):
        raise TrackstopError(f"A checkpoint links to {name!r:.80}, which trackstop did not write.")
    return folder / name / FROZEN_FILE


def find_frozen(folder: Path, name: str) -> Path:
    """The frozen file that a file in `folder` links to: among artifacts, or in a run's folder."""
    for place in (folder, folder.absolute().parent):
        if (file := frozen_file(place, name)).exists():
            return file
    raise TrackstopError(
        f"The model's frozen weights are in a folder of their own, {name}, which is not in "
        f"{folder} or beside it. Copy it along, or load the weights by their run's id."
    )


def frozen_announcement(folder: Path, name: str) -> FileReady:
    """The record that says that a frozen file is whole."""
    return file_record("frozen", frozen_file(folder, name).parent, [FROZEN_FILE])


def list_frozen(folder: Path) -> list[Path]:
    """The frozen files in a run's folder."""
    return sorted(folder.glob(f"frozen-*/{FROZEN_FILE}"))


def read_header(file: Path) -> Header:
    """The header of a file that trackstop wrote."""
    text = _metadata(file).get(METADATA_KEY)
    if text is None:
        raise TrackstopError(f"trackstop did not write {file}: load it with safetensors itself.")
    try:
        header: Header = json.loads(text)
    except ValueError:
        raise DamagedFileError(file, "its header cannot be read") from None
    require_format(header["format"], file)
    return header


def inner_checksum(file: Path) -> str | None:
    """The checksum that a safetensors file holds, if trackstop wrote one into it."""
    return _metadata(file).get(CHECKSUM_KEY)


def _metadata(file: Path) -> dict[str, str]:
    try:
        with safe_open(file, "numpy") as opened:
            return opened.metadata() or {}
    except SafetensorError as error:
        raise DamagedFileError(file, f"it is no whole safetensors file ({error})") from None
