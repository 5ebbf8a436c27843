"""Freeing memory sooner, or later, than Python would."""

import ctypes
import gc
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collections() -> Iterator[None]:
    """Pause the garbage collector for work that makes many objects and keeps them.

    Each full collection visits all objects of torch and Transformers. Loading a vocabulary sets off
    several, which take longer than the loading.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def discard(address: int, size: int) -> None:
    """Let go of the whole pages in this range, whose content will never be read again.

    The tensors of a mapped file all keep their pages until the last of them is freed. This is only
    a saving, so it does nothing outside Linux.
    """
    if sys.platform != "linux":
        return
    start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        libc = ctypes.CDLL(None)
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
