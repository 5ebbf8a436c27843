"""How far a journal has been delivered, and what MLflow made of it."""

import json
import zlib
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct, field

from trackstop.errors import TrackstopError
from trackstop.journal.encoding import to_line
from trackstop.journal.history import History, Position
from trackstop.journal.records import FORMAT, Address, require_format
from trackstop.system.files import replacing

_SEALED_BYTES = 1024
_ADDRESS_FIELDS = Address.__struct_fields__


class Outcome(Struct, frozen=True):
    """What became of an ending in MLflow. The fields are those of `Result`."""

    version: int | None = None
    checkpoint: str | None = None
    note: str | None = None
    last_checkpoint: str | None = None


class Receipt(Struct):
    """The shipper's notes on one run. It alone remains once a finished run is delivered.

    Attributes:
        address: The run in MLflow, which the rest refers to.
        offset: Every record before this byte of the journal has been sent.
        seal: The checksum of the journal just before `offset`.
        attempts: How often each thing that cannot safely be created twice has been asked for.
        uploaded: The checksum of the announced file that MLflow holds, by artifact URI.
        last_artifact: MLflow has the artifacts up to this number, except `lost_artifacts`, whose
            copies were damaged or gone.
        outcome: That of the latest ending that was delivered.
        ended: The token of that ending, unless the run has been resumed since.
        history: The journal's summary up to `offset`, if the run ended there and that ending has
            been delivered, files and all.
        position: The furthest that this folder has claimed for itself in MLflow.
        stored_steps: If the run was taken over from a later journal, the highest step that each
            metric had by then.
        ignores_case: Whether the store has turned out to take keys for one that differ in case.
    """

    format: int = FORMAT
    address: Address = field(default_factory=Address)
    offset: int = 0
    seal: int | None = None
    attempts: dict[str, int] = field(default_factory=dict)
    uploaded: dict[str, str] = field(default_factory=dict)
    last_artifact: int = 0
    lost_artifacts: list[int] = field(default_factory=list)
    outcome: Outcome = field(default_factory=Outcome)
    ended: str | None = None
    history: History | None = None
    position: Position | None = None
    stored_steps: dict[str, int] = field(default_factory=dict)
    ignores_case: bool = False

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a receipt; an empty one if nothing has been delivered."""
        if not path.exists():
            return cls()
        try:
            fields = json.loads(path.read_bytes())
            require_format(fields["format"], path)
            if fields["format"] == 1:
                fields["address"] = {name: fields[name] for name in _ADDRESS_FIELDS}
            return msgspec.convert({**fields, "format": FORMAT}, cls)
        except (ValueError, KeyError, TypeError, msgspec.ValidationError):
            raise TrackstopError(
                f"{path} is damaged. Delete it: the run is then found again and sent in full."
            ) from None

    def save(self, path: Path) -> None:
        """Replace the file atomically."""
        with replacing(path) as draft:
            draft.write_bytes(to_line(self))

    def has_artifact(self, number: int) -> bool:
        """Whether MLflow has the artifact of this number."""
        return number <= self.last_artifact and number not in self.lost_artifacts

    def advance_to(self, journal: Path, offset: int) -> None:
        """Note that the records before `offset` have been sent, but no ending there."""
        self.offset, self.seal, self.history = offset, _seal(journal, offset), None

    def delivered(self, journal: Path) -> int:
        """The bytes of `journal` that need not be sent again.

        None of them, if it is not the file that `offset` was counted in: a power cut can shorten
        a journal, a later copy can replace it, and a finished run that goes on starts a new one.
        """
        if self.offset <= journal.stat().st_size and self.seal == _seal(journal, self.offset):
            return self.offset
        return 0


def _seal(journal: Path, offset: int) -> int:
    with journal.open("rb") as file:
        file.seek(max(0, offset - _SEALED_BYTES))
        return zlib.crc32(file.read(min(offset, _SEALED_BYTES)))
