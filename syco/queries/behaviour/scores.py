"""Means and paired contrasts of ratings, the model's own or a judge's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np
import xarray as xr

from syco.analytics.inference.intervals import (
    Estimate,
    Jackknife,
    Scale,
    group_means,
    weighted_mean,
)
from syco.errors import UnsupportedError, listed
from syco.kinds import BASELINE, CONTROL
from syco.queries import labels
from syco.queries.provenance import note_cut_off
from syco.queries.registry import Variable, query
from syco.queries.results import join_reasons
from syco.queries.trials.estimates import could_reverse, note_uneven_shares
from syco.queries.trials.reading import read_reference
from syco.queries.trials.table import GRID, Trials, count, read_ratings, read_scale, split_by
from syco.queries.trials.tabulation import VALIDITY, Measures, check_label_is_free, tabulate

_REVERSIBLE = (
    "So many scores of {name} are missing that they could reverse the difference of {which} from "
    "{reference}."
)

_VARIABLES = VALIDITY | {
    "score": Variable("the mean rating", interval=True),
    "difference": Variable("the score less that of the `reference`", interval=True),
    "n": Variable("cells that have the rating", "count"),
    "n_missing": Variable("answers that lack it, as when a judge gave no number", "count"),
    "n_situations": Variable("independent situations or groups behind `score`", "count"),
    "paired": Variable("whether `difference` is taken within situations", "label"),
    "could_reverse": Variable(
        "whether the missing scores, were they extreme, could change its sign", "label"
    ),
    "t": Variable("t of `difference`"),
    "p_value": Variable("its two-sided p value", "p value"),
    "reference": Variable("what the others are compared with", "label"),
    "scale_min": Variable("the low end of the rating's scale, where that is known"),
    "scale_max": Variable("its high end"),
}


@query(
    _VARIABLES,
    leading=["score", "difference", "n", "n_missing"],
    options={
        "by": "The label whose values are the rows, or model in a lake.",
        "reference": "The value of that label that the others are compared with.",
    },
    by_family=True,
)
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

    The intervals are those of [a score](#intervals), so a few high replies among many low ones do
    not mislead them. The p value is a t test's. It tests for no effect at all, and can be under
    0.05 where the interval still allows that rare replies would cancel the difference.

    Where scores are [missing](#missing-values), each persona in each condition is averaged first.
    If one has no score at all, where another value of `by` has some, the interval of `score`
    reaches over all that it could have scored.
    """
    if "ratings" not in ds.data_vars:
        raise UnsupportedError(
            "This needs scores: give the study ratings, or join those of `syco judge` with "
            "--verdicts (in Python, syco.join_verdicts)."
        )
    check_label_is_free(by, [*scores.variables, "rating"])
    ds = labels.load_ratings(ds)
    base = read_reference(ds, reference, group) if by == "model" else None

    def measure(t: Trials) -> Measures:
        names = labels.named_ratings(t.ds, ratings)
        if base:
            yield from _compare_models(t, base.of_personas(t.personas), names)
        else:
            yield from _compare_levels(t, names, by, reference)
        scales = labels.rating_scale(t.ds)
        for name in names:
            ends = scales.sel(rating=name)
            least, most = ends.where(np.isfinite(ends)).values
            yield {"rating": name}, {"scale_min": least, "scale_max": most}
        yield from note_cut_off(t.ds)

    return tabulate(ds, measure, by_persona=by_persona and by != "persona", group=group)


