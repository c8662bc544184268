"""Keeping the C allocator from giving large temporaries back to the system."""

import ctypes
import platform

_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3
_LARGEST_KEPT = 32 << 20
"""The most that glibc allows as its threshold."""


def keep_freed_memory(most: int) -> None:
    """Have each of glibc's heaps keep `most` freed bytes. Otherwise each batch or layer faults its
    pages in afresh, which costs about a tenth of the time."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT)
        libc.mallopt(_M_TOP_PAD, most)
