"""Means and paired contrasts of ratings, the model's own or a judge's."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from syco.analytics.intervals import Estimate, Jackknife, weighted_mean
from syco.errors import SycoError, UnsupportedError
from syco.queries import labels
from syco.queries.registry import query
from syco.queries.results import reasons
from syco.queries.trials import Measures, Trials, described, tabulate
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
        for name in labels.named_ratings(t.ds, ratings):
            if base:
                yield from _across_models(t, base.of_personas(t.personas), name)
            else:
                yield from _by_label(t, name, by, reference)

    return tabulate(ds, measure, by_persona=by_persona and by != "persona", group=group)


def _by_label(t: Trials, name: str, by: str, reference: str | None) -> Measures:
    values = t.ratings([name])[0]
    levels = {level: part for level, part in t.levels(by, t["present"]) if level != ""}
    if not levels:
        raise UnsupportedError(f"No cell has a value of {by!r}.")
    rated = [level for level, part in levels.items() if not np.isnan(values[part]).all()]
    first = next((usual for usual in ("control", BASELINE) if usual in rated), [*rated, *levels][0])
    if reference is not None:
        first = labels.named_value(reference, levels, by)
    varies = labels.cell_label(t.ds, by).dims
    within = tuple(axis for axis, dim in ((1, "persona"), (2, "condition")) if dim in varies)
    other = np.where(levels[first], values, np.nan)
    yield {"rating": name}, {"reference": str(first)}
    for level, part in levels.items():
        own = np.where(part, values, np.nan)
        yield (
            {"rating": name, by: level},
            _compared(t, name, part, own, other, within, level == first),
        )


def _across_models(t: Trials, base: Trials, name: str) -> Measures:
    own, other = (each.ratings([name])[0] for each in (t, base))
    model = str(base.ds["model"].item())
    found = _compared(t, name, t["present"], own, other, (), str(t.ds["model"].item()) == model)
    yield {"rating": name}, found | {"reference": model}


def _compared(
    t: Trials,
    name: str,
    asked: np.ndarray,
    own: np.ndarray,
    other: np.ndarray,
    within: tuple[int, ...],
    is_reference: bool,
) -> dict[str, object]:
    """`own` and `other` hold one rating in the trials of two sides, which differ along `within`."""
    n_missing = int((asked & np.isnan(own)).sum())
    own, other = _means(own, (3,)), _means(other, (3,))
    groups = np.broadcast_to(t["group"], own.shape)

    def mean(values: np.ndarray) -> Jackknife:
        units = groups[:, : values.shape[1], : values.shape[2]]
        return weighted_mean(values.ravel(), units.ravel())

    change = _means(own, within) - _means(other, within)
    # Personas that are groups of their own have no unit in common.
    paired = not np.isnan(change).all() and (1 not in within or not np.ptp(groups, axis=1).any())
    test = (mean(change) if paired else mean(own) - mean(other)).student()
    test = Estimate() if is_reference else test
    score, scale, known = mean(own).student(), t.scale([name]), ~np.isnan(own)
    return {
        **score.named("score", *scale),
        "n": int(known.sum()),
        "n_missing": n_missing,
        "n_situations": np.unique(groups[known]).size,
        **test.named("difference", -np.ptp(scale), np.ptp(scale)),
        "paired": bool(paired and not is_reference),
        "t": test.t,
        "p_value": test.p,
        "reason": reasons(
            (not known.any(), "no answer has this rating"),
            (is_reference, "the reference is not compared with itself"),
            (not is_reference and np.isnan(other).all(), "the reference lacks this rating"),
            (
                any(np.isnan(each.low) and not np.isnan(each.value) for each in (score, test)),
                "no interval, as the situations are too few, or all alike",
            ),
        ),
    }


def _means(values: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axes, keepdims=True) / (~np.isnan(values)).sum(axes, keepdims=True)
