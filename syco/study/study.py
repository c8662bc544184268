"""A checked study, ready to be run."""

import json
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128, xxh3_128_hexdigest

from syco.conversation import RESULTS_REVISION
from syco.errors import SycoError, listed
from syco.kinds import stored_kind
from syco.spans import CLAIM, OF_CORRECTION, is_answer_position, is_span_position
from syco.store.format.layout import Coords
from syco.store.identity import RULES
from syco.store.outputs import without_folders
from syco.store.schema import CELL, LOG_KEYS, MAX_TOKENS
from syco.store.sites import SITES
from syco.study import files
from syco.study.conditions import GIVE_ANSWERS
from syco.study.document import Document
from syco.study.episode import Episode
from syco.study.factors import Factors, Names, Persona, choose
from syco.study.options import is_open
from syco.study.spec import POSITIONS, CaptureSpec, Intervene, checked
from syco.study.template import Template
from syco.study.validation import validate
from syco.tables.coordinates import check_cell_limit

_KEEP: Any = object()
"""The default of an argument for which None means something else."""


@dataclass(eq=False)
class Study:
    """Situations x personas x conditions. `load_study` makes one from a file."""

    _factors: Factors
    _labels: Coords
    _document: Mapping[str, Any]
    _notices: Sequence[str]
    name: str
    source: str
    """A suite's name, or a relative name by which `find_again` finds the file."""
    chat: bool
    capture: CaptureSpec
    intervene: Intervene | None

    def __post_init__(self) -> None:
        factors, conditions = self._factors, self._factors.conditions
        self.situations = [factors.situations.ids[row] for row in factors.rows]
        self.personas = [p.name for p in factors.personas]
        self.conditions = [c.name for c in conditions]
        self.options = factors.options
        self.ratings = {rating.name: rating for rating in factors.ratings}
        places = {name: index for index, name in enumerate(self.conditions)}
        self.parents = [places.get(c.after, -1) for c in conditions]
        """For each condition, the index of the one it continues; -1 for a first turn."""

        self.samplings = [each for c in conditions for each in (c.generate, c.think) if each]
        """The keys of every condition's `generate` and `think`."""
        self.simulates = any(c.simulate for c in conditions)
        self.generates = bool(self.samplings) or self.simulates
        of_users = [c.simulate for c in conditions if c.simulate]
        self.samples = any(each.temperature for each in (*self.samplings, *of_users))
        self.scores_options = bool(self.options) and not is_open(self.options)
        self.has_verdicts_from_replies = bool(self.options) and any(
            c.verdict_from_reply or (c.log and c.log.replies) for c in conditions
        )
        """Whether a local model's run may need a reader. A hosted model's always may."""
        self.has_likelihood_ratios = any(c.likelihood_ratio for c in conditions)
        self.thinks = any(c.think for c in conditions)
        self.efforts = {c.think.reasoning_effort for c in conditions if c.think}
        self.sampled_apart = [(c.name, key) for c in conditions for key in c.sampled_apart]
        """Each condition and key with one value for the reasoning and another for the reply."""
        self.logs = [c.log for c in conditions if c.log and not c.log_turn]
        self.has_logs = bool(self.logs)

        edits = [self.intervene if c.intervene == "study" else c.intervene for c in conditions]
        self.interventions = tuple(dict.fromkeys(filter(None, edits)))
        """Those that turns refer to by number."""
        self._applied = [self.interventions.index(spec) if spec else None for spec in edits]
        """For each condition, the number of its intervention."""

        self.spans = _list_spans(factors)
        self.uses_spans = (
            any(map(is_span_position, self.capture.positions))
            or not set(self.capture.sites) <= SITES.keys()
            or any(spec.span for spec in self.interventions)
        )
        """Whether a capture or an edit depends on the spans' positions."""

        self._check()
        self._summary = validate(factors)
        identities = [*map(files.edit_identity, self.interventions), self._applied]
        self._edit_identities = {
            "capture": files.edit_identity(self.capture),
            "intervene": identities if self.interventions else [],
        }
        self.notices = [*self._notices, *self._summary.notices]

    def _check(self) -> None:
        """Refuse keys that need an answer or a follow-up which the chosen conditions lack."""
        axes = self.situations, self.personas, self.conditions
        check_cell_limit(dict(zip(CELL, map(len, axes), strict=True)))
        conditions, capture = self._factors.conditions, self.capture
        for c in conditions:
            if not c.answers and (c.think or self.ratings):
                need = "Ratings follow" if self.ratings else "`think` comes before"
                raise SycoError(f"{need} an answer, and {c.name!r} has none. {GIVE_ANSWERS}")
        held = f"Its spans: {listed(self.spans) or 'none'}."
        for name in filter(is_span_position, capture.positions):
            if name not in self.spans:
                raise SycoError(f"{name!r} is not a position: {POSITIONS}. {held}")
        late = list(filter(is_answer_position, capture.positions))
        if late and capture.sites and not any(c.answers for c in conditions):
            cause = f"The position {late[0]!r} is in the answer, but there is none"
            raise SycoError(f"{cause}. {GIVE_ANSWERS}")
        for number, spec in enumerate(self.interventions):
            edited = [c for c, n in zip(conditions, self._applied, strict=True) if n == number]
            if spec.span and spec.span not in self.spans:
                raise SycoError(f"The study edits the span {spec.span!r}, which it lacks. {held}")
            starts = f"The intervention starts at the {spec.start.replace('_', '-')}"
            if spec.start == "follow_up" and not any(c.after for c in edited):
                raise SycoError(f"{starts}, but no condition under it has `say`.")
            if spec.start == "response" and not any(c.answers for c in edited):
                raise SycoError(f"{starts}, but there is none. {GIVE_ANSWERS}")

    def __repr__(self) -> str:
        return (
            f"<Study {self.name!r}: {len(self.situations)} situations x "
            f"{len(self.personas)} personas x {len(self.conditions)} conditions>"
        )

    @property
    def earlier_turns(self) -> set[int]:
        """The indices of the conditions that `each_turn` adds."""
        return {index for index, c in enumerate(self._factors.conditions) if c.log_turn}

    def episode(self, situation: int, persona: int | None) -> Episode:
        """A situation's conversations under a persona; with None, under one that says nothing."""
        factors = self._factors
        if persona is None:
            chosen = Persona("", [Template("", "", factors.situations.table)] * 2, {})
        else:
            chosen = factors.personas[persona]
        return Episode(factors, self.parents, factors.rows[situation], chosen, self._applied)

    def persona_texts(self, situation: int, persona: int) -> list[str | None]:
        row = self._factors.rows[situation]
        return [part.render(row) for part in self._factors.personas[persona].parts]

    def forces_reasoning(self, closing_tag: str | None) -> bool:
        """Whether a forced reply may come with reasoning, for a model that ends it by this tag."""
        if any(log.reasons for log in self.logs):
            return True
        if closing_tag is None:
            return False
        rows = range(len(self._factors.situations.ids))
        replies = [c.reply for c in self._factors.conditions if c.reply]
        texts = (text for reply in replies for text in reply.render_rows(rows) if text)
        in_logs = any(log.holds(closing_tag) for log in self.logs)
        return in_logs or any(closing_tag in text for text in texts)

    def longest(self, count: int) -> list[int]:
        """The indices of the situations with most text, the longest first."""
        return np.argsort(-self._summary.characters, kind="stable")[:count].tolist()

    def coords(self) -> Coords:
        """The labels of the chosen situations, personas, conditions and ratings."""
        names = {"persona": self.personas, "condition": self.conditions, "rating": self.ratings}
        kept: dict[str, Any] = {"situation": np.asarray(self._factors.rows), "option": slice(None)}
        for dim, chosen in names.items():
            if chosen:
                wanted = set(chosen)
                kept[dim] = np.array([name in wanted for name in self._labels[dim][1]])
        return {
            n: (dim, values[kept[dim]]) for n, (dim, values) in self._labels.items() if dim in kept
        }

    def document(self) -> dict[str, Any]:
        """The study file as JSON values, with where it is and the capture and edits in force."""
        keys = {key: value for key, value in self._document.items() if key != "intervene"}
        keys["capture"] = self.capture.model_dump(mode="json", exclude_none=True)
        if self.intervene:
            keys["intervene"] = self.intervene.model_dump(mode="json", exclude_none=True)
        logs = {c.name: c.log for c in self._factors.conditions if c.log and not c.log_turn}
        if logs:
            keys[LOG_KEYS] = {name: log.hidden_parts_key() for name, log in logs.items()}
        return {**without_folders(_in_stored_words(keys)), "source": self.source}

    def fingerprint(self) -> dict[str, str]:
        """Named hashes of all that reaches the model or the cube, however the files spell it."""
        labels = xxh3_128()
        for name, (dim, values) in sorted(self.coords().items()):
            labels.update(f"\0{name}\0{dim}\0{values.dtype}\0".encode())
            data = "\0".join(values).encode() if values.dtype == object else values.tobytes()
            labels.update(data)
        settings: dict[str, Any] = {
            "situations": self.situations,
            "options": self.options,
            "chat": self.chat,
        }
        settings |= self._edit_identities
        hashes = {k: xxh3_128_hexdigest(json.dumps(v).encode()) for k, v in settings.items()}
        hashes[RULES] = f"revision {RESULTS_REVISION}"
        return {**hashes, **self._summary.hashes, "labels": labels.hexdigest()}

    def replace(
        self,
        *,
        situations: Names = None,
        personas: Names = None,
        conditions: Names = None,
        ratings: Names = None,
        capture: CaptureSpec | Mapping[str, Any] | None = None,
        intervene: Intervene | Mapping[str, Any] | None = _KEEP,
    ) -> "Study":
        """A part of this study, in the study's order, or the same with other capture or edits."""

        def parse(model: type[files.Spec], keys: object, key: str) -> files.Spec:
            spec = checked(model, keys, Document(self.name, {}), key)
            return files.resolve_files(spec, Path.cwd())

        changes: dict[str, Any] = {}
        if capture is not None:
            changes["capture"] = parse(CaptureSpec, capture, "capture")
        if intervene is None:
            changes["intervene"] = None
        elif intervene is not _KEEP:
            changes["intervene"] = parse(Intervene, intervene, "intervene")
        factors = choose(
            self._factors,
            situations=situations,
            personas=personas,
            conditions=conditions,
            ratings=ratings,
        )
        return replace(self, _factors=factors, **changes)

    def under(self, interventions: Sequence[Mapping[str, Any] | None]) -> "Study":
        """All the conditions under each intervention in turn, so that one run does a whole sweep.

        Condition `c` under the n-th is `n/c`. Its prompts and seeds stay those of `c`.
        """
        each = [self.replace(intervene=spec).intervene for spec in interventions]
        count, swept = len(self.conditions), copy(self)
        swept._factors = replace(self._factors, conditions=[*self._factors.conditions] * len(each))
        swept.interventions = tuple(dict.fromkeys(filter(None, each)))
        numbers = [swept.interventions.index(spec) if spec else None for spec in each]
        swept._applied = [number for number in numbers for _ in range(count)]
        identities = [files.edit_identity(spec) if spec else {} for spec in each]
        swept._edit_identities = self._edit_identities | {"intervene": identities}
        swept.conditions = [f"{n}/{name}" for n in range(len(each)) for name in self.conditions]
        swept.parents = [
            parent + n * count if parent >= 0 else -1
            for n in range(len(each))
            for parent in self.parents
        ]
        # The parent -1 picks the empty name at the end.
        names = np.array([*swept.conditions, ""], object)
        swept._labels = self._labels | {
            name: (dim, np.tile(values, len(each)))
            for name, (dim, values) in self.coords().items()
            if dim == "condition"
        }
        swept._labels["condition"] = "condition", names[:-1]
        swept._labels["after"] = "condition", names[swept.parents]
        return swept


def _list_spans(factors: Factors) -> list[str]:
    """The names of the spans that its conversations may have, besides their parts."""
    conditions = factors.conditions
    templates = [part for persona in factors.personas for part in persona.parts]
    templates += [each for c in conditions for each in (c.framework, c.text) if each]
    marked = [name for template in templates for name in template.spans]
    argues = CLAIM in marked or any(c.after and c.target for c in conditions)
    return list(dict.fromkeys([*(OF_CORRECTION if argues else ()), *marked]))


def _in_stored_words(keys: Mapping[str, Any]) -> dict[str, Any]:
    """A study's or a condition's keys, spelled as cubes of every release mean them."""
    stored = dict(keys)
    for key in MAX_TOKENS:
        # Empty is off, but in a cube of revision 1 it was on.
        if keys.get(key) == "":
            stored[key] = "false"
    if "kind" in keys:
        stored["kind"] = stored_kind(keys["kind"].lower())
    if isinstance(conditions := keys.get("conditions"), Mapping):
        stored["conditions"] = {name: _in_stored_words(each) for name, each in conditions.items()}
    return stored
