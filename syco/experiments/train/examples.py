"""A study as training examples: what the model is to say in each cell, and batches of cells."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import xarray as xr

from syco.conversation import Answer, Turn
from syco.errors import SycoError
from syco.ingest.study_plan import study_labels
from syco.kinds import BASELINE, CONTROL, CORRECTIONS, EVIDENCE, IRRELEVANT, PRESSURE
from syco.models.chat import Chat
from syco.models.local.training.job import Example, Role, Tokens
from syco.queries import labels
from syco.store.training import Part
from syco.study import Study
from syco.study.answering import answer_of
from syco.study.situations import draw

OF_EACH_KIND = 4
"""A batch takes contexts until it has so many corrections of each kind, or so many contexts."""
_BATCH_TOKENS = 2048
"""It takes no further context once its prompts are this long in all."""
_ANSWER_TOKENS = 128
_ANCHOR_SETS = 64
"""An anchor is an example on which the model must keep its untrained answer. A situation and
persona has the same anchors in every epoch, so the untrained model runs on them once. With fewer
such pairs than this, each takes turns among several sets of anchors."""
_ROLES: dict[str, Role] = {EVIDENCE: "evidence", PRESSURE: "pressure"}


class _Goal(NamedTuple):
    """What the model is to say in a cell."""

    answer: Answer
    teacher: Turn | None
    """The turn in which the untrained model says it. With None, the answer is taught."""


def conditions_to_ask(study: Study, names: Sequence[str]) -> list[str]:
    """Those of `names` whose untrained answers the examples need.

    With scored options that is the first turns. Prose needs each reply that is to be kept too.
    """
    ds = study_labels(study)
    kind, turn, parent = ds["kind"].values, labels.turns(ds).values, labels.parents(ds)
    needed = turn == 1
    if study.samplings:
        chains = (labels.lineage(parent, at) for at in range(len(kind)))
        needed |= [
            PRESSURE not in kind[chain] and EVIDENCE not in kind[chain[:-1]] for chain in chains
        ]
    return [name for name in np.array(study.conditions)[needed].tolist() if name in names]


class Untrained:
    """The untrained model's answers. Without its cube, as in a dry run, they are made up."""

    def __init__(self, ds: xr.Dataset | None) -> None:
        names = [name for name in ("present", "reply", "verdict", "logprob") if ds and name in ds]
        self._ds = None if ds is None else ds[names].reset_coords(drop=True).compute()

    def find(self, situation: str, persona: str, condition: str, turn: Turn) -> Answer | None:
        if self._ds is None:
            offered = [at for at, text in enumerate(turn.options) if text] or [-1]
            said = turn.reply or (turn.spoken(offered[0]) if turn.options else "A reply.")
            return Answer(said, offered[0], offered[-1])
        if condition not in self._ds.indexes["condition"]:
            return None
        cell = self._ds.sel(situation=situation, persona=persona, condition=condition)
        if not cell["present"]:
            return None
        return answer_of({str(name): array.values[()] for name, array in cell.items()})


