"""Options that several commands share."""

import click

tracking_uri = click.option(
    "--tracking-uri",
    metavar="URI",
    help="The MLflow store. Default: MLFLOW_TRACKING_URI, else mlflow.db in this folder.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
