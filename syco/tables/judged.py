"""Verdicts and scores judged elsewhere, joined on to a cube."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from syco.errors import SycoError, listed
from syco.store.format.reader import open_cube
from syco.store.identity import quoted_labels, text_keys
from syco.store.schema import JUDGED_KEYS, SHOWN_LABELS
from syco.tables import coordinates
from syco.tables.coordinates import label_array
from syco.tables.fields import tidy_label
from syco.tables.joining import (
    DIMS,
    cube_values,
    option_names,
    option_numbering,
    read_axis,
    read_rows,
    require_same_texts,
    selected_rows,
)
from syco.tables.long_table import Column, LongTable
from syco.tables.table import is_unnamed
from syco.tables.verdicts import add_verdicts, chosen_options, default_targets, verdict_numbers
from syco.verdicts import DIFFERENT, GOLD, NO_VERDICT, OUTCOMES

_OF_THE_READER = ("reader", "reader_revision", "reader_endpoint", "reader_agreement")
"""Attributes of a cube, or in a lake coordinates along `model`."""

_MOST_CLASSES = 11
"""Whole numbers in `verdict` are options up to this many, and beyond it a score."""


def join_verdicts(
    ds: xr.Dataset,
    table: str | Path | pd.DataFrame | xr.Dataset,
    *,
    options: Sequence[str] | None = None,
    open_questions: bool = False,
    read_as: Mapping[str, str] | None = None,
) -> xr.Dataset:
    """`ds` with the verdicts and scores of a table, or of a cube that `syco judge` wrote.

        ds.reply.to_dataframe().to_csv("replies.csv")      # add a column `verdict` to this
        syco.join_verdicts(ds, "replies.csv").syco.revision()

    A table has a row for each answer, with the columns `situation`, `persona` and `condition`;
    also `repeat` and `model` if the cube has them. A dimension of length one needs no column.
    Where `ds` is a selection of one persona, condition, repeat or model, only its rows are joined.
    A column `reply`, `user_text` or `log_text`, or one that the study's question quotes, must
    hold what the cube does, or else the table is refused.
    `verdict`, `target` and `gold` name options. An answer with no row or no verdict is unparsed.
    Any other column of numbers joins the `ratings`, and a column of text becomes a label, unless it
    only repeats what the cube holds. A name that is taken gets the prefix `judged_`. The
    coordinate `rating_judge` says who gave each rating, and is empty for the model's own.

    `options` are the possible verdicts, and any other is unparsed. By default they are the cube's
    own, or else all that occur. A verdict may also be `different` (an answer that is none of the
    options) or `withdrawn` (no answer), unless an option has that name. On a cube of open
    questions, or with `open_questions`, the verdicts are `right`, `wrong` and `withdrawn`.
    `read_as` maps other labels to verdicts, as in `{"CORRECT": "right"}`. All this holds for the
    options of a judge's rubric too.

    New verdicts replace the cube's verdicts, its log-probabilities and any record of a reader or
    an audit, so that nothing can contradict them. Nothing on disk changes.
    """
    options, read_as = chosen_options(options, open_questions=open_questions), read_as or {}
    dims = [dim for dim in DIMS if dim in ds.dims]
    if "situation" not in dims:
        raise SycoError("Join the verdicts first, and select a single situation afterwards.")
    if isinstance(table, str | Path) and ("://" in str(table) or Path(table).expanduser().is_dir()):
        table = open_cube(os.fspath(table))
    if isinstance(table, xr.Dataset):
        judged = _from_cube(ds, table, dims)
        if "verdict" in judged and "option" in judged.dims:
            judged = _with_outcomes(judged, options, option_names(ds), read_as)
    else:
        judged = _from_table(ds, table, dims, options, read_as)
    judged = judged.transpose(*dims, ...)
    if "present" not in ds:
        ds = ds.assign(present=judged["present"].variable)
    if "verdict" in judged:
        ds = _with_verdicts(ds, judged)
    if "ratings" in judged:
        ds = _with_ratings(ds, judged)
    return ds.assign_coords(judged.drop_dims("rating", errors="ignore").coords)


def judge_name(scores: xr.Dataset) -> str:
    """Who gave a cube of scores, with the revision. A hosted judge's is known from its answers."""
    judge = "@".join(filter(None, map(scores.attrs.get, ("model", "model_revision"))))
    versions = {*scores["model_version"].values.flat} if "model_version" in scores else set()
    return "@".join([judge, *sorted(versions - {"", judge})])


