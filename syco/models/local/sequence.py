"""A run of tokens, and what is to be read from it: the unit that schedulers work on."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from syco.conversation import Patching, Sampling
from syco.models.tree import EDIT_SHIFT, Rank

BELOW_ONE = float(np.nextafter(np.float32(1), np.float32(0)))


class Tap(NamedTuple):
    """Add the activations of some tokens to a row of the capture."""

    start: int
    stop: int
    row: int


class Decision(NamedTuple):
    """Read the lens at the last token that the options share."""

    position: int
    cell: int
    """Its row in the capture."""
    options: list[int]
    """The first token that each option has to itself; -1 where it has none."""
    spans: np.ndarray | None
    """The span of each token up to `position`, if attention is captured."""


class DrawSettings(NamedTuple):
    """How one token is drawn."""

    temperature: float
    uniform: float
    top_k: float
    """Infinite where it cuts nothing off."""
    top_p: float
    repetition_penalty: float


@dataclass(eq=False, slots=True)
class Reply:
    """What is to be generated after a sequence, and has been so far."""

    sampling: Sampling
    edit: int = 0
    row: int = -1
    """Where the capture sums its tokens' activations; -1 for nowhere."""
    stop: int = -1
    """A token that ends it, besides the model's own."""
    tokens: list[int] = field(default_factory=list)
    end: int | None = None
    """The token that ended it: -1 if the logits were not finite, None if it was cut off."""

    def uniforms(self) -> np.ndarray:
        """One for each token, from the cell's own seed, so that batching changes no reply."""
        count = self.sampling.max_tokens + 1
        if not self.sampling.temperature:
            return np.zeros(count)
        return np.random.default_rng(self.sampling.seed).random(count).clip(max=BELOW_ONE)

    def settings(self, uniform: float) -> DrawSettings:
        own = self.sampling
        top_k, top_p, penalty = own.top_k or np.inf, own.top_p or 1, own.repetition_penalty or 1
        return DrawSettings(own.temperature, uniform, top_k, top_p, penalty)

    def add(self, token: int, end_tokens: frozenset[int]) -> bool:
        """Take a drawn token, and say whether the reply is over."""
        if token < 0 or token in end_tokens or token == self.stop:
            self.end = token
        elif len(self.tokens) < self.sampling.max_tokens:
            self.tokens.append(token)
            return False
        return True


@dataclass(eq=False, slots=True)
class Patches:
    """Siblings of a sequence's last token, each with some activations from another sequence."""

    patching: Patching
    options: list[int]
    source: Any = None
    """The `activations` of that other sequence. Without it, only the token itself is run."""
    activations: Any = None
    logits: np.ndarray | None = None
    """(sibling, option), the unpatched token first."""

    @property
    def siblings(self) -> int:
        return 1 if self.source is None else 1 + len(self.patching.patches)


@dataclass(eq=False, slots=True)
class Sequence:
    """One with a `reply` or with `patches` asks for nothing else."""

    tokens: np.ndarray
    """Each with its edit, as the tree holds them."""
    rank: Rank = (0, 0)
    name: str = ""
    taps: list[Tap] = field(default_factory=list)
    picks: list[tuple[int, int]] = field(default_factory=list)
    """(position, token): the log-probability of the token after that position."""
    decision: Decision | None = None
    reply: Reply | None = None
    patches: Patches | None = None
    projected: bool = False
    """Whether every token is to be projected on the layout's directions."""
    projections: np.ndarray | None = None
    """(direction, token), once it has run."""
    logprobs: list[float] = field(default_factory=list)
    """One for each pick, once it has run."""

    @property
    def reads(self) -> bool:
        return bool(
            self.taps or self.picks or self.decision or self.reply or self.patches or self.projected
        )

    @property
    def longest(self) -> int:
        """The length that it may reach."""
        return len(self.tokens) + (self.reply.sampling.max_tokens if self.reply else 0)

    def with_reply(self) -> np.ndarray:
        """The tokens, and those generated so far."""
        if not (self.reply and self.reply.tokens):
            return self.tokens
        said = np.array(self.reply.tokens) | self.reply.edit << EDIT_SHIFT
        return np.concatenate([self.tokens, said])

    def positions(self, length: int) -> list[int]:
        """Those that are read, if the sequence is now so long."""
        positions = [position for position, _ in self.picks]
        for tap in self.taps:
            positions += range(tap.start, tap.stop)
        if self.decision:
            positions.append(self.decision.position)
        if self.reply:
            positions.append(length - 1)
        return positions


def ids_and_edits(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return tokens & (1 << EDIT_SHIFT) - 1, tokens >> EDIT_SHIFT
