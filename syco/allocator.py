"""Keeping the C allocator from giving large temporaries back to the system."""

import ctypes
import platform
from functools import cache

_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3
_LARGEST_KEPT = 32 << 20
"""The most that glibc allows as its threshold."""


@cache
def keep_freed_memory(most: int = 64 << 20) -> None:
    """Have each of glibc's heaps keep `most` freed bytes. Otherwise each batch or layer faults its
    pages in afresh, which costs a tenth to a half of the time."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT)
        libc.mallopt(_M_TOP_PAD, most)
