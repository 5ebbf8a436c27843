"""A person at a terminal should not wait out MLflow's four minutes of retries."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_VARIABLE = "MLFLOW_HTTP_REQUEST_MAX_RETRIES"


@contextmanager
def few_retries() -> Iterator[None]:
    """Give up on a server that is down within seconds, unless the user has set a limit."""
    if _VARIABLE in os.environ:
        yield
        return
    os.environ[_VARIABLE] = "2"
    try:
        yield
    finally:
        del os.environ[_VARIABLE]
