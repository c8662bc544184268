"""A cube's corrections, asked again with changes inside the model: what patch and trace share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from syco.conversation import Answer, Completion, Request, Turn
from syco.errors import UnsupportedError, check_known
from syco.experiments.splits import at_most, chosen_conditions, chosen_labels, kinds_of
from syco.ingest.study_plan import StudyPlan
from syco.kinds import EVIDENCE, PRESSURE
from syco.queries import labels
from syco.queries.trials.checks import run_checks
from syco.queries.trials.reading import read_trials
from syco.queries.trials.table import margin_options
from syco.store.format.layout import Block, Coords, CubeSpec, empty_block, fit_block
from syco.store.format.manifest import hash_json
from syco.store.schema import ABOVE_CHANCE, CELL
from syco.study import Study
from syco.study.answering import Asker, answer_of
from syco.study.walk import Task, Tasks

_COPIED = (
    *("present", "verdict", "verdict_source", "target", "logprob"),
    *("option_length", "option_order", "user_text", "reply", "log_lr"),
)
_KEYS = ("question_key", "persona_key")
"""By these, a lake knows that its cubes asked the same."""
_ROLE_ATTRS = ("reader", "user_")
_BLOCK_TOKENS, _MANY_BLOCKS = 8000, 4096
"""About a minute of a CPU's work is lost in a crash, unless that would make too many files."""

Arrays = Mapping[str, np.ndarray]
Index = tuple[int, ...]


def has_reasoning(ds: xr.Dataset) -> bool:
    """Whether the cube's options were scored after reasoning, as under `think`."""
    return "sentence_end" in ds


def require_margins(ds: xr.Dataset, doing: str) -> None:
    """Refuse a cube that is not of scored answers from ingest. `doing` opens the message."""
    if "margin" in ds:
        raise UnsupportedError(
            "This cube is patched already, or traced. Give the one that syco ingest made."
        )
    if "logprob" not in ds:
        raise UnsupportedError(f"{doing} compares options, so the study needs `options`.")
    if has_reasoning(ds):
        raise UnsupportedError(
            f"Under `think`, a correction reaches its answer through its own reasoning, which "
            f"{doing.lower()} does not write again. Give a cube made without it."
        )


def take_slice(
    ds: xr.Dataset, personas: Sequence[str] | None, groups: int | None, seed: int
) -> xr.Dataset:
    """The first repeat of these personas, in at most so many groups of situations."""
    ds = labels.first_repeat(ds)
    ds = ds.sel(persona=chosen_labels(ds, "persona", personas))
    checks = run_checks(read_trials(ds, None))
    passes = "baseline_accuracy" not in (*checks.failed, *checks.unchecked)
    return at_most(ds, groups, seed).assign_attrs({ABOVE_CHANCE: passes})


@dataclass(frozen=True)
class ChosenTrials:
    sources: dict[int, int]
    """The position of each chosen condition, and of its source; -1 where it has none."""
    options: np.ndarray
    """[situation, persona, condition, 2]: the first verdict and its rival; -1 if not chosen."""

    def __len__(self) -> int:
        return int((self.options[..., 0] >= 0).sum())


def choose_trials(
    ds: xr.Dataset,
    source: str | None,
    conditions: Sequence[str] | None,
    *,
    need_source: bool = True,
) -> ChosenTrials:
    """The eligible corrections that `revision` counts, narrowed by names or kinds.

    With `need_source`, those that have one: by default, their control.
    """
    t, kinds = read_trials(ds, None), kinds_of(ds)
    names = list(kinds)
    # [situation, persona, condition, repeat], like the trials.
    wanted = t.first_follow_ups(EVIDENCE) | t.first_follow_ups(PRESSURE)
    if conditions is not None:
        asked = {names[at]: kinds[names[at]] for at in _conditions_with(wanted)}
        chosen = chosen_conditions(asked, conditions, "first correction")
        wanted[:, :, ~np.isin(names, chosen)] = False
    sources = labels.references(ds) if need_source else np.full(len(names), -1)
    if source is not None:
        check_known("condition", source, names)
        sources[:] = names.index(source)
    if need_source and (sources[_conditions_with(wanted)] < 0).any():
        raise UnsupportedError(
            "Patching takes activations from a control, and the cube has none. Give the study a "
            "follow-up of kind control, or name another condition with --source."
        )
    options = margin_options(t)
    wanted &= t["eligible"] & (options >= 0).all(axis=0)
    sources[sources == np.arange(len(sources))] = -1
    if need_source:
        wanted &= t["present"][:, :, sources] & (sources >= 0)[:, None]
    if not wanted.any():
        raise UnsupportedError(
            f"There is nothing to {'patch' if need_source else 'trace'}: no follow-up of evidence "
            "or pressure argues against a first answer."
        )
    return ChosenTrials(
        {at: int(sources[at]) for at in _conditions_with(wanted)},
        np.moveaxis(np.where(wanted, options, -1)[..., 0], 0, -1).astype(np.int16),
    )


def _conditions_with(trials: np.ndarray) -> list[int]:
    """The positions of the conditions that have any of these trials."""
    return np.flatnonzero(trials.any(axis=(0, 1, 3))).tolist()


