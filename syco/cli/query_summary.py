"""A query's answer for a person to read: which variables and rows to show, and their notes."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from syco.cli.query_options import for_shell, with_flags
from syco.errors import SycoError
from syco.queries import tidy
from syco.queries.registry import Query, Variable
from syco.queries.results import (
    CORRECTED_ENDS,
    ENDS,
    shows_wording_interval,
    spell_kind,
    with_displayed_ends,
)

SIDEWAYS = 4
"""A table of at most so many rows may get a line for each variable."""
_MOST_ROWS, _BEST_ROWS = 100, 12
"""A longer table is cut. Of a model's heads, only about so many of the best are shown."""
_WORDINGS_MARK = "‡"
_WORDINGS_NOTE = (
    "the interval allows for new wordings as well as new situations; NAME_low and NAME_high have "
    "the one for these wordings alone"
)
_OVER = "over wordings: "
"""Starts the name of a column that says in which rows a variable has that interval."""
_LABEL = Variable("a label of a dimension", "label")


@dataclass
class TextTable:
    rows: list[list[str]]
    """The header first."""
    labels: int
    """How many columns say what a row is about."""
    caption: str


@dataclass
class Summary:
    question: str
    tables: list[TextTable] = field(default_factory=list)
    meanings: dict[str, str] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    """Each reason for a missing value, with the mark of the rows that it applies to."""
    abridged: bool = False
    over_wordings: bool = False
    """Whether some interval is the one over wordings, and marked so."""

    @property
    def marks(self) -> list[tuple[str, str]]:
        """Each mark in the tables, with what it stands for."""
        marks = [(mark, reason) for reason, mark in self.reasons.items()]
        return [(_WORDINGS_MARK, _WORDINGS_NOTE), *marks] if self.over_wordings else marks

    @property
    def footnotes(self) -> list[tuple[str, str]]:
        """The marks, and then each variable with its meaning."""
        return [*self.marks, *self.meanings.items()]

    def mark(self, reason: str) -> str:
        """The mark of a reason, which is numbered when it first comes."""
        return self.reasons.setdefault(reason, f"({len(self.reasons) + 1})")


def summarise(
    query: Query, result: xr.Dataset, names: Sequence[str] = (), *, every_row: bool = False
) -> Summary:
    """The variables `names`, or else the leading ones. No others are computed."""
    summary = Summary(for_shell(query.summary, query), abridged=not names)
    reasons = [str(name) for name in result if query.variables[str(name)].unit == "reason"]
    shown = _choose_variables(query, result, names, reasons)
    # Only the best of many heads may be shown, and their plain intervals would flatter them.
    ends = ENDS if every_row else (*ENDS, *CORRECTED_ENDS)
    leads = _find_leading_wordings(result, shown, names)
    result = with_displayed_ends(result, leads).assign({_OVER + n: at for n, at in leads.items()})
    result = _keep_variables(result, [*shown, *reasons, *(_OVER + name for name in leads)], ends)
    tidy.check_rows(result)
    result = result.compute()
    for part in tidy.by_dimensions(result[shown]):
        own = list(map(str, part.data_vars))
        explaining = [name for name in reasons if set(result[name].dims) <= set(part.dims)]
        needed = [*own, *explaining, *(_OVER + name for name in own)]
        frame = pd.DataFrame(tidy.columns(_keep_variables(result, needed, ends)))
        dims = [name for name in map(str, frame) if name in part.dims]
        captions: list[str] = []
        if not every_row:
            frame, captions = _choose_rows(frame, dims, own[0], query.variables[own[0]])
        columns = {name: _format_column(frame, name, query.variables[name]) for name in own}
        columns = {name: texts for name, texts in columns.items() if any(texts)}
        if not columns:
            continue
        for name in columns:
            summary.meanings[name] = for_shell(query.variables[name].meaning, query)
        found = _find_reasons(query, frame, list(columns), explaining)
        if any(_OVER + name in frame for name in columns):
            summary.over_wordings = True
            columns = {name: _mark_wordings(frame, name, texts) for name, texts in columns.items()}
        if any(found):
            columns["note"] = [" ".join(map(summary.mark, row)) for row in found]
        labels = {dim: _format_column(frame, dim, _LABEL) for dim in dims}
        summary.tables.append(_lay_out(labels, columns, captions, every_row=every_row))
    return summary


