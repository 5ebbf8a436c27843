"""`trackstop promote` and `trackstop rollback`."""

import json
from typing import TYPE_CHECKING, Any

import click

from trackstop.cli import options
from trackstop.cli.retries import few_retries

if TYPE_CHECKING:
    from trackstop.registry.promote import Promotion

UNCHANGED = 3  # click exits with 1 after an error, and with 2 after a wrong command line.
_EPILOG = f"Exit code: 0 if the alias moved, {UNCHANGED} if it did not, 1 or 2 after an error."

_alias = click.option("--alias", default="champion", show_default=True, help="The alias to move.")
_dry_run = click.option("--dry-run", is_flag=True, help="Only say what would happen.")


@click.command(epilog=_EPILOG)
@click.argument("name")
@_alias
@click.option("--version", type=int, help="Consider only this version.")
@click.option("--min-gain", default=0.0, help="Beat the holder by more than this.")
@click.option("--force", is_flag=True, help="With --version: do not compare it with the holder.")
@_dry_run
@options.as_json
@options.tracking_uri
@few_retries()
def promote(as_json: bool, **arguments: Any) -> None:
    """Give an alias to the best version of the model NAME, if it beats the holder."""
    from trackstop.registry.promote import promote

    _report(promote(**arguments), as_json)


@click.command(epilog=_EPILOG)
@click.argument("name")
@_alias
@_dry_run
@options.as_json
@options.tracking_uri
@few_retries()
def rollback(as_json: bool, **arguments: Any) -> None:
    """Give an alias of the model NAME back to its previous holder."""
    from trackstop.registry.promote import rollback

    _report(rollback(**arguments), as_json)


def _report(outcome: "Promotion", as_json: bool) -> None:
    from trackstop.cli.rankings import printable

    click.echo(json.dumps(vars(outcome), indent=2) if as_json else printable(outcome.reason))
    if not outcome.promoted:
        raise SystemExit(UNCHANGED)
