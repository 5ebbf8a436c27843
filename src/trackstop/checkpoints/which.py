"""Choosing among the weights that a run keeps, in its folder and among its artifacts."""

import re
from numbers import Integral
from pathlib import Path
from typing import Literal

from trackstop.checkpoints.files import Checkpoint, Kind, newest, ranked, whole_checkpoints
from trackstop.errors import require
from trackstop.store import names

Which = Literal["best", "last"] | int
"""The best weights, the last, or those of the check with this rank, from 1."""


def checked(which: Which) -> Which:
    """A user's choice, with "best" for the first rank."""
    is_rank = isinstance(which, Integral) and not isinstance(which, bool) and which >= 1
    require(is_rank or which in ("best", "last"), "which", which, "'best', 'last' or a rank from 1")
    if isinstance(which, str):
        return which
    return "best" if which == 1 else int(which)


def kind_of(which: Which) -> Kind:
    """The kind of checkpoint that holds them."""
    return which if isinstance(which, str) else "top"


def place_of(which: Which) -> str:
    """Their folder among the artifacts of a run that has ended."""
    if which in ("best", 1):
        return names.CHECKPOINTS
    return f"{names.CHECKPOINTS}/{which if which == 'last' else f'rank-{which}'}"


def is_further_place(place: str) -> bool:
    """Whether this is the `place_of` other weights than the best."""
    return bool(re.fullmatch(rf"{names.CHECKPOINTS}/(last|rank-\d+)", place))


def chosen(folder: Path, which: Which) -> Checkpoint | None:
    """Their checkpoint in a run's folder."""
    if isinstance(which, str):
        return newest(folder, which)
    checkpoints = ranked(whole_checkpoints(folder))
    return checkpoints[which - 1] if which <= len(checkpoints) else None


def absence(which: Which) -> str:
    """The end of a sentence that says that they are not there, and how to have them kept."""
    if which == "best":
        return "no best weights."
    if which == "last":
        return "no last weights: they are kept with keep=ts.Keep(last=True)."
    return f"no weights of rank {which}: they are kept with keep=ts.Keep(top={which})."
