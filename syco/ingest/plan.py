"""A plan describes a cube without loading weights, and makes the runner that computes it.

Plan -> Runner -> Backend       who answers: a local model, or a hosted one
Questions -> Requests           what is asked: a study, a rubric, or patches
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Protocol, runtime_checkable

import numpy as np

from syco.conversation import Completion, Request, Turn
from syco.models.backend import Backend, RestartError
from syco.store.format.layout import Block, CubeSpec, blocks, raw_bytes
from syco.store.storage import Storage
from syco.study.answering import Asker

IN_FLIGHT_BYTES = 2 << 30
"""Bounds the blocks under way: enough for 2,000 replies of an 8B model at once."""

_MOST_BLOCKS = 64

Advance = Callable[[dict[Block, float], int], None]
"""Told the share that is done of each block under way, and the tokens since its last call."""

Collect = Callable[[], dict[str, np.ndarray]]
"""Gives each per-cell variable of a block. It may wait for a device, so a writer calls it."""


class Runner(Protocol):
    """Computes blocks. Each worker has one."""

    @property
    def notices(self) -> Sequence[str]:
        """What the user should hear once, such as why prefixes are not shared."""

    @property
    def path(self) -> str:
        """How it computes at present, with any speed-ups."""

    def constants(self) -> dict[str, np.ndarray]:
        """The cube's variables that belong to no cell."""

    def run(self, blocks: Iterator[Block], advance: Advance) -> Iterator[tuple[Block, Collect]]:
        """Take blocks as there is room for them, and give each back when it is computed."""


@runtime_checkable
class Journalling(Protocol):
    """A runner or a back end that keeps notes of its own inside the cube."""

    def attach(self, storage: Storage) -> None:
        """Called once, before any block, with the storage that this run has locked."""


class Plan(Protocol):
    """A picklable description of an ingest, made without loading weights."""

    @property
    def spec(self) -> CubeSpec: ...

    def runner(self, devices: Sequence[str]) -> Runner:
        """Load the model on `devices`, such as ["cpu"] or ["cuda:0", "cuda:1"]."""


class Requests(Protocol):
    """One block's requests, and the arrays that their completions fill. A `Walk` is one."""

    @property
    def block(self) -> Block: ...

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the block's cells."""

    @property
    def done(self) -> bool: ...

    def take(self) -> Request | None: ...

    def give(self, completion: Completion) -> None: ...

    def share(self, unfinished: float) -> float:
        """How much of the block is done, counting so many requests' worth of unfinished work."""

    def arrays(self, kept: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The block's variables, with those that the back end kept."""


class Questions(Protocol):
    """What a plan asks of its model. It travels to Ray's workers, so it must be picklable."""

    def requests(
        self, spec: CubeSpec, asker: Asker, fits: Callable[[Turn], bool]
    ) -> Callable[[Block], Requests]:
        """What opens each block's requests. `fits` says whether the model has room for a turn."""


def most_in_flight(spec: CubeSpec) -> int:
    """How many of a cube's blocks a runner works on at once, at most."""
    count = len(blocks(spec))
    return min(count, _MOST_BLOCKS, max(2, IN_FLIGHT_BYTES * count // max(1, raw_bytes(spec))))


class BackendRunner:
    """Keeps a back end supplied with the requests of several blocks at once."""

    def __init__(
        self, spec: CubeSpec, backend: Backend, requests: Callable[[Block], Requests], asker: Asker
    ) -> None:
        self.backend, self._requests, self._asker = backend, requests, asker
        self._most_open = min(most_in_flight(spec), backend.blocks)
        self._open: dict[int, Requests] = {}
        self._notices: list[str] = []

    @property
    def notices(self) -> Sequence[str]:
        given = (*self.backend.notices, *self._asker.notices)
        self._notices += [text for text in given if text not in self._notices]
        return self._notices

    def tell(self, text: str) -> None:
        self._notices = [*self.notices, text]

    def attach(self, storage: Storage) -> None:
        if isinstance(self.backend, Journalling):
            self.backend.attach(storage)

    @property
    def path(self) -> str:
        return self.backend.path

    def constants(self) -> dict[str, np.ndarray]:
        return self.backend.constants()

    def run(self, blocks: Iterator[Block], advance: Advance) -> Iterator[tuple[Block, Collect]]:
        self._open, self._exhausted = {}, False
        while self._open or not self._exhausted:
            shares: dict[Block, float] = {}
            try:
                for event in self.backend.answer(partial(self._take, blocks)):
                    if isinstance(event, Completion):
                        self._open[event.request.block].give(event)
                        continue
                    # A request reports no progress between its reply's end and its completion.
                    # Keeping the maximum stops the bar from moving backwards.
                    shares = {
                        each.block: max(
                            each.share(event.unfinished.get(index, 0)), shares.get(each.block, 0)
                        )
                        for index, each in self._open.items()
                    }
                    advance(shares, event.tokens)
                    yield from self._finished()
                yield from self._finished()
            except RestartError:
                blocks = chain([each.block for each in self._open.values()], blocks)
                self._open, self._exhausted = {}, False

    def _take(self, blocks: Iterator[Block]) -> Request | None:
        """From the oldest block first, so that blocks end, and their keys and values can go."""
        for each in self._open.values():
            if request := each.take():
                return request
        while len(self._open) < self._most_open and not self._exhausted:
            block = next(blocks, None)
            if block is None:
                self._exhausted = True
                break
            each = self._open[block.index] = self._requests(block)
            self.backend.begin(block.index, each.shape)
            if request := each.take():
                return request
        return None

    def _finished(self) -> Iterator[tuple[Block, Collect]]:
        for index in [index for index, each in self._open.items() if each.done]:
            kept, each = self.backend.end(index), self._open.pop(index)
            yield each.block, partial(_collect, each, kept)


def _collect(requests: Requests, kept: Collect) -> dict[str, np.ndarray]:
    return requests.arrays(kept())