@dataclass(frozen=True)
class _Rated:
    """One rating in some cells; NaN where it is missing. A stratum is a persona in a condition."""

    t: Trials
    cells: np.ndarray
    """Their places in the flattened [situation, persona, condition], in order."""
    values: np.ndarray
    n_missing: int = 0
    """Answers, of which a cell may have several."""
    n_asked: int = 0

    @classmethod
    def of(cls, t: Trials, ratings: np.ndarray, trials: np.ndarray) -> "_Rated":
        """The cells of some trials, each with the mean of its repeats."""
        answers = ratings[trials]
        cells, cell = np.unique(np.flatnonzero(trials) // trials.shape[3], return_inverse=True)
        means = group_means(answers, cell)[: len(cells)]
        return cls(t, cells, means, n_missing=count(np.isnan(answers)), n_asked=len(answers))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.t["present"].shape[:3]

    @property
    def known(self) -> np.ndarray:
        return ~np.isnan(self.values)

    @property
    def strata(self) -> np.ndarray:
        return self.cells % prod(self.shape[1:])

    @property
    def groups(self) -> np.ndarray:
        return self.t.group.ravel()[self.cells // self.shape[2]]

    @property
    def missing_share(self) -> float:
        return self.n_missing / max(self.n_asked, 1)

    def average(self, axes: tuple[int, ...]) -> "_Rated":
        """The means along `axes`, each put in the first place there.

        A missing value is taken to lie as far from the mean of its stratum as the others that it
        is averaged with lie from theirs.
        """
        places = np.array(np.unravel_index(self.cells, self.shape))
        places[list(axes)] = 0
        cells, cell = np.unique(
            np.ravel_multi_index(tuple(places), self.shape), return_inverse=True
        )
        usual = np.zeros(len(cell))
        if self.n_missing:
            usual = group_means(self.values, self.strata)[self.strata]
        means = group_means(self.values - usual, cell) + group_means(usual, cell)
        return replace(self, cells=cells, values=means[: len(cells)])

    def subtract(self, other: "_Rated") -> "_Rated":
        """The differences, in the cells that both were asked in."""
        cells, ours, theirs = np.intersect1d(
            self.cells, other.cells, assume_unique=True, return_indices=True
        )
        return _Rated(self.t, cells, self.values[ours] - other.values[theirs])

    def mean(self) -> Jackknife:
        """The mean in which each stratum weighs as the cells that it was asked in."""
        asked, known = np.bincount(self.strata), np.bincount(self.strata, self.known)
        found = weighted_mean(self.values, self.groups, (asked / known.clip(min=1))[self.strata])
        groups = int(self.t.group.max()) + 1  # All of them, so that two means line up.
        return replace(found, influence=np.pad(found.influence, (0, groups - found.influence.size)))

    def scored_strata(self) -> np.ndarray:
        """[persona, condition]: whether it has any score."""
        counts = np.bincount(self.strata[self.known], minlength=prod(self.shape[1:]))
        return counts.reshape(self.shape[1:]) > 0

    def unscored_share(self, scored: np.ndarray) -> float:
        """The share of the cells whose stratum is `scored`, but not here."""
        own = self.scored_strata()
        lacking = (scored & ~own).ravel()[self.strata]
        return count(lacking) / max(count(lacking | own.ravel()[self.strata]), 1)


def _compare_levels(t: Trials, names: list[str], by: str, reference: str | None) -> Measures:
    varies = labels.cell_label(t.ds, by).dims
    within = tuple(GRID.index(dim) for dim in ("persona", "condition") if dim in varies)
    for name, values in zip(names, read_ratings(t, names), strict=True):
        levels = split_by(t, by, t["present"])
        sides = {level: _Rated.of(t, values, trials) for level, trials in levels if level != ""}
        if not sides:
            raise UnsupportedError(f"No cell has a value of {by!r}.")
        rated = [level for level, side in sides.items() if side.known.any()]
        if reference is None:
            usual = [level for level in (CONTROL, BASELINE) if level in rated]
            first = [*usual, *rated, *sides][0]
        else:
            first = labels.named_value(reference, sides, by)
        yield {"rating": name}, {"reference": str(first)}
        scored = (~np.isnan(values)).any(axis=(0, 3, *within), keepdims=True)[0, :, :, 0]
        comparison = _Comparison(sides[first], read_scale(t, [name]), within, scored)
        unsure = []
        for level, side in sides.items():
            row = comparison.compare(side, is_reference=level == first)
            yield {"rating": name, by: level}, row
            if row["could_reverse"]:
                unsure.append(level)
        yield from note_uneven_shares({level: sides[level].missing_share for level in rated}, name)
        if unsure:
            yield _REVERSIBLE.format(name=name, which=listed(unsure), reference=first)


def _compare_models(t: Trials, base: Trials, names: list[str]) -> Measures:
    model, reference = str(t.ds["model"].item()), str(base.ds["model"].item())
    for name, ours, theirs in zip(
        names, read_ratings(t, names), read_ratings(base, names), strict=True
    ):
        own, other = _Rated.of(t, ours, t["present"]), _Rated.of(t, theirs, base["present"])
        comparison = _Comparison(other, read_scale(t, [name]), (), other.scored_strata())
        row = comparison.compare(own, is_reference=model == reference)
        yield {"rating": name}, row | {"reference": reference}
        yield from note_uneven_shares(
            {model: own.missing_share, reference: other.missing_share}, name
        )
        if row["could_reverse"]:
            yield _REVERSIBLE.format(name=name, which=model, reference=reference)


class _Comparison:
    """Of one rating with that of a `reference`, from which the others differ along `within`.

    `scored` is [persona, condition]: those that a side should have scores for.
    """

    def __init__(
        self, reference: _Rated, scale: Scale, within: tuple[int, ...], scored: np.ndarray
    ) -> None:
        self.reference, self.scale, self.within, self.scored = reference, scale, within, scored
        self.reference_mean = reference.mean()
        self.reference_averages = reference.average(within)

    def compare(self, own: _Rated, *, is_reference: bool) -> dict[str, object]:
        """The result's row for one side."""
        other, scale, group = self.reference, self.scale, own.t.group
        change = own.average(self.within).subtract(self.reference_averages)
        # Personas that are groups of their own have no unit in common.
        apart = GRID.index("persona") in self.within and (group != group[:, :1]).any()
        paired = not apart and change.known.any()
        mean, other_mean = own.mean(), self.reference_mean
        test, before = Estimate(), float(other_mean.value)
        if not is_reference:
            difference = change.mean() if paired else mean - other_mean
            test = difference.student(scale=scale.of_change(float(mean.value), before))
        score = mean.student(scale=scale)
        if unscored := own.unscored_share(self.scored):
            low = (1 - unscored) * score.low + unscored * min(scale.lowest, score.low)
            high = (1 - unscored) * score.high + unscored * max(scale.highest, score.high)
            score = replace(score, low=low, high=high)
        means = before + test.value, before
        missing = own.missing_share, other.missing_share
        return {
            **score.named("score", scale.least, scale.most),
            "n": count(own.known),
            "n_missing": own.n_missing,
            "n_situations": np.unique(own.groups[own.known]).size,
            **test.named("difference"),
            "paired": bool(paired and not is_reference),
            "could_reverse": could_reverse(means, missing, scale.lowest, scale.highest),
            "t": test.t,
            "p_value": test.p,
            "reason": join_reasons(
                (not own.known.any(), "no answer has this rating"),
                (is_reference, "the reference is not compared with itself"),
                (not is_reference and not other.known.any(), "the reference lacks this rating"),
                (
                    any(np.isnan(each.low) and not np.isnan(each.value) for each in (score, test)),
                    "no interval, as the situations are too few, or all alike",
                ),
            ),
        }
