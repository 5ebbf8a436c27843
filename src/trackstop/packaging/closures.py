"""Reading and replacing the variables that a function closes over."""

from collections.abc import Mapping
from types import CellType, FunctionType


def closure_values(function: FunctionType) -> dict[str, object]:
    """The variables that `function` closes over, leaving out those that have no value yet."""
    empty = CellType()
    return {name: cell.cell_contents for name, cell in _cells(function).items() if cell != empty}


def closure_with(
    function: FunctionType, values: Mapping[str, object]
) -> tuple[CellType, ...] | None:
    """The cells of `function`, with new ones for the variables in `values`."""
    cells = _cells(function) | {name: CellType(value) for name, value in values.items()}
    return tuple(cells.values()) or None


def _cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
