"""Serving MLflow's UI from this process, with trackstop's views and a quiet terminal."""

import asyncio
import logging
import socket
import warnings
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import uvicorn

from trackstop.compat.mlflow import server_app
from trackstop.errors import TrackstopError
from trackstop.store.uris import redact
from trackstop.system.shell import shell_command

_Message = dict[str, Any]
_App = Callable[..., Awaitable[None]]
_IF_CACHED = (b"if-none-match", b"if-modified-since", b"range")
_OF_THE_FILE = (b"content-length", b"etag", b"last-modified", b"cache-control")


def serve(
    uri: str, listener: socket.socket, edit_page: Callable[[bytes], bytes], log: Path
) -> None:
    """Serve the store `uri` until interrupted.

    Args:
        uri: The store.
        listener: The socket to answer on.
        edit_page: Changes the UI's HTML page each time that a browser loads it.
        log: The file for whatever the server logs.
    """
    # MLflow's use of its web framework is nothing that the user can act on.
    warnings.filterwarnings("ignore", module=r"mlflow\.server\.")
    app = server_app(uri)
    if app is None:
        port = str(listener.getsockname()[1])
        command = shell_command("mlflow", "ui", "--backend-store-uri", redact(uri), "--port", port)
        raise TrackstopError(f"Start the UI with `{command}`, and open the address above.")
    _log_to(log)
    config = uvicorn.Config(
        _editing_page(app, edit_page),
        log_config=None,
        log_level="warning",
        timeout_graceful_shutdown=2,
    )
    uvicorn.Server(config).run([listener])


def _log_to(file: Path) -> None:
    """The UI asks for things that a local store lacks, and the server logs each as an error."""
    handler = logging.FileHandler(file, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.captureWarnings(True)
    for name in list(logging.root.manager.loggerDict):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [], True
    logging.root.handlers = [handler]


def _editing_page(app: _App, edit_page: Callable[[bytes], bytes]) -> _App:
    """Wrap an ASGI application. It still answers for the page, so its checks of the host apply."""

    async def edited(scope: _Message, receive: _App, send: _App) -> None:
        if (scope["type"], scope.get("method"), scope.get("path")) != ("http", "GET", "/"):
            return await app(scope, receive, send)
        messages: list[_Message] = []

        async def collect(message: _Message) -> None:
            messages.append(message)

        asked = [header for header in scope["headers"] if header[0] not in _IF_CACHED]
        await app({**scope, "headers": asked}, receive, collect)
        start, body = messages[0], b"".join(each.get("body", b"") for each in messages[1:])
        if start["status"] == 200:
            body = await asyncio.to_thread(edit_page, body)
        headers = [header for header in start["headers"] if header[0].lower() not in _OF_THE_FILE]
        headers += [(b"content-length", b"%d" % len(body)), (b"cache-control", b"no-cache")]
        await send({**start, "headers": headers})
        return await send({"type": "http.response.body", "body": body})

    return edited
