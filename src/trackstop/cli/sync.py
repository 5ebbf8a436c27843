"""``trackstop sync``."""

import json
from dataclasses import asdict

import click

from trackstop.cli import options


@click.command()
@click.argument("directory", required=False, type=click.Path(exists=True, file_okay=False))
@click.option(
    "--tracking-uri",
    metavar="URI",
    help="Deliver here. Default: the store that each run was bound for.",
)
@click.option("--dry-run", is_flag=True, help="Only list what is pending.")
@click.option(
    "--timeout",
    type=float,
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="Give up after so long without progress.",
)
@options.as_json
def sync(
    directory: str | None, tracking_uri: str | None, dry_run: bool, timeout: float, as_json: bool
) -> None:
    """Deliver offline runs, and runs that an outage held up.

    DIRECTORY holds the runs (default: mlruns/trackstop). The exit code is 1 if any could not be
    delivered.
    """
    from trackstop.shipper.sync import sync

    runs = sync(directory, tracking_uri=tracking_uri, dry_run=dry_run, timeout=timeout)
    if as_json:
        click.echo(json.dumps([asdict(run) for run in runs], indent=2))
    else:
        for run in runs:
            title = " / ".join(filter(None, [run.experiment, run.name])) or "run"
            made = f"run {run.run_id}" if run.state == "delivered" else run.folder
            version = f", version {run.version}" if run.version else ""
            click.echo(f"{run.state}: {title} ({made}{version}) -> {run.tracking_uri or '?'}")
            if run.problem:
                click.echo(f"  {run.problem}")
        if not runs:
            click.echo("Nothing is pending.")
    if not dry_run and any(run.state == "pending" for run in runs):
        raise SystemExit(1)
