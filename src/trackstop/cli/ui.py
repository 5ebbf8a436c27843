"""`trackstop ui`."""

import os
import socket
import warnings
from contextlib import suppress

import click

from trackstop.cli import options
from trackstop.cli.retries import few_retries
from trackstop.compat.mlflow import server_app
from trackstop.errors import TrackstopError
from trackstop.store.uris import redact
from trackstop.system.shell import shell_command

_HOST, _PORT = "127.0.0.1", 5000


@click.command()
@click.argument("experiment", required=False)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help=f"The port on {_HOST}. Default: {_PORT}, or a free one if that is taken.",
)
@click.option("--browser/--no-browser", default=True, help="Whether to open a browser.")
@options.tracking_uri
@few_retries()
def ui(experiment: str | None, port: int | None, browser: bool, tracking_uri: str | None) -> None:
    """Open MLflow's UI on the runs of EXPERIMENT (default: the latest), best first."""
    import threading
    import webbrowser

    from trackstop.cli.rankings import printable
    from trackstop.reports.ui import is_served, prepare_links
    from trackstop.store.connection import connect

    client = connect(tracking_uri)
    uri = client.tracking_uri
    if uri.startswith("databricks"):
        raise TrackstopError("A Databricks workspace has its own UI: open the experiment there.")
    links = prepare_links(client, experiment)
    listener = None if is_served(uri) else _listen(port)
    root = f"http://{_HOST}:{listener.getsockname()[1]}" if listener else redact(uri).rstrip("/")
    click.echo(root + links.start)
    for label, link in links.others.items():
        click.echo(f"{printable(label)}: {root}{link}", err=True)
    if browser:
        # A text browser does not return until it is closed, and needs the server meanwhile.
        address = [root + links.start]
        threading.Thread(target=webbrowser.open, args=address, daemon=bool(listener)).start()
    if listener:
        click.echo(f"Serving {redact(uri)}. Press Ctrl-C to stop.", err=True)
        with listener, suppress(KeyboardInterrupt):
            _serve(uri, listener)


def _listen(port: int | None) -> socket.socket:
    """Take the port at once: a browser that is early then waits instead of failing."""
    try:
        return socket.create_server((_HOST, _PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(0)
        problem = os.strerror(error.errno or 0)
        raise TrackstopError(f"Cannot use port {port} ({problem}): leave out --port.") from None


def _serve(uri: str, listener: socket.socket) -> None:
    """Serve MLflow's UI from this process, until it is interrupted."""
    import uvicorn

    # MLflow's use of its web framework is nothing that the user can act on.
    warnings.filterwarnings("ignore", module=r"mlflow\.server\.")
    app = server_app(uri)
    if app is None:
        port = str(listener.getsockname()[1])
        command = shell_command("mlflow", "ui", "--backend-store-uri", redact(uri), "--port", port)
        raise TrackstopError(f"Start the UI with `{command}`, and open the address above.")
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])
