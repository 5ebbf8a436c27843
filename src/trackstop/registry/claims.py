"""A lock on a registered model, across machines, although MLflow has no compare-and-swap.

A claimant adds a tag of its own to the model, and then reads the tags. It holds the lock if it
sees no other claim; otherwise it withdraws and tries again. Of two claimants, the one that wrote
last is bound to see the other, so they never both go ahead.

A claim that a waiter has watched for `LEASE` seconds is taken for a dead process's and removed.
Each waiter times that itself, so clocks need not agree.
"""

import random
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

LEASE = 30.0
PREFIX = "trackstop.claim."
_JITTER = random.SystemRandom()  # The global generator may be seeded alike, and is the user's.


@contextmanager
def claim(client: MlflowClient, name: str) -> Iterator[Callable[[], bool]]:
    """Hold the lock of the model `name`. Yields a test of whether it is still held."""

    def claims() -> set[str]:
        return {key for key in client.get_registered_model(name).tags if key.startswith(PREFIX)}

    def remove(key: str) -> None:
        # Someone else may have been first; and a claim that does stay behind expires.
        with suppress(MlflowException):
            client.delete_registered_model_tag(name, key)

    first_seen: dict[str, float] = {}
    pause = 0.05
    while True:
        others = claims()
        now = time.monotonic()
        expired = {key for key in others if now - first_seen.setdefault(key, now) > LEASE}
        if others == expired:
            mine = PREFIX + uuid.uuid4().hex
            try:
                client.set_registered_model_tag(name, mine, "An alias is being moved.")
                for key in expired:
                    remove(key)
                if claims() - expired == {mine}:
                    yield lambda: mine in claims()  # noqa: B023
                    return
            finally:
                remove(mine)
        time.sleep(_JITTER.uniform(0, pause))
        pause = min(2 * pause, 1)
