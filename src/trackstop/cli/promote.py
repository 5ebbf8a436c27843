"""`trackstop promote` and `trackstop rollback`."""

import importlib
import json
import os
import runpy
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import reduce
from typing import TYPE_CHECKING, Any

import click

from trackstop.cli import options
from trackstop.cli.retries import few_retries
from trackstop.cli.text import printable
from trackstop.errors import TrackstopError

if TYPE_CHECKING:
    from trackstop.registry.promote import Promotion

# click exits with 1 after an error, and with 2 after a wrong command line.
UNCHANGED, NOT_COMPARABLE = 3, 4
_EPILOG = f"Exit code: 0 if the alias moved, {UNCHANGED} if it did not, 1 or 2 after an error"

_dry_run = click.option("--dry-run", is_flag=True, help="Only say what would happen.")
_reason = click.option("--reason", metavar="TEXT", help="Your own words for the history.")


def _bound(flag: str, direction: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def parse(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> object:
        pairs = [text.rpartition("=") for text in given]
        try:
            return {metric: float(limit) for metric, _, limit in pairs}
        except ValueError:
            raise click.BadParameter("Give a metric and a number, as in recall=0.01.") from None

    text = f"How far a metric may lie {direction} the holder's. May be repeated."
    return click.option(flag, multiple=True, metavar="METRIC=LIMIT", callback=parse, help=text)


@click.command(epilog=f"{_EPILOG}, {NOT_COMPARABLE} if the scores cannot be compared.")
@click.argument("name")
@options.alias
@click.option("--version", type=int, help="Consider only this version.")
@click.option("--min-gain", default=0.0, help="Beat the holder by more than this.")
@click.option(
    "--evaluate",
    metavar="MODULE:FUNCTION",
    help="Score the holder and its challengers with this function of a pyfunc model.",
)
@click.option("--confidence", default=0.95, show_default=True, help="That of the paired test.")
@click.option("--monitor", metavar="NAME", help="The evaluated metric. Default: the versions'.")
@click.option("--mode", type=click.Choice(["min", "max"]), help="Its direction, if unknown.")
@_bound("--may-fall", "below")
@_bound("--may-rise", "above")
@_reason
@click.option("--force", is_flag=True, help="With --version: do not compare it or hold it back.")
@_dry_run
@options.as_json
@options.tracking_uri
@few_retries()
def promote(as_json: bool, evaluate: str | None, **arguments: Any) -> None:
    """Give an alias to the best version of the model NAME, if it beats the holder."""
    from trackstop.registry.promote import promote

    with redirect_stdout(sys.stderr):  # What the user's function prints is not the result.
        function = None if evaluate is None else _import_function(evaluate)
        outcome = promote(evaluate=function, **arguments)
    _report(outcome, as_json)


@click.command(epilog=f"{_EPILOG}.")
@click.argument("name")
@options.alias
@click.option("--to", type=int, metavar="VERSION", help="The earlier holder. Safe to repeat.")
@_reason
@_dry_run
@options.as_json
@options.tracking_uri
@few_retries()
def rollback(as_json: bool, **arguments: Any) -> None:
    """Give an alias of the model NAME back to its previous holder."""
    from trackstop.registry.promote import rollback

    _report(rollback(**arguments), as_json)


def _import_function(target: str) -> Any:
    """The function that ``module:function`` or ``file.py:function`` names."""
    place, _, attribute = target.rpartition(":")
    if not place or not attribute:
        raise click.BadParameter("Give it as module:function.", param_hint="--evaluate")
    is_file = place.endswith(".py")
    # As `python file.py` and `python -m module` would, so that it finds its neighbours.
    sys.path.insert(0, os.path.dirname(os.path.abspath(place)) if is_file else os.getcwd())
    first, *rest = attribute.split(".")
    try:
        found = runpy.run_path(place) if is_file else vars(importlib.import_module(place))
    except ModuleNotFoundError as error:
        raise TrackstopError(
            f"--evaluate cannot import {place!r} ({error}). Run the command in its folder, and "
            "install what it needs."
        ) from None
    try:
        return reduce(getattr, rest, found[first])
    except (KeyError, AttributeError):
        raise TrackstopError(f"--evaluate finds no {attribute!r} in {place!r}.") from None


def _report(outcome: "Promotion", as_json: bool) -> None:
    click.echo(json.dumps(vars(outcome), indent=2) if as_json else printable(outcome.reason))
    if not outcome.promoted:
        raise SystemExit(NOT_COMPARABLE if outcome.verdict == "not comparable" else UNCHANGED)
