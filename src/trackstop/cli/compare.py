"""`trackstop compare`."""

from pathlib import Path

import click

from trackstop.cli import options
from trackstop.cli.retries import few_retries


@click.command()
@click.argument("experiment", required=False)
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
    from trackstop.reports.compare import compare

    runs = compare(experiment, plot=plot, tracking_uri=tracking_uri)
    if as_json:
        click.echo(rankings.as_json(runs, top))
    elif as_csv:
        click.echo(rankings.as_csv(runs, top), nl=False)
    else:
        rankings.show(runs, top)
    if plot:
        click.echo(f"The curves are in {plot}.", err=True)