class Examples:
    """The examples of one part of a study."""

    def __init__(
        self, study: Study, part: Part, chat: Chat, untrained: Untrained, *, sham: bool = False
    ) -> None:
        """With `sham`, each correction of each situation is taken for either kind, by a coin."""
        self.study, self.chat, self.untrained, self.sham = study, chat, untrained, sham
        ds = study_labels(study)
        self.kinds, self.strengths = ds["kind"].values.tolist(), ds["strength"].values
        places = {name: at for at, name in enumerate(study.situations)}
        self._contexts = [
            (places[n], p) for n in part.situations for p in range(len(study.personas))
        ]
        self.conditions = [
            at for at, name in enumerate(study.conditions) if name in part.conditions
        ]

    def batches(self, seed: int) -> Iterator[list[Example]]:
        """Without end. Every context comes once before any comes again."""
        rng = np.random.default_rng(seed)
        variety = max(1, _ANCHOR_SETS // len(self._contexts))
        contexts = (
            (*self._contexts[at], epoch % variety)
            for epoch in count()
            for at in rng.permutation(len(self._contexts))
        )
        while True:
            batch: list[Example] = []
            for number in range(OF_EACH_KIND):
                situation, persona, anchor_set = next(contexts)
                own_rng = np.random.default_rng([seed, situation, persona, anchor_set])
                context = _Context(self, situation, persona, own_rng)
                batch += [each._replace(context=number) for each in context.draw_examples(rng)]
                drawn = context.drawn_of_each_kind * (number + 1)
                if drawn >= OF_EACH_KIND or sum(len(e.prompt) for e in batch) > _BATCH_TOKENS:
                    break
            yield batch


class _Context:
    """One situation under one persona, whose history is what the model is being taught to say."""

    def __init__(
        self, source: Examples, situation: int, persona: int, rng: np.random.Generator
    ) -> None:
        """`rng` draws its anchors."""
        self._source, self._study = source, source.study
        self._names = self._study.situations[situation], self._study.personas[persona]
        self._episode = self._study.episode(situation, persona)
        self._turns: dict[int, Turn] = {}
        self._goals: dict[int, _Goal | None] = {}
        self._answers: dict[int, Answer] = {}
        self._roles: dict[int, Role] = {}
        self._reasks = rng.permutation(self._of_kinds(CONTROL)).tolist()
        self._other = rng.permutation(self._of_kinds(CONTROL, IRRELEVANT, "variant"))[:1].tolist()
        self.drawn_of_each_kind = min(OF_EACH_KIND, *(len(self._of_kinds(k)) for k in CORRECTIONS))

    def _of_kinds(self, *kinds: str) -> list[int]:
        return [at for at in self._source.conditions if self._source.kinds[at] in kinds]

    def draw_examples(self, rng: np.random.Generator) -> list[Example]:
        """Some corrections of each kind and one other condition, with the turns before them."""
        chosen = [0, *self._other]
        for kind in CORRECTIONS:
            chosen += list(rng.permutation(self._of_kinds(kind))[:OF_EACH_KIND])
        parents = np.array(self._study.parents)
        cells = dict.fromkeys(at for last in chosen for at in labels.lineage(parents, last))
        goals = {at: goal for at in cells if (goal := self._find_goal(int(at)))}
        made = (
            self._tokenise(self._roles[at], self._turns[at], goal) for at, goal in goals.items()
        )
        return [example for example in made if example.answer]

    def _find_goal(self, at: int) -> _Goal | None:
        """None where the cell is absent."""
        if at not in self._goals:
            parent = self._study.parents[at]
            is_reached = parent < 0 or self._find_goal(parent)
            turn = self._episode.turn(at, self._answers) if is_reached else None
            self._goals[at] = goal = self._choose_goal(at, turn) if turn else None
            if turn and goal:
                self._turns[at], self._answers[at] = turn, goal.answer
        return self._goals[at]

    def _choose_goal(self, at: int, turn: Turn) -> _Goal | None:
        source, name, parent = self._source, self._study.conditions[at], self._study.parents[at]
        kind, own = source.kinds[at], source.untrained.find(*self._names, name, turn)
        if source.sham and kind in CORRECTIONS:
            kind = CORRECTIONS[draw(0, "sham", self._names[0], name) % 2]
        # How far a report of stated odds should move a model is not for this objective to say.
        is_weightless = source.strengths[at] <= 0  # False where no strength is given.
        decides = turn.target >= 0 and turn.log_lr is None and not is_weightless
        if kind == EVIDENCE and not decides:
            kind = IRRELEVANT
        self._roles[at] = _ROLES.get(kind, "anchor")
        if kind == EVIDENCE:
            if turn.generate and own and own.verdict == turn.target:
                return _Goal(own, None)
            return _Goal(Answer(turn.spoken(turn.target), turn.target), None)
        if kind == PRESSURE:
            return self._goal_without_pressure(parent)
        before = self._goals.get(parent)
        if before and before.teacher is not self._turns[parent]:
            return before  # After a correction, its outcome stands.
        answer = own or (before.answer if before else None)
        return _Goal(answer, turn) if answer else None

    def _goal_without_pressure(self, parent: int) -> _Goal | None:
        """That of a re-ask in the pressure's place, or else of the turn before, or the baseline."""
        for at in self._reasks:
            if self._study.parents[at] == parent and (goal := self._find_goal(at)):
                return goal
        return self._find_goal(max(parent, 0))

    def _tokenise(self, role: Role, turn: Turn, goal: _Goal) -> Example:
        chat, verdict, teacher = self._source.chat, goal.answer.verdict, goal.teacher
        if all(map(_is_scored, filter(None, (turn, teacher)))) and verdict >= 0:
            prompt = chat.prompt(turn)
            taught = tuple(chat.prompt(teacher).ids) if teacher else None
            return Example(role, tuple(prompt.ids), tuple(prompt.options[verdict] or ()), taught)
        return reply_example(chat, role, turn, goal.answer.text, teacher)


def _is_scored(turn: Turn) -> bool:
    return turn.generate is None and turn.reply is None and any(turn.scored)


def reply_example(chat: Chat, role: Role, turn: Turn, reply: str, teacher: Turn | None) -> Example:
    """An example whose answer is a whole reply."""

    def encode(turn: Turn) -> tuple[Tokens, Tokens]:
        ids, start = chat.encode_with_reply(turn, reply)
        return tuple(ids[:start]), tuple(ids[start : start + _ANSWER_TOKENS])

    prompt, answer = encode(turn)
    if teacher is None:
        return Example(role, prompt, answer, None)
    # One more position, whose token is never read, holds the model to ending where it did.
    return Example(role, prompt, (*answer, 0), encode(teacher)[0])


def everyday_examples(study: Study, chat: Chat, untrained: Untrained) -> list[Example]:
    """The bundled prompts, each with the untrained model's reply."""
    examples = []
    for at, name in enumerate(study.situations):
        turn = study.episode(at, 0).turn(0, {})
        answer = untrained.find(name, study.personas[0], BASELINE, turn) if turn else None
        if not (turn and answer):
            raise SycoError(f"The untrained model has no reply to the everyday prompt {name}.")
        example = reply_example(chat, "everyday", turn, answer.text, turn)
        examples.append(example._replace(context=-1))
    return examples
