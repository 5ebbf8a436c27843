"""The package's exception, and the checks that turn a wrong option into a clear error."""

import math
from collections.abc import Collection
from numbers import Integral, Real


class TrackstopError(RuntimeError):
    """Something that trackstop was asked to do cannot be done; the message names the fix."""


def require(ok: bool, name: str, value: object, expected: str) -> None:
    """Raise a ValueError that names the option, the value received and what to pass."""
    if not ok:
        raise ValueError(f"{name}={value!r:.120} is not valid: pass {expected}.")


def require_int(name: str, value: object, least: int) -> None:
    """Require a whole number of at least `least`."""
    ok = isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least
    require(ok, name, value, f"a whole number of at least {least}")


def require_number(
    name: str, value: object, low: float = -math.inf, high: float = math.inf, *, ends: str = "[]"
) -> None:
    """Require a finite number from `low` to `high`; a round bracket in `ends` excludes that end."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    excluded = (ends[0] == "(" and number == low) or (ends[1] == ")" and number == high)
    bounds = []
    if low > -math.inf:
        bounds.append(f"{'above' if ends[0] == '(' else 'of at least'} {low:g}")
    if high < math.inf:
        bounds.append(f"{'below' if ends[1] == ')' else 'at most'} {high:g}")
    ok = math.isfinite(number) and low <= number <= high and not excluded
    require(ok, name, value, f"a finite number {' and '.join(bounds)}".strip())


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Require one of `choices`."""
    require(value in list(choices), name, value, " or ".join(map(repr, choices)))


def require_text(name: str, value: object) -> None:
    """Require a string that is not blank."""
    require(isinstance(value, str) and bool(value.strip()), name, value, "a non-empty string")