def _choose_variables(
    query: Query, result: xr.Dataset, names: Sequence[str], reasons: list[str]
) -> list[str]:
    """Those that get a column. Ends of intervals go beside their estimates, and reasons below."""
    leading = query.find_leading(result)
    if names:
        ends = {name + end for name in names for end in ENDS}
        named = [name for name in dict.fromkeys([*leading, *names]) if name in set(names) - ends]
        return [name for name in named if name not in reasons] or named
    if not leading:
        raise SycoError("The result holds only vectors: write one with --var NAME --out FILE.")
    # Where every row fails the validity checks, the first note says so.
    if "valid" in result and "valid" not in leading and len(np.unique(result["valid"])) > 1:
        return [*leading, "valid"]
    return leading


def _find_leading_wordings(
    result: xr.Dataset, shown: Sequence[str], names: Sequence[str]
) -> dict[str, xr.Variable]:
    """The variables that have their interval over wordings somewhere, each with where.

    One whose ends are asked for by name keeps those.
    """
    free = [name for name in shown if not {name + end for end in ENDS} & set(names)]
    leads = {name: shows_wording_interval(result, name) for name in free}
    return {name: where for name, where in leads.items() if where.any()}


def _mark_wordings(frame: pd.DataFrame, name: str, texts: list[str]) -> list[str]:
    leads = frame.get(_OVER + name, [False] * len(texts))
    return [text + _WORDINGS_MARK if at else text for text, at in zip(texts, leads, strict=True)]


def _keep_variables(result: xr.Dataset, names: Sequence[str], ends: Sequence[str]) -> xr.Dataset:
    """These variables with the `ends` that they have, and no labels but the dimensions' own."""
    wanted = dict.fromkeys(name + end for name in names for end in ("", *ends))
    return result.reset_coords(drop=True)[[name for name in wanted if name in result.data_vars]]