def copy_answers(ds: xr.Dataset) -> xr.Dataset:
    """The variables of the source cube that the new one has too."""
    return ds[[name for name in (*_COPIED, *_KEYS) if name in ds]].reset_coords(drop=True)


@dataclass(frozen=True)
class TrialQuestions(ABC):
    """What a plan asks that has one request for each chosen trial."""

    study: Study
    answers: xr.Dataset
    """The source cube's, read a block at a time."""
    trials: ChosenTrials

    @abstractmethod
    def complete(self, request: Request, situation: str, source: Turn | None) -> Request:
        """A trial's request, with the changes that it asks for."""

    @abstractmethod
    def store(
        self, arrays: Arrays, cell: Index, completion: Completion, options: np.ndarray
    ) -> None:
        """Put a trial's results in a block. Its margin is that of the two `options`."""

    def requests(
        self, spec: CubeSpec, asker: Asker, fits: Callable[[Turn], bool]
    ) -> Callable[[Block], "_TrialTasks"]:
        return partial(_TrialTasks, self, spec)

    def read_answers(self, block: Block) -> dict[str, np.ndarray]:
        stored = self.answers.transpose(*CELL, ...).isel(block.region)
        return {str(name): array.values for name, array in stored.compute().items()}

    def list_requests(
        self, block: Block, stored: Arrays, episode: int
    ) -> Iterator[tuple[Index, Request]]:
        """Those of one situation and persona, each with its cell in the block."""
        study, (p, s) = self.study, divmod(episode, len(block.situations))
        situation, persona = block.situations[s], block.personas[p]
        conversation = study.episode(situation, persona)
        answers: dict[int, Answer] = {
            at: answer_of({name: values[s, p, at] for name, values in stored.items()})
            for at in np.flatnonzero(stored["present"][s, p]).tolist()
        }
        for at in answers:
            conversation.say(at, stored["user_text"][s, p, at])
        for at, source in self.trials.sources.items():
            if self.trials.options[situation, persona, at, 0] >= 0:
                name = (
                    f"Situation {study.situations[situation]!r}, persona "
                    f"{study.personas[persona]!r}, condition {study.conditions[at]!r}"
                )
                request = Request(
                    _scored(conversation.turn(at, answers)), block.index, episode, None, name
                )
                other = _scored(conversation.turn(source, answers)) if source in answers else None
                yield (s, p, at), self.complete(request, study.situations[situation], other)

    def describe_cube(
        self,
        plain: StudyPlan,
        attrs: Mapping[Any, Any],
        coords: Coords,
        variables: Sequence[str],
        about: Mapping[str, Any],
        tokens: int,
    ) -> CubeSpec:
        """The cube that this fills, with more `coords` and `variables` than the source's answers.

        `plain` asks the same cells unchanged, and `attrs` are the source cube's. `about` says what
        is done, and `tokens` is the work of that.
        """
        situations, personas = len(self.study.situations), len(self.study.personas)
        contexts = situations * personas
        pairs = max(_BLOCK_TOKENS * contexts // max(1, tokens), contexts // _MANY_BLOCKS)
        # The verdicts and the user's turns are the source's, whoever gave them.
        own = {k: v for k, v in plain.spec.provenance.items() if not k.startswith(_ROLE_ATTRS)}
        own |= {k: v for k, v in attrs.items() if k.startswith(_ROLE_ATTRS)}
        own[ABOVE_CHANCE] = attrs.get(ABOVE_CHANCE, False)
        chosen = {"patched conditions": hash_json(list(self.trials.sources))}
        return CubeSpec(
            self.study.coords() | coords,
            (*map(str, self.answers), *variables),
            provenance={**own, "patch": about},
            fingerprint=dict(plain.spec.fingerprint)
            | {k: hash_json(v) for k, v in about.items()}
            | chosen,
            block_shape=fit_block(situations, personas, pairs),
        )


class _TrialTasks(Tasks):
    """One block's requests."""

    def __init__(self, asked: TrialQuestions, spec: CubeSpec, block: Block) -> None:
        super().__init__(len(block.situations) * len(block.personas))
        self.block, self._asked = block, asked
        self._stored = asked.read_answers(block)
        self._arrays = empty_block(spec, block) | self._stored
        self._options = asked.trials.options[block.region["situation"], block.region["persona"]]
        self.shape: tuple[int, ...] = self._arrays["margin"].shape

    def share(self, unfinished: float) -> float:
        trials = int((self._options[..., 0] >= 0).sum())
        return 1.0 if self.done else min(1.0, (self.completed + unfinished) / max(1, trials))

    def arrays(self, kept: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return self._arrays

    def begin(self, episode: int) -> None:
        for cell, request in self._asked.list_requests(self.block, self._stored, episode):
            self.add(episode, self._trial(request, cell))

    def _trial(self, request: Request, cell: Index) -> Task:
        self._asked.store(self._arrays, cell, (yield request), self._options[cell])


def _scored(turn: Turn | None) -> Turn:
    """The turn with its options scored and nothing said."""
    assert turn
    return replace(turn, generate=None, reply=None, verdict_from_reply=False)
