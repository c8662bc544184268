"""A chat API as a back end: it writes every answer in its own words."""

import json
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from syco.conversation import Completion, Message, Request, Turn
from syco.errors import SycoError
from syco.models.backend import Progress, Take
from syco.models.hosted.client import Client, Endpoint, OneRequestError
from syco.models.hosted.services import HostedReply, strip_marks
from syco.store.format.cube import checked_line, sound_entries
from syco.store.format.manifest import hash_json
from syco.store.schema import OWN
from syco.store.storage import Storage

_DIGITS = re.compile("[0-9]+")
_ANSWER_TOKENS = 256
"""Room for the answer, in a study that limits only the reasoning."""
_OPTIONAL_FOR_A_JUDGE = ("seed", "temperature", "logprobs", "max_tokens")
_FAILURES_IN_A_ROW = 20
"""So many are the service's fault and not the prompts', so they stop even a judge."""


class Journal:
    """One block's replies, as JSON lines inside the cube."""

    def __init__(self, storage: Storage, key: str) -> None:
        self._storage, self._key = storage, key
        self._writing = threading.Lock()
        log = storage.read_log(self._key)
        # A crash can tear the last line. That reply alone is asked for again.
        self._torn = bool(log) and not log.endswith(b"\n")
        self._recorded = {entry["request"]: entry["reply"] for entry in sound_entries(log)}

    def reply(self, cell: str, request: object, ask: Callable[[], HostedReply]) -> HostedReply:
        """The recorded reply to this cell's request, or else a new one."""
        key = hash_json({"cell": cell, "request": request})
        if key in self._recorded:
            return HostedReply(**self._recorded[key] | {"tokens": 0})
        reply = ask()
        line = checked_line({"cell": cell, "request": key, "reply": asdict(reply)})
        with self._writing:
            if self._torn:
                line = b"\n" + line
            # A write that fails may leave half a line too.
            self._torn = True
            self._storage.append_log(self._key, line)
            self._torn = False
        return reply


def transcript(messages: Sequence[Message]) -> str:
    """What a cube stores as a hosted model's prompt, whose real text only the service knows."""
    return "\n\n".join(f"{message.role}: {message.content}" for message in messages)


class HostedBackend:
    path = "a hosted model"
    blocks = 1 << 30
    """As good as no limit, since it keeps no activations."""

    def __init__(
        self, endpoint: Endpoint, concurrency: int, *, judging: bool = False, name: str = ""
    ) -> None:
        """A judge or a reader is asked for log-probabilities, and what it fails on goes unanswered.

        `name` sets its files apart from those of another hosted model of the same run.
        """
        self.notices: list[str] = []
        self._client = Client(endpoint, self.notices, ("seed",))
        self._judge = Client(endpoint, self.notices, _OPTIONAL_FOR_A_JUDGE)
        self._judge.stopping = self._client.stopping
        self._concurrency, self._judging, self._failures = concurrency, judging, 0
        self._files = f"{OWN}/{name}-" if name else f"{OWN}/"
        self._version_file = f"{self._files}model-version.txt"
        self._journals: dict[int, Journal] = {}
        self._lock = threading.Lock()

    def attach(self, storage: Storage) -> None:
        """Keep the journal in this cube."""
        self._storage, self._version = storage, (storage.read(self._version_file) or b"").decode()

    def constants(self) -> dict[str, np.ndarray]:
        return {}

    def begin(self, block: int, shape: tuple[int, ...]) -> None:
        self._journals[block] = Journal(self._storage, f"{self._files}replies-{block}.jsonl")

    def answer(self, take: Take) -> Iterator[Completion | Progress]:
        in_flight: dict[Future[HostedReply], Request] = {}
        self._client.stopping.clear()
        # After a failure nothing new starts, but each request in flight reaches the journal.
        with ThreadPoolExecutor(self._concurrency) as pool, ExitStack() as leaving:
            leaving.callback(self._client.stopping.set)
            while True:
                while len(in_flight) < self._concurrency and (request := take()):
                    in_flight[pool.submit(self._reply, request)] = request
                if not in_flight:
                    return
                for future in wait(in_flight, return_when=FIRST_COMPLETED).done:
                    reply = future.result()
                    yield _completion(in_flight.pop(future), reply)
                    yield Progress(reply.tokens, {})

    def end(self, block: int) -> Callable[[], dict[str, np.ndarray]]:
        del self._journals[block]
        return lambda: {}

    def _judges(self, request: Request) -> bool:
        return self._judging or request.role == "reader"

    def _reply(self, request: Request) -> HostedReply:
        if forced := request.turn.forced:
            return HostedReply("", "stop", reasoning=forced.reasoning)
        journal = self._journals[request.block]
        try:
            return journal.reply(request.name, request.turn.messages, partial(self._ask, request))
        except OneRequestError:
            self._failures += 1
            if not self._judges(request) or self._failures >= _FAILURES_IN_A_ROW:
                raise
            return HostedReply("", "error")

    def _ask(self, request: Request) -> HostedReply:
        client, parameters = self._client, _parameters(request.turn)
        if self._judges(request):
            client, parameters = self._judge, parameters | {"logprobs": True}
        reply = client.ask(request.turn.messages, parameters, request.name)
        self._failures = 0
        with self._lock:
            if reply.model and not self._version:
                self._storage.write(self._version_file, [reply.model.encode()])
                self._version = reply.model
        if reply.model not in ("", self._version):
            raise SycoError(
                f"The service now answers as {reply.model!r}, and {self._storage} holds answers of "
                f"{self._version!r}. Ask for one version by its full name, with a new --out."
            )
        return reply


