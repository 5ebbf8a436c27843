"""`trackstop clean`."""

import json

import click

from trackstop.cli import options
from trackstop.cli.retries import few_retries
from trackstop.cli.text import printable


@click.command()
@click.argument("name")
@click.option(
    "--keep",
    type=click.IntRange(min=0),
    required=True,
    metavar="N",
    help="Keep the N newest versions, and every holder and rollback target.",
)
@click.option("--yes", is_flag=True, help="Delete them. Without this, they are only listed.")
@options.as_json
@options.tracking_uri
@few_retries()
def clean(name: str, keep: int, yes: bool, as_json: bool, tracking_uri: str | None) -> None:
    """Delete old versions of the model NAME, so that `mlflow gc` can free their space."""
    from trackstop.registry.clean import clean

    old = clean(name, keep=keep, delete=yes, tracking_uri=tracking_uri)
    if as_json:
        rows = [{**vars(each), "deleted": yes and not each.kept_because} for each in old]
        click.echo(json.dumps(rows, indent=2))
        return
    count = 0
    for each in old:
        if each.kept_because:
            click.echo(f"Keeping version {each.version}: {printable(each.kept_because)}.")
        else:
            count += 1
            model = f" and its logged model {printable(each.model_id)}" if each.model_id else ""
            click.echo(f"{'Deleted' if yes else 'Would delete'} version {each.version}{model}.")
    if not count:
        click.echo("There is nothing to delete.")
    elif yes:
        click.echo(f"{count} deleted. Run `mlflow gc` on the store to free the space.")
    else:
        click.echo(f"Nothing was changed. Pass --yes to delete these {count}.")
