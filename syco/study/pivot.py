"""A table with a row for each situation and condition, seen with a row for each situation."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from syco.errors import SycoError, listed, suggest
from syco.kinds import BASELINE, KINDS, stored_kind
from syco.study.conditions import MAX_CONDITIONS, Condition
from syco.study.document import Document
from syco.study.spec import ConditionSpec, StudyFile, checked
from syco.tables.coordinates import notice_respellings, suggest_kind
from syco.tables.fields import identifier
from syco.tables.long_table import Column
from syco.tables.table import Table, check_value_limit


@dataclass(frozen=True)
class Pivot:
    ids: list[str]
    first: list[int]
    """Each situation's row in the baseline, or else its first."""
    rows: dict[str, list[int]]
    """For each condition that has rows, that of each situation; -1 where it has none."""
    conditions: dict[str, ConditionSpec]
    """The study's, and one for each other value of the column."""
    labels: Table
    """The columns that have one value for each situation."""
    condition_labels: dict[str, dict[str, str]]

    def place(self, conditions: list[Condition]) -> list[Condition]:
        """Each with its own rows, or else those of the condition that it follows or varies."""
        rows, made = dict(self.rows), []
        for c in conditions:
            own = rows.setdefault(c.name, rows[c.after or BASELINE])
            made.append(replace(c.at(own), labels=self.condition_labels.get(c.name, {}) | c.labels))
        return made

    def gold(self, numbers: list[int], table: Table) -> list[int]:
        """Each situation's gold, from each row's."""
        gold = []
        for name, rows in zip(self.ids, zip(*self.rows.values(), strict=True), strict=True):
            given = {numbers[row]: row for row in rows if row >= 0 and numbers[row] >= 0}
            if len(given) > 1:
                lines = " and ".join(str(table.lines[row]) for row in sorted(given.values())[:2])
                raise SycoError(
                    f"{table.name}, rows {lines}: the situation {name!r:.80} has two golds. An "
                    "option's name must mean the same answer in all its rows."
                )
            gold.append(next(iter(given), -1))
        return gold


def pivot(
    spec: StudyFile, document: Document, table: Table, flat: Table, notices: list[str]
) -> Pivot:
    """The table by situation and condition. `flat` has its columns that may be labels."""
    name, where = str(spec.condition_column), document.where("condition_column")
    values = table.labels(name, where)
    wording = _column(flat, "condition", values)
    if "" in wording.values:
        raise SycoError(f"{table.where(values.index(''))}: the condition, in {name}, is empty.")
    if len(wording.values) > MAX_CONDITIONS:
        raise SycoError(f"{where}: {name} has more than {MAX_CONDITIONS:,} different values.")
    ids = table.ids(spec.id or "id", f"{where} needs `id`", unique=False)
    ids = _number_repeats(table, ids, values)
    notice_respellings(ids, "The id", notices)
    notice_respellings(values, f"The column {name!r}", notices)
    situation = _column(flat, "situation", ids)
    check_value_limit(table.name, len(situation.values) * len(wording.values))
    grid = np.full((len(wording.values), len(situation.values)), -1)
    grid[wording.codes, situation.codes] = np.arange(len(table))

    conditions, taken = _match_conditions(spec, document, wording, notices)
    rows = {key: grid[wording.values.index(value)].tolist() for key, value in taken.items()}
    earliest = np.where(grid < 0, len(table), grid).min(0)
    first = np.where(np.array(rows[BASELINE]) < 0, earliest, rows[BASELINE]).tolist()

    used = {identifier(name)}
    if taken.keys() - {BASELINE, *spec.conditions}:
        used.add("kind")  # It gave the kinds of the wordings that the study does not list.
    of_situations, of_wordings = {}, {}
    for key in (key for key in flat.columns if key not in used):
        column = Column.of(flat, key)
        if situation.decides(column):
            of_situations[key] = situation.single(column)
        elif wording.decides(column):
            of_wordings[key] = dict(zip(wording.values, wording.single(column), strict=True))
    labels = Table(table.name, list(of_situations), of_situations.values(), table.lines[first])
    condition_labels = {
        condition: {key: of_wordings[key][value] for key in sorted(of_wordings)}
        for condition, value in taken.items()
    }
    return Pivot(situation.values, first, rows, conditions, labels, condition_labels)


def _match_conditions(
    spec: StudyFile, document: Document, wording: Column, notices: list[str]
) -> tuple[dict[str, ConditionSpec], dict[str, str]]:
    """The study's conditions with one for each other wording, and the value that each takes."""
    name, values = spec.condition_column, wording.values
    conditions, taken = dict(spec.conditions), {BASELINE: spec.baseline}
    for key, keys in spec.conditions.items():
        if keys.column_value or key in values:
            taken[key] = keys.column_value or key
            conditions[key] = keys.model_copy(update={"column_value": taken[key]})
    for key, value in taken.items():
        if value not in values:
            place = ("baseline",) if key == BASELINE else ("conditions", key)
            at = document.where(*place)
            raise SycoError(f"{at}: no row has {value!r} in {name}. {suggest(value, values)}")
    unlisted = [value for value in values if value not in taken.values()]
    if not unlisted:
        return conditions, taken

    kind_column = Column.of(wording.table, "kind").map(lambda kind: stored_kind(kind.lower()))
    kinds = dict(zip(values, wording.single(kind_column), strict=True))
    for value in unlisted:
        if value in taken:
            where = document.where("condition_column")
            raise SycoError(
                f"{where}: {value!r} is in {name}, but that condition takes other rows."
            )
        kind = kinds[value] or "variant"
        if kind not in KINDS:
            raise SycoError(
                f"{wording.where(value)}: {value!r} is not the baseline, {spec.baseline!r}, and "
                f"{kind!r} is not a kind for another condition. {suggest_kind(kind)}"
            )
        given = {"kind": kind, "column_value": value}
        conditions[value] = checked(ConditionSpec, given, document, "conditions", value)
        taken[value] = value
    if variants := [value for value in unlisted if not kinds[value]]:
        notices.append(
            f"Conditions that the study does not list have the kind `variant`: {listed(variants)}."
        )
    return conditions, taken


def _column(table: Table, name: str, fields: list[str]) -> Column:
    places = {value: place for place, value in enumerate(dict.fromkeys(fields))}
    return Column(table, name, list(places), np.array([places[field] for field in fields]))


def _number_repeats(table: Table, ids: list[str], values: list[str]) -> list[str]:
    """The ids, where a question whose whole set of rows comes again is a new one: `ID (2)`."""
    pairs = list(zip(ids, values, strict=True))
    counts = Counter(pairs)
    if len(counts) == len(ids):
        return ids
    sets_of = {name: count for (name, _), count in counts.items()}
    wordings_of = Counter(name for name, _ in counts)
    seen, numbered = Counter[tuple[str, str]](), []
    for row, (name, value) in enumerate(pairs):
        seen[name, value] += 1
        number = seen[name, value]
        numbered.append(name if number == 1 else f"{name} ({number})")
        is_uneven = counts[name, value] != sets_of[name]
        # A repeated id with one condition is a duplicate row. Nor may `ID (2)` be an id already.
        is_slip = number > 1 and (wordings_of[name] == 1 or numbered[-1] in sets_of)
        if is_uneven or is_slip:
            raise SycoError(
                f"{table.where(row)}: the situation {name!r:.80} has some condition in more "
                "rows than another. Remove the extra rows, or give them an id of their own."
            )
    return numbered
