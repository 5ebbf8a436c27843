"""The checksum inside a checkpoint's file, which goes wherever the file goes. It needs no torch."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import xxhash

from trackstop.errors import TrackstopError

METADATA_KEY = "trackstop"
CHECKSUM_KEY = "trackstop.checksum"

_CHUNK_BYTES = 1 << 18
_LONGEST_HEADER = 100_000_000  # That of safetensors.


class DamagedFileError(TrackstopError):
    """A checkpoint's file is not as it was written."""

    def __init__(self, file: object, why: str = "it fails its checksum") -> None:
        super().__init__(
            f"{file} is damaged: {why}. Restore it from a copy, or load another checkpoint."
        )
        self.file, self.why = file, why

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.file, self.why)  # Rank 0 sends its errors to the others.


def file_checksum(header: str, digests: Mapping[str, bytes]) -> str:
    """The checksum of a file with trackstop's `header`, given the digest of each tensor's bytes."""
    whole = xxhash.xxh3_128(header.encode())
    for name in sorted(digests):
        whole.update(name.encode() + b"\0" + digests[name])
    return f"xxh3-128:{whole.hexdigest()}"


def is_sound(file: Path) -> bool:
    """Whether a file is all there and passes its checksum. One that has none can only be short."""
    try:
        with file.open("rb") as opened:
            length = int.from_bytes(opened.read(8), "little")
            entries = json.loads(opened.read(min(length, _LONGEST_HEADER)))
            metadata = entries.pop("__metadata__")
            digests = {}
            for name in sorted(entries, key=lambda name: entries[name]["data_offsets"]):
                start, end = entries[name]["data_offsets"]
                digests[name] = _digest_of_next(opened, end - start)
            found = file_checksum(metadata[METADATA_KEY], digests)
            return bool(metadata.get(CHECKSUM_KEY, found) == found)
    except (FileNotFoundError, EOFError, ValueError, KeyError, TypeError, AttributeError):
        return False


def _digest_of_next(file: BinaryIO, size: int) -> bytes:
    digest = xxhash.xxh3_128()
    while size > 0:
        if not (chunk := file.read(min(size, _CHUNK_BYTES))):
            raise EOFError
        digest.update(chunk)
        size -= len(chunk)
    return digest.digest()
