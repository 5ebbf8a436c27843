"""What a failed request means: try again, set the record aside, or tell the user."""

import os
import re
from urllib.parse import unquote

from trackstop.errors import TrackstopError
from trackstop.uris import redact

_DENIED = ("UNAUTHENTICATED", "CUSTOMER_UNAUTHORIZED", "PERMISSION_DENIED", 401, 403)
_REFUSED = ("INVALID_PARAMETER_VALUE", "BAD_REQUEST", 400, 413, 422)
_DELETED = re.compile(r"must be in the 'active' state|\bis deleted\b")
_SECRET_VARIABLE = re.compile(r"(?i)PASSWORD|TOKEN|SECRET|ACCESS_KEY|CONNECTION_STRING")


def code(error: BaseException) -> str | int | None:
    """The HTTP status of a failure where it is known, else MLflow's name for it."""
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return int(status)
    if match := re.search(r"failed with error code (\d{3}) != 200", str(error)):
        return int(match[1])
    return getattr(error, "error_code", None)


def is_refusal(error: BaseException) -> bool:
    """Whether the server will never take what was sent, though it would take other things."""
    return code(error) in _REFUSED and not _DELETED.search(str(error))


def diagnose(error: BaseException, uri: str) -> tuple[bool, str]:
    """Return whether only the user can put this right, and a sentence free of credentials."""
    where, said = redact(uri), brief(error, uri)
    if isinstance(error, TrackstopError):
        return True, scrub(str(error), uri)
    if isinstance(error, ImportError):
        return True, f"Delivery needs a package that is not installed ({said}): install it."
    if code(error) in _DENIED or "authentication failed" in str(error):
        return True, (
            f"{where} rejected the credentials: the user name, password or token is missing, "
            "wrong or not permitted to write. Set MLFLOW_TRACKING_USERNAME and "
            "MLFLOW_TRACKING_PASSWORD, MLFLOW_TRACKING_TOKEN, or those in MLFLOW_TRACKING_URI."
        )
    if _DELETED.search(str(error)):
        return True, (
            f"The run or its experiment has been deleted from {where}. Restore it with "
            "`mlflow runs restore` or `mlflow experiments restore`."
        )
    if code(error) == "RESOURCE_DOES_NOT_EXIST" or is_refusal(error):
        return True, f"{where} refused the run: {said}."
    return False, f"Cannot deliver to {where}: {said}."


def brief(error: BaseException, uri: str = "") -> str:
    """The gist of an error, without the layers that requests and urllib3 wrap around it."""
    text = str(error)
    if match := re.search(r"too many (\d+) error responses", text):
        return f"it answers with HTTP status {match[1]}"
    if match := re.search(r"(?i)connection refused|(read|connection) timed out", text):
        return match[0].lower()
    return " ".join(scrub(text, uri).split())[:300].rstrip(".") or type(error).__name__


def scrub(text: str, uri: str) -> str:
    """Remove the credentials of `uri` and of the environment from `text`."""
    secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    if match := re.search(r"://[^/:@]*:(.*)@", uri):
        secrets += [match[1], unquote(match[1])]
    text = redact(text)
    for secret in secrets:
        if len(secret) > 5:  # Shorter values are switches such as "false".
            text = text.replace(secret, "***")
    return text
