"""A person at a terminal should not wait out MLflow's four minutes of retries."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def few_retries() -> Iterator[None]:
    """Give up on a server that is down within seconds, unless the user has set a limit."""
    from trackstop.store.connection import default_setting  # It imports MLflow, which is slow.

    with default_setting("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2"):
        yield
