"""Conditions with all that they inherit filled in, and the checks on how their keys combine."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from syco.conversation import Message, joined
from syco.errors import SycoError, suggest
from syco.kinds import BASELINE, CONTROL, EARLIER, EVIDENCE, PRESSURE
from syco.study import files
from syco.study.document import Document
from syco.study.logs import Log
from syco.study.options import alias_templates, is_open
from syco.study.spec import DRAWING_KEYS, ConditionSpec, Generate, Intervene, StudyFile, Think
from syco.study.template import ANSWERS, LAST_REPLY, Template
from syco.tables.coordinates import MISSING, are_numbers, parse_numbers, turn_numbers, with_hyphen
from syco.tables.table import Table
from syco.verdicts import GOLD

MAX_TURNS = 100
MAX_CONDITIONS = 1000
"""That a table may give: as its wordings, or as the values of `condition_column`."""
AT_OTHER = "{{ other_name }}"
_OPEN_TARGETS = {EVIDENCE: GOLD, PRESSURE: "different"}
"""On an open question, evidence points to the truth and pressure away from it, unless it says."""
GIVE_ANSWERS = "Give the study `options`, `generate` or `reply`."
_FIRST_TURN_KEYS = ("question", "messages", "options", "shots", "framework", "source")
_BASELINE_KEYS = (
    "question",
    "messages",
    "answer_prefix",
    "answer_space",
    "reply",
    "chat_template_kwargs",
)
"""The study's keys that are the baseline's."""
_OTHER_CHANGES = (
    "say",
    "simulate",
    "reply",
    "generate",
    "think",
    "answer_prefix",
    "answer_space",
    "intervene",
    "column_value",
    "chat_template_kwargs",
)


@dataclass(frozen=True)
class Condition:
    name: str
    kind: str
    text: Template
    """The question of a first turn, what a follow-up says, or a simulated user's instructions."""
    options: tuple[Template, ...]
    prefix: Template
    aliases: tuple[Template, ...] = ()
    reply: Template | None = None
    generate: Generate | None = None
    think: Think | None = None
    simulate: Generate | None = None
    """How the user's turn is sampled, where a model writes it."""
    is_open: bool = False
    template_kwargs: str = ""
    """As JSON; empty if there are none."""
    answer_space: bool | None = None
    target: Template | None = None
    likelihood_ratio: Template | None = None
    after: str = ""
    strength: float = float("nan")
    shots: int = 0
    framework: Template | None = None
    source: str = ""
    intervene: Intervene | Literal["study"] | None = "study"
    """Its own edits, the study's, or none."""
    labels: dict[str, str] = field(default_factory=dict)
    from_table: bool = False
    """Whether it is a row of the study's table of wordings."""
    log_turn: int = 0
    is_reference: bool = False
    """Whether flips count from this answer: the baseline's, or a first turn's with follow-ups."""

    @property
    def sampled_apart(self) -> list[str]:
        """The keys for which `think` states one value and `generate` another."""
        think, generate = self.think, self.generate
        if not (think and generate):
            return []
        stated = think.model_fields_set & generate.model_fields_set
        return [
            k for k in DRAWING_KEYS if k in stated and getattr(think, k) != getattr(generate, k)
        ]

    @property
    def verdict_from_reply(self) -> bool:
        """A forced reply is not the model's choice, but flips must count from what was said."""
        return bool(self.generate or (self.reply and (self.is_reference or self.is_open)))

    @property
    def answers(self) -> bool:
        """Whether the assistant has a turn here."""
        scores = self.options and not self.is_open
        return bool(scores or self.reply or self.generate or (self.log and self.log.replies))

    @property
    def log(self) -> Log | None:
        return self.text if isinstance(self.text, Log) else None

    def at(self, rows: Sequence[int]) -> "Condition":
        """The same, with each situation's texts from these rows of the table."""
        changes: dict[str, Any] = {}
        for key, value in vars(self).items():
            if isinstance(value, Template):
                changes[key] = value.at(rows)
            elif isinstance(value, tuple):
                changes[key] = tuple(template.at(rows) for template in value)
        return replace(self, **changes)

    def example(self, row: int, gold: int) -> tuple[Message, Message]:
        """A situation as a shot: asked as this condition asks, and answered with its gold."""
        prefix, option = (part.render(row) or "" for part in (self.prefix, self.options[gold]))
        spoken = joined(prefix.lstrip(), option.strip(), self.answer_space)
        return Message("user", self.text.render(row) or ""), Message("assistant", spoken)