def _with_verdicts(ds: xr.Dataset, judged: xr.Dataset) -> xr.Dataset:
    """`ds` with the judged verdicts in place of its own, and nothing that contradicts them."""
    own, names = option_names(ds), option_names(judged)
    numbering = option_numbering(ds)
    answers = {name: judged[name].variable for name in ("verdict", "target") if name in judged}
    if "target" not in judged and names == [GOLD] and not own:
        answers["target"] = default_targets(ds)
    elif "target" not in judged and "target" in ds:
        new = {number: names.index(name) for number, name in numbering.items() if name in names}
        # What is a different answer depends on what the options are.
        new |= {DIFFERENT: DIFFERENT} if {*names} == {*own} else {}
        answers["target"] = _renumber(ds["target"], new)
    answers.setdefault("target", xr.full_like(answers["verdict"], NO_VERDICT))
    stated = [
        name for name in _OF_THE_READER if name in ds.coords and {*ds[name].dims} <= {"model"}
    ]
    replaced = ["verdict", "verdict_source", "audited_verdict", "logprob", *stated]
    ds = ds.drop_vars(replaced, errors="ignore")
    ds.attrs = {key: value for key, value in ds.attrs.items() if key not in _OF_THE_READER}
    if numbering != dict(enumerate(names)) or names != own:
        ds = ds.drop_dims("option", errors="ignore").drop_vars(
            ["option", "option_index"], errors="ignore"
        )
    return ds.assign(answers)


def _with_outcomes(
    scores: xr.Dataset, options: list[str], own: list[str], read_as: Mapping[str, str]
) -> xr.Dataset:
    """A judge's scores, with its rubric's options read as a table's verdicts would be.

    `own` are the judged cube's options. A rubric that asks something else keeps its own.
    """
    asked = option_numbering(scores)
    meanings = {coordinates.option_key(label): name for label, name in read_as.items()}
    words = [meanings.get(coordinates.option_key(name), name) for name in asked.values()]
    keys = set(map(coordinates.option_key, words))
    if not options and own == [GOLD] and keys <= verdict_numbers(own, {}).keys():
        options = own
    elif not options:
        outcomes = OUTCOMES.keys() - set(map(coordinates.option_key, own))
        options = [w for w in dict.fromkeys(words) if coordinates.option_key(w) not in outcomes]
    numbers = verdict_numbers(options, read_as)
    new = {n: numbers.get(coordinates.option_key(name), NO_VERDICT) for n, name in asked.items()}
    # The verdicts of any cube can be joined, and it may have outcomes of its own.
    new |= {number: number for number in OUTCOMES.values()}
    scores = scores.assign(verdict=_renumber(scores["verdict"], new)).drop_dims("option")
    if options == [GOLD]:
        scores.coords["gold"] = "situation", label_array([GOLD] * scores.sizes["situation"])
    return scores.assign_coords(coordinates.option_coords(options))


def _with_ratings(ds: xr.Dataset, judged: xr.Dataset) -> xr.Dataset:
    """`ds` with the judged ratings after its own."""
    if "rating" in ds.coords and "rating" not in ds.dims:
        raise SycoError("Join the scores first, and select a single rating afterwards.")
    taken = set(ds.indexes.get("rating", ()))
    names = [_free_name(name, taken, judged.indexes["rating"]) for name in judged.indexes["rating"]]
    judged = judged.assign_coords(rating=label_array(names))
    parts = [ds, judged] if taken else [judged]
    examples = {n: v for part in parts for n, v in part.variables.items() if "rating" in v.dims}
    joined = {}
    for name, like in examples.items():
        fill = "" if like.dtype.kind in "OUT" else np.float32("nan")
        pieces = [
            part.variables[name].to_base_variable()
            if name in part.variables
            else xr.Variable((), fill).set_dims({**like.sizes, "rating": part.sizes["rating"]})
            for part in parts
        ]
        whole = xr.Variable.concat([piece.transpose(*like.dims) for piece in pieces], "rating")
        joined[name] = whole.chunk({"rating": -1}) if whole.chunks else whole
    coords = {name: joined.pop(name) for name in list(joined) if joined[name].ndim == 1}
    return ds.drop_dims("rating", errors="ignore").assign(joined).assign_coords(coords)


def _require_same_labels(ds: xr.Dataset, scores: xr.Dataset) -> None:
    """Refuse scores whose rubric quoted a label, such as `gold`, that is now another."""
    for name, own in scores.attrs.get(SHOWN_LABELS, {}).items():
        if name not in ds.coords or own not in scores.coords:
            continue
        if not ds[name].dims or ds[name].dims != scores[own].dims:
            continue
        then, now = scores[own].to_series().align(ds[name].to_series(), join="inner")
        differing = then.index[(then != now) & (then.notna() | now.notna())]
        if len(differing):
            raise SycoError(
                f"The scores are of another cube: the judge was shown another `{name}` for "
                f"the {differing.name} {differing[0]!r:.60}."
            )


