"""Keeping background work off the cores that training uses."""

import os
import sys
import threading
from contextlib import suppress


def give_way(niceness: int) -> None:
    """Lower the priority of the calling thread for good. Only Linux has one for each thread.

    torch's threads wait for each other, so taking one core from them can cost far more than one.
    """
    if sys.platform == "linux":
        thread = threading.get_native_id()
        with suppress(OSError):
            os.setpriority(
                os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + niceness
            )
