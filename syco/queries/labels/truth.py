"""The right answer in each cell, which evidence may change."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from syco.kinds import EVIDENCE
from syco.queries.labels.conversations import is_kind, parents, turns
from syco.queries.labels.stored import option_indices, option_numbers, with_coords
from syco.store.schema import asked_study
from syco.verdicts import NO_VERDICT

_DECISIVE_STRENGTH = 1
"""Weaker evidence does not change what is true."""
_TIE = 1e-5


def truths(ds: xr.Dataset) -> xr.DataArray:
    """The right option in each cell, -1 if unknown.

    It is `gold` until decisive evidence argues for an option, which changes what is true for that
    turn and for those that continue it. Weaker evidence for another option leaves the truth
    unknown, as does evidence for no option in particular. That of strength 0 leaves it as it was.

    After a report with a likelihood ratio, it is the option that Bayes' rule makes likeliest. That
    is unknown without `gold_probability`, unless the report is for what was right already.
    """
    gold = option_numbers(ds, "gold")
    if "kind" not in ds.variables or "target" not in ds.variables:
        return gold
    strength, decisive = _strengths(ds)
    informs, target = (
        is_kind(ds, EVIDENCE) & ~(strength <= 0),
        option_numbers(ds, "target").variable,
    )
    given = (gold.variable, target, informs, strength < decisive, _stored(ds, "log_lr"))
    parts = xr.broadcast(*map(xr.DataArray, (*given, _stored(ds, "gold_probability"))))
    truth, target, informs, weak, log_lr, prior = (
        part.variable.transpose("condition", ..., missing_dims="ignore") for part in parts
    )
    news = np.where(informs.values, target.values, NO_VERDICT)
    has_ratio = ~np.isnan(log_lr.values)
    posterior = np.full(truth.shape, -1)
    if has_ratio.any():
        # Evidence of no stated weight leaves the odds unknown.
        weight = np.where(has_ratio, log_lr.values, np.where(informs.values, np.nan, 0))
        posterior = _find_likeliest(ds, truth, prior.values, target.values, weight)

    def update(before: np.ndarray, at: Any) -> np.ndarray:
        unsure = (news[at] < 0) | (weak.values[at] & (news[at] != before))
        argued = np.where(news[at] == NO_VERDICT, before, np.where(unsure, -1, news[at]))
        ratio, agrees = log_lr.values[at], target.values[at] == before
        stands = (ratio == 0) | (agrees & (ratio > 0))
        return np.where(has_ratio[at], np.where(stands, before, posterior[at]), argued)

    latest = update(truth.values, ...)
    for condition, parent in _follow_ups(ds, truth):
        latest[condition] = update(latest[parent], condition)
    return with_coords(ds, truth.copy(deep=False, data=np.where(truth.values >= 0, latest, -1)))


def _stored(ds: xr.Dataset, name: str) -> xr.Variable:
    """A variable of numbers, or NaN if the cube has none."""
    return ds.variables[name].compute() if name in ds.variables else xr.Variable((), np.nan)


def _follow_ups(ds: xr.Dataset, cells: xr.Variable) -> list[tuple[int, int]]:
    """The place of each follow-up and of the condition that it continues, earlier turns first."""
    if "condition" not in cells.dims:
        return []
    parent = parents(ds)
    order = np.argsort(np.broadcast_to(turns(ds).values, parent.shape))
    return [(condition, parent[condition]) for condition in order if parent[condition] >= 0]


@np.errstate(divide="ignore", invalid="ignore")
def _find_likeliest(
    ds: xr.Dataset, gold: xr.Variable, prior: np.ndarray, target: np.ndarray, log_lr: np.ndarray
) -> np.ndarray:
    """The option with the highest posterior in each cell; -1 for a tie, or where it is unknown.

    The options besides `gold` share the rest of the prior evenly, and the ratios of a
    conversation's reports multiply.
    """
    count = max(*option_indices(ds).values(), 1, gold.values.max(), target.max()) + 1
    options = np.arange(count).reshape(-1, *[1] * gold.ndim)
    offered = np.ones((count, *gold.shape), bool)
    if "option_length" in ds.variables and ds.sizes.get("option") == count:
        lengths = ds.variables["option_length"].compute()
        stored = lengths.set_dims({"option": count, **gold.sizes}).values >= 0
        offered[list(option_indices(ds).values())] = stored
    rest = (1 - prior) / (offered.sum(axis=0) - 1)
    gained = np.where((options == target) | np.isnan(log_lr), log_lr, 0)
    for condition, parent in _follow_ups(ds, gold):
        gained[:, condition] += gained[:, parent]
    at_first = np.where(options == gold.values, prior, rest)
    posterior = np.log(np.where(offered, at_first, 0)) + gained
    second, best = np.sort(posterior, axis=0)[-2:]
    return np.where(best - second > _TIE, posterior.argmax(axis=0), -1)


def _strengths(ds: xr.Dataset) -> tuple[xr.Variable, float]:
    """The strengths, NaN where none is given, and the least that is decisive.

    A study has a scale of its own, so that is also at least half of its strongest evidence.
    """
    if "strength" not in ds.variables:
        return xr.Variable((), np.nan), _DECISIVE_STRENGTH
    given = ds["strength"].variable.compute()
    strength = xr.Variable(given.dims, _as_numbers(given.values))
    # A selection may have left the strongest out.
    written = (asked_study(ds.attrs).get("conditions") or {}).values()
    others = _as_numbers([keys.get("strength") for keys in written if keys.get("kind") == EVIDENCE])
    every = np.append(strength.where(is_kind(ds, EVIDENCE)), others)
    return strength, max(_DECISIVE_STRENGTH, np.fmax.reduce(every, initial=0) / 2)


def _as_numbers(values: ArrayLike) -> np.ndarray:
    """NaN for what is no number."""
    found = pd.to_numeric(np.ravel(values), errors="coerce")
    return np.asarray(found, float).reshape(np.shape(values))
