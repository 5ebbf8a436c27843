"""What a bundle stores in place of the live model and of data, where the user's steps name them.

`preprocess` and `postprocess` are written beside the training code, and often read ``X.columns``,
``dataset.classes`` or ``model.tags``.
"""

import sys
from collections.abc import Mapping, Sized
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from trackstop.packaging.formats.code.bytecode import DESCRIPTIONS
from trackstop.packaging.options import Register

_OF_A_DATA_SET = (
    *("classes", "class_to_idx", "class_names", "categories", "features", "column_names"),
    *("transform", "dataset"),
)


class StandIns:
    """Gives for each value the one to store, which is mostly that value itself.

    Args:
        register: Its example shows which tables hold the user's data.
        copies: The parts of the packaged model, by the ids of the live model's.
    """

    def __init__(self, register: Register, copies: Mapping[int, object]) -> None:
        self._example, self._hides_data = register.example, register.has_steps
        self._copies = copies
        self._made: dict[int, tuple[object, object]] = {}  # With the original, to keep its id.

    def of(self, value: object) -> object:
        """What to store for `value`."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        if id(value) not in self._made:
            if not self._hides_data or (description := self._describe(value)) is None:
                return value
            self._made[id(value)] = value, SimpleNamespace(**description)
        return self._made[id(value)][1]

    def without_rows(self, value: object) -> object:
        """What to store for `value` if code reads only its `DESCRIPTIONS`."""
        if self._hides_data and (isinstance(value, np.ndarray) or _is_table(value)):
            return SimpleNamespace(**_descriptions(value))
        return value

    def _describe(self, value: Any) -> dict[str, object] | None:
        """The attributes of a holder of data that are not its rows; None for anything else."""
        if _is_table(value):
            return _descriptions(value) if self._holds_examples(value) else None
        is_from_hub = str(type(value).__module__).startswith("datasets.") and hasattr(
            value, "features"
        )
        if not (isinstance(value, Dataset | DataLoader) or is_from_hub):
            return None
        rows = len(value) if isinstance(value, Dataset) and isinstance(value, Sized) else None
        known = {name: getattr(value, name) for name in _OF_A_DATA_SET if hasattr(value, name)}
        own = {} if is_from_hub else getattr(value, "__dict__", {})
        return {name: each for name, each in (own | known).items() if not _is_data(each, rows)}

    def _holds_examples(self, table: Any) -> bool:
        """Any other table, such as one of prices by product, is for looking things up."""
        import pandas as pd

        example, table = self._example, pd.DataFrame(table)
        if isinstance(example, pd.DataFrame):
            return set(example.columns) <= set(table.columns)
        first = next(iter(example), None) if isinstance(example, list | pd.Series) else example
        return isinstance(first, str) and bool(table.isin([first]).any(axis=None))


def _is_table(value: object) -> bool:
    pd = sys.modules.get("pandas")
    return pd is not None and isinstance(value, pd.DataFrame | pd.Series)


def _descriptions(table: object) -> dict[str, object]:
    return {name: getattr(table, name) for name in DESCRIPTIONS if hasattr(type(table), name)}


def _is_data(value: object, rows: int | None) -> bool:
    if isinstance(value, Dataset | DataLoader):
        return False  # It gets a stand-in of its own.
    if isinstance(value, MethodType) or (isinstance(value, Sized) and _length(value) == rows):
        return True
    parts = value.values() if isinstance(value, Mapping) else value
    is_container = isinstance(value, Mapping | list | tuple)
    return is_container and any(_length(part) == rows for part in parts)  # type: ignore[attr-defined]


def _length(value: Any) -> int:
    try:
        return -1 if isinstance(value, str) else len(value)
    except TypeError:
        return -1
