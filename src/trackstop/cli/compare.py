"""`trackstop compare`."""

from pathlib import Path

import click

from trackstop.cli import options
from trackstop.cli.retries import few_retries
from trackstop.cli.text import printable


@click.command()
@click.argument("experiment", required=False)
@click.option(
    "--over",
    multiple=True,
    metavar="PARAM",
    help="One row for each configuration, averaged over this param. May be repeated.",
)
@click.option(
    "--metrics",
    "--metric",
    multiple=True,
    metavar="NAME,...",
    help="Further metrics to show, as at the best check. May be repeated.",
)
@click.option(
    "--top",
    type=click.IntRange(min=1),
    metavar="N",
    help="Runs per group. Default: 20 in the table, all in JSON and CSV.",
)
@options.as_json
@click.option("--csv", "as_csv", is_flag=True, help="Print the result as CSV.")
@options.plot("Overlay the curves of the ten best runs.", "compare.png")
@options.tracking_uri
@few_retries()
def compare(
    experiment: str | None,
    over: tuple[str, ...],
    metrics: tuple[str, ...],
    top: int | None,
    as_json: bool,
    as_csv: bool,
    plot: Path | None,
    tracking_uri: str | None,
) -> None:
    """Rank the runs of EXPERIMENT (default: the latest) by their best value."""
    if as_json and as_csv:
        raise click.UsageError("Choose one of --json and --csv.")
    from trackstop.cli import rankings
    from trackstop.reports.compare import make_comparison

    comparison = make_comparison(experiment, _split(over), _split(metrics), plot, tracking_uri)
    if as_json:
        click.echo(rankings.as_json(comparison.table, top))
    elif as_csv:
        click.echo(rankings.as_csv(comparison.table, top), nl=False)
    else:
        rankings.show(comparison, top)
    if as_json or as_csv:
        for note in comparison.notes:
            click.echo(printable(note), err=True)
    if plot:
        click.echo(f"The curves are in {plot}.", err=True)


def _split(given: tuple[str, ...]) -> list[str]:
    return [name.strip() for text in given for name in text.split(",")]
