"""`trackstop ui`."""

import os
import socket
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import click

from trackstop.cli import options
from trackstop.cli.retries import few_retries
from trackstop.cli.text import printable
from trackstop.errors import TrackstopError
from trackstop.store.uris import redact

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

    from trackstop.reports.ui import is_served, page_with_views, prepare_links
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
    for note in links.notes:
        click.echo(note, err=True)
    if browser:
        # A text browser does not return until it is closed, and needs the server meanwhile.
        address = [root + links.start]
        threading.Thread(target=webbrowser.open, args=address, daemon=bool(listener)).start()
    if listener:
        from trackstop.cli.ui_server import serve

        descriptor, log = tempfile.mkstemp(prefix="trackstop-ui-", suffix=".log")
        os.close(descriptor)
        click.echo(f"Serving {redact(uri)}, with its log in {log}. Press Ctrl-C to stop.", err=True)
        with listener, suppress(KeyboardInterrupt):
            serve(uri, listener, partial(page_with_views, client, links.experiment_id), Path(log))


def _listen(port: int | None) -> socket.socket:
    """Take the port at once: a browser that is early then waits instead of failing."""
    try:
        return socket.create_server((_HOST, _PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(0)
        problem = os.strerror(error.errno or 0)
        raise TrackstopError(f"Cannot use port {port} ({problem}): leave out --port.") from None