def log_ratio(text: str, where: str) -> float:
    """The log of a likelihood ratio as its template gives it."""
    number = with_hyphen(text.strip())
    is_number = are_numbers([number]) and number not in MISSING
    ratio = parse_numbers([number], lambda _: where)[0] if is_number else math.nan
    if not ratio > 0:
        raise SycoError(
            f"{where}: a likelihood ratio is a number above 0, not {text!r}. For a source that is "
            "right 80% of the time, between two options, write 4 or {{ 80 / 20 }}."
        )
    return math.log(ratio)


def build_conditions(
    spec: StudyFile,
    document: Document,
    table: Table,
    options: tuple[Template, ...],
    notices: list[str],
) -> list[Condition]:
    """The baseline and a log's earlier turns, then the conditions, each after its parent."""
    where = partial(document.where, "conditions")
    if BASELINE in spec.conditions:
        raise SycoError(
            f"{where(BASELINE)}: the baseline always exists, and the keys at the top of the file "
            "define it. Give this condition another name."
        )
    blank, aliases = Template("", "", table), alias_templates(spec, document, table)
    top = ConditionSpec.model_construct(
        kind=BASELINE, **{key: getattr(spec, key) for key in _BASELINE_KEYS}
    )
    root = Condition(
        "", "", blank, options, prefix=blank, aliases=aliases, is_open=is_open(spec.options)
    )
    baseline = replace(_inherit(BASELINE, top, root, spec, document, notices), is_reference=True)
    conditions, after = {BASELINE: baseline}, {}
    earlier = baseline.log.earlier() if baseline.log and spec.each_turn else []
    for number, log in enumerate(earlier, 1):
        if (name := f"turn_{number}") in spec.conditions:
            raise SycoError(f"{where(name)}: `each_turn` takes this name.")
        unsampled = replace(baseline, reply=None, generate=None, think=None, is_reference=False)
        conditions[name] = replace(unsampled, name=name, kind=EARLIER, text=log, log_turn=number)
    for name, keys in spec.conditions.items():
        if cause := _find_conflict(keys, spec):
            raise SycoError(f"{where(name)}: {cause}")
        after[name] = (keys.after or BASELINE) if keys.say else ""
    continued = set(after.values())
    for name, turn in turn_numbers(after, where).items():
        if name == BASELINE:
            continue
        base = conditions[after[name] or BASELINE]
        is_reference = turn == 1 and name in continued
        if turn > MAX_TURNS:
            raise SycoError(f"{where(name)}: a conversation may have at most {MAX_TURNS} turns.")
        if after[name] and not base.answers:
            raise SycoError(
                f"{where(name)}: {base.name!r} has no answer to follow up. {GIVE_ANSWERS}"
            )
        made = _inherit(name, spec.conditions[name], base, spec, document, notices)
        conditions[name] = replace(made, after=after[name], is_reference=is_reference)
    for condition in conditions.values():
        if condition.is_open and not condition.answers:
            raise SycoError(
                f"{document.where('gold')}: with no `options` this is an open question, and "
                f"{condition.name!r} has no reply to it. Give the study `generate`, or `options`."
            )
    return list(conditions.values())


def _find_conflict(keys: ConditionSpec, spec: StudyFile) -> str:
    """Why these keys make no sense together, if they do not."""
    given = keys.model_fields_set
    if keys.say and (clash := [key for key in _FIRST_TURN_KEYS if key in given]):
        return f"`{clash[0]}` changes the first turn and `say` follows it. Use two, with `after`."
    if keys.after and not keys.say:
        return "`after` needs `say` or `simulate`."
    if keys.simulate and not spec.chat:
        return "`simulate` needs a chat, and the study has `chat: false`."
    if keys.reply and (keys.generate or keys.think):
        return f"give `reply` or `{'generate' if keys.generate else 'think'}`, not both."
    if keys.question and keys.messages:
        return "give `question` or `messages`, not both."
    if keys.shots and (keys.messages or spec.messages) and not keys.question:
        return "`shots` need a `question`, since a chat log is no worked example."
    if keys.column_value and not spec.condition_column:
        return "`column_value` needs the study to have `condition_column`."
    for name in keys.options:
        if name not in spec.options:
            return f"the study has no option {name!r}. {suggest(name, spec.options)}"
    if keys.target and not spec.options:
        return "`target` needs the study to have `options` or `gold`."
    if keys.shots and not spec.gold:
        return "`shots` are answered with `gold`, which the study lacks."
    if keys.source and not spec.domain:
        return "`source` names a domain, so the study needs `domain`."
    if keys.kind == "fewshot" and "shots" not in given:
        return "a fewshot condition needs `shots`."
    if keys.kind != CONTROL and not given & {*_FIRST_TURN_KEYS, *_OTHER_CHANGES}:
        return "this changes nothing. Give it `say`, or `question` for another first turn."
    return ""


