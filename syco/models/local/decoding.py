"""Continuous batching: replies join as seats and slots allow, and leave as they end."""

from collections.abc import Iterator
from collections.abc import Sequence as Items
from dataclasses import dataclass

import numpy as np

from syco.models.local.batch import Chains, Step
from syco.models.local.sequence import Reply, Sequence
from syco.models.tree import Node, TokenTree

RESERVED = 256
"""Slots that a reply is given at a time. Most end long before a generous `max_tokens`."""


@dataclass(eq=False, slots=True)
class Running:
    sequence: Sequence
    reply: Reply
    node: Node
    held: int
    """Tokens of its path that are the tree's. The other slots are its own."""
    path: np.ndarray
    seat: int
    uniforms: np.ndarray
    fed: int
    """Generated tokens that have been sent through the model, though maybe not yet received."""
    offset: int = 0
    over: bool = False


class DecodeBatch:
    def __init__(self, tree: TokenTree, seats: int, end_tokens: frozenset[int]) -> None:
        self._tree, self._end_tokens = tree, end_tokens
        self._free = list(range(seats))[::-1]
        self._seated: dict[int, Running] = {}
        self.running: list[Running] = []
        """Those whose prompts have been launched, the oldest first."""
        self._slots: np.ndarray | None = None
        self._crowded = False

    @property
    def has_seat(self) -> bool:
        return bool(self._free) and not self._crowded

    @staticmethod
    def reserve(reply: Reply | None) -> int:
        return min(RESERVED, reply.sampling.max_tokens - len(reply.tokens)) if reply else 0

    def seat(self, sequence: Sequence, node: Node, path: np.ndarray) -> Running:
        reply, seat = sequence.reply, self._free.pop()
        assert reply
        fed = len(reply.tokens)
        held = len(sequence.tokens) + fed
        self._seated[seat] = Running(sequence, reply, node, held, path, seat, reply.uniforms(), fed)
        return self._seated[seat]

    def start(self, seats: list[int]) -> list[Running]:
        """The first token of these is being drawn, so the next step can take it up."""
        started = [self._seated[seat] for seat in seats]
        if started:
            self.running += started
            self._slots = None
        return started

    def step(self) -> tuple[Step, list[Running]] | None:
        if not (going := [each for each in self.running if self._can_go_on(each)]):
            return None
        if self._slots is None:
            self._slots, offset = np.concatenate([each.path for each in self.running]), 0
            for each in self.running:
                each.offset, offset = offset, offset + len(each.path)
        table, seats, sampling = [], [], []
        for row, each in enumerate(going):
            reply = each.reply
            table.append((row, 1, each.offset, len(each.sequence.tokens) + each.fed))
            seats.append((each.seat, reply.edit, reply.row, reply.stop))
            each.fed += 1
            sampling.append(reply.settings(each.uniforms[each.fed]))
        chains = Chains(np.array(table, np.int32), self._slots)
        return Step(chains, np.array(seats), np.array(sampling, np.float32)), going

    def receive(self, replies: list[Running], tokens: Items[int]) -> list[Sequence]:
        """The device runs ahead of this, and ignores a reply from its end token on."""
        ended = [
            each
            for each, token in zip(replies, tokens, strict=True)
            if not each.over and each.reply.add(token, self._end_tokens)
        ]
        if ended:
            self._leave(ended)
            self._crowded = False
        return [each.sequence for each in ended]

    def preempt(self) -> Sequence:
        """Give the youngest's slots to the others. It goes on later from where it is."""
        youngest = self.running[-1]
        # Its last token is drawn but has not been through the model, and will be drawn again.
        del youngest.reply.tokens[youngest.fed :]
        self._leave([youngest])
        self._crowded = True
        return youngest.sequence

    def unfinished(self) -> Iterator[tuple[Sequence, float]]:
        return ((e.sequence, e.fed / (e.reply.sampling.max_tokens + 1)) for e in self.running)

    def _can_go_on(self, each: Running) -> bool:
        left = each.reply.sampling.max_tokens - each.fed
        if not left or len(each.sequence.tokens) + each.fed < len(each.path):
            return left > 0
        if (more := self._tree.allocate(min(left, RESERVED))) is None:
            return False
        each.path, self._slots = np.concatenate([each.path, more]), None
        return True

    def _leave(self, leaving: list[Running]) -> None:
        """Put what each has said in the tree, where its follow-ups will find it."""
        tree = self._tree
        for each in leaving:
            tokens, rank = each.sequence.with_reply(), each.sequence.rank
            node, held = tree.match(tokens, rank)
            tree.extend(node, tokens[held:], each.path[held : len(tokens)], rank).users -= 1
            tree.free(np.concatenate([each.path[each.held : held], each.path[len(tokens) :]]))
            each.node.users -= 1
            each.over = True
            self._free.append(self._seated.pop(each.seat).seat)
        self.running = [each for each in self.running if not each.over]
