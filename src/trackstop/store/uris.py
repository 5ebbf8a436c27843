"""Tracking URIs: which one applies, and how to show one without its credentials."""

import os
import re
import sys
from itertools import pairwise
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

_SQLITE = "sqlite:///"
# The end of the text before a "://".
_DATABASE_SCHEME = re.compile(
    r"(?i)(postgres|mysql|mariadb|mssql|oracle|mongodb|redis|amqp)[\w+]*$"
)
# In these, a name before the @ is a container, an image or a public account such as `git`.
_NAMING_SCHEME = re.compile(r"(?i)\b(abfss?|wasbs?|ssh|sftp|docker|oci|hf|s3|gs|file|models)$")
# The start of the text after a "://". What follows a host and its port is no login.
_HOST = re.compile(r"""([\w.-]*|\[[\w:.%]+\])(:\d+|:\$?\{\w+\})?(?=[/\s'"]|\?\w+=|$)|[A-Z]:[/\\]""")
_AT = r"@(?!sha\d+:)"  # Not that of an image's digest.
_LOGIN = re.compile(rf"[^\s/]*{_AT}")
# A database's password is often not escaped: it runs to the last @ before the query.
_DATABASE_LOGIN = re.compile(r"""[^\s/:]*+:(?:(?!\?\w+=|['"],)\S)*@""")
_LOGIN_WITH_SPACE_OR_SLASH = re.compile(rf"""[^\s/:]*+:(?!\d+\b)[^\n@'"]{{1,200}}{_AT}""")
# Logins and signatures in a query. An error often quotes one without its scheme and host.
_QUERY_SECRET = re.compile(
    r"""(?ix)(?P<label>
        [?&;][\w.-]{0,40}(password|passwd|pwd|secret|signature|credential|odbc_connect)=
      | [?&;][\w.-]{0,40}(api|access|auth|security|session|private|secret|account)[_-]?(key|token)=
      | [?&;](sig|token)= | [?&]key=
    )(\{[^{}]*\}|[^&;\s'"](?:(?!['"][,)\]}]|['"](?:\s|$))[^&;\s])*)"""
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


def is_databricks(uri: str) -> bool:
    """Whether a tracking URI names a Databricks workspace."""
    return uri.partition(":")[0] == "databricks"


def has_unity_catalog(uri: str) -> bool:
    """Whether the registry that goes with a tracking URI is Unity Catalog."""
    if registry := os.environ.get("MLFLOW_REGISTRY_URI"):
        return registry.partition(":")[0] in ("databricks-uc", "uc")
    return is_databricks(uri)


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
    >>> redact("http://lake:8000/sets/imagenet@v2")
    'http://lake:8000/sets/imagenet@v2'
    """
    pieces = text.split("://")
    rests = [rest[_login_length(before[-40:], rest) :] for before, rest in pairwise(pieces)]
    return _QUERY_SECRET.sub(r"\g<label>***", "://".join([pieces[0], *rests]))


def _login_length(scheme: str, rest: str) -> int:
    """How much of the text after "://" is a login, with its @."""
    login = _DATABASE_LOGIN.match(rest) if _DATABASE_SCHEME.search(scheme) else None
    if login is None and not _HOST.match(rest):
        login = _LOGIN.match(rest) or _LOGIN_WITH_SPACE_OR_SLASH.match(rest)
    if login is None or (":" not in login[0] and _NAMING_SCHEME.search(scheme)):
        return 0
    return login.end()
