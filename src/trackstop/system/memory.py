"""Giving memory back to the system before the object that owns it is freed."""

import ctypes
import mmap
import sys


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
