"""`trackstop doctor`."""

import json
from dataclasses import asdict

import click

from trackstop.cli import options
from trackstop.cli.text import printable


@click.command()
@click.option("--experiment", metavar="NAME", help="The one to try. Default: that of a run.")
@options.as_json
@options.tracking_uri
def doctor(experiment: str | None, as_json: bool, tracking_uri: str | None) -> None:
    """Try whether the store can be reached, written to, uploaded to and registered in.

    It leaves nothing behind, and exits with 1 if a step fails.
    """
    from trackstop.store.doctor import examine

    result = examine(tracking_uri, experiment)
    if as_json:
        click.echo(json.dumps({"ok": result.ok, **asdict(result)}, indent=2))
    else:
        versions = dict(result.versions)
        server = versions.pop("server")
        here = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
        click.echo(f"Store:  {printable(result.store)}")
        click.echo(f"Here:   {here}")
        if result.store.startswith("http"):
            click.echo(f"Server: mlflow {printable(server or 'of an unknown version')}")
        for finding in result.findings:
            click.echo(f"{finding.step:<9}{finding.status:<8}{printable(finding.message)}")
    if not result.ok:
        raise click.exceptions.Exit(1)
