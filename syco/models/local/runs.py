"""A pass's work in the recurrent layers, as batches of runs of tokens that start from kept states.

A recurrent layer cannot look up its ancestors as attention does: it needs its state after them.
States are large, so one is kept only where conversations fork and near the end of a long run. The
pool holds each token's input to the layer, so any other state can be computed from an earlier one.
What is kept therefore changes the speed, and never the result.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from syco.models.local.batch import Chains

STRIDE = 16
"""States are kept at multiples of this depth, so that runs have few lengths and batch well."""

_NONE = -1


class End(NamedTuple):
    """Asks for the state after some tokens, in a row of the table."""

    path: np.ndarray
    row: int


@dataclass(frozen=True)
class RunBatch:
    slots: np.ndarray
    """(run, token). A run whose last state is not kept may be padded at its end."""
    sources: np.ndarray | None
    """The table's row with each run's first state. None for runs that begin a conversation."""
    targets: np.ndarray | None
    """The rows that take their last states, if those are kept."""


@dataclass(frozen=True)
class RunPlan:
    batches: list[RunBatch]
    """Each needs only the states of those before it."""
    order: np.ndarray
    """Where each row of the pass lies among the batches' flattened tokens."""


class _Run(NamedTuple):
    slots: np.ndarray
    rows: np.ndarray
    """The rows of the pass that its last tokens are. Those before are only for the state."""
    source: int
    target: int
    level: float
    """It follows the runs of lower levels."""


class StateCache:
    """Which rows of the table of states hold the state after which slots."""

    def __init__(self, rows: range, most_runs: int, most_tokens: int) -> None:
        """`most_runs` and `most_tokens` bound a batch."""
        self._free = list(rows)[::-1]
        self._most_runs, self._most_tokens = most_runs, most_tokens
        self._rows: OrderedDict[int, int] = OrderedDict()
        """By slot, the least recently used first."""
        self._levels: dict[int, int] = {}
        """By slot, for the states that this pass uses: the level after which each is there."""

    def forget(self, slots: np.ndarray) -> None:
        """These slots are being given to other tokens."""
        for slot in sorted(self._rows.keys() & set(slots.tolist())):
            self._free.append(self._rows.pop(slot))

    def plan(self, chains: Chains | None, ends: Sequence[End] = ()) -> RunPlan:
        """The runs that give the output of every row of `chains`, and the states of `ends`."""
        wanted = [(end.path, np.empty(0, np.int64), end.row) for end in ends]
        if chains:
            self.forget(chains.own())
            wanted[:0] = [
                (chains.slots[start : start + depth + count], first + np.arange(count), _NONE)
                for first, count, start, depth in chains.table.tolist()
            ]
        self._levels, forks = {}, set()
        for path, rows, _ in wanted:
            start = _start(path, rows)
            # Mark it as in use now, so that no new state takes its row.
            self._last_kept(path, start)
            forks |= {int(path[depth - 1]) for depth in _depths_to_keep(start, len(path))}
        runs = [run for each in wanted for run in self._runs(*each, forks)]
        batches, order, done = [], np.empty(sum(len(run.rows) for run in runs), np.int64), 0
        for batch in self._batched(runs):
            batches.append(_padded(batch))
            for run in batch:
                order[run.rows] = done + np.arange(len(run.slots) - len(run.rows), len(run.slots))
                done += batches[-1].slots.shape[1]
        return RunPlan(batches, order)

    def _runs(
        self, path: np.ndarray, rows: np.ndarray, target: int, forks: set[int]
    ) -> Iterator[_Run]:
        """From the last kept state to the end of `path`, cut wherever a state is to be kept."""
        at, first = self._last_kept(path, _start(path, rows)), len(path) - len(rows)
        source, level = _NONE, 0
        if at:
            source, level = self._rows[int(path[at - 1])], self._levels[int(path[at - 1])]
        for depth in range(at + STRIDE, len(path) + (target == _NONE), STRIDE):
            slot = int(path[depth - 1])
            if slot in forks and slot not in self._rows and self._make_room():
                level += 1
                self._rows[slot], self._levels[slot] = self._free.pop(), level
                own = rows[max(0, at - first) : max(0, depth - first)]
                yield _Run(path[at:depth], own, source, self._rows[slot], level)
                at, source = depth, self._rows[slot]
        if at < len(path):
            yield _Run(path[at:], rows[max(0, at - first) :], source, target, np.inf)

    def _last_kept(self, path: np.ndarray, most: int) -> int:
        """The depth of the last kept state within `most` tokens of `path`; 0 if there is none."""
        for depth in range(most, 0, -STRIDE):
            if (slot := int(path[depth - 1])) in self._rows:
                self._rows.move_to_end(slot)
                self._levels.setdefault(slot, 0)
                return depth
        return 0

    def _make_room(self) -> bool:
        """Whether a row is free, if need be by dropping a state that this pass does not use."""
        if self._rows and not self._free and next(iter(self._rows)) not in self._levels:
            self._free.append(self._rows.popitem(last=False)[1])
        return bool(self._free)

    def _batched(self, runs: list[_Run]) -> Iterator[list[_Run]]:
        alike = defaultdict(list)
        for run in runs:
            # Padding would change the last state, but no output before it.
            kept = run.target != _NONE
            length = len(run.slots) if kept else -(-len(run.slots) // STRIDE) * STRIDE
            alike[run.level, length, kept, run.source == _NONE].append(run)
        for (_, length, _, _), group in sorted(alike.items()):
            size = max(1, min(self._most_runs, self._most_tokens // length))
            for start in range(0, len(group), size):
                yield group[start : start + size]


def _start(path: np.ndarray, rows: np.ndarray) -> int:
    """The last depth that may have a state from which to compute the end of `path`."""
    return (len(path) - max(1, len(rows))) // STRIDE * STRIDE


def _depths_to_keep(start: int, length: int) -> list[int]:
    """Where new tokens leave the tree, and shortly before their end if they are many. A follow-up
    often leaves a few tokens before the end, since templates write past turns differently."""
    late = length // STRIDE * STRIDE - STRIDE
    depths = [start, late] if late - start >= 2 * STRIDE else [start]
    return [depth for depth in depths if depth]


def _padded(runs: list[_Run]) -> RunBatch:
    slots = np.empty((len(runs), max(len(run.slots) for run in runs)), np.int64)
    for row, run in zip(slots, runs, strict=True):
        row[:] = run.slots[-1]
        row[: len(run.slots)] = run.slots
    return RunBatch(
        slots,
        None if runs[0].source == _NONE else np.array([run.source for run in runs]),
        None if runs[0].target == _NONE else np.array([run.target for run in runs]),
    )
