"""Appending rows to a table among a run's artifacts, so that doing it twice changes nothing."""

import json
import posixpath
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trackstop.journal.checksum import is_intact
from trackstop.journal.records import FileReady
from trackstop.shipper.worker.remote_run import RemoteRun
from trackstop.store import names
from trackstop.store.tables import read_table, write_table

if TYPE_CHECKING:
    from pandas import DataFrame

_TABLES_TAG = "mlflow.loggedArtifacts"


class TableAppend:
    """Makes the whole table: the stored rows before the first new one, and then the new ones.

    Args:
        run: The run.
        pieces: The announced rows of one table, in order.
        on_lost: Is told of a piece whose local copy is damaged or gone.

    Attributes:
        folder: Where `prepare` puts the table, under its path among the artifacts.
    """

    def __init__(
        self, run: RemoteRun, pieces: Sequence[FileReady], on_lost: Callable[[FileReady], None]
    ) -> None:
        self._run, self._pieces, self._on_lost = run, pieces, on_lost
        self._path = pieces[0].names[0]
        self.folder = run.context.folder.table

    def prepare(self) -> None:
        """Write the table, and list it in the tag by which the UI finds tables."""
        import pandas as pd

        shutil.rmtree(self.folder, ignore_errors=True)
        tags = self._run.client.get_run(self._run.run_id).data.tags
        stored = self._stored_table()
        others = self._rows_of_others(stored, tags)
        with self._run.context.heartbeat.computing():
            frames = [] if stored is None else [stored]
            for piece in self._pieces:
                source = self._run.context.folder.path / piece.path
                if not is_intact(source, piece):
                    self._on_lost(piece)
                    continue
                assert piece.artifact and piece.artifact.first_row is not None
                frames = _first_rows(frames, others + piece.artifact.first_row)
                frames.append(read_table(source / self._path))
            if not frames:
                return
            (self.folder / self._path).parent.mkdir(parents=True)
            write_table(pd.concat(frames, ignore_index=True), self.folder / self._path)
        listed, entry = (
            json.loads(tags.get(_TABLES_TAG, "[]")),
            {"path": self._path, "type": "table"},
        )
        text = json.dumps([*listed, entry])
        if entry not in listed and len(text) <= names.LONGEST_VALUE["tags"]:
            self._run.client.set_tag(self._run.run_id, _TABLES_TAG, text, synchronous=True)

    def _stored_table(self) -> "DataFrame | None":
        client, run_id = self._run.client, self._run.run_id
        beside = client.list_artifacts(run_id, posixpath.dirname(self._path) or None)
        stored = next((file for file in beside if file.path == self._path), None)
        if stored is None:
            return None
        with tempfile.TemporaryDirectory() as folder:
            with self._run.context.heartbeat.transferring(stored.file_size or 0):
                file = client.download_artifacts(run_id, self._path, folder)
            try:
                return read_table(Path(file))
            except (ValueError, KeyError, TypeError):  # It is no table, and is replaced.
                return None

    def _rows_of_others(self, stored: "DataFrame | None", tags: dict[str, str]) -> int:
        """How many rows the table had in the user's own run, before this training added any."""
        if self._run.start.host_run != self._run.run_id:
            return 0
        key = names.mlflow_key(names.EARLIER_ROWS + self._path)
        if key not in tags:
            tags[key] = str(0 if stored is None else len(stored))
            self._run.client.set_tag(self._run.run_id, key, tags[key], synchronous=True)
        return int(tags[key])


def _first_rows(frames: list["DataFrame"], count: int) -> list["DataFrame"]:
    kept = []
    for frame in frames:
        if count > 0:
            kept.append(frame if len(frame) <= count else frame.iloc[:count])
        count -= len(frame)
    return kept
