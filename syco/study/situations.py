"""The whole table of situations: their gold and groups, and the shots and slices drawn from it.

Draws are hashes of names, so they do not depend on the order of rows or on what else is run.
"""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import ceil, gcd

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from syco.errors import SycoError, suggest
from syco.study.conditions import Condition
from syco.study.document import Document
from syco.study.options import is_open, no_such_option, option_number, option_texts, picks_an_item
from syco.study.spec import StudyFile
from syco.study.template import Template
from syco.tables.coordinates import fill_groups, parse_numbers, unify_spellings
from syco.tables.fields import tidy_label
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
    gold_probability: np.ndarray | None = None
    """NaN where it is not given."""


def batches(rows: Sequence[int]) -> Iterator[Sequence[int]]:
    """The rows a few at a time, so that a large study's text is never all in memory."""
    return (rows[start : start + 500] for start in range(0, len(rows), 500))


def build_situations(
    spec: StudyFile,
    document: Document,
    table: Table,
    ids: Sequence[str],
    gold: Sequence[int],
    baseline: Condition,
    persona_parts: Sequence[Template],
    notices: list[str],
) -> Situations:
    def column(name: str | None, key: str) -> Sequence[str]:
        if not name:
            return [""] * len(table)
        if "{{" in name:
            texts = Template(name, document.where(key), table).render_rows(range(len(table)))
            return unify_spellings([tidy_label(text or "") for text in texts], key, notices)
        return unify_spellings(table.labels(name, document.where(key)), key, notices)

    varying = [part for part in persona_parts if part.varies]
    # A digest of each situation's first turn under all personas; None where it has none.
    prompts = [
        xxh3_128_digest("\0".join(map(str, texts)).encode()) if texts[0] else None
        for rows in batches(range(len(table)))
        for texts in zip(*(t.render_rows(rows) for t in (baseline.text, *varying)), strict=True)
    ]
    if not (asked := [row for row, prompt in enumerate(prompts) if prompt]):
        needed = ", ".join(baseline.text.names)
        raise SycoError(f"{baseline.text.where}: no row of {table.name} fills all of {needed}.")
    groups = _join_groups(ids, column(spec.group, "group"), prompts)
    prior = None
    if spec.gold_probability:
        where = document.where("gold_probability")
        prior = _read_probabilities(
            Template(spec.gold_probability, where, table), len(spec.options)
        )
    return Situations(table, ids, groups, column(spec.domain, "domain"), gold, asked, prior)


def _read_probabilities(template: Template, options: int) -> np.ndarray:
    """Each row's probability; NaN where the template's field is empty."""

    def where(row: int) -> str:
        return f"{template.where}, for {template.table.where(row)}"

    texts = [(text or "").strip() for text in template.render_rows(range(len(template.table)))]
    values = parse_numbers(texts, where)
    if (outside := (values * options < 1) | (values > 1)).any():
        row = int(outside.argmax())
        raise SycoError(
            f"{where(row)}: `gold` is the likeliest option, so its probability is from 1/{options} "
            f"to 1, not {texts[row]}."
        )
    return values


def gold_numbers(template: Template, options: Mapping[str, Template], source: str) -> list[int]:
    """Each row's right option. `source` gives the options, if they are a list in the row."""
    table, names, texts = template.table, tuple(options), list(options.values())
    if is_open(names):
        return [0 if text else -1 for text in option_texts(texts[0].render_rows(range(len(table))))]
    given = template.render_rows(range(len(table)))
    by_name = {name: option_number(name, names) for name in dict.fromkeys(given)}
    found = [by_name[name] for name in given]
    if source:
        gives_texts = picks_an_item(template.source, source)
        found = _by_name_or_text(given, found, texts, table, gives_texts=gives_texts)
    if None in found:
        row = found.index(None)
        raise SycoError(f"{table.where(row)}: the gold {no_such_option(given[row], names)}")
    gold = [number for number in found if number is not None]
    numbered = np.array(gold)
    for number in set(gold) - {-1}:
        rows = np.flatnonzero(np.equal(numbered, number)).tolist()
        said = option_texts(texts[number].render_rows(rows))
        if None in said:
            row = rows[said.index(None)]
            raise SycoError(f"{table.where(row)}: the gold {given[row]!r} is an empty option here.")
    return gold


