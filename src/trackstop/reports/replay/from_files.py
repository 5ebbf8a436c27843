"""Curves from files of any kind that `replay` reads."""

import csv
from collections.abc import Sequence
from pathlib import Path

from trackstop.controllers.comparison import Mode, resolve_mode
from trackstop.errors import TrackstopError
from trackstop.reports.replay.from_csv import CsvReader
from trackstop.reports.replay.from_trainer_state import read_trainer_state
from trackstop.reports.replay.recording import Curve, Recording


def read_files(
    files: Sequence[Path],
    *,
    monitor: str | None = None,
    mode: Mode | None = None,
    decimal: str | None = None,
    run_columns: str | None = None,
    encoding: str = "utf-8-sig",
) -> Recording:
    """Read the runs in tables, and in the JSON files of a Transformers Trainer.

    Args:
        files: The files.
        monitor: The metric. Default: "val_loss", or "eval_loss" if all files are JSON.
        mode: Its direction.
        decimal: The decimal mark, for a column that can be read with either.
        run_columns: A pattern for the titles of columns that each hold one run.
        encoding: The files' encoding.
    """
    monitor = monitor or ("eval_loss" if all(map(_is_json, files)) else "val_loss")
    curves: list[Curve] = []
    notes: list[str] = []
    for file in files:
        try:
            text = file.read_text(encoding)
            if _is_json(file):
                curve, remarks = read_trainer_state(str(file), text, monitor)
                curves.append(curve)
            else:
                reader = CsvReader(str(file), monitor, decimal, run_columns)
                curves += reader.read(text)
                remarks = reader.notes
        except (UnicodeError, LookupError) as error:
            fix = "Save it in UTF-8, or name its encoding with --encoding."
            raise TrackstopError(f"{file} cannot be read as text ({error}). {fix}") from None
        except (TrackstopError, csv.Error) as error:
            raise TrackstopError(f"{file}: {error}") from None
        notes += [f"{file}: {remark}" for remark in dict.fromkeys(remarks)]
    return Recording(monitor, resolve_mode(monitor, mode), curves, notes)


def _is_json(file: Path) -> bool:
    return file.suffix.lower() in (".json", ".jsonl")
