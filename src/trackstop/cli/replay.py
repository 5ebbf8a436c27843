"""`trackstop replay`."""

import os
from pathlib import Path
from typing import Literal

import click

from trackstop.cli import options
from trackstop.cli.retries import few_retries


@click.command()
@click.argument("sources", nargs=-1, metavar="[EXPERIMENT | RUN_ID | FILE...]")
@click.option("--monitor", metavar="NAME", help="The metric. Default: the runs', else val_loss.")
@click.option("--mode", type=click.Choice(["min", "max"]), help="Which direction is better.")
@click.option("--dataset", metavar="LABEL", help="Only runs with this label; '' for none.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0, 1),
    default=0.01,
    show_default=True,
    help="The share of the gain that a recommended rule may miss.",
)
@options.plot("Plot checks spent against value missed.", "replay.png")
@click.option("--decimal", type=click.Choice([".", ","]), help="A CSV's decimal mark, if unclear.")
@click.option("--run-columns", metavar="PATTERN", help="A CSV's columns that each hold one run.")
@click.option("--encoding", default="utf-8-sig", help="A CSV's encoding. Default: UTF-8.")
@options.as_json
@options.tracking_uri
@few_retries()
def replay(
    sources: tuple[str, ...],
    monitor: str | None,
    mode: Literal["min", "max"] | None,
    dataset: str | None,
    tolerance: float,
    plot: Path | None,
    decimal: str | None,
    run_columns: str | None,
    encoding: str,
    as_json: bool,
    tracking_uri: str | None,
) -> None:
    """Show what stop rules would have spent and missed on recorded runs, and recommend one.

    The default is the latest experiment. A FILE is a CSV, or a Trainer's trainer_state.json.
    """
    import orjson

    from trackstop.reports.replay.recommend import advise
    from trackstop.reports.replay.report import show

    files = [Path(source) for source in sources]
    if len(files) > 1 or any(map(_is_file, sources)):
        from trackstop.reports.replay.from_files import read_files

        recording = read_files(
            files,
            monitor=monitor,
            mode=mode,
            decimal=decimal,
            run_columns=run_columns,
            encoding=encoding,
        )
    else:
        from trackstop.reports.replay.from_mlflow import read_mlflow

        source = sources[0] if sources else None
        recording = read_mlflow(
            source, monitor=monitor, mode=mode, dataset=dataset, tracking_uri=tracking_uri
        )
    advice = advise(recording, tolerance)
    if as_json:
        click.echo(orjson.dumps(advice, option=orjson.OPT_INDENT_2))
    else:
        show(advice)
    if plot:
        from trackstop.reports.replay.plot import draw_front

        draw_front(advice, plot)
        click.echo(f"The plot is in {plot}.", err=True)


def _is_file(source: str) -> bool:
    """A folder may well share its name with an experiment, so only a file counts."""
    return source.lower().endswith((".csv", ".tsv", ".json")) or os.path.isfile(source)
