"""The message for a private name that the installed release of a library does not have."""

import logging
from functools import cache

_log = logging.getLogger("trackstop")


@cache
def warn_missing(library: str, name: str, consequence: str) -> None:
    """Say, once in a process, which name is gone and what that costs the user."""
    _log.warning(
        "trackstop: this release of %s has no %s, so %s. Upgrade trackstop, or use an earlier %s.",
        library,
        name,
        consequence,
        library,
    )
