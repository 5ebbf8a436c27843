"""The two file formats of the tables that MLflow's UI shows."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pandas import DataFrame


def write_table(frame: "DataFrame", file: Path) -> None:
    """Write a table as Parquet if the file's name says so, else as JSON."""
    if file.suffix != ".parquet":
        options = {"date_format": "iso", "double_precision": 15, "default_handler": str}
        frame.to_json(file, orient="split", index=False, **options)  # type: ignore[call-overload]
        return
    try:
        frame.to_parquet(file, index=False)
    except (TypeError, ValueError):  # Parquet has one type for a column, and text can hold any.
        mixed = frame.select_dtypes("object").columns
        frame.astype(dict.fromkeys(mixed, "string")).to_parquet(file, index=False)


def read_table(file: Path) -> "DataFrame":
    """Read a table, with the values of a JSON file exactly as they stand there."""
    import pandas as pd

    if file.suffix == ".parquet":
        return pd.read_parquet(file)
    stored = json.loads(file.read_bytes())
    return pd.DataFrame(stored["data"], columns=stored["columns"], dtype=object)
