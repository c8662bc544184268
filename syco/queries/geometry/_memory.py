"""The memory budget and the BLAS threads that all of a process's kernels share.

dask starts as many tasks as it has threads, whatever they weigh. So a task reads its layer only
once it has been admitted here.
"""

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, Protocol
from weakref import WeakSet

import dask
import numpy as np
from dask.system import CPU_COUNT
from dask.utils import parse_bytes
from threadpoolctl import ThreadpoolController


def budget() -> int:
    """Bytes for all running kernels: dask's setting `syco.memory`, or DASK_SYCO__MEMORY."""
    return int(parse_bytes(dask.config.get("syco.memory", "2GB")))


class Holder(Protocol):
    """Something that keeps what it has read, for the next kernel."""

    held: int

    def forget(self) -> None: ...


class Gate:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._resident: WeakSet[Holder] = WeakSet()
        self._waiting: Counter[int] = Counter()
        self._working = 0
        self._running = 0
        self._limiter: Any = None

    @contextmanager
    def admit(self, holder: Holder, work: int, limit: int, tasks: int) -> Iterator[None]:
        """Wait until `holder` and `work` more bytes fit in `limit`, or until nothing else runs."""
        with self._changed:
            self._waiting[id(holder)] += 1
            try:
                self._changed.wait_for(lambda: self._has_room(holder, work, limit))
            finally:
                self._waiting -= Counter([id(holder)])
            if not self._running:
                side_by_side = max(1, min(tasks, limit // max(1, holder.held + work)))
                self._limit_blas(max(1, CPU_COUNT // side_by_side))
            self._resident.add(holder)
            self._working += work
            self._running += 1
        try:
            yield
        finally:
            with self._changed:
                self._working -= work
                self._running -= 1
                if not self._running:
                    self._limiter.restore_original_limits()
                self._changed.notify_all()

    def _has_room(self, holder: Holder, work: int, limit: int) -> bool:
        others = [other for other in self._resident if other is not holder]
        if self._working + work + holder.held + sum(other.held for other in others) <= limit:
            return True
        if self._running:
            return False
        # Whoever waits for a layer that is already in memory goes first, to save reading it again.
        if holder not in self._resident and any(self._waiting[id(other)] for other in others):
            return False
        while others and work + holder.held + sum(other.held for other in others) > limit:
            evicted = others.pop()
            evicted.forget()
            self._resident.discard(evicted)
        return True

    def _limit_blas(self, threads: int) -> None:
        blas = _blas()
        allowed = min((library["num_threads"] for library in blas.info()), default=1)
        self._limiter = blas.limit(limits=min(threads, allowed))


def _blas() -> ThreadpoolController:
    # Finding the libraries takes milliseconds, and only an import can add one.
    return _find_blas(len(sys.modules))


@lru_cache(maxsize=1)
def _find_blas(_modules: int) -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def on_own_thread(work: Callable[[], None]) -> None:
    """Run `work` on one of as few threads as have ever been needed at once.

    The allocator keeps freed memory for each thread, so layers that took turns on all of dask's
    threads would leave several times the budget behind.
    """
    _threads(os.getpid()).submit(work).result()


@cache
def _threads(_process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CPU_COUNT, "syco")


GATE = Gate()

# glibc returns freed blocks to the system until it has seen one this large freed, and each batch
# would then fault its pages in afresh.
np.empty(30 << 20, np.uint8)
