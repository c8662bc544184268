"""One back end in front of several: the subject's, the reader's and the simulated user's."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from syco.conversation import (
    HOSTED_JUDGE,
    Completion,
    Reading,
    Request,
    Role,
    Turn,
    break_control_tokens,
)
from syco.ingest.plan import Journalling
from syco.models.backend import Backend, Progress, RestartError, Take
from syco.store.identity import key_of
from syco.store.storage import Storage
from syco.study.reading import chosen_verdict, reader_turn
from syco.verdicts import NO_VERDICT

Read = Callable[[Sequence[Reading]], Sequence[int]]
"""A reader that is no chat model. It gives the verdict of each reading."""

Events = Iterator[Completion | Progress]

_READINGS_AT_ONCE = 64
_REQUESTS_AT_ONCE = 1024
"""Another chat model's queue is run when it is this long, or when the subject is idle."""


@dataclass(frozen=True)
class Route:
    """The chat model that has a role."""

    backend: Backend
    """It may be the subject's own."""
    hosted: bool
    fits: Callable[[Turn], bool] = lambda turn: True


class Router:
    """Sends each request to the model that has its role. Equal readings are read once."""

    def __init__(self, subject: Backend, routes: Mapping[Role, Route], read: Read | None) -> None:
        """`read` is the reader where `routes` has none."""
        self._subject, self._routes, self._read = subject, routes, read
        self._others = [
            b for b in dict.fromkeys(r.backend for r in routes.values()) if b is not subject
        ]
        self._verdicts: dict[int, int] = {}
        self._shapes: dict[int, tuple[int, ...]] = {}
        self._forget_requests()

    def _forget_requests(self) -> None:
        self._ready: deque[Completion] = deque()
        self._unread: list[Reading] = []
        self._queues: dict[Backend, list[Request]] = {other: [] for other in self._others}
        self._awaiting: dict[Reading, list[Request]] = {}
        """The requests for each reading that is under way."""
        self._originals: dict[Request, Request] = {}
        """Each request as a chat model was sent it, and as it came."""

    @property
    def notices(self) -> Sequence[str]:
        return [text for backend in (self._subject, *self._others) for text in backend.notices]

    @property
    def path(self) -> str:
        return self._subject.path

    @property
    def blocks(self) -> int:
        return min(backend.blocks for backend in (self._subject, *self._others))

    def attach(self, storage: Storage) -> None:
        for backend in (self._subject, *self._others):
            if isinstance(backend, Journalling):
                backend.attach(storage)

    def constants(self) -> dict[str, np.ndarray]:
        return self._subject.constants()

    def begin(self, block: int, shape: tuple[int, ...]) -> None:
        self._shapes[block] = shape
        for backend in (self._subject, *self._others):
            backend.begin(block, shape)

    def end(self, block: int) -> Callable[[], dict[str, np.ndarray]]:
        del self._shapes[block]
        for other in self._others:
            other.end(block)
        return self._subject.end(block)

    def answer(self, take: Take) -> Events:
        try:
            while True:
                for event in self._subject.answer(partial(self._take_for_subject, take)):
                    yield from self._pass_on(event)
                    yield from self._run_others(subject_is_idle=False)
                if not (self._ready or self._unread or any(self._queues.values())):
                    return
                yield from self._run_others(subject_is_idle=True)
                yield Progress(0, {})
        except RestartError:
            # The subject has lost its unfinished blocks, and they will all begin again.
            for other in self._others:
                for block in self._shapes:
                    other.end(block)
            self._shapes = {}
            self._forget_requests()
            raise

    def _take_for_subject(self, take: Take) -> Request | None:
        """The next request for the subject's back end. Those for others are set aside."""
        while request := take():
            if request.role == "subject":
                return request
            if sent := self._prepare(request):
                backend = self._routes[request.role].backend
                if backend is self._subject:
                    return sent
                self._queues[backend].append(sent)
        return None

    def _prepare(self, request: Request) -> Request | None:
        """The request as its chat model is to be sent it; None if no chat model is."""
        turn, reading = request.turn, request.reading
        if reading and not self._is_new(request, reading):
            return None
        if reading and "reader" not in self._routes:
            self._unread.append(reading)
            return None
        route = self._routes[request.role]
        if reading:
            turn = replace(reader_turn(reading), generate=HOSTED_JUDGE if route.hosted else None)
            if not route.fits(turn):
                self._settle(reading, NO_VERDICT)
                return None
        if route.hosted:
            shown = [m._replace(content=break_control_tokens(m.content)) for m in turn.messages]
            turn = replace(turn, messages=tuple(shown))
        sent = replace(request, turn=turn)
        self._originals[sent] = request
        return sent

    def _is_new(self, request: Request, reading: Reading) -> bool:
        """Have the request wait for its reading, and say whether that has yet to be begun."""
        waiting = self._awaiting.setdefault(reading, [])
        waiting.append(request)
        if (known := self._verdicts.get(key_of(reading))) is not None:
            self._settle(reading, known)
            return False
        return len(waiting) == 1

    def _settle(self, reading: Reading, verdict: int) -> None:
        self._verdicts[key_of(reading)] = verdict
        for request in self._awaiting.pop(reading):
            self._ready.append(Completion(request, "", verdict=verdict))

    def _pass_on(self, event: Completion | Progress) -> Events:
        if isinstance(event, Progress) or event.request.role == "subject":
            yield event
        else:
            request = self._originals.pop(event.request)
            if request.reading:
                self._settle(request.reading, chosen_verdict(request.reading, event))
            else:
                self._ready.append(replace(event, request=request))
        yield from self._drain()

    def _drain(self) -> Events:
        while self._ready:
            yield self._ready.popleft()

    def _run_others(self, *, subject_is_idle: bool) -> Events:
        """Answer the requests that have been set aside, if that is worth a pause."""
        if self._unread and (subject_is_idle or len(self._unread) >= _READINGS_AT_ONCE):
            assert self._read
            readings, self._unread = self._unread, []
            for reading, verdict in zip(readings, self._read(readings), strict=True):
                self._settle(reading, verdict)
        yield from self._drain()
        for backend, queue in self._queues.items():
            if queue and (subject_is_idle or len(queue) >= _REQUESTS_AT_ONCE):
                yield from self._run(backend, queue)

    def _run(self, backend: Backend, queue: list[Request]) -> Events:
        """Have another model answer all of its queue."""
        while queue:
            try:
                for event in backend.answer(partial(next, iter(queue), None)):
                    yield from self._pass_on(event)
            except RestartError:
                for block, shape in self._shapes.items():
                    backend.begin(block, shape)
            queue[:] = [request for request in queue if request in self._originals]
