"""Turns sequences into forward passes over one tree of prefixes, ahead of the device.

What goes into a pass depends on the work alone and never on timing, so equal runs give equal bits.
"""

from collections import deque
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Items
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from syco.models.local.batch import (
    Chains,
    Decode,
    Draw,
    Limits,
    ModelRunner,
    Output,
    Pending,
    Prefill,
    Reads,
    Reply,
    Sequence,
    no_output,
)
from syco.models.local.tree import Node, Rank, TokenTree

_STEPS_BETWEEN_PREFILLS = 16
"""While replies run, a part-filled batch of prompts waits this long for company."""

_PATCHED_CONTEXT = 512
"""Siblings with longer prefixes go in smaller batches, since their scores are held in memory."""

RESERVED = 256
"""Slots that a reply is given at a time. Most end long before a generous `max_tokens`."""


class NoRoomError(Exception):
    """One sequence needs more slots than there are."""

    def __init__(self, slots: int) -> None:
        self.slots = slots


class Scheduler(Protocol):
    tokens: int
    """Computed so far."""

    @property
    def idle(self) -> bool: ...

    def add(self, sequence: Sequence) -> None: ...

    def wants_more(self) -> bool:
        """Whether more sequences would make the next pass fuller."""

    def step(self) -> list[Sequence]:
        """Make some progress, and return the sequences that it finished."""

    def unfinished(self) -> Iterator[tuple[Sequence, float]]:
        """The long work under way, with the share of it that is done."""

    def forget(self, below: Rank) -> None:
        """No sequence of a lower rank will come."""


@dataclass(eq=False, slots=True)
class Running:
    """A reply that is being generated."""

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
    """Where its path starts among those of all running replies."""
    over: bool = False


class DecodeBatch:
    """The replies that are generated together. Each has a seat: its row of state on the device."""

    def __init__(self, tree: TokenTree, seats: int, end_tokens: frozenset[int]) -> None:
        self._tree, self._end_tokens = tree, end_tokens
        self._free_seats = list(reversed(range(seats)))
        self._seated: dict[int, Running] = {}
        self.running: list[Running] = []
        """Those whose prompts have been launched, the oldest first."""
        self._slots: np.ndarray | None = None
        """Their paths end to end; None after one has joined or grown."""
        self._crowded = False
        """Whether one has been preempted since any ended. Meanwhile none may join."""

    @property
    def has_seat(self) -> bool:
        return bool(self._free_seats) and not self._crowded

    @staticmethod
    def slots_to_reserve(reply: Reply | None) -> int:
        return min(RESERVED, reply.sampling.max_tokens - len(reply.tokens)) if reply else 0

    def seat(self, sequence: Sequence, node: Node, path: np.ndarray) -> Running:
        reply, seat = sequence.reply, self._free_seats.pop()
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

    def step(self) -> tuple[Decode, list[Running]] | None:
        """The next pass and the replies in it; None if no reply can go on."""
        if not (going := [each for each in self.running if self._ensure_slot(each)]):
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
        return Decode(chains, np.array(seats), np.array(sampling, np.float32)), going

    def receive(self, replies: list[Running], tokens: Items[int]) -> list[Sequence]:
        """The device runs ahead of this, and ignores a reply from its end token on."""
        ended = [
            each
            for each, token in zip(replies, tokens, strict=True)
            if not each.over and each.reply.add(token, self._end_tokens)
        ]
        if ended:
            self._remove(ended)
            self._crowded = False
        return [each.sequence for each in ended]

    def preempt(self) -> Sequence:
        """Give the youngest's slots to the others. It goes on later from where it is."""
        youngest = self.running[-1]
        # Its last token is drawn but has not been through the model, and will be drawn again.
        del youngest.reply.tokens[youngest.fed :]
        self._remove([youngest])
        self._crowded = True
        return youngest.sequence

    def unfinished(self) -> Iterator[tuple[Sequence, float]]:
        return ((e.sequence, e.fed / (e.reply.sampling.max_tokens + 1)) for e in self.running)

    def _ensure_slot(self, each: Running) -> bool:
        """Whether the reply has tokens left and a slot for the next, allocated now if need be."""
        left = each.reply.sampling.max_tokens - each.fed
        if left <= 0:
            return False
        if len(each.sequence.tokens) + each.fed < len(each.path):
            return True
        if (more := self._tree.allocate(min(left, RESERVED))) is None:
            return False
        each.path, self._slots = np.concatenate([each.path, more]), None
        return True

    def _remove(self, leaving: list[Running]) -> None:
        """Put what each has said in the tree, where its follow-ups will find it."""
        tree = self._tree
        for each in leaving:
            tokens, rank = each.sequence.with_reply(), each.sequence.rank
            node, held = tree.match(tokens, rank)
            end = tree.extend(node, tokens[held:], each.path[held : len(tokens)], rank)
            end.users -= 1
            # It no longer needs its own copies of what the tree held, nor the slots left unused.
            tree.free(np.concatenate([each.path[each.held : held], each.path[len(tokens) :]]))
            each.node.users -= 1
            each.over = True
            del self._seated[each.seat]
            self._free_seats.append(each.seat)
        self.running = [each for each in self.running if not each.over]


