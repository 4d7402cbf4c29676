"""Keeps glibc from handing a step's memory back to the system, only to ask for it again.

By default it unmaps every block above 32 MiB as soon as it is freed, and trims its heap. The next
step then takes a page fault for every 4 KiB of its activations.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The parameters of `mallopt`.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4
_NEVER = -1
_DEFAULT_MMAP_MAX = 65536


@contextmanager
def freed_memory_kept() -> Iterator[None]:
    """Reuse freed memory within the block, and give it back afterwards."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, _NEVER)
    try:
        yield
    finally:
        # Once set, the thresholds no longer adapt. These are the values that they would reach.
        libc.mallopt(_MMAP_MAX, _DEFAULT_MMAP_MAX)
        libc.mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_TRIM_THRESHOLD, 64 * 2**20)
        libc.malloc_trim(0)
