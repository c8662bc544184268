"""Keeping the C allocator from giving large temporaries back to the system."""

import numpy as np

_LARGEST_KEPT = 31 << 20
"""Just under the most that glibc will learn to keep."""


def keep_freed_memory() -> None:
    """glibc returns freed blocks until it has seen a larger one freed, so each batch or layer would
    fault its pages in afresh. That costs about a tenth of the time."""
    np.empty(_LARGEST_KEPT, np.uint8)
