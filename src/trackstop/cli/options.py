"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

tracking_uri = click.option(
    "--tracking-uri",
    metavar="URI",
    help="The MLflow store. Default: MLFLOW_TRACKING_URI, else mlflow.db in this folder.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
alias = click.option("--alias", default="champion", show_default=True, help="The model's alias.")


def plot(what: str, default_file: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`--plot [FILE]`, with a sentence on `what` it draws."""
    return click.option(
        "--plot",
        type=click.Path(dir_okay=False, path_type=Path),
        is_flag=False,
        flag_value=default_file,
        metavar="[FILE]",
        help=f"{what} Default file: {default_file}.",
    )
