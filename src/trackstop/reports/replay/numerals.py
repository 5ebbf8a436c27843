"""Numbers as programs and spreadsheets write them, with a decimal point or a decimal comma."""

import re
from collections.abc import Mapping

from trackstop.errors import TrackstopError

_TYPOGRAPHY = str.maketrans({"\u2212": "-", "\u2019": None, "'": None})


def read_numbers(cells: Mapping[int, str], decimal: str | None, usual: str | None) -> list[float]:
    """Read a column, given by line number, in the one notation that fits all of it.

    Args:
        cells: The texts.
        decimal: The decimal mark, if the user named it.
        usual: The mark to assume if both fit and disagree; None makes that an error.
    """
    readings = {mark: [number(cell, mark) for cell in cells.values()] for mark in decimal or ".,"}
    fitting = {
        mark: [value for value in values if value is not None]
        for mark, values in readings.items()
        if None not in values
    }
    if not fitting:
        mark = min(readings, key=lambda mark: readings[mark].count(None))
        line, cell = list(cells.items())[readings[mark].index(None)]
        raise TrackstopError(
            f"line {line}: {cell!r:.60} is not a number with {mark!r} as its decimal mark. "
            "Correct it, or leave the cell empty."
        )
    if len(fitting) > 1 and usual is None:
        for (line, cell), point, comma in zip(cells.items(), *fitting.values(), strict=True):
            if repr(point) != repr(comma):  # Unlike ==, this takes NaN for itself.
                raise TrackstopError(
                    f"line {line}: {cell!r} could be {point:g} or {comma:g}. "
                    "Pass --decimal . or --decimal , to name the decimal mark."
                )
    return fitting.get(usual or ".") or next(iter(fitting.values()))


def is_number(cell: str) -> bool:
    """Whether it is one with either decimal mark."""
    return any(number(cell, mark) is not None for mark in ".,")


def number(cell: str, mark: str) -> float | None:
    """The number in `cell` if `mark` is the decimal mark, else None.

    >>> number("1.234,5", ","), number("12.5 %", "."), number("0,512", ".")
    (1234.5, 0.125, None)
    """
    text = re.sub(r"(?<=\d)\s(?=\d{3}\b)", "", cell.translate(_TYPOGRAPHY))
    group = "," if mark == "." else "."
    if re.match(rf"[+-]?[1-9]\d{{0,2}}(\{group}\d{{3}})+(?![\d{group}])", text):
        whole, found, fraction = text.partition(mark)
        text = whole.replace(group, "") + found + fraction
    if group in text:
        return None
    try:
        value = float(text.replace(mark, ".").removesuffix("%"))
    except ValueError:
        return None
    return value / 100 if text.endswith("%") else value
