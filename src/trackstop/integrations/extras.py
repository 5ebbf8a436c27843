"""Importing a framework that trackstop does not depend on."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Turn a module that is missing in the block into an error that names the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(
            f"trackstop.integrations.{extra} needs {error.name}: pip install 'trackstop[{extra}]'",
            name=error.name,
        ) from error
