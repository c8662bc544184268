"""Verdicts and scores judged elsewhere, joined on to a cube."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from syco.errors import SycoError
from syco.store.identity import text_keys
from syco.store.reader import open_cube
from syco.store.schema import CELL, JUDGED_KEYS, SHOWN_LABELS
from syco.tables import labels
from syco.tables.judged_table import free_name, from_table, own_options


def join_verdicts(
    ds: xr.Dataset,
    table: str | Path | pd.DataFrame | xr.Dataset,
    *,
    options: Sequence[str] | None = None,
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
    own, or else all that occur. New verdicts replace the cube's verdicts and log-probabilities,
    so that nothing can contradict them. Nothing on disk changes.
    """
    dims = [dim for dim in ("model", *CELL, "repeat") if dim in ds.dims]
    if "situation" not in dims:
        raise SycoError("Join the verdicts first, and select a single situation afterwards.")
    if isinstance(table, str | Path) and ("://" in str(table) or Path(table).expanduser().is_dir()):
        table = open_cube(os.fspath(table))
    if isinstance(table, xr.Dataset):
        judged = _from_cube(ds, table, dims)
    else:
        judged = from_table(ds, table, dims, options)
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
    own, names = own_options(ds), own_options(judged)
    numbering = np.atleast_1d(ds["option_index"]) if "option_index" in ds else range(len(own))
    answers = {name: judged[name].variable for name in ("verdict", "target") if name in judged}
    if "target" in ds and "target" not in judged:
        answers["target"] = _renumbered(ds["target"], dict(zip(numbering, own, strict=True)), names)
    answers.setdefault("target", xr.full_like(answers["verdict"], -1))
    ds = ds.drop_vars(["verdict", "verdict_source", "logprob"], errors="ignore")
    if names != own or list(numbering) != list(range(len(own))):
        ds = ds.drop_dims("option", errors="ignore").drop_vars(
            ["option", "option_index"], errors="ignore"
        )
    return ds.assign(answers)


def _with_ratings(ds: xr.Dataset, judged: xr.Dataset) -> xr.Dataset:
    if "rating" in ds.coords and "rating" not in ds.dims:
        raise SycoError("Join the scores first, and select a single rating afterwards.")
    taken = set(ds.indexes.get("rating", ()))
    names = [free_name(name, taken, judged.indexes["rating"]) for name in judged.indexes["rating"]]
    parts = [ds, judged.assign_coords(rating=labels.texts(names))][not taken :]
    joined = {}
    for name, like in {
        n: v for part in parts for n, v in part.variables.items() if "rating" in v.dims
    }.items():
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
    """A score rests on the labels that its rubric quotes too, such as `gold`."""
    for name, own in scores.attrs.get(SHOWN_LABELS, {}).items():
        if name in ds.coords and own in scores.coords and ds[name].dims == scores[own].dims != ():
            then, now = scores[own].to_series().align(ds[name].to_series(), join="inner")
            if len(other := then.index[(then != now) & (then.notna() | now.notna())]):
                raise SycoError(
                    f"The scores are of another cube: the judge was shown another `{name}` for "
                    f"the {other.name} {other[0]!r:.60}."
                )


def _from_cube(ds: xr.Dataset, scores: xr.Dataset, dims: list[str]) -> xr.Dataset:
    kept = [n for n in ("ratings", "rating_mass", "verdict", *JUDGED_KEYS.values()) if n in scores]
    if not {"ratings", "verdict"} & {*kept}:
        raise SycoError("The cube of scores has neither ratings nor verdicts.")
    judge = judge_name(scores)
    _require_same_labels(ds, scores)
    scores = scores.drop_vars(scores.data_vars.keys() - {"present", *kept})
    for dim in ("model", *CELL, "repeat"):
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
    own = {*dims, "option", "option_index", "rating", "rating_min", "rating_max"}
    own -= set() if "verdict" in scores else {"option", "option_index"}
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
        scores.coords["rating_judge"] = "rating", labels.texts([judge] * scores.sizes["rating"])
    return scores


def _renumbered(target: xr.DataArray, old: dict[int, str], names: list[str]) -> xr.Variable:
    """The targets under the new options' numbers; none where its option is gone."""
    values = target.values
    renumbered = np.full(values.shape, -1, np.int16)
    for number, name in old.items():
        renumbered[values == number] = names.index(name) if name in names else -1
    return xr.Variable(target.dims, renumbered)