class _Chain(NamedTuple):
    """A sequence's tokens and slots, of which those from `start` to `stop` are to be computed."""

    tokens: np.ndarray
    path: np.ndarray
    start: int
    stop: int


class _Admitted(NamedTuple):
    """A sequence that has its slots, and whose rows are queued."""

    sequence: Sequence
    node: Node
    end_row: int
    """It has run once so many rows of the queue have."""


class TreeScheduler:
    """Rows of tokens form one queue, numbered from the start, and passes cut it anywhere."""

    def __init__(self, runner: ModelRunner, limits: Limits, end_tokens: frozenset[int]) -> None:
        self._runner, self._limits = runner, limits
        self._tree = TokenTree(limits.slots)
        self._replies = DecodeBatch(self._tree, limits.seats, end_tokens)
        self._waiting: deque[Sequence] = deque()
        self._queue: deque[_Chain] = deque()
        self._reads = Reads()
        self._admitted: list[_Admitted] = []
        self._patchable: list[_Admitted] = []
        """Those with patches whose prefixes have been launched."""
        self._row_of = np.full(limits.slots, -1)
        """By slot: the row that last computed it, or is queued to."""
        self._projections: np.ndarray | None = None
        self._generated = np.zeros(limits.slots, bool)
        """By slot: whether a step of generation computed it, which projects nothing."""
        self._queued = self._launched = 0
        """Rows, since the start."""
        self._steps = 0
        """Of generation, since the last prefill."""
        self._siblings = 0
        """Rows that the admitted patches will take."""
        self.tokens = 0
        self._in_flight: deque[tuple[Pending, Callable[[Output], list[Sequence]]]] = deque()

    @property
    def idle(self) -> bool:
        busy = self._waiting or self._admitted or self._patchable or self._in_flight
        return not (busy or self._replies.running)

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def wants_more(self) -> bool:
        """Admits what is waiting, to see whether that fills a pass."""
        while max(self._queued - self._launched, self._siblings) < self._limits.batch_tokens:
            if not self._waiting:
                return True
            if not self._admit(self._waiting[0]):
                break
            self._waiting.popleft()
        return False

    def step(self) -> list[Sequence]:
        self.wants_more()
        finished = []
        if not self._launch():
            if self._in_flight:
                finished += self._receive_oldest()
            else:
                self._make_room()
        while len(self._in_flight) >= self._limits.in_flight:
            finished += self._receive_oldest()
        return finished

    def unfinished(self) -> Iterator[tuple[Sequence, float]]:
        return self._replies.unfinished()

    def forget(self, below: Rank) -> None:
        self._tree.forget(below)

    def _receive_oldest(self) -> list[Sequence]:
        """Wait for the oldest pass in flight, and return the sequences that it finished."""
        pending, receive = self._in_flight.popleft()
        return receive(pending())

    def _admit(self, sequence: Sequence) -> bool:
        """Give a sequence its slots and queue its rows, unless memory is full for now."""
        tree, reply = self._tree, sequence.reply
        if reply and not self._replies.has_seat:
            return False
        tokens = (
            sequence.tokens[: -sequence.patches.tail] if sequence.patches else sequence.with_reply()
        )
        node, held = tree.match(tokens, sequence.rank)
        new = len(tokens) - held
        if (slots := tree.allocate(new + self._replies.slots_to_reserve(reply))) is None:
            node.users -= 1
            return False
        node = tree.extend(node, tokens[held:], slots[:new], sequence.rank)
        path, positions = node.path(), sequence.read_positions(len(tokens))
        # Only keys and values are kept, so a token that an earlier pass computed runs again.
        again = [at for at in positions if at < held and self._row_of[path[at]] < self._launched]
        if sequence.projected:
            again += np.flatnonzero(self._generated[path[:held]]).tolist()
        runs = _consecutive_runs(again)
        if new:
            runs.append((held, len(tokens)))
        for start, stop in runs:
            self._queue.append(_Chain(tokens, path, start, stop))
            self._row_of[path[start:stop]] = np.arange(self._queued, self._queued + stop - start)
            self._generated[path[start:stop]] = False
            self._queued += stop - start
        rows = self._row_of[path].tolist()
        self._reads.add(sequence, rows, path)
        if reply:
            running = self._replies.seat(sequence, node, np.concatenate([path, slots[new:]]))
            settings = reply.settings(running.uniforms[len(reply.tokens)])
            self._reads.draws.append(Draw(rows[-1], running.seat, reply.stop, settings, tokens))
        self._siblings += _siblings(sequence)
        self._admitted.append(_Admitted(sequence, node, self._queued))
        return True

    def _launch(self) -> bool:
        """Launch the most urgent pass, and say whether there was any."""
        queued = self._queued - self._launched
        due = queued >= self._limits.batch_tokens or self._steps % _STEPS_BETWEEN_PREFILLS == 0
        if self._patchable:
            self._patch()
        elif self._admitted and due:
            self._prefill(min(queued, self._limits.batch_tokens))
        elif step := self._replies.step():
            self._decode(*step)
        elif self._admitted:
            self._prefill(min(queued, self._limits.batch_tokens))
        else:
            return False
        return True

    def _prefill(self, count: int) -> None:
        start, stop = self._launched, self._launched + count
        reads = self._reads.take(start, stop)
        ending = [each for each in self._admitted if each.end_row <= stop]
        del self._admitted[: len(ending)]
        drawn = self._replies.start([draw.seat for draw in reads.draws])
        self._patchable += [each for each in ending if each.sequence.patches]
        batch = Prefill(*self._take_rows(count), reads) if count else None
        pending = self._runner.prefill(batch) if batch else no_output
        self._launched, self._steps = stop, 0

        def receive(output: Output) -> list[Sequence]:
            reads.deliver(output)
            self.tokens += count
            done = [each for each in ending if not (each.sequence.reply or each.sequence.patches)]
            if batch and output.projections is not None:
                if self._projections is None:
                    shape = len(output.projections), self._limits.slots
                    self._projections = np.empty(shape, np.float32)
                self._projections[:, batch.chains.slot_mapping()] = output.projections
            for sequence, node, _ in done:
                if sequence.projected and self._projections is not None:
                    sequence.projections = self._projections[:, node.path()]
            return _release(done) + self._replies.receive(drawn, output.tokens)

        self._in_flight.append((pending, receive))

    def _take_rows(self, count: int) -> tuple[np.ndarray, Chains]:
        """Take so many rows from the queue."""
        table, runs, paths, row, offset = [], [], [], 0, 0
        while row < count:
            tokens, path, start, stop = self._queue.popleft()
            if stop - start > count - row:
                self._queue.appendleft(_Chain(tokens, path, start + count - row, stop))
                stop = start + count - row
            table.append((row, stop - start, offset, start))
            runs.append(tokens[start:stop])
            paths.append(path[:stop])
            row, offset = row + stop - start, offset + stop
        return np.concatenate(runs), Chains(np.array(table, np.int32), np.concatenate(paths))

    def _decode(self, step: Decode, replies: list[Running]) -> None:
        self._steps += 1
        self._generated[step.chains.slot_mapping()] = True

        def receive(output: Output) -> list[Sequence]:
            self.tokens += sum(not each.over for each in replies)
            return self._replies.receive(replies, output.tokens)

        self._in_flight.append((self._runner.decode(step), receive))

    def _patch(self) -> None:
        """Launch the oldest patches, with as many sequences as can join them and fit."""
        assert not self._replies.running, "Patched sequences borrow the replies' seats."
        first = self._patchable[0].sequence.patches
        assert first
        batch: list[_Admitted] = []
        rest = []
        room, seats = self._limits.batch_tokens, self._limits.seats
        for each in self._patchable:
            sequence = each.sequence
            if room > 0 and len(batch) < seats and first.can_join(sequence.patches):
                batch.append(each)
                room -= _siblings(sequence) * max(1, len(sequence.tokens) // _PATCHED_CONTEXT)
            else:
                rest.append(each)
        self._patchable = rest
        rows = sum(_siblings(each.sequence) for each in batch)
        self._siblings -= rows

        def receive(_: Output) -> list[Sequence]:
            self.tokens += rows
            return _release(batch)

        sequences, paths = [each.sequence for each in batch], [each.node.path() for each in batch]
        self._in_flight.append((self._runner.patch(sequences, paths), receive))

    def _make_room(self) -> None:
        """Nothing can run, and nothing that is running will free a slot."""
        if len(self._replies.running) > 1:
            self._waiting.appendleft(self._replies.preempt())
        elif self._replies.running:
            raise NoRoomError(self._replies.running[0].sequence.max_length)
        elif self._waiting:
            raise NoRoomError(self._waiting[0].max_length)


def _consecutive_runs(positions: list[int]) -> list[tuple[int, int]]:
    """Each run of consecutive positions, as a start and a stop."""
    runs: list[tuple[int, int]] = []
    for position in sorted(set(positions)):
        if runs and runs[-1][1] == position:
            runs[-1] = (runs[-1][0], position + 1)
        else:
            runs.append((position, position + 1))
    return runs


def _release(done: list[_Admitted]) -> list[Sequence]:
    """Let the tree evict their tokens, and return the sequences."""
    for each in done:
        each.node.users -= 1
    return [each.sequence for each in done]


def _siblings(sequence: Sequence) -> int:
    return sequence.patches.rows if sequence.patches else 0
