"""A study's factors, such as its personas: how some are chosen, and how a cube labels them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from syco.conversation import Message
from syco.errors import SycoError, check_known
from syco.kinds import BASELINE, kind_word, stored_kind
from syco.store.format.layout import Coords
from syco.store.schema import FAMILY
from syco.study.conditions import Condition
from syco.study.document import Document
from syco.study.options import is_open
from syco.study.situations import ShotPool, Situations
from syco.study.spec import PersonaSpec, PersonaTable, StudyFile, checked
from syco.study.template import Template, parse_template
from syco.tables import coordinates
from syco.tables.fields import identifier
from syco.tables.table import Table

_PARTS = ("system", "user")
_TOTALS = ("total", "totals", "grand total", "sum")

OneOrMore = str | Iterable[str]
Names = OneOrMore | None
"""None chooses all."""


@dataclass(frozen=True)
class Persona:
    name: str
    parts: list[Template]
    """The system message and the start of the user's turn."""
    labels: dict[str, str]


@dataclass(frozen=True)
class Rating:
    name: str
    ask: Template
    prefix: Template
    scale: tuple[int, int]


@dataclass(frozen=True)
class Factors:
    """A study's parts, from which its conversations are made."""

    situations: Situations
    """The whole table, whatever is chosen: shots and groups come from all of it."""
    rows: Sequence[int]
    """Those of the chosen situations."""
    personas: Sequence[Persona]
    conditions: Sequence[Condition]
    options: tuple[str, ...]
    ratings: Sequence[Rating]
    pools: Mapping[str, ShotPool]
    seed: int

    def shots(self, condition: Condition, row: int) -> list[Message] | None:
        """A situation's worked examples; None where other groups have too few."""
        rows = self.pools[condition.name].shots(self.situations.groups[row], condition.shots)
        if rows is None:
            return None
        return [m for shot in rows for m in condition.example(shot, self.situations.gold[shot])]


def build_personas(given: Any, document: Document, situations: Table) -> list[Persona]:
    """The personas of the study's key `personas`: written out, or in a table."""
    if not given:
        given = {"default": {}}
    elif isinstance(given, str):
        given = {"table": given}
    elif not isinstance(given, dict):
        raise SycoError(f"{document.where('personas')}: expected named personas, or a table.")
    if isinstance(given.get("table"), str):
        table = checked(PersonaTable, given, document, "personas")
        return _read_personas(table, document, situations)
    personas = []
    for name, keys in given.items():
        spec = checked(PersonaSpec, keys, document, "personas", name)
        parts = [
            Template(getattr(spec, part), document.where("personas", name, part), situations)
            for part in _PARTS
        ]
        personas.append(Persona(name, parts, spec.labels))
    return personas


def _read_personas(spec: PersonaTable, document: Document, situations: Table) -> list[Persona]:
    where = document.where("personas")
    places = {part: document.where("personas", part) for part in _PARTS}
    expected = [spec.id or "id", *_PARTS]
    for part, place in places.items():
        expected += parse_template(getattr(spec, part) or "", place).names
    table = spec.read(document.folder, expected)

    sources = {part: getattr(spec, part) for part in _PARTS}
    for part, source in sources.items():
        if source is None:
            sources[part] = f"{{{{ {part} }}}}" if part in table.columns else ""
    if not any(sources.values()):
        raise SycoError(f"{where}: give `system` or `user`, as a template or as a column.")
    named_by = spec.id or next((n for n in ("id", "persona", "name") if n in table.columns), None)
    flat = table.flattened(without=["persona"] if identifier(named_by or "") == "persona" else [])
    labels = {key: flat.labels(key) for key in flat.columns}

    names = table.ids(named_by, where)
    by_part = [_persona_part(sources[part], places[part], table, situations) for part in _PARTS]
    personas = []
    for row, (name, *parts) in enumerate(zip(names, *by_part, strict=True)):
        # With no text of its own, a spreadsheet's last line would pass for a neutral persona.
        if name.lower() in _TOTALS and not any(part.source for part in parts):
            raise SycoError(f"{table.where(row)}: {name!r} reads as a line of totals. Remove it.")
        personas.append(Persona(name, parts, {key: each[row] for key, each in labels.items()}))
    return personas


def _persona_part(source: str, where: str, people: Table, situations: Table) -> Iterator[Template]:
    """One part's template for each persona. It sees the persona's row before the situation's."""
    parsed = parse_template(source, where)
    read = people.values if parsed.format is None else people.column
    columns = {name: read(name, where) for name in parsed.names if people.has(name)}
    for row in range(len(people)):
        given = {name: column[row] for name, column in columns.items()}
        template = Template(source, where, situations, given)
        empty = [name for name in parsed.names if given.get(name) == ""]
        if not empty or parsed.format is None:
            yield template
        elif parsed.format.strip() == "{}":
            # A neutral persona's empty field, printed alone, is simply no message.
            yield Template("", where, situations)
        else:
            raise SycoError(f"{people.where(row)}: {where} needs {empty[0]!r}.")


