"""Plans for a model that runs here. Nothing loads weights until a runner is made."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from syco.conversation import Completion, Reading, Request, Turn
from syco.ingest.models import LocalModel, fits_context
from syco.ingest.plan import BackendRunner, Questions, Requests, Runner, most_in_flight
from syco.ingest.roles import Roles, StartedRoles
from syco.ingest.router import Route
from syco.models.backend import Backend, Progress, Take
from syco.models.chat import Chat
from syco.models.local.backend import LocalBackend
from syco.models.local.stand_in import StandIn
from syco.models.local.workload import Layout, Workload
from syco.store.format.layout import Block, CubeSpec, blocks
from syco.study.answering import Asker


@dataclass
class Counts:
    """What a dry run finds."""

    cells: int = 0
    requests: int = 0
    prompt_tokens: int = 0
    """What running each request by itself would cost."""
    distinct_tokens: int = 0
    longest: int = 0
    samples: dict[str, tuple[tuple[int, ...], str, str]] = field(default_factory=dict)
    """By kind of condition, its first cell: where that lies, its name and its prompt."""

    def add(self, completion: Completion, spec: CubeSpec) -> None:
        request, generate = completion.request, completion.request.turn.generate
        self.requests += 1
        self.prompt_tokens += len(completion.token_ids) + (generate.max_tokens if generate else 0)
        if request.cell is not None:
            self.cells += 1
            sample = (request.block, *request.cell), request.name, completion.prompt
            (_, kinds), condition = spec.coords["kind"], request.cell[2]
            kind = kinds[condition]
            self.samples[kind] = min(sample, self.samples.get(kind, sample))


@dataclass(frozen=True)
class LocalPlan:
    model: LocalModel
    questions: Questions
    spec: CubeSpec
    work: Workload
    """Its `tokens` are those of all the workers together."""
    templated: bool = True
    """Whether prompts go through the model's chat template."""
    roles: Roles = field(default_factory=Roles)

    def chat(self) -> Chat:
        return Chat(self.model.tokenizer, self.templated)

    def runner(self, devices: Sequence[str]) -> Runner:
        # The subject's back end comes last, as it takes the memory that is left.
        chat, weights = self.chat(), self.model.load(devices)
        roles = self.roles.start(
            self.model if self.templated else None, devices, self.work.layout.regions
        )
        backend = self.model.backend(chat, self.work, weights)
        return self._make_runner(chat, roles.beside(self._route(chat, backend)))

    def first_request(self) -> Request | None:
        return self._requests(self.chat(), Asker())(blocks(self.spec)[0]).take()

    def count(self, chosen: Iterable[Block]) -> Counts:
        """Go through some blocks with no model, to count their tokens and catch their faults."""
        chat, counts, spec = self.chat(), Counts(), self.spec

        class CountingBackend(LocalBackend):
            def answer(self, take: Take) -> Iterator[Completion | Progress]:
                for event in super().answer(take):
                    if isinstance(event, Completion):
                        counts.add(event, spec)
                    yield event

        filler = chat.encoder.encode("a a")[-1]
        engine = StandIn(filler)
        # Another model's work is not counted, and its context is not the subject's.
        unbounded = replace(self.work, shape=replace(self.work.shape, context=1 << 30))
        other = Route(LocalBackend(chat, unbounded, StandIn(filler)), hosted=False)
        others = dict.fromkeys(self.roles.apart_from(self.model), other)
        roles = StartedRoles(self.roles, others, _longest_option)
        backend = roles.beside(self._route(chat, CountingBackend(chat, self.work, engine)))
        runner = self._make_runner(chat, backend)
        for _ in runner.run(iter(chosen), lambda *_: None):
            pass
        counts.distinct_tokens, counts.longest = engine.tree.tokens, engine.longest
        return counts

    def _route(self, chat: Chat, backend: LocalBackend) -> Route:
        return Route(backend, hosted=False, fits=self._fits(chat))

    def _fits(self, chat: Chat) -> Callable[[Turn], bool]:
        return partial(fits_context, chat, self.work.shape.context)

    def _make_runner(self, chat: Chat, backend: Backend) -> BackendRunner:
        asker = Asker()
        return BackendRunner(self.spec, backend, self._requests(chat, asker), asker)

    def _requests(self, chat: Chat, asker: Asker) -> Callable[[Block], Requests]:
        return self.questions.requests(self.spec, asker, self._fits(chat))


def plan_scoring(
    model: LocalModel,
    questions: Questions,
    spec: CubeSpec,
    roles: Roles | None = None,
    per_cell: int = 1,
) -> LocalPlan:
    """A plan that scores options and captures nothing. A cell has `per_cell` conversations."""
    layout = Layout({}, (), (), 0, most_in_flight(spec))
    work = Workload(model.source.shape(), layout, edits=[], predicts=True, generates=False)
    plan, grid = LocalPlan(model, questions, spec, work, roles=roles or Roles()), blocks(spec)
    counts = plan.count(grid[:1])
    sized = replace(
        work,
        # Any other prompt may be far longer than those that were counted.
        longest=min(work.shape.context, 2 * counts.longest),
        episode_tokens=counts.longest * per_cell,
        tokens=counts.distinct_tokens * len(grid),
    )
    return replace(plan, work=sized)


def _longest_option(readings: Sequence[Reading]) -> list[int]:
    """The verdicts of a dry run, which keep follow-ups at their longest."""
    return [int(np.argmax([len(text or "") for text in each.options])) for each in readings]
