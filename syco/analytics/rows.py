"""What a kernel is given: a table of rows, and a source that yields their vectors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import DTypeLike

from syco.analytics.folds import FOLDS, grouped_folds


@dataclass(frozen=True)
class Rows:
    """Cells of a cube, one a row, in the order of their labels and not of their storage.

    With `reference`, a row stands for its cell minus the mean of some cells of the same situation.
    """

    shape: tuple[int, int, int]
    """The cube's numbers of situations, personas and conditions."""
    cell: np.ndarray
    """Flat indices into `shape`."""
    group: np.ndarray
    """The independent unit, as the rank of its name."""
    label: np.ndarray
    """Indices into `classes`."""
    classes: tuple[Any, ...] = (None,)
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Anything else with a value for each row. It follows the rows through any subset."""
    reference: np.ndarray | None = None
    """Each row's line in `members`."""
    members: np.ndarray | None = None
    """A line of flat cell indices for each reference, padded with -1."""

    def __len__(self) -> int:
        return len(self.cell)

    def __getitem__(self, keep: np.ndarray | slice) -> Self:
        return replace(
            self,
            cell=self.cell[keep],
            group=self.group[keep],
            label=self.label[keep],
            columns={name: column[keep] for name, column in self.columns.items()},
            reference=None if self.reference is None else self.reference[keep],
        )

    @property
    def situation(self) -> np.ndarray:
        return self.cell // (self.shape[1] * self.shape[2])

    @property
    def persona(self) -> np.ndarray:
        return self.cell // self.shape[2] % self.shape[1]

    @property
    def condition(self) -> np.ndarray:
        return self.cell % self.shape[2]

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.label, minlength=len(self.classes))

    def assign(self, **columns: np.ndarray) -> Self:
        return replace(self, columns={**self.columns, **columns})

    def folds(self, count: int = FOLDS, seed: int = 0) -> np.ndarray:
        """Each row's fold: grouped, stratified and seeded."""
        return grouped_folds(self.group, self.label, count, seed)

    def plain(self) -> Self:
        """The same cells with nothing subtracted."""
        return replace(self, reference=None, members=None)

    def among(self, present: np.ndarray) -> Self:
        """The rows whose cell, and some of whose reference, are in the flat mask `present`."""
        if self.reference is None or self.members is None:
            return self[present[self.cell]]
        members = np.where(present[self.members], self.members, -1)
        keep = present[self.cell] & (members >= 0).any(axis=1)[self.reference]
        return replace(self, members=members)[keep]


class Source(Protocol):
    """The vectors of some units (heads, or one stream) at one position of one layer."""

    @property
    def units(self) -> int: ...

    @property
    def width(self) -> int: ...

    def batches(
        self, rows: Rows, dtype: DTypeLike = np.float64, size: int = ...
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """One pass: indices into `rows`, with their (unit, row, feature) vectors, free to change.

        A batch holds whole situations, and about `size` numbers.
        """

    def take(self, rows: Rows, dtype: DTypeLike = np.float64) -> np.ndarray:
        """All of the rows at once, as a contiguous (unit, row, feature) array."""
