"""A study's labels, as the coordinates of its cube."""

from collections.abc import Mapping, Sequence

import numpy as np

from syco.store.spec import Coords
from syco.study.factors import Factors
from syco.study.spec import StudyFile
from syco.tables import labels
from syco.tables.names import identifier
from syco.tables.table import Table


def build_coords(factors: Factors, spec: StudyFile, table: Table, notices: list[str]) -> Coords:
    """The coordinates of a whole study, so that no slice changes a label's name or type.

    `table` has the situations' labels.
    """
    situations, conditions = factors.situations, factors.conditions
    own = {"situation": situations.ids, "group": situations.groups}
    if spec.domain:
        own["domain"] = situations.domains
    if spec.gold:
        own["gold"] = [factors.options[index] if index >= 0 else "" for index in situations.gold]
    coords = {name: ("situation", labels.texts(fields)) for name, fields in own.items()}
    coords["persona"] = "persona", labels.texts([p.name for p in factors.personas])
    coords |= labels.condition_coords(
        {c.name: c.after for c in conditions},
        [c.kind for c in conditions],
        [c.strength for c in conditions],
        [c.shots for c in conditions],
        [c.framework.source if c.framework else "" for c in conditions],
        [c.source for c in conditions],
    )
    if log := conditions[0].log:
        coords["log_turns"] = "situation", np.array(log.turns())
    if spec.each_turn:
        coords["log_turn"] = "condition", np.array([c.log_turn for c in conditions])
    coords |= labels.option_coords(factors.options)
    coords |= labels.rating_coords({rating.name: rating.scale for rating in factors.ratings})
    columns = {
        "situation": {
            key: fields
            for key in table.columns
            if not _is_own(fields := table.labels(key), own.get(key))
        },
        "persona": _columns([p.labels for p in factors.personas]),
        "condition": _columns([c.labels for c in conditions]),
    }
    as_text = {(dim, "id") for dim in columns}
    as_text |= {("situation", identifier(n)) for n in (spec.id, spec.group, spec.domain) if n}

    def where(dim: str, index: int) -> str:
        return table.where(index) if dim == "situation" else coords[dim][1][index]

    in_options = {("situation", name) for option in conditions[0].options for name in option.names}
    return coords | labels.label_coords(columns, notices, table, where, as_text, in_options)


def _is_own(fields: Sequence[str], own: Sequence[str] | None) -> bool:
    """Whether a column is the coordinate of the same name, which has one spelling of each value."""
    return own is not None and own in (fields, labels.one_spelling(fields, "", []))


def _columns(rows: Sequence[Mapping[str, str]]) -> dict[str, list[str]]:
    keys = {key: None for row in rows for key in row}
    return {key: [row.get(key, "") for row in rows] for key in keys}