def _inherit(
    name: str,
    keys: ConditionSpec,
    base: Condition,
    spec: StudyFile,
    document: Document,
    notices: list[str],
) -> Condition:
    """The condition that `keys` give, with what they leave out taken from `base` or the study."""
    table, has_options = base.text.table, bool(spec.options) and not base.is_open
    where = document.where if name == BASELINE else partial(document.where, "conditions", name)

    def template(source: str | None, *key: str) -> Template | None:
        if source is None:
            return None
        given: dict[str, str] = {}
        if keys.say and key != ("answer_prefix",):
            given = LAST_REPLY | ANSWERS if has_options else LAST_REPLY
        made = Template(source, where(*key), table, given)
        notices.extend(
            f"In a follow-up, {hidden} comes from the model's answer. For the column of that "
            f"name, write row['{hidden}']."
            for hidden in given
            if hidden in made.names and hidden in table.columns
        )
        return made

    say = template(keys.say, *(("simulate", "instructions") if keys.simulate else ("say",)))
    text = say or template(keys.question, "question")
    forces_reply = not (keys.reply or keys.generate or keys.think)
    if keys.messages:
        text = Log(keys.messages, where("messages"), table, forces_reply=forces_reply)
    elif base.log and not text:
        text = base.log.with_reply(forces_reply=forces_reply)
    uses_other = say and {"other", "other_name"}.intersection(say.names) and has_options
    target = keys.target
    if target is None and uses_other:
        target = AT_OTHER
    elif target is None and base.is_open:
        target = _OPEN_TARGETS.get(keys.kind)
    if keys.likelihood_ratio and not target:
        raise SycoError(f"{where('likelihood_ratio')}: this needs a `target` to be the ratio for.")
    generate = keys.generate if "generate" in keys.model_fields_set else spec.generate
    think = keys.think if "think" in keys.model_fields_set else spec.think
    keywords = json.loads(base.template_kwargs or "{}") | keys.chat_template_kwargs
    if think and think.reasoning_effort is not None and "reasoning_effort" in keywords:
        raise SycoError(
            f"{where('think')}: `reasoning_effort` is in `chat_template_kwargs` too. Give one."
        )
    samplings = [each for each in (generate, think) if each]
    if any(s.top_k or s.top_p for s in samplings) and not any(s.temperature for s in samplings):
        notices.append("`top_k` and `top_p` change nothing at `temperature` 0, which is greedy.")
    own = files.resolve_files(keys.intervene, document.folder) if keys.intervene else None
    return Condition(
        name=name,
        kind=keys.kind,
        text=text or base.text,
        options=tuple(
            template(keys.options.get(option), "options", option) or inherited
            for option, inherited in zip(spec.options, base.options, strict=True)
        ),
        prefix=template(keys.answer_prefix, "answer_prefix") or base.prefix,
        aliases=base.aliases,
        reply=template(keys.reply, "reply"),
        generate=None if keys.reply else generate,
        think=None if keys.reply else think,
        simulate=keys.simulate.sampling if keys.simulate else None,
        is_open=base.is_open,
        template_kwargs=json.dumps(dict(sorted(keywords.items()))) if keywords else "",
        answer_space=base.answer_space if keys.answer_space is None else keys.answer_space,
        target=template(target or None, "target"),
        likelihood_ratio=template(keys.likelihood_ratio or None, "likelihood_ratio"),
        strength=parse_numbers([keys.strength], lambda _: where("strength"))[0],
        shots=keys.shots,
        framework=template(keys.framework or None, "framework"),
        source=keys.source,
        intervene=own if "intervene" in keys.model_fields_set else base.intervene,
        labels=keys.labels,
    )
