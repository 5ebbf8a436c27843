"""Tracking URIs: which one applies, and how to show one without its credentials."""

import os
import re
import sys
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

_SQLITE = "sqlite:///"
# A password may hold anything, even a space; digits alone before one are a port.
_USER_INFO = re.compile(r"(?<=://)(?:[^\s/:\[]*:(?:\S*|(?!\d+\b)[^\n@]*)|[^\s/]*)@")
_QUERY_SECRET = re.compile(
    r"(?i)([?&;][\w.-]*"
    r"(?:password|passwd|pwd|token|secret|sig|signature|key|credential|odbc_connect)=)[^&;\s]*"
)


def configured_uri(given: str | os.PathLike[str] | None = None) -> str | None:
    """The URI that the user chose, here or through MLflow, with local paths made absolute."""
    mlflow = sys.modules.get("mlflow")
    if not given and mlflow is not None and mlflow.is_tracking_uri_set():
        given = mlflow.get_tracking_uri()
    uri = os.fspath(given or os.environ.get("MLFLOW_TRACKING_URI", ""))
    if file := sqlite_file(uri):
        return sqlite_uri(file) + "".join(uri.partition("?")[1:])
    if uri and uri != "databricks" and not re.match(r"[\w+.-]{2,}:", uri):
        return Path(uri).absolute().as_uri()
    return (uri.rstrip("/") if uri.startswith("http") else uri) or None


def resolve_uri(given: str | os.PathLike[str] | None = None) -> str:
    """The configured URI, or else the store that MLflow would use in the working directory."""
    if uri := configured_uri(given):
        return uri
    if any(meta.parent.name.isdigit() for meta in Path("mlruns").glob("*/meta.yaml")):
        return Path("mlruns").absolute().as_uri()
    return sqlite_uri(Path("mlflow.db"))


def with_credentials(stored: str | None) -> str:
    """The configured URI if it is `stored` with its credentials, or if nothing is stored."""
    configured = resolve_uri()
    return configured if stored is None or stored == redact(configured) else stored


def sqlite_uri(file: Path) -> str:
    """The URI of an SQLite database."""
    return _SQLITE + re.sub(r"[%?]", lambda match: quote(match[0]), file.absolute().as_posix())


def sqlite_file(uri: str) -> Path | None:
    """The database file that `uri` names, if it is an SQLite URI."""
    if not uri.startswith(_SQLITE):
        return None
    return Path(unquote(uri.removeprefix(_SQLITE).partition("?")[0]))


def local_path(uri: str) -> Path | None:
    """The folder or file that a path or a file URI names; None for any other URI."""
    if not re.match(r"[\w+.-]{2,}:", uri):  # One letter before the colon is a drive.
        return Path(uri)
    from urllib.request import url2pathname  # Slow to import.

    parts = urlsplit(uri)
    is_here = parts.scheme == "file" and parts.netloc in ("", "localhost")
    return Path(url2pathname(parts.path)) if is_here else None


def redact(text: str) -> str:
    """Remove the credentials from every URI in `text`.

    >>> redact("postgresql://ann:p%40ss@db/mlflow?sslpassword=x")
    'postgresql://db/mlflow?sslpassword=***'
    """
    return _QUERY_SECRET.sub(r"\1***", _USER_INFO.sub("", text))
