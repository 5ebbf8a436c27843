"""The rows of one call of `log_table`, in the form that MLflow's UI shows."""

import posixpath
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from trackstop.errors import require
from trackstop.run.artifacts import contents
from trackstop.store.tables import write_table

if TYPE_CHECKING:
    from PIL.Image import Image

# The UI puts a table's name into a search, which has no way to escape these.
_NOT_IN_NAMES = "\"',:[]{}"
_THUMBNAIL = (256, 256)


class Rows:
    """Rows for the table `path`, the first of which is its row `first_row`.

    Attributes:
        count: How many there are.
        images: What writes each image of the rows, by its path among the artifacts.
    """

    def __init__(self, data: object, path: str, first_row: int) -> None:
        import pandas as pd

        is_named_well = path.endswith((".json", ".parquet")) and not set(path) & set(_NOT_IN_NAMES)
        require(is_named_well, "file", path, f"a .json or .parquet name without {_NOT_IN_NAMES}")
        expected = "a DataFrame, a mapping of columns, or a list of mappings"
        require(isinstance(data, pd.DataFrame | Mapping | list), "data", type(data), expected)
        if isinstance(data, Mapping):
            columns = {name: _from_torch(values) for name, values in data.items()}
            is_one_row = not any(map(pd.api.types.is_list_like, columns.values()))
            data = [columns] if is_one_row else columns
        frame = pd.DataFrame(data, copy=True).rename(columns=str)  # type: ignore[call-overload]
        names = list(frame.columns)
        require(frame.columns.is_unique, "the columns", names, "a different name for each")
        self.count = len(frame)
        self.images: dict[str, Callable[[Path], None]] = {}
        for number, name in enumerate(names):
            if frame[name].dtype == object:
                stem = f"table_images/{posixpath.splitext(path)[0]}/{number}"
                rows = enumerate(frame[name], first_row)
                cells = [self._cell(value, f"{stem}-{row}") for row, value in rows]
                frame[name] = pd.Series(cells, frame.index, object).infer_objects()
        self._frame = frame

    def write(self, file: Path) -> None:
        """Write the rows as a table of their own."""
        write_table(self._frame, file)

    def _cell(self, value: object, stem: str) -> object:
        if not contents.is_picture(value):
            return _from_torch(value)
        picture = contents.as_picture(value)
        self.images[f"{stem}.png"] = partial(contents.write_image, picture)
        self.images[f"{stem}.webp"] = partial(_write_thumbnail, picture)
        return {"type": "image", "filepath": f"{stem}.png", "compressed_filepath": f"{stem}.webp"}


def _from_torch(value: object) -> object:
    """Tensors as lists. pandas takes no array of more than one dimension as a column, either."""
    if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.ndim != 1):
        return value.tolist()
    return value


def _write_thumbnail(picture: "Image", file: Path) -> None:
    small = picture.copy()
    small.thumbnail(_THUMBNAIL)
    contents.write_image(small, file)