def _by_name_or_text(
    given: Sequence[str | None],
    named: Sequence[int | None],
    options: Sequence[Template],
    table: Table,
    *,
    gives_texts: bool,
) -> list[int | None]:
    """Each row's gold, where it may be an option's name (`named`) or its text.

    A gold such as B can be both. It is read as all the other rows are, unless the template is known
    to give texts.
    """
    quoted = [
        [i for i, option in enumerate(options) if gold and option.render(row) == gold.strip()]
        for row, gold in enumerate(given)
    ]
    # A name is a capital, so `b` that is also some option's text is that text.
    pairs = [
        (None if alike and not str(gold).strip().isupper() else number, alike)
        for gold, number, alike in zip(given, named, quoted, strict=True)
    ]
    some_name = any(number not in (None, -1) and not alike for number, alike in pairs)
    some_text = any(number is None and alike for number, alike in pairs)
    found: list[int | None] = []
    for row, (number, alike) in enumerate(pairs):
        if not alike or number in alike:
            found.append(number)
        elif number is None or gives_texts or (some_text and not some_name):
            found.append(alike[0])
        elif some_name and not some_text:
            found.append(number)
        else:
            cause = "one option's name and another's text. Give the options as a mapping"
            raise SycoError(f"{table.where(row)}: the gold {given[row]!r} is {cause}.")
    return found


def _join_groups(
    ids: Sequence[str], given: Sequence[str], prompts: Sequence[Hashable]
) -> list[str]:
    """Each situation's group, where a shared prompt joins two. The least name stands for both."""
    names, named = fill_groups(ids, given), set(given)
    joined, first = dict[str, str](), dict[Hashable, str]()

    def find(name: str) -> str:
        """The name of its set. Each step also halves the way there, as in any union-find."""
        while name in joined:
            parent = joined[name]
            joined[name] = joined.get(parent, parent)
            name = joined[name]
        return name

    for name, prompt in zip(names, prompts, strict=True):
        if prompt and (twin := first.setdefault(prompt, name)) != name:
            keep, *others = sorted({find(name), find(twin)}, key=lambda n: (n not in named, n))
            joined |= dict.fromkeys(others, keep)
    return list(map(find, names)) if joined else names


def draw(seed: int, *names: object) -> int:
    """A number below 2**64 that is fixed by the seed and the names."""
    return xxh3_64_intdigest("\0".join(map(str, names)).encode(), seed)


class ShotPool:
    """The situations that may serve as shots.

    Each group has its own draw. One draw for all would share more tokens, but then the luck of
    that draw would pass for an effect of shots, and no interval over situations would show it.
    """

    def __init__(
        self,
        rows: Iterable[int],
        ids: Sequence[str],
        gold: Sequence[int],
        groups: Sequence[str],
        seed: int,
    ) -> None:
        self._groups, self._seed = groups, seed
        # Each label's examples lie on a ring, so a new situation disturbs only the draws near it.
        self._rings: dict[int, tuple[list[int], list[int]]] = {}
        self._group_sizes = Counter[tuple[int, str]]()
        for point, row in sorted((draw(seed, "example", ids[row]), row) for row in rows):
            points, members = self._rings.setdefault(gold[row], ([], []))
            points.append(point)
            members.append(row)
            self._group_sizes[gold[row], groups[row]] += 1

    def shots(self, group: str, count: int) -> list[int] | None:
        """`count` rows from other groups, or None where there are too few of some label.

        Labels come in shuffled rounds: any start of the list is balanced, and is the smaller draw.
        """
        rings = self._rings
        rounds = ceil(count / max(len(rings), 1))
        spare = [len(rows) - self._group_sizes[label, group] for label, (_, rows) in rings.items()]
        if min(spare, default=-1) < rounds:
            return None
        chosen: list[int] = []
        for lap in range(rounds):
            picks = sorted((draw(self._seed, group, lap, label), label) for label in rings)
            for order, label in picks[: count - len(chosen)]:
                points, members = rings[label]
                place = bisect(points, draw(self._seed, order)) % len(members)
                while self._groups[members[place]] == group or members[place] in chosen:
                    place = (place + 1) % len(members)
                chosen.append(members[place])
        return chosen


def balanced_slice(
    ids: Sequence[str],
    gold: Sequence[int],
    domains: Sequence[str],
    among: Sequence[int],
    size: int,
    seed: int,
) -> list[int]:
    """`size` rows spread evenly over labels and domains. A smaller slice lies inside a larger."""
    labels = {label: place for place, label in enumerate(sorted({gold[row] for row in among}))}
    topics = {domain: place for place, domain in enumerate(sorted({domains[row] for row in among}))}
    strata: dict[tuple[int, int], list[int]] = defaultdict(list)
    for row in sorted(among, key=lambda row: draw(seed, "slice", ids[row])):
        strata[labels[gold[row]], topics[domains[row]]].append(row)
    order = sorted(
        (lap, _diagonal(label, topic, len(labels), len(topics)), row)
        for (label, topic), rows in strata.items()
        for lap, row in enumerate(rows)
    )
    return sorted(row for *_, row in order[:size])


def _diagonal(row: int, column: int, rows: int, columns: int) -> tuple[int, int]:
    """When a walk along a grid's wrapped diagonals reaches a square.

    Each step moves on by a row and a column, so any start of the walk is even on both margins.
    """
    shared = gcd(rows, columns)
    period = columns // shared
    steps, diagonal = divmod(column - row, shared)
    return diagonal, row + rows * (steps * pow(rows // shared, -1, period) % period)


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