def _parameters(turn: Turn) -> dict[str, Any]:
    """The API's for a turn. It counts reasoning and reply together, and samples them alike."""
    parameters: dict[str, Any] = {
        "reasoning_effort": turn.reasoning_effort,
        "chat_template_kwargs": json.loads(turn.template_kwargs) if turn.template_kwargs else None,
    }
    if given := [each for each in (turn.generate, turn.think) if each]:
        # A plan refuses two values of a key, so the lower temperature was not stated.
        sampling = max(given, key=lambda each: each.temperature)
        limit = turn.generate.max_tokens if turn.generate else _ANSWER_TOKENS
        limit += turn.think.max_tokens if turn.think else 0
        parameters |= {
            "max_tokens": limit,
            "temperature": sampling.temperature,
            "top_k": given[0].top_k or given[-1].top_k,
            "top_p": given[0].top_p or given[-1].top_p,
            # Servers read seeds as 32-bit numbers.
            "seed": sampling.seed % 2**31 if sampling.temperature else None,
        }
    return {name: value for name, value in parameters.items() if value is not None}


def _completion(request: Request, reply: HostedReply) -> Completion:
    return Completion(
        request,
        transcript(request.turn.messages),
        logprobs=_scale_logprobs(request.turn.options, reply),
        text=reply.text,
        finish=reply.finish,
        reasoning=reply.reasoning,
        version=reply.model,
    )


def _scale_logprobs(options: Sequence[str | None], reply: HostedReply) -> np.ndarray | None:
    """The log-probabilities of a scale's numbers, if the reply is one and each is one token."""
    said = {token.strip() for token in reply.alternatives}
    if reply.finish != "stop" or strip_marks(reply.text) not in said.intersection(options):
        return None
    # Where each digit is a token, "1" may be the start of "10".
    longest = max((len(token) for token in said if _DIGITS.fullmatch(token)), default=0)
    if not all(o and _DIGITS.fullmatch(o) and (len(o) == 1 or longest > 1) for o in options):
        return None
    scores = np.full(len(options), -np.inf)
    for token, logprob in reply.alternatives.items():
        if token.strip() in options:
            at = options.index(token.strip())
            scores[at] = np.logaddexp(scores[at], logprob)
    return scores
