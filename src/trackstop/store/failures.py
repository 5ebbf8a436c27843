"""What a failed request means: try again, set the record aside, or tell the user."""

import re
from urllib.parse import unquote

from trackstop.errors import TrackstopError
from trackstop.store.masking import environment_secrets, mask_known, mask_text
from trackstop.store.uris import redact

_DENIED_CODES = ("UNAUTHENTICATED", "CUSTOMER_UNAUTHORIZED", "PERMISSION_DENIED", 401, 403)
_REFUSED_CODES = ("INVALID_PARAMETER_VALUE", "BAD_REQUEST", 400, 413, 422)
# The server lacks a feature, or a quota is used up. Asking again changes nothing.
_FINAL_CODES = (
    *("ENDPOINT_NOT_FOUND", "NOT_IMPLEMENTED", "FEATURE_DISABLED", 404, 405, 501),
    *("RESOURCE_LIMIT_EXCEEDED", "QUOTA_EXCEEDED"),
)
# Unity Catalog's client says this without a code.
_UNFIT_MODEL = re.compile(r"Model passed for registration")
_GONE = re.compile(r"must be in the 'active' state|\bis deleted\b")
# What databases, object stores and gateways say; MLflow drops the status of a JSON answer.
_DENIAL = re.compile(
    r"(?i)authentication failed|no password supplied|access denied for user"
    r"|^INTERNAL_ERROR: (Response: .*)?\b(unauthori[sz]ed|unauthenticated|forbidden)\b"
)
_STORAGE_DENIAL = re.compile(
    r"Unable to locate credentials|\((AccessDenied|InvalidAccessKeyId|SignatureDoesNotMatch)\)"
)
# MLflow answers BAD_REQUEST for any fault of its database, such as a full pool or a failover.
# Only SQLAlchemy's DataError, whose code is 9h9h, is the fault of what was sent.
_DATABASE_FAULT = re.compile(r"sqlalche\.me/e/\w+/(?!9h9h)")


def code(error: BaseException) -> str | int | None:
    """The HTTP status of a failure where it is known, else MLflow's name for it."""
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return int(status)
    if match := re.search(r"failed with error code (\d{3}) != 200", str(error)):
        return int(match[1])
    return getattr(error, "error_code", None)


def is_refusal(error: BaseException) -> bool:
    """Whether the server will never take what was sent, though it would take other things."""
    text = str(error)
    if _GONE.search(text) or _DATABASE_FAULT.search(text):
        return False
    return code(error) in _REFUSED_CODES or is_final(error) or bool(_UNFIT_MODEL.search(text))


def is_final(error: BaseException) -> bool:
    """Whether the server lacks what was asked for, or a quota is used up."""
    return code(error) in _FINAL_CODES


def is_denied(error: BaseException) -> bool:
    """Whether the server refused the login, or the right to do this."""
    return code(error) in _DENIED_CODES


def is_clash_of_keys(error: BaseException) -> bool:
    """Whether MySQL has taken two keys for one. It ignores their case and their accents."""
    return "Duplicate entry" in str(error)


def is_gone(error: BaseException) -> bool:
    """Whether the run, or something else that was there, has been deleted."""
    return code(error) in ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND") or bool(_GONE.search(str(error)))


def diagnose(error: BaseException, uri: str) -> tuple[bool, str]:
    """Return whether only the user can put this right, and a sentence free of credentials."""
    if advice := _advice(error, uri):
        return True, advice
    return False, f"Cannot deliver to {redact(uri)}: {brief(error, uri)}."


def _advice(error: BaseException, uri: str) -> str | None:
    where, gist, text = redact(uri), brief(error, uri), str(error)
    if isinstance(error, TrackstopError):
        return mask_text(text)
    if isinstance(error, ModuleNotFoundError):
        return f"Delivery needs a package that is not installed ({gist}): install it."
    if isinstance(error, PermissionError):
        return f"Delivery is not permitted to use a file ({gist}): get access to it."
    if _STORAGE_DENIAL.search(text):
        return (
            f"The artifact store of {where} rejected the upload ({gist}). Set AWS_ACCESS_KEY_ID "
            "and AWS_SECRET_ACCESS_KEY, and MLFLOW_S3_ENDPOINT_URL if it is not Amazon's."
        )
    if is_denied(error) or _DENIAL.search(text):
        login = (
            "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN"
            if uri.startswith("http")
            else "Set MLFLOW_TRACKING_URI to the store's URI with its login"
        )
        return (
            f"{where} rejected the credentials: the user name, password or token is missing, "
            f"wrong or not permitted to write. {login}."
        )
    if text.startswith("Invalid url"):
        return f"{where} is not a valid URL. Deliver with `trackstop sync --tracking-uri URL`."
    if code(error) == 413:
        return (
            f"{where} refused an upload as too large (HTTP status 413). Raise the limit of the "
            "proxy in front of it, such as nginx's client_max_body_size."
        )
    if code(error) in (404, 405):
        return (
            f"{where} does not know a request of MLflow's (HTTP status {code(error)}). Check that "
            "this is the server's address, with any path that a gateway puts before /api."
        )
    if is_gone(error) or is_refusal(error):
        return f"{where} refused the run: {gist}."
    return None


def brief(error: BaseException, uri: str = "") -> str:
    """The gist of an error, without the layers that requests and urllib3 wrap around it."""
    text = str(error)
    if match := re.search(r"(?:too many|error code) (429|5\d\d) (?:error responses|!=)", text):
        return f"it answers with HTTP status {match[1]}"
    if match := re.search(r"(?i)connection refused|(read|connection) timed out", text):
        return match[0].lower()
    return " ".join(scrub(text, uri).split())[:300].rstrip(".") or type(error).__name__


def scrub(text: str, uri: str) -> str:
    """Mask the secrets in `text`, and the passwords in use even where they are plain words."""
    secrets = environment_secrets()
    if match := re.search(r"://[^/:@]*:(.*)@", uri):
        secrets += [match[1], unquote(match[1])]
    # Shorter ones are parts of too many words. The URIs go first, while they can be recognised.
    return mask_text(mask_known(redact(text), (each for each in secrets if len(each) > 5)))
