"""The memory budget that all of a process's kernels share.

dask starts as many tasks as it has threads, whatever they weigh. So a task reads its layer only
once it has been admitted here.
"""

import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import product
from pathlib import Path
from weakref import WeakSet

import dask
import psutil
from dask.utils import parse_bytes

from syco.compute.activations import Chunks
from syco.compute.threads import BlasLimit, on_own_thread
from syco.errors import SycoError

_CGROUPS = (
    (
        r"(?m)^0::/(.*)$",
        "",
        ("memory.max", "memory.high"),
        "memory.current",
        ("inactive_file", "active_file", "slab_reclaimable"),
    ),
    (
        r"(?m):memory:/(.*)$",
        "memory",
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
)
"""For versions 2 and 1: the process's line, the folder, its limits, what is used, and the parts of
that which the kernel can reclaim. A file that has been read twice is in `active_file`."""


def chosen_budget() -> int | None:
    """Bytes for all running kernels: dask's setting `syco.memory`, or DASK_SYCO__MEMORY."""
    if (chosen := dask.config.get("syco.memory", None)) is None:
        return None
    with suppress(ValueError, TypeError):
        if (size := parse_bytes(chosen)) > 0:
            return size
    raise SycoError(f"The setting syco.memory is a size, such as 8GB, not {chosen!r}.")


@cache
def default_budget() -> int:
    """Half of what is available when first asked, so that queries agree and share their reads."""
    return max(1 << 26, min([psutil.virtual_memory().available, *cgroup_room(Path("/"))]) // 2)


def cgroup_room(root: Path) -> Iterator[int]:
    """What is left under each limit on this process's control group, and on those above it."""
    for line, folder, limits, usage, reclaimable in _CGROUPS:
        with suppress(OSError):
            for own in map(Path, re.findall(line, (root / "proc/self/cgroup").read_text())):
                for part, limit in product((own, *own.parents), limits):
                    group = root / "sys/fs/cgroup" / folder / part
                    # A group with no limit has the word "max", or no such file.
                    with suppress(OSError, ValueError):
                        most, used = (int((group / name).read_text()) for name in (limit, usage))
                        lines = (group / "memory.stat").read_text().splitlines()
                        counts = dict(map(str.split, lines))
                        yield most - used + sum(int(counts.get(name, 0)) for name in reclaimable)


class MemoryPool:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._resident: WeakSet[Chunks] = WeakSet()
        self._waiting: Counter[int] = Counter()
        self._working = 0
        self._running = 0
        self._blas: BlasLimit

    def run(
        self, kernel: Callable[[], None], layer: Chunks, work: int, limit: int, tasks: int
    ) -> None:
        """Run `kernel`, one of `tasks`, once `layer` and `work` more bytes fit in `limit`, or
        once nothing else runs."""
        with self._changed:
            self._waiting[id(layer)] += 1
            try:
                self._changed.wait_for(lambda: self._has_room(layer, work, limit))
            finally:
                self._waiting -= Counter([id(layer)])
            if not self._running:
                side_by_side = max(1, min(tasks, limit // max(1, layer.held + work)))
                self._blas = BlasLimit(side_by_side)
            self._resident.add(layer)
            self._working += work
            self._running += 1
        try:
            if layer.held:
                on_own_thread(partial(self._blas.run, kernel))
            else:
                self._blas.run(kernel)
        finally:
            with self._changed:
                self._working -= work
                self._running -= 1
                if not self._running:
                    self._blas.release()
                self._changed.notify_all()

    def _has_room(self, layer: Chunks, work: int, limit: int) -> bool:
        others = [other for other in self._resident if other is not layer]
        if self._working + work + layer.held + sum(other.held for other in others) <= limit:
            return True
        if self._running:
            return False
        # Whoever waits for a layer that is already in memory goes first, to save reading it again.
        if layer not in self._resident and any(self._waiting[id(other)] for other in others):
            return False
        while others and work + layer.held + sum(other.held for other in others) > limit:
            evicted = others.pop()
            evicted.forget()
            self._resident.discard(evicted)
        return True


MEMORY = MemoryPool()
