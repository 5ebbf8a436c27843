"""What a script adds to its run beside its checks: files, tables, params, tags and figures."""

import os
import posixpath
import shutil
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from trackstop.errors import TrackstopError, require
from trackstop.journal import records
from trackstop.journal.folder import RunFolder
from trackstop.journal.points import Values
from trackstop.run.artifacts import paths
from trackstop.run.artifacts.staging import Staging, Writers
from trackstop.run.artifacts.tables import Rows
from trackstop.run.params import differences, flatten
from trackstop.run.recorder import Recorder
from trackstop.run.training_options import TrainingOptions
from trackstop.store import names
from trackstop.store.changes import refused_changes
from trackstop.store.masking import mask_text

Recording = Callable[[], AbstractContextManager[Recorder | None]]
"""Lends the run's journal, in the block or after it; None where nothing is recorded."""


class Logbook:
    """Checks what is logged, and records it on rank 0.

    Attributes:
        table_rows: How many rows each table has been given.
        repeated_tables: The tables to which a resumed script adds only what they already have,
            until it is back at its loop.
    """

    def __init__(
        self,
        folder: RunFolder,
        recording: Recording,
        training: TrainingOptions,
        ignore: Collection[str],
    ) -> None:
        """A resume may change the params to `ignore`."""
        self._ignore = ignore
        self.table_rows: dict[str, int] = {}
        self.repeated_tables: frozenset[str] = frozenset()
        self._folder, self._recording, self._training = folder, recording, training
        self._staging, self._taken = Staging(folder), paths.TakenPaths()
        self._params_of_this_process = set(training.params)
        self._tables_of_this_process: set[str] = set()
        self._table_lock = threading.RLock()

    def add_file(self, file: str | os.PathLike[str], write: Callable[[Path], object]) -> None:
        """Log what `write` writes."""
        self._add({paths.artifact_file("file", file): write})

    def add_note(self, name: str, write: Callable[[Path], object]) -> None:
        """Log a file of trackstop's own."""
        self._add({f"{names.NOTES}/{name}": write})

    def add_copy(
        self,
        source: str | os.PathLike[str],
        artifact_path: str | os.PathLike[str] | None,
        *,
        under_own_name: bool = True,
    ) -> None:
        """Log a file or a folder. Without `under_own_name`, a folder's contents."""
        require(isinstance(source, str | os.PathLike), "path", source, "a file or folder's path")
        place, source = paths.inside_artifacts("artifact_path", artifact_path), Path(source)
        if under_own_name:
            place = posixpath.join(place, Path(os.path.abspath(source)).name)
        if source.is_dir():
            found = paths.files_under(source, skipped=self._folder.path.parent)
            files = {posixpath.join(place, name): file for name, file in found.items()}
        elif source.is_file():
            files = {place: source}
        else:
            raise FileNotFoundError(f"There is no file or folder to log at {source.absolute()}.")
        self._add(
            {
                paths.artifact_file("the artifact's path", path): partial(shutil.copyfile, file)
                for path, file in files.items()
            }
        )

    def add_rows(self, data: object, file: str | os.PathLike[str]) -> None:
        """Append to a table."""
        path = paths.artifact_file("file", file)
        with self._table_lock:  # Rows with the same numbers would replace each other.
            first_row = self.table_rows.get(path, 0)
            rows = Rows(data, path, first_row)
            if path in self.repeated_tables:
                return
            numbers = range(first_row, first_row + rows.count)
            if self._add(rows.images) and self._add({path: rows.write}, numbers):
                self._tables_of_this_process.add(path)
                self.table_rows[path] = numbers.stop

    def keep_rows(self, recorded: Mapping[str, int]) -> None:
        """Go on after all `recorded` rows, in the tables that this process has not added to."""
        with self._table_lock:
            for path in recorded.keys() - self._tables_of_this_process:
                self.table_rows[path] = recorded[path]

    def add_params(self, given: object) -> None:
        """Log params. Those that the run has must keep their values, except a resume's limits."""
        own = self._training.setting_params
        params = {
            f"params.{key}" if own.get(key, value) != value else key: value
            for key, value in flatten("params", given).items()
        }
        with self._recording() as recorder:
            if recorder is None:
                return
            known = recorder.history.params | recorder.history.late_params
            again = known.keys() & params.keys()
            changed = differences({k: known[k] for k in again}, {k: params[k] for k in again})
            refused = refused_changes(changed, self._ignore)
            for key, (old, new) in changed.items():
                if key in self._params_of_this_process or key in refused:
                    raise TrackstopError(
                        f"The param {key!r} is {old!r:.80}, and cannot become {new!r:.80}: MLflow "
                        "keeps one value for a param. Use run.set_tags or run.log for what changes."
                    )
            new_params = {key: value for key, value in params.items() if key not in known}
            if new_params or changed:
                recorder.append(records.Params(new_params, changed))
            self._params_of_this_process.update(params)

    def add_tags(self, given: object) -> None:
        """Set tags."""
        tags = flatten("tags", given)
        for key in tags:
            expected = f"another name: those that start with {names.PREFIX!r} are trackstop's"
            require(not key.startswith(names.PREFIX), "the tag", key, expected)
        with self._recording() as recorder:
            if recorder and tags:
                recorder.append(records.Tags(tags))

    def add_dataset(self, dataset: records.Dataset) -> None:
        """Record an input of the run. Its source and name may be a URI with a login."""
        name, source = mask_text(dataset.name), mask_text(dataset.source)
        masked = replace(dataset, name=name, source=source, tags=flatten("tags", dataset.tags))
        with self._recording() as recorder:
            if recorder:
                recorder.append(masked)

    def add_points(self, step: int, values: Values) -> None:
        """Record points, as `log` does."""
        with self._recording() as recorder:
            if recorder:
                recorder.points.add(step, values)

    def add_summary(self, figures: Mapping[str, float]) -> None:
        """Record final figures."""
        with self._recording() as recorder:
            if recorder:
                recorder.summary(figures)

    def _add(self, files: Writers, rows: range | None = None) -> bool:
        """Return False if the files had to be left out."""
        self._taken.require_free(files)
        if files:
            with self._recording() as recorder:
                if recorder and not self._staging.stage(recorder, files, rows):
                    return False
            self._taken.add(files)
        return True
