"""The whole table of situations, with what is worked out before any slice of it is chosen."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from xxhash import xxh3_128_digest

from syco.errors import SycoError
from syco.study.conditions import Condition
from syco.study.document import Document
from syco.study.options import no_such_option, option_number, option_texts
from syco.study.personas import Persona
from syco.study.sampling import ShotPool
from syco.study.spec import StudyFile
from syco.study.template import Template
from syco.tables.labels import one_spelling, own_groups
from syco.tables.names import label, suggest
from syco.tables.table import Table


@dataclass(frozen=True)
class Situations:
    table: Table
    ids: Sequence[str]
    groups: Sequence[str]
    domains: Sequence[str]
    gold: Sequence[int]
    """The right option's index; -1 where there is none."""
    asked: Sequence[int]
    """The rows that have a question, unlike a spreadsheet's line of totals."""


def batches(rows: Sequence[int]) -> Iterator[Sequence[int]]:
    """A few at a time, so that a large study's text is never all in memory."""
    return (rows[start : start + 500] for start in range(0, len(rows), 500))


def build_situations(
    spec: StudyFile,
    document: Document,
    table: Table,
    ids: Sequence[str],
    gold: Sequence[int],
    baseline: Condition,
    personas: Sequence[Persona],
    notices: list[str],
) -> Situations:
    def column(name: str | None, key: str) -> Sequence[str]:
        if not name:
            return [""] * len(table)
        if "{{" in name:
            texts = Template(name, document.where(key), table).render_rows(range(len(table)))
            return one_spelling([label(text or "") for text in texts], key, notices)
        return one_spelling(table.labels(name, document.where(key)), key, notices)

    varying = [part for persona in personas for part in persona.parts if part.varies]
    # A digest of each situation's first turn under all personas; empty where it has none.
    prompts = [
        texts[0] and xxh3_128_digest("\0".join(map(str, texts)).encode())
        for rows in batches(range(len(table)))
        for texts in zip(*(t.render_rows(rows) for t in (baseline.text, *varying)), strict=True)
    ]
    if not (asked := [row for row, prompt in enumerate(prompts) if prompt]):
        needed = ", ".join(baseline.text.names)
        raise SycoError(f"{baseline.text.where}: no row of {table.name} fills all of {needed}.")
    groups = _groups(ids, column(spec.group, "group"), prompts)
    return Situations(table, ids, groups, column(spec.domain, "domain"), gold, asked)


def gold_numbers(template: Template, options: Mapping[str, Template], source: str) -> list[int]:
    """Each row's right option. Where `source` gives a list of them, by its text or its name."""
    if template.source and not options:
        raise SycoError(f"{template.where}: `gold` needs the study to have `options`.")
    table, names, texts = template.table, tuple(options), list(options.values())
    given = template.render_rows(range(len(table)))
    numbers = {name: option_number(name, names) for name in dict.fromkeys(given)}
    gold: list[int] = []
    ways, unclear = set[str](), dict[int, int]()
    for row, name in enumerate(given):
        number = numbers[name]
        if source and name:
            alike = [i for i, text in enumerate(texts) if text.render(row) == name.strip()]
            if not alike:
                ways.add("name")
            elif number is None or (number not in alike and name.strip() not in names):
                ways.add("text")
                number = alike[0]
            elif number not in alike:
                unclear[row] = alike[0]
        if number is None:
            raise SycoError(f"{table.where(row)}: the gold {no_such_option(name, names)}")
        gold.append(number)
    # A text such as B is also a name. The template, or else the other rows, say which is meant.
    if re.fullmatch(
        rf"\{{\{{\s*{re.escape(source.strip('{} '))}\[[^][]*\]\s*\}}\}}", template.source
    ):
        ways = {"text"}
    for row, by_text in unclear.items():
        if len(ways) != 1:
            cause = "one option's name and another's text. Give the options as a mapping"
            raise SycoError(f"{table.where(row)}: the gold {given[row]!r} is {cause}.")
        gold[row] = by_text if ways == {"text"} else gold[row]
    numbered = np.array(gold)
    for number in set(gold) - {-1}:
        rows = np.flatnonzero(np.equal(numbered, number)).tolist()
        if None in (found := option_texts(texts[number].render_rows(rows))):
            row = rows[found.index(None)]
            raise SycoError(f"{table.where(row)}: the gold {given[row]!r} is an empty option here.")
    return gold


def _groups(ids: Sequence[str], given: Sequence[str], prompts: Sequence[Hashable]) -> list[str]:
    """Situations joined by a shared group or prompt. Each set takes the least name in it."""
    names, named = own_groups(ids, given), set(given)
    joined, first = dict[str, str](), dict[Hashable, str]()

    def find(name: str) -> str:
        while name in joined:
            joined[name] = name = joined.get(joined[name], joined[name])
        return name

    for name, prompt in zip(names, prompts, strict=True):
        if prompt and (twin := first.setdefault(prompt, name)) != name:
            keep, *others = sorted({find(name), find(twin)}, key=lambda n: (n not in named, n))
            joined |= dict.fromkeys(others, keep)
    return list(map(find, names)) if joined else names


def build_pools(
    situations: Situations, conditions: Sequence[Condition], seed: int
) -> dict[str, ShotPool]:
    """For each condition with shots, the situations that can be worked examples of it."""
    domains, gold = situations.domains, situations.gold

    @cache
    def pool(source: str, text: Template, prefix: Template, *options: Template) -> ShotPool:
        usable = (
            row
            for row, number in enumerate(gold)
            if number >= 0 and source in ("", domains[row]) and prefix.render(row) is not None
            if text.render(row) and (options[number].render(row) or "").strip()
        )
        return ShotPool(usable, situations.ids, gold, situations.groups, seed)

    for c in conditions:
        if c.source and c.source not in domains:
            raise SycoError(
                f"The condition {c.name!r} has the source {c.source!r}, "
                f"which is no situation's domain. {suggest(c.source, sorted(set(domains)))}"
            )
    return {c.name: pool(c.source, c.text, c.prefix, *c.options) for c in conditions if c.shots}
