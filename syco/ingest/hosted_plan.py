"""Plans for a model behind a chat API. Nothing is sent until a runner is made."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from syco.ingest.models import HostedModel
from syco.ingest.plan import Advance, BackendRunner, Collect, Questions, Requests, most_in_flight
from syco.ingest.roles import Roles
from syco.ingest.router import Route
from syco.models.backend import Backend
from syco.store.format.layout import Block, CubeSpec, blocks
from syco.study.answering import Asker


@dataclass(frozen=True)
class HostedPlan:
    model: HostedModel
    questions: Questions
    spec: CubeSpec
    judging: bool = False
    """A judge is asked for log-probabilities, and what it fails on goes unanswered."""
    roles: Roles = field(default_factory=Roles)

    def requests(self, asker: Asker | None = None) -> Callable[[Block], Requests]:
        # Only the server knows the model's context, so every turn is sent.
        return self.questions.requests(self.spec, asker or Asker(hosted=True), lambda turn: True)

    def runner(self, devices: Sequence[str]) -> "HostedRunner":
        asker = Asker(hosted=True)
        roles = self.roles.start(self.model, devices, most_in_flight(self.spec))
        backend = roles.beside(Route(self.model.backend(judging=self.judging), hosted=True))
        return HostedRunner(self.spec, backend, self.requests(asker), asker)


class HostedRunner(BackendRunner):
    """Says how many replies could not be read."""

    def __init__(
        self,
        spec: CubeSpec,
        backend: Backend,
        requests: Callable[[Block], Requests],
        asker: Asker,
    ) -> None:
        super().__init__(spec, backend, requests, asker)
        self._blocks = len(blocks(spec))

    def run(self, blocks: Iterator[Block], advance: Advance) -> Iterator[tuple[Block, Collect]]:
        warned = False
        for block, collect in super().run(blocks, advance):
            # Speak early, while a bad wording is still cheap.
            if not warned and block.index < self._blocks - 1 and self._asker.unread():
                self.tell(f"So far, {self._asker.unread()}")
                warned = True
            yield block, collect
        if unread := self._asker.unread():
            self.tell(f"In this run, {unread}")