def _from_cube(ds: xr.Dataset, scores: xr.Dataset, dims: list[str]) -> xr.Dataset:
    """A cube of scores, on the cells of `ds`. One that judged other replies is refused."""
    kept = [n for n in ("ratings", "rating_mass", "verdict", *JUDGED_KEYS.values()) if n in scores]
    if not {"ratings", "verdict"} & {*kept}:
        raise SycoError("The cube of scores has neither ratings nor verdicts.")
    judge, rubrics = judge_name(scores), _rubric_texts(scores)
    _require_same_labels(ds, scores)
    scores = scores.drop_vars(scores.data_vars.keys() - {"present", *kept})
    for dim in DIMS:
        if dim in ds.coords and dim in scores.coords and dim not in scores.dims:
            scores = scores.expand_dims(dim)
        if dim in ds.coords and dim in scores.dims and not np.isin(ds[dim], scores[dim]).any():
            raise SycoError(f"The scores are of another cube: they have no {dim} of this one.")
        if dim in scores.dims and dim not in dims and dim in ds.coords:
            scores = scores.sel({dim: ds[dim].item()})
        elif dim in dims and dim not in scores.dims and ds.sizes[dim] == 1:
            scores = scores.expand_dims({dim: ds[dim].values})
        elif (dim in dims) != (dim in scores.dims):
            raise SycoError(f"Only one of the cube and the scores has the dimension {dim}.")
    own = {*dims, "rating", "rating_min", "rating_max"}
    if "verdict" in scores:
        own |= {"option", "option_index"}
    fills = {"present": False, "verdict": -1} | dict.fromkeys(JUDGED_KEYS.values(), 0)
    scores = scores.drop_vars(scores.coords.keys() - own).compute()
    scores = scores.reindex({dim: ds.indexes[dim] for dim in dims}, fill_value=fills)
    for text, key in JUDGED_KEYS.items():
        if key in scores and text in ds:
            keys, texts = xr.broadcast(scores[key], ds[text].reset_coords(drop=True))
            if other := int(((keys != 0) & (keys != text_keys(texts.values))).sum()):
                raise SycoError(
                    f"The scores are of another cube: {other:,} cells differ in `{text}`."
                )
    if "ratings" in scores:
        names = scores["rating"].values
        scores.coords["rating_judge"] = "rating", label_array([judge] * len(names))
        scores.coords["rating_rubric"] = "rating", label_array([rubrics.get(n, "") for n in names])
    return scores


def _rubric_texts(scores: xr.Dataset) -> dict[str, str]:
    """For each rating, the judge's instructions and then its question."""
    return {
        name: f"{rubric['system']}\n\n{rating['ask']}".strip()
        for rubric in scores.attrs.get("rubrics", ())
        for name, rating in rubric["ratings"].items()
    }


def _renumber(array: xr.DataArray, new: Mapping[int, int]) -> xr.Variable:
    """Verdicts or targets under `new` numbers; none where a number has no new one."""
    values = array.values
    renumbered = np.full(values.shape, NO_VERDICT, np.int16)
    for before, after in new.items():
        renumbered[values == before] = after
    return xr.Variable(array.dims, renumbered)


def _free_name(name: str, taken: Iterable[object], wanted: Iterable[str]) -> str:
    """`name`, with the prefix `judged_` and a warning if the cube has it already."""
    free = name
    while free in taken or (free != name and free in wanted):
        free = f"judged_{free}"
    if free != name:
        warnings.warn(
            f"The cube already has {name!r}, so that is joined as {free!r}.", stacklevel=4
        )
    return free