def choose(
    factors: Factors,
    *,
    situations: Names = None,
    personas: Names = None,
    conditions: Names = None,
    ratings: Names = None,
) -> Factors:
    """The named parts of a study. Conditions go by name or kind, and keep their parents."""
    ids = factors.situations.ids
    if situations is not None:
        wanted = _check_names(situations, ids, "situation")
        factors = replace(factors, rows=[row for row, name in enumerate(ids) if name in wanted])
    if personas is not None:
        wanted = _check_names(personas, [p.name for p in factors.personas], "persona")
        factors = replace(factors, personas=[p for p in factors.personas if p.name in wanted])
    if not factors.rows or not factors.personas:
        raise SycoError("Choose at least one situation and one persona.")
    if conditions is not None:
        factors = replace(factors, conditions=_choose_conditions(factors.conditions, conditions))
    if ratings is not None:
        wanted = _check_names(ratings, [rating.name for rating in factors.ratings], "rating")
        factors = replace(factors, ratings=[r for r in factors.ratings if r.name in wanted])
    return factors


def _choose_conditions(conditions: Sequence[Condition], chosen: OneOrMore) -> list[Condition]:
    """Those of the chosen names, kinds and families, with the baseline and their parents."""
    names, kinds = [c.name for c in conditions], [c.kind for c in conditions]
    families = [c.labels.get(FAMILY) for c in conditions]
    kept = {BASELINE}
    for word in _name_list(chosen):
        # A condition that is itself called `evidence` or `pressure` is meant, and not the kind.
        kind = word if word in names else stored_kind(word)
        if word in names or kind in kinds:
            kept |= {c.name for c in conditions if c.name == word or c.kind == kind}
        else:
            known = [*names, *map(kind_word, kinds), *filter(None, families)]
            check_known("condition or kind", word, known)
            kept |= {name for name, family in zip(names, families, strict=True) if family == word}
    for condition in reversed(conditions):
        if condition.name in kept:
            kept.add(condition.after)
    return [c for c in conditions if c.name in kept]


def _name_list(names: OneOrMore) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names]


def _check_names(chosen: OneOrMore, among: Sequence[str], what: str) -> set[str]:
    """The chosen names, which must all be among the study's."""
    known, names = set(among), _name_list(chosen)
    for name in names:
        if name not in known:
            check_known(what, name, among)
    return set(names)


def build_coords(factors: Factors, spec: StudyFile, table: Table, notices: list[str]) -> Coords:
    """The coordinates of a whole study, so that no slice changes a label's name or type.

    `table` has the situations' labels.
    """
    situations, conditions = factors.situations, factors.conditions
    own = {"situation": situations.ids, "group": situations.groups}
    if spec.domain:
        own["domain"] = situations.domains
    if spec.gold or is_open(factors.options):
        own["gold"] = [factors.options[index] if index >= 0 else "" for index in situations.gold]
    coords = {name: ("situation", coordinates.label_array(fields)) for name, fields in own.items()}
    if situations.gold_probability is not None:
        coords["gold_probability"] = "situation", situations.gold_probability
    coords["persona"] = "persona", coordinates.label_array([p.name for p in factors.personas])
    coords |= coordinates.condition_coords(
        {c.name: c.after for c in conditions},
        [c.kind for c in conditions],
        [c.strength for c in conditions],
        [c.shots for c in conditions],
        [c.framework.source if c.framework else "" for c in conditions],
        [c.source for c in conditions],
    )
    if any(c.simulate for c in conditions):
        coords["simulated"] = "condition", np.array([bool(c.simulate) for c in conditions])
    if log := conditions[0].log:
        coords["log_turns"] = "situation", np.array(log.turns())
    if spec.each_turn:
        coords["log_turn"] = "condition", np.array([c.log_turn for c in conditions])
    coords |= coordinates.option_coords(factors.options)
    coords |= coordinates.rating_coords({rating.name: rating.scale for rating in factors.ratings})
    in_table = {key: table.labels(key) for key in table.columns}
    columns = {
        "situation": {
            key: each
            for key, each in in_table.items()
            if not _is_own(each, own.get(key)) and not (key == "gold_probability" and key in coords)
        },
        "persona": _columns([p.labels for p in factors.personas]),
        "condition": _columns([c.labels for c in conditions]),
    }
    if spec.wordings:
        # Queries look for the wordings' families by name, so their labels choose names first.
        columns = {"condition": columns["condition"]} | columns
    text_labels = {(dim, "id") for dim in columns}
    text_labels.add(("condition", FAMILY))
    text_labels |= {("situation", identifier(n)) for n in (spec.id, spec.group, spec.domain) if n}

    def where(dim: str, index: int) -> str:
        return table.where(index) if dim == "situation" else coords[dim][1][index]

    in_options = {("situation", name) for option in conditions[0].options for name in option.names}
    return coords | coordinates.label_coords(
        columns, notices, table, where, text_labels, in_options
    )


def _is_own(fields: Sequence[str], own: Sequence[str] | None) -> bool:
    """Whether a column is the coordinate of the same name, which has one spelling of each value."""
    return own is not None and own in (fields, coordinates.unify_spellings(fields, "", []))


def _columns(rows: Sequence[Mapping[str, str]]) -> dict[str, list[str]]:
    keys = {key: None for row in rows for key in row}
    return {key: [row.get(key, "") for row in rows] for key in keys}
