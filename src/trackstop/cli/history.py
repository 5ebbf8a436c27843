"""`trackstop history`."""

import json
from typing import Any

import click

from trackstop.cli import options
from trackstop.cli.retries import few_retries
from trackstop.cli.text import cell, plain_console, plain_table


@click.command()
@click.argument("name")
@options.alias
@options.as_json
@options.tracking_uri
@few_retries()
def history(name: str, alias: str, as_json: bool, tracking_uri: str | None) -> None:
    """List the moves of an alias of the model NAME, oldest first."""
    from trackstop.cli.rankings import rows_of
    from trackstop.registry.history import history

    moves = rows_of(history(name, alias, tracking_uri=tracking_uri))
    if as_json:
        click.echo(json.dumps(moves, indent=2, default=lambda when: when.isoformat()))
    elif moves:
        _show(moves)
    else:
        click.echo(f"@{alias} has never had a holder.")


def _show(moves: list[dict[str, Any]]) -> None:
    from rich.table import Column

    table = plain_table(
        Column("when (UTC)"),
        Column("who", overflow="fold"),
        Column("what", no_wrap=True),
        Column("version", justify="right", no_wrap=True),
        Column("score", justify="right", no_wrap=True),
        Column("why", overflow="fold"),
    )
    for move in moves:
        when = move["when"] and f"{move['when']:%Y-%m-%d %H:%M}"
        versions = f"{cell(move['previous'])} > {cell(move['version'])}"
        why = " | ".join(filter(None, [move["reason"], move["why"]])) or None
        table.add_row(*map(cell, (when, move["who"], move["what"], versions, move["score"], why)))
    plain_console().print(table)