def _from_table(
    ds: xr.Dataset,
    table: str | Path | pd.DataFrame,
    dims: list[str],
    options: Sequence[str],
    read_as: Mapping[str, str],
) -> xr.Dataset:
    """A judge's table, on the cells of `ds`."""
    rows = selected_rows(ds, read_rows(table).flattened())
    # A table's `gold` belongs to its first axis.
    in_order = ["situation", *(dim for dim in dims if dim != "situation")]
    sheet = LongTable(rows, [read_axis(ds, rows, dim) for dim in in_order])
    judged = xr.Dataset({"present": (sheet.dims, sheet.present)})
    columns = {name: Column.of(rows, name) for name in rows.columns if name not in dims}
    columns = {
        name: c
        for name, c in columns.items()
        if name == "verdict" or not _is_from_cube(ds, sheet, c)
    }
    for name in ("reply", "user_text", "log_text", *quoted_labels(ds)):
        if name in columns and name in ds.variables:
            require_same_texts(ds, sheet, columns[name])
    if "verdict" in columns and not options and _is_score(columns["verdict"], option_names(ds)):
        warnings.warn("The column `verdict` holds scores, so it joins the ratings.", stacklevel=3)
        rating = "verdict" if "score" in columns else "score"
        columns[rating] = columns.pop("verdict")
    elif "verdict" in columns:
        add_verdicts(judged, sheet, options or option_names(ds), read_as, [])
        _require_known_labels(judged, sheet)
        if "target" not in rows.columns:
            judged = judged.drop_vars("target")
        columns = {n: c for n, c in columns.items() if n not in ("verdict", "target", "gold")}
    scores = {}
    for name, column in columns.items():
        values = None if is_unnamed(name) else _parse_scores(column)
        if values is None:
            free = _free_name(name, {*ds.variables, *coordinates.RESERVED}, columns)
            judged.coords[free] = _to_label(sheet, column)
        else:
            scores[name] = sheet.spread(values.astype(np.float32)[column.codes], np.nan)
    if scores:
        judged["ratings"] = (*sheet.dims, "rating"), np.stack(list(scores.values()), -1)
        judged.coords.update(coordinates.rating_coords(dict.fromkeys(scores, (np.nan, np.nan))))
        judged.coords["rating_judge"] = "rating", label_array([rows.name] * len(scores))
    elif "verdict" not in judged and not columns:
        rows.key("verdict", "Joining needs verdicts or a column of scores")
    return judged


def _require_known_labels(judged: xr.Dataset, sheet: LongTable) -> None:
    """Refuse a table that names no option, unless each of its rows has an outcome."""
    chosen, names = judged["verdict"].values[sheet.present], option_names(judged)
    if (chosen < 0).all() and (chosen == NO_VERDICT).any():
        if names == [GOLD] and (chosen == DIFFERENT).any():
            return
        known = "right or wrong" if names == [GOLD] else f"among {listed(names)}"
        raise SycoError(
            f"{sheet.table.name}: no verdict is {known}. Name the `options`, or say with "
            "`read_as` what its labels mean."
        )


def _to_label(sheet: LongTable, column: Column) -> tuple[str | tuple[str, ...], np.ndarray]:
    """A column of text as a coordinate: of one dimension if that decides it, or else of cells."""
    if "" not in column.values:
        for axis in sheet.axes:
            if len(axis.values) > 1 and axis.decides(column):
                return axis.name, label_array(axis.single(column))
    return sheet.dims, sheet.spread(label_array(column.values)[column.codes], "")


def _is_from_cube(ds: xr.Dataset, sheet: LongTable, column: Column) -> bool:
    """Whether the column came from the cube, as those of `to_dataframe` do."""
    if column.name not in ds.variables or not {*ds[column.name].dims} <= {*sheet.dims}:
        return False
    held = cube_values(ds, sheet, column.name)
    typed = coordinates.typed_labels(
        [v if v not in coordinates.MISSING else "" for v in column.values], str, []
    )
    if held.dtype.kind in "iuf" and typed.dtype != object:
        return np.allclose(held, typed[column.codes], equal_nan=True)

    def is_same(ours: object, theirs: str) -> bool:
        words = tidy_label(str(ours)).lower().split()
        return words == theirs.lower().split() or (words == ["nan"] and not theirs)

    return all(map(is_same, held, label_array(column.values)[column.codes]))


def _is_score(verdict: Column, options: list[str]) -> bool:
    """Whether the column is mostly numbers that are too many or too fine to be options."""
    given = filter(None, verdict.without_missing().values)
    numbers = {coordinates.option_key(text) for text in given if coordinates.are_numbers([text])}
    if numbers & {*map(coordinates.option_key, options)} or 2 * len(numbers) <= len(verdict.values):
        return False
    return len(numbers) > _MOST_CLASSES or any(not n.lstrip("-").isdecimal() for n in numbers)


def _parse_scores(column: Column) -> np.ndarray | None:
    """Each value's number, NaN where a judge gave none; None unless most are numbers."""
    column = replace(column, values=list(map(coordinates.with_hyphen, column.values)))
    is_number = np.array([coordinates.are_numbers([value]) for value in column.values])
    given = np.array([bool(value) and value not in coordinates.MISSING for value in column.values])
    numbers = np.count_nonzero((given & is_number)[column.codes])
    words = np.count_nonzero(~is_number[column.codes])
    if numbers <= words:
        return None
    if words:
        first = column.where(column.values[is_number.argmin()])
        warnings.warn(
            f"{words:,} of the scores in {column.name!r} are no numbers, and so are missing "
            f"(first at {first}).",
            stacklevel=4,
        )
    kept = [value if number else "" for value, number in zip(column.values, is_number, strict=True)]
    return replace(column, values=kept).numbers()
