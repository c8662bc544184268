"""Reading rows out of the chunks of one layer."""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from dask.core import get
from numpy.typing import DTypeLike

from syco.analytics.rows import Rows

BATCH = 1 << 21
"""Numbers in a batch, unless a kernel asks for another size."""


@dataclass(frozen=True)
class Recipe:
    """The part of a dask graph that makes one chunk."""

    graph: Mapping[Any, Any]
    key: Any


class Chunks:
    """The chunks that hold every cell of a layer, shared by all the kernels that read it.

    Recipes are run on first use, and up to `held` bytes of their chunks are kept: all of them if
    the layer is `whole`, and otherwise those of the situations being read.
    """

    def __init__(
        self,
        sizes: tuple[tuple[int, ...], ...],
        parts: list[Any],
        held: int = 0,
        whole: bool = True,
    ) -> None:
        self.sizes, self.parts, self.held, self.whole = sizes, parts, held, whole
        self.grid = tuple(map(len, sizes))
        self._kept: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()
        self._owner = [np.repeat(np.arange(len(s)), s) for s in sizes]
        self._start = [np.cumsum((0, *s)) for s in sizes]

    def __reduce__(self) -> tuple[Any, ...]:
        return Chunks, (self.sizes, self.parts, self.held, self.whole)

    def __sizeof__(self) -> int:
        return sum(getattr(part, "nbytes", 0) for part in self.parts)

    def forget(self) -> None:
        self._kept = {}

    def __getitem__(self, number: int) -> np.ndarray:
        part = self.parts[number]
        if not isinstance(part, Recipe):
            return part
        with self._lock:
            if number in self._kept:
                return self._kept[number]
            chunk = np.ascontiguousarray(get(part.graph, [part.key])[0])
            if not self.whole:
                across = self.grid[1] * self.grid[2]
                self._kept = {
                    n: c for n, c in self._kept.items() if n // across == number // across
                }
            if self.whole or sum(c.nbytes for c in self._kept.values()) + chunk.nbytes <= self.held:
                self._kept[number] = chunk
            return chunk

    def locate(self, cell: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's chunk, and its (situation, persona, condition) inside that chunk."""
        index = np.unravel_index(cell, [len(owner) for owner in self._owner])
        owners = [owner[i] for owner, i in zip(self._owner, index, strict=True)]
        inside = [i - start[o] for i, start, o in zip(index, self._start, owners, strict=True)]
        return np.ravel_multi_index(owners, self.grid), np.array(inside)


@dataclass(frozen=True)
class Slab:
    """A `Source` over chunks: some units at one position of one layer."""

    chunks: Chunks
    position: int
    layer: int
    """Indices inside a chunk."""
    heads: np.ndarray
    """Which units these are."""
    width: int

    @property
    def units(self) -> int:
        return len(self.heads)

    def batches(
        self, rows: Rows, dtype: DTypeLike = np.float64, size: int = BATCH
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        number, inside = self.chunks.locate(rows.cell)
        for where in _whole_situations(rows, max(1, size // (self.units * self.width))):
            where = where[np.argsort(number[where], kind="stable")]
            x = self._gather(number[where], inside[:, where])
            if rows.reference is not None and rows.members is not None:
                lines, line = np.unique(rows.reference[where], return_inverse=True)
                reference = self._means(rows.members[lines])
                x = x.astype(np.result_type(x, reference, dtype), copy=False)
                x -= reference[line]
            yield where, x.astype(dtype, copy=False).transpose(1, 0, 2)

    def take(self, rows: Rows, dtype: DTypeLike = np.float64) -> np.ndarray:
        out = np.empty((self.units, len(rows), self.width), dtype)
        for where, x in self.batches(rows, np.result_type(dtype), size=BATCH // 8):
            out[:, where] = x
        return out

    def finite(self, cell: np.ndarray) -> np.ndarray:
        """(cell, unit): whether there are numbers there. An absent vector is NaN throughout."""
        number, inside = self.chunks.locate(cell)
        order = np.argsort(number, kind="stable")
        out = np.empty((len(cell), self.units), bool)
        for run in _runs(number[order]):
            first = self.chunks[number[order[run.start]]][..., self.position, self.layer, :, 0]
            out[order[run]] = np.isfinite(first[tuple(inside[:, order[run]])][:, self.heads])
        return out

    def of(self, heads: np.ndarray) -> "Slab":
        return replace(self, heads=heads)

    def _gather(self, number: np.ndarray, inside: np.ndarray) -> np.ndarray:
        """(row, unit, feature) for cells that are sorted by chunk."""
        pieces = []
        for run in _runs(number):
            chunk = self.chunks[number[run.start]][:, :, :, self.position, self.layer]
            if self.units == chunk.shape[3]:
                pieces.append(chunk[tuple(inside[:, run])])
            else:
                pieces.append(chunk[(*inside[:, run, None], self.heads)])
        dtype = np.result_type(pieces[0], np.float32)
        if len(pieces) == 1:
            return pieces[0].astype(dtype, copy=False)
        return np.concatenate(pieces, dtype=dtype)

    def _means(self, members: np.ndarray) -> np.ndarray:
        line, column = np.nonzero(members >= 0)
        number, inside = self.chunks.locate(members[line, column])
        order = np.argsort(number, kind="stable")
        x = self._gather(number[order], inside[:, order])
        if len(line) == len(members):
            return x if (order[1:] > order[:-1]).all() else x[np.argsort(order)]
        return np.stack(
            [x[line[order] == i].mean(axis=0, dtype=np.float64) for i in range(len(members))]
        )


def _runs(values: np.ndarray) -> list[slice]:
    edges = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1), len(values)]
    return [slice(start, stop) for start, stop in pairwise(edges) if stop > start]


def _whole_situations(rows: Rows, length: int) -> list[np.ndarray]:
    order = np.argsort(rows.cell, kind="stable")
    situation = rows.situation[order]
    return [order[run] for run in _runs(np.searchsorted(situation, situation) // length)]
