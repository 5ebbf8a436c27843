"""The copy of a run's folder that MLflow holds while the run trains.

Its files are uploaded to places that the copy before it does not use, and it counts only once the
holder's claim names it. So an upload that is cut off never replaces a whole one.
"""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from trackstop.checkpoints.files import Kind
from trackstop.checkpoints.integrity import DamagedFileError
from trackstop.journal.records import require_format

if TYPE_CHECKING:
    from mlflow import MlflowClient

CONTENTS = "contents.json"
JOURNAL = "journal.jsonl.gz"


class SavedCheckpoint(Struct, frozen=True):
    """A checkpoint at its `place` among the artifacts, with the checksums inside its files."""

    kind: Kind
    serial: int
    place: str
    checksums: list[str | None]


class SavedCopy(Struct, frozen=True):
    """The contents of a copy. The journal lies beside them.

    Attributes:
        checkpoints: The resume state, and the weights that belong with it or are newer.
        ranked: The places of the best weights, from the first rank down.
        offset: The receipt's, as are `seal` and `last_artifact`.
    """

    format: int
    checkpoints: list[SavedCheckpoint]
    ranked: list[str]
    offset: int
    seal: int | None
    last_artifact: int

    @property
    def state(self) -> SavedCheckpoint | None:
        """Its resume state."""
        return next((each for each in self.checkpoints if each.kind == "state"), None)


def read_saved_copy(client: "MlflowClient", run_id: str, place: str | None) -> SavedCopy | None:
    """The copy at `place`; None if there is none, or it has been deleted."""
    path = f"{place}/{CONTENTS}"
    if place is None or all(each.path != path for each in client.list_artifacts(run_id, place)):
        return None
    with tempfile.TemporaryDirectory() as folder:
        text = Path(client.download_artifacts(run_id, path, folder)).read_bytes()
    try:
        copy = msgspec.json.decode(text, type=SavedCopy)
    except msgspec.DecodeError as error:
        raise DamagedFileError(f"runs:/{run_id}/{path}", str(error)) from None
    require_format(copy.format, Path(path))
    return copy
