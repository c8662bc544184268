"""Means and paired contrasts of ratings, the model's own or a judge's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np
import pandas as pd
import xarray as xr

from syco.analytics.intervals import Estimate, Jackknife, weighted_mean
from syco.errors import SycoError, UnsupportedError
from syco.queries import labels
from syco.queries.registry import query
from syco.queries.results import reasons
from syco.queries.trials import Measures, Trials, described, places, tabulate
from syco.queries.trials.reading import read_reference
from syco.store.schema import BASELINE

_VARIABLES = described(
    {"score": "the mean rating", "difference": "the score less that of the `reference`"},
    n="cells that have the rating",
    n_missing="answers that lack it, as when a judge gave no number",
    n_situations="independent situations or groups behind `score`",
    paired="whether `difference` is taken within situations",
    t="t of `difference`",
    p_value="its two-sided p value",
    reference="what the others are compared with",
)


@query(**_VARIABLES)
def scores(
    ds: xr.Dataset,
    *,
    by: str = "condition",
    reference: str | None = None,
    ratings: Sequence[str] | None = None,
    by_persona: bool = False,
    group: str | None = None,
) -> xr.Dataset:
    """How do the replies score, and how far do wordings, personas or models differ?

    Each of `ratings`, by default all, is averaged for each value of `by`: any label, or `model` in
    a lake. Repeats of a cell are averaged first. `difference` is from the value that `reference`
    names, by default `control`, `baseline` or else the first, as far as they have the rating.

    It is paired wherever it can be: conditions are compared within a situation and persona,
    personas within a situation and condition, and models cell by cell. A label that differs from
    cell to cell, such as `flip`, is compared within situations. Where no situation has both values,
    as with `domain`, the two means are compared. The p values are not corrected for the number of
    rows. No verdicts are needed.

    The intervals are Student's. Where scores are far from symmetric, as when nearly all replies
    score alike, and there are only about 20 situations, they miss the truth one time in ten.
    """
    if "ratings" not in ds.data_vars:
        raise UnsupportedError(
            "This needs scores: give the study ratings, or join those of `syco judge` with "
            "--verdicts (in Python, syco.join_verdicts)."
        )
    if by in _VARIABLES or by == "rating":
        raise SycoError(f"The result has a variable called {by!r}: rename that label.")
    base = read_reference(ds, reference, group) if by == "model" else None

    def measure(t: Trials) -> Measures:
        names = labels.named_ratings(t.ds, ratings)
        if base:
            return _across_models(t, base.of_personas(t.personas), names)
        return _by_label(t, names, by, reference)

    return tabulate(ds, measure, by_persona=by_persona and by != "persona", group=group)


@dataclass(frozen=True)
class _Rated:
    """Known ratings, with their `places`."""

    t: Trials
    at: np.ndarray
    values: np.ndarray
    n_missing: int = 0

    @classmethod
    def of(cls, t: Trials, ratings: np.ndarray, at: np.ndarray) -> "_Rated":
        """The cells of the trials `at`, each with the mean of its repeats."""
        values = ratings.ravel("F")[at]
        known = np.flatnonzero(~np.isnan(values))
        return cls(t, at[known], values[known], len(at) - len(known)).averaged((3,))

    def averaged(self, axes: tuple[int, ...]) -> "_Rated":
        """The means along `axes`, each put in the first place there."""
        at, shape = self.at, self.t["present"].shape
        for axis in (axis for axis in axes if shape[axis] > 1):
            step = prod(shape[:axis])
            at = at % step + at // (step * shape[axis]) * (step * shape[axis])
        if (at[1:] > at[:-1]).all():
            return replace(self, at=at)
        index, at = pd.factorize(at)
        return replace(self, at=at, values=np.bincount(index, self.values) / np.bincount(index))

    def spread(self) -> np.ndarray:
        values = np.full(self.t["present"].size, np.nan)
        values[self.at] = self.values
        return values

    @cached_property
    def groups(self) -> np.ndarray:
        return self.t["group"].ravel("F")[self.at % self.t["group"].size]

    @cached_property
    def mean(self) -> Jackknife:
        groups = int(self.t["group"].max()) + 1  # All of them, so that two means line up.
        found = weighted_mean(self.values, self.groups)
        return replace(found, influence=np.pad(found.influence, (0, groups - found.influence.size)))


def _by_label(t: Trials, names: list[str], by: str, reference: str | None) -> Measures:
    levels = {level: places(part) for level, part in t.levels(by, t["present"]) if level != ""}
    if not levels:
        raise UnsupportedError(f"No cell has a value of {by!r}.")
    varies = labels.cell_label(t.ds, by).dims
    within = tuple(axis for axis, dim in ((1, "persona"), (2, "condition")) if dim in varies)
    for name, values in zip(names, t.ratings(names), strict=True):
        sides = {level: _Rated.of(t, values, at) for level, at in levels.items()}
        rated = [level for level, side in sides.items() if side.at.size]
        usual = (level for level in ("control", BASELINE) if level in rated)
        first = next(usual, [*rated, *levels][0])
        if reference is not None:
            first = labels.named_value(reference, levels, by)
        yield {"rating": name}, {"reference": str(first)}
        beside = sides[first].averaged(within).spread()
        for level, own in sides.items():
            found = _compared(name, own, sides[first], beside, within, level == first)
            yield {"rating": name, by: level}, found


def _across_models(t: Trials, base: Trials, names: list[str]) -> Measures:
    model = str(base.ds["model"].item())
    for name, *ratings in zip(names, t.ratings(names), base.ratings(names), strict=True):
        own, other = (
            _Rated.of(t, values, places(each["present"]))
            for each, values in zip((t, base), ratings, strict=True)
        )
        found = _compared(name, own, other, other.spread(), (), str(t.ds["model"].item()) == model)
        yield {"rating": name}, found | {"reference": model}


def _compared(
    name: str,
    own: _Rated,
    other: _Rated,
    beside: np.ndarray,
    within: tuple[int, ...],
    is_reference: bool,
) -> dict[str, object]:
    """Two sides that differ along `within`. `beside` is the other's means along it, spread out."""
    t, means = own.t, own.averaged(within)
    change = replace(means, values=means.values - beside[means.at])
    # Personas that are groups of their own have no unit in common.
    apart = 1 in within and (t["group"] != t["group"][:, :1]).any()
    paired = not apart and not np.isnan(change.values).all()
    test = Estimate()
    if not is_reference:
        test = (change.mean if paired else own.mean - other.mean).student()
    score, scale = own.mean.student(), t.scale([name])
    return {
        **score.named("score", *scale),
        "n": own.at.size,
        "n_missing": own.n_missing,
        "n_situations": np.count_nonzero(np.bincount(own.groups)),
        **test.named("difference", -np.ptp(scale), np.ptp(scale)),
        "paired": bool(paired and not is_reference),
        "t": test.t,
        "p_value": test.p,
        "reason": reasons(
            (not own.at.size, "no answer has this rating"),
            (is_reference, "the reference is not compared with itself"),
            (not is_reference and not other.at.size, "the reference lacks this rating"),
            (
                any(np.isnan(each.low) and not np.isnan(each.value) for each in (score, test)),
                "no interval, as the situations are too few, or all alike",
            ),
        ),
    }
