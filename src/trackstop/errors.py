"""The package's exception, and the checks that turn a wrong option into a clear error."""

import math
from collections.abc import Collection
from numbers import Integral, Real


class TrackstopError(RuntimeError):
    """Something that trackstop was asked to do cannot be done. The message names the fix.

    A wrong option raises `ValueError` instead.

    Example:
        >>> import trackstop as ts
        >>> try:
        ...     ts.promote("digits", tracking_uri="sqlite:///no-such-folder/mlflow.db")
        ... except ts.TrackstopError as error:
        ...     print(error)  # doctest: +ELLIPSIS
        There is no MLflow store at ...
    """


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
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    number = float(value) if is_number else math.nan  # type: ignore[arg-type]
    ok = math.isfinite(number)
    bounds = []
    if ends[0] == "(":
        ok = ok and number > low
        bounds.append(f"above {low:g}")
    elif low > -math.inf:
        ok = ok and number >= low
        bounds.append(f"of at least {low:g}")
    if ends[1] == ")":
        ok = ok and number < high
        bounds.append(f"below {high:g}")
    elif high < math.inf:
        ok = ok and number <= high
        bounds.append(f"at most {high:g}")
    require(ok, name, value, f"a finite number {' and '.join(bounds)}".strip())


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Require one of `choices`."""
    require(value in list(choices), name, value, " or ".join(map(repr, choices)))


def require_text(name: str, value: object) -> None:
    """Require a string that is not blank."""
    require(isinstance(value, str) and bool(value.strip()), name, value, "a non-empty string")
