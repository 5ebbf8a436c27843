"""Who holds a run: the claim in its tags, by which one machine at a time writes to it.

Each new holder writes a tag with a higher number, and only the highest counts. So whatever an
earlier holder still writes to its own tag changes nothing.
"""

import re
from collections.abc import Mapping
from typing import Literal

import msgspec
from msgspec import Struct, field

from trackstop.store import names

BEAT_SECONDS = 4.0
"""How often a holder renews its claim."""

LEASE_SECONDS = 30.0
"""A holder that has been silent for so long counts as dead."""

Phase = Literal["training", "ending", "over"]

_KEY = re.compile(rf"{re.escape(names.HOLDER)}(\d+)")


class Claim(Struct, frozen=True, omit_defaults=True):
    """What a run's holder says of itself.

    Attributes:
        attempt: The start or resume that it delivers.
        records: How many records its journal has. A folder with fewer is a stale copy.
        phase: "ending" once the block has been left, and "over" once that has been delivered.
        time: When it was written, in milliseconds.
        saved: The place among the run's artifacts of the newest whole `SavedCopy`.
        last_artifact: That of its receipt, which may be later than the copy's.
        machine: A digest that tells where `processes` and `folder` mean something.
        processes: The id and the starting time of its trainer and its shipper.
        folder: A digest of its folder's path.
    """

    attempt: str
    records: int
    phase: Phase
    time: int
    saved: str | None = None
    last_artifact: int = 0
    machine: str | None = None
    processes: list[tuple[int, int]] = field(default_factory=list)
    folder: str | None = None

    def as_tag(self, number: int) -> tuple[str, str]:
        """The key and the value of the holder with this number."""
        return f"{names.HOLDER}{number}", msgspec.json.encode(self).decode()


def holder_numbers(tags: Mapping[str, str]) -> list[int]:
    """The numbers of the claims among a run's tags, lowest first."""
    return sorted(int(match[1]) for key in tags if (match := _KEY.fullmatch(key)))


def current_claim(tags: Mapping[str, str]) -> Claim | None:
    """The claim that counts; None for a run that has none that can be read."""
    if not (numbers := holder_numbers(tags)):
        return None
    try:
        return msgspec.json.decode(tags[f"{names.HOLDER}{numbers[-1]}"], type=Claim)
    except msgspec.DecodeError:
        return None