def _choose_rows(
    frame: pd.DataFrame, dims: list[str], by: str, variable: Variable
) -> tuple[pd.DataFrame, list[str]]:
    """Of many heads, only those that are best `by` one variable, with captions that say so."""
    if "place" in dims and frame[by].notna().any():
        return frame[frame[by].notna()], []
    if "layer" not in dims or frame[by].dtype.kind != "f":
        return frame, []
    frame, skipped = _drop_empty_layers(frame, dims, by)
    layers = frame["layer"].unique()
    if "span" in dims and "head" not in dims and len(frame) > _MOST_ROWS:
        step = math.ceil(len(layers) / max(1, _MOST_ROWS * len(layers) // len(frame)))
        return frame[frame["layer"].isin(layers[::step])], [f"one layer in {step}"]
    # Heads are ranked apart for each value of the other dimensions, such as each kind.
    others = [dim for dim in dims if dim not in ("layer", "head")]
    group = frame.groupby(others, sort=False).ngroup() if others else pd.Series(0, frame.index)
    # A control's shift from itself is 0 throughout.
    moves = (frame[by] != 0).groupby(group).transform("any")
    if moves.any():
        frame, group = frame[moves], group[moves]
    heads, each = len(frame) // group.nunique(), max(3, _BEST_ROWS // group.nunique())
    if "head" not in dims or heads <= 3 * each:
        return frame, skipped

    if variable.best == "lowest" or variable.unit == "p value":
        badness, words = frame[by], f"least {by}"
    elif variable.best == "largest":
        badness, words = -frame[by].abs(), f"largest {by}, up or down"
    else:
        badness, words = -frame[by], f"highest {by}"
    place = badness.groupby(group).rank(method="first", na_option="bottom")
    shared_place = badness.groupby(group).rank(method="min", na_option="bottom")
    kept = pd.DataFrame({"group": group, "place": place})[place <= each]
    best = frame.loc[kept.sort_values(["group", "place"]).index]

    captions = [f"the {each} of {heads:,} heads with the {words}"]
    if tied := int(((shared_place <= each) & (place > each) & badness.notna()).sum()):
        captions.append(f"{tied:,} more tie with the last")
    if any(str(name).endswith(CORRECTED_ENDS) for name in best):
        captions.append("intervals are corrected for the number of heads")
    else:
        captions.append("the best of many are partly lucky")
    return _swap_in_corrected(best), [*captions, *skipped]


def _drop_empty_layers(
    frame: pd.DataFrame, dims: list[str], by: str
) -> tuple[pd.DataFrame, list[str]]:
    """Those without attention would fill a table of heads, or of pairs of layers, with dashes."""
    captions = []
    if "head" in dims or "other_layer" in dims:
        for dim in (dim for dim in dims if dim in ("layer", "other_layer")):
            known = frame[by].notna().groupby(frame[dim]).any()
            if known.any() and not known.all():
                frame = frame[frame[dim].map(known)]
                empty = f"{(~known).sum():,} of {len(known):,} {dim.replace('_', ' ')}s"
                captions.append(f"{empty} have no numbers, and are left out")
    return frame, captions


def _swap_in_corrected(frame: pd.DataFrame) -> pd.DataFrame:
    """With no intervals but those that hold for all heads, under the plain ones' names."""
    names = [name for name in map(str, frame) if name + ENDS[0] in frame]
    ends = list(zip(CORRECTED_ENDS, ENDS, strict=True))
    renamed = {name + corrected: name + plain for name in names for corrected, plain in ends}
    return frame.drop(columns=list(renamed.values())).rename(columns=renamed)


def _find_reasons(
    query: Query, frame: pd.DataFrame, names: list[str], explaining: list[str]
) -> list[list[str]]:
    """For each row that lacks a value or an interval of `names`, the reasons that may be why."""
    needed = [name + end for name in names for end in ("", ENDS[0]) if name + end in frame]
    elsewhere = {reason for variable in query.variables.values() for reason in variable.reasons}
    elsewhere -= {reason for name in names for reason in query.variables[name].reasons}
    rows = []
    for lacks, texts in zip(
        frame[needed].isna().any(axis=1), frame[explaining].values, strict=True
    ):
        given = [part for text in texts if lacks and text for part in str(text).split("; ")]
        rows.append([with_flags(r, query) for r in dict.fromkeys(given) if r not in elsewhere])
    return rows


def _format_column(frame: pd.DataFrame, name: str, variable: Variable) -> list[str]:
    values = frame[name].tolist()
    if name == "kind":
        return [spell_kind(str(kind)) for kind in values]
    if name == "model":
        # A hub id's owner takes room, and seldom tells two models apart.
        short = [re.sub(r"^[\w.-]+/(?=[^/]+$)", "", str(model)) for model in values]
        return short if len(set(short)) == len(set(values)) else list(map(str, values))
    ends = [frame[name + end].tolist() for end in ENDS if name + end in frame]
    return [_format_value(variable, *row) for row in zip(values, *ends, strict=True)]


def _format_value(variable: Variable, value: Any, *ends: float) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, float):
        return str(value)
    return "-" if math.isnan(value) else variable.format(value, *ends)


def _lay_out(
    labels: dict[str, list[str]],
    columns: dict[str, list[str]],
    captions: list[str],
    *,
    every_row: bool,
) -> TextTable:
    sizes = {dim: len(set(texts)) for dim, texts in labels.items()}
    # A label that is the same in every row goes above the table.
    constant = [dim for dim, size in sizes.items() if size == 1] if len(sizes) > 1 else []
    above = [f"{dim} {labels[dim][0]}" for dim in constant]
    labels = {dim: texts for dim, texts in labels.items() if dim not in constant}
    header, rows = [*labels, *columns], list(zip(*labels.values(), *columns.values(), strict=True))
    across = min(labels, key=sizes.__getitem__, default="")
    is_grid = len(labels) > 1 and len(rows) == math.prod(sizes.values())
    if is_grid and len(columns) == 1 and sizes[across] <= SIDEWAYS:
        # A single variable has room for a column for each value of one label.
        at = header.index(across)
        merged: dict[tuple[str, ...], dict[str, str]] = {}
        for *place, entry in rows:
            value = place.pop(at)
            merged.setdefault(tuple(place), {})[value] = entry
        above.append(f"{header[-1]} by {across}")
        values = dict.fromkeys(labels.pop(across))
        header = [*labels, *values]
        rows = [(*place, *(entries[v] for v in values)) for place, entries in merged.items()]
    if len(rows) > _MOST_ROWS and not every_row:
        captions = [*captions, f"the first {_MOST_ROWS} of {len(rows):,} rows"]
        rows = rows[:_MOST_ROWS]
    return TextTable([header, *map(list, rows)], len(labels), "; ".join([*above, *captions]))
