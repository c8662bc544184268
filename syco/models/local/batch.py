"""What a scheduler hands to a model runner and gets back: arrays on the host, and no tensors."""

from collections.abc import Callable
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from syco.models.faults import NonFiniteError
from syco.models.local.sequence import DrawSettings, Sequence
from syco.models.sites import Place

NOT_FINITE_REMEDY = "Check the weights and any intervention, or try --dtype float32."


@dataclass(frozen=True)
class Limits:
    batch_tokens: int
    slots: int
    """Tokens whose keys and values fit in memory. One more slot takes what padding writes."""
    seats: int
    """Replies that are generated at once. One more seat is for padding."""
    in_flight: int = 1
    """Passes that are launched before the host waits for the first."""
    states: int = 0
    """States of the recurrent layers that are kept where conversations fork."""
    blocks: int = 1
    """Blocks whose activations the device holds at once."""


class Draw(NamedTuple):
    row: int
    seat: int
    stop: int
    settings: DrawSettings
    tokens: np.ndarray
    """All that come before it, for a repetition penalty."""


class Output(NamedTuple):
    logprobs: Items[float] = ()
    """One for each pick."""
    tokens: Items[int] = ()
    """One for each draw; -1 where the logits are not finite."""
    fault: tuple[Place, int] | None = None
    """The first place, and the first tap there, whose activations are not finite."""
    projections: np.ndarray | None = None
    """(direction, row), if the layout has directions."""


@dataclass
class Reads:
    """What is wanted of some rows of tokens."""

    taps: list[tuple[list[int], int, Sequence]] = field(default_factory=list)
    """(rows, the capture's row that they are added to, whose)"""
    picks: list[tuple[int, int, Sequence, int]] = field(default_factory=list)
    """(row, token, whose, which of its picks)"""
    decisions: list[tuple[int, Sequence, np.ndarray]] = field(default_factory=list)
    """(row, whose, the slots of its path)"""
    draws: list[Draw] = field(default_factory=list)

    def add(self, sequence: Sequence, rows: list[int], path: np.ndarray) -> None:
        """Want what `sequence` wants, given the row of each of its tokens."""
        sequence.logprobs = [np.nan] * len(sequence.picks)
        self.taps += [(rows[start:stop], row, sequence) for start, stop, row in sequence.taps]
        self.picks += [(rows[at], id_, sequence, n) for n, (at, id_) in enumerate(sequence.picks)]
        if sequence.decision:
            self.decisions.append((rows[sequence.decision.position], sequence, path))

    def take(self, start: int, stop: int) -> "Reads":
        """Remove those of the rows before `stop`, and return them numbered from `start`."""
        taken = Reads(
            [
                (inside, row, sequence)
                for rows, row, sequence in self.taps
                if (inside := [each - start for each in rows if each < stop])
            ],
            [(row - start, *rest) for row, *rest in self.picks if row < stop],  # type: ignore[misc]
            [(row - start, *rest) for row, *rest in self.decisions if row < stop],  # type: ignore[misc]
            [draw._replace(row=draw.row - start) for draw in self.draws if draw.row < stop],
        )
        self.taps = [
            ([each for each in rows if each >= stop], row, sequence)
            for rows, row, sequence in self.taps
            if max(rows) >= stop
        ]
        self.picks = [pick for pick in self.picks if pick[0] >= stop]
        self.decisions = [decision for decision in self.decisions if decision[0] >= stop]
        self.draws = [draw for draw in self.draws if draw.row >= stop]
        return taken

    def predicting(self) -> np.ndarray:
        """The rows whose logits are needed, in order."""
        return np.unique([read[0] for read in (*self.picks, *self.draws)]).astype(np.int64)

    def rows(self) -> np.ndarray:
        """All that are read, in order."""
        rows = [row for tap in self.taps for row in tap[0]] + [d[0] for d in self.decisions]
        return np.union1d(np.array(rows, np.int64), self.predicting())

    def deliver(self, output: Output) -> None:
        if output.fault:
            (site, layer), tap = output.fault
            raise NonFiniteError(
                f"{self.taps[tap][2].name}: {site} is not finite in layer {layer}. "
                + NOT_FINITE_REMEDY
            )
        for (_, _, sequence, number), logprob in zip(self.picks, output.logprobs, strict=True):
            sequence.logprobs[number] = logprob


@dataclass(frozen=True)
class Chains:
    """A pass's rows as runs of consecutive tokens, each with the slots of all that it sees."""

    table: np.ndarray
    """(chain, 4): its first row, its rows, where its path starts in `slots`, its first depth."""
    slots: np.ndarray
    """The paths end to end, each from the first token on."""

    def depths(self) -> np.ndarray:
        first, rows, _, depth = self.table.T
        return np.arange(rows.sum()) + np.repeat(depth - first, rows)

    def own(self) -> np.ndarray:
        """The slot of each row."""
        return self.slots[np.repeat(self.table[:, 2], self.table[:, 1]) + self.depths()]

    def path(self, row: int) -> np.ndarray:
        """The slots of a row's ancestors, and its own."""
        first, _, start, depth = self.table[self.table[:, 0].searchsorted(row, "right") - 1]
        return self.slots[start : start + depth + row - first + 1]


@dataclass(frozen=True)
class Prefill:
    tokens: np.ndarray
    chains: Chains
    reads: Reads


@dataclass(frozen=True)
class Step:
    """One more token of each reply. The tokens themselves are on the device, by seat."""

    chains: Chains
    """`slots` is the same object for as long as no reply joins or grows."""
    seats: np.ndarray
    """(reply, 4): its seat, its edit, its row in the capture or -1, its own stop token."""
    sampling: np.ndarray
    """(reply, 5): its `DrawSettings` for this step."""


Pending = Callable[[], Output]
"""Waits for a pass. Launching one never waits."""


class ModelRunner(Protocol):
    def prefill(self, batch: Prefill) -> Pending: ...

    def decode(self, step: Step) -> Pending: ...

    def patch(self, sequences: list[Sequence], paths: list[np.ndarray]) -> Pending:
        """Run the same `patches` on each, given the slots of all its tokens but the last."""
