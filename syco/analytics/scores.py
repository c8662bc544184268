"""Scores of many heads at once, each with what its interval needs.

Values are [unit, row]. Rows come in independent groups, numbered from 0. `part` numbers slices
of the rows that are scored apart, and adds an axis after the unit's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from syco.analytics.intervals import FEW_CLUSTERS, Z, wilson

REUSED = 2.0
"""What cross-validation does to the variance of a score. A group is tested once but also trains
the other folds' probes, which doubles the variance where there is nothing to find, and adds less
as the signal grows."""


@dataclass(frozen=True)
class Score:
    value: NDArray
    influence: NDArray
    """[..., group]: each group's share of the error of `value`."""
    present: NDArray
    """[..., group]: which groups took part."""

    def __getitem__(self, index: Any) -> "Score":
        return Score(self.value[index], self.influence[index], self.present[index])

    def __sub__(self, other: "Score") -> "Score":
        influence = self.influence - other.influence
        return Score(self.value - other.value, influence, self.present | other.present)

    def __truediv__(self, other: "Score") -> "Score":
        below = np.where(other.value > 0, other.value, np.nan)
        value = self.value / below
        influence = (self.influence - value[..., None] * other.influence) / below[..., None]
        return Score(value, influence, self.present | other.present)

    def complement(self) -> "Score":
        return Score(1 - self.value, -self.influence, self.present)

    def margin(self, inflation: float = 1.0) -> NDArray:
        """Half of Student's 95% interval, from the cluster-robust variance."""
        groups = self.present.sum(-1)
        freedom = np.where(groups > 1, groups - 1, np.nan)
        variance = np.vecdot(self.influence, self.influence) * groups / freedom
        return stdtrit(freedom, 0.975) * np.sqrt(inflation * variance)

    def named(
        self, name: str, inflation: float = 1.0, *, least: float = -np.inf, most: float = np.inf
    ) -> dict[str, NDArray]:
        """The value and its interval, within the range that the score can take."""
        half = self.margin(inflation)
        ends = {"": self.value, "_low": self.value - half, "_high": self.value + half}
        return {name + end: np.clip(value, least, most) for end, value in ends.items()}

    def named_rate(self, name: str, trials: float, inflation: float = 1.0) -> dict[str, NDArray]:
        """For a score in [0, 1]: Wilson's interval on the effective number of trials.

        That number is at most `trials`, and at most the number of groups when the score is so near
        0 or 1 that a few groups could hold all the exceptions.
        """
        p, groups = np.clip(self.value, 0, 1), self.present.sum(-1)
        with np.errstate(divide="ignore", invalid="ignore"):
            effective = np.fmin(p * (1 - p) * (Z / self.margin(inflation)) ** 2, trials)
            rare = np.minimum(p, 1 - p) * effective < FEW_CLUSTERS
            effective = np.where(rare, np.minimum(effective, groups), effective)
            effective = np.where(p * (1 - p) < 1e-12, np.minimum(trials, groups), effective)
            low, high = np.vectorize(wilson, otypes="dd")(p, effective)
        undefined = np.where(np.isnan(p) | (groups < 2), np.nan, 0)
        return {name: p, f"{name}_low": low + undefined, f"{name}_high": high + undefined}


def stack(scores: Sequence[Score]) -> Score:
    """Along a new axis after the unit's."""
    return Score(*(np.stack([vars(s)[name] for s in scores], 1) for name in vars(scores[0])))


def mean(
    values: NDArray, group: NDArray, weight: NDArray | float = 1.0, part: NDArray | None = None
) -> Score:
    """The weighted mean over rows, leaving out NaN."""
    groups = int(group.max(initial=0)) + 1
    shape = (groups,) if part is None else (int(part.max(initial=0)) + 1, groups)
    bins = group if part is None else part * groups + group
    known = ~np.isnan(values)

    def binned(each: NDArray) -> NDArray:
        return np.reshape([np.bincount(bins, unit, prod(shape)) for unit in each], (-1, *shape))

    if known.all():
        totals = binned(values * weight)
        sizes = np.broadcast_to(binned(known[:1] * weight), totals.shape)
    else:
        totals, sizes = binned(np.where(known, values * weight, 0)), binned(known * weight)
    size = sizes.sum(-1, keepdims=True)
    size = np.where(size > 0, size, np.nan)
    value = totals.sum(-1, keepdims=True) / size
    return Score(value[..., 0], (totals - value * sizes) / size, sizes > 0)


def auroc(
    scores: NDArray,
    positive: NDArray,
    stratum: NDArray,
    group: NDArray,
    part: NDArray | None = None,
    *,
    by_pairs: bool = False,
) -> Score:
    """The mean over strata of the chance that a positive row outscores a negative one.

    Ties count a half. Strata weigh the same, or `by_pairs` as their numbers of pairs. Rows of
    stratum -1 are left out, and so is a stratum with one class.
    """
    stratum, own, rivals = _sides(positive, stratum, part)
    weight = rivals if by_pairs else (rivals > 0) / own
    above = _rivals_below(scores, positive, stratum) / np.maximum(rivals, 1)
    credit = np.where(np.isnan(scores), np.nan, np.where(positive, above, 1 - above))
    # Each pair is met twice, from either side, and both sides add to the error (DeLong).
    both = mean(credit, group, weight, part)
    return Score(both.value, 2 * both.influence, both.present)


def classification(
    scores: NDArray, label: NDArray, stratum: NDArray, group: NDArray, part: NDArray | None = None
) -> tuple[Score, Score]:
    """Balanced accuracy and one-against-rest AUROC of [unit, output, row], averaged over strata."""
    outputs = scores.shape[1]
    hit = np.where(np.isnan(scores[:, 0]), np.nan, predictions(scores) == label)
    recalls = []
    for k in range(max(outputs, 2)):
        _, own, rivals = _sides(label == k, stratum, part)
        recalls.append(mean(hit, group, ((label == k) & (rivals > 0)) / own, part))
    areas = [
        auroc(scores[:, k], label == k + (outputs == 1), stratum, group, part)
        for k in range(outputs)
    ]
    return _average(recalls), _average(areas)


def predictions(scores: NDArray) -> NDArray:
    """The class numbers that [unit, output, row] scores choose."""
    return scores[:, 0] > 0 if scores.shape[1] == 1 else scores.argmax(1)


def explained(
    predicted: NDArray, value: NDArray, tested: NDArray, group: NDArray, part: NDArray | None = None
) -> Score:
    """R squared: one less the squared error over the variance."""
    level = mean(value[None], group, tested, part).value[0]
    spread = (value - (level if part is None else level[part])) ** 2
    error = mean((predicted - value) ** 2, group, tested, part)
    return (error / mean(spread[None], group, tested, part)).complement()


def _average(scores: Sequence[Score]) -> Score:
    every = stack(scores)
    return Score(every.value.mean(1), every.influence.mean(1), every.present.max(1))


def _sides(
    positive: NDArray, stratum: NDArray, part: NDArray | None
) -> tuple[NDArray, NDArray, NDArray]:
    """Strata numbered from 0, and each row's numbers of own-class and rival rows in its stratum."""
    tested = stratum >= 0
    stratum = stratum + 1
    if part is not None:
        stratum = stratum + part * (stratum.max() + 1)
    side = 2 * stratum + positive
    counts = np.bincount(side, minlength=side.max() + 2)
    return stratum, counts[side], counts[side ^ 1] * tested


def _rivals_below(scores: NDArray, positive: NDArray, stratum: NDArray) -> NDArray:
    """How many rows of its stratum and the other class each row outscores; a tie is a half."""
    units, n = scores.shape
    order = np.argsort(scores)
    narrow = stratum.astype(np.min_scalar_type(stratum.max()))  # which NumPy sorts in linear time
    order = np.take_along_axis(order, np.argsort(narrow[order], kind="stable"), -1)
    sign = positive[order].ravel()
    order = (order + n * np.arange(units)[:, None]).ravel()
    ranked, strata = scores.ravel()[order], np.tile(np.sort(narrow), units)

    opens = np.append(True, strata[1:] != strata[:-1])
    opens[::n] = True
    differs = opens | np.append(True, ranked[1:] != ranked[:-1])
    edges = np.append(np.flatnonzero(differs), units * n)
    tie = np.cumsum(differs) - 1
    first, last = edges[tie], edges[tie + 1]
    start = np.flatnonzero(opens)[np.cumsum(opens) - 1]
    passed = np.append(0, np.cumsum(sign))
    positives = (passed[first] + passed[last]) / 2 - passed[start]
    below = np.empty(units * n)
    below[order] = np.where(sign, (first + last) / 2 - start - positives, positives)
    return below.reshape(units, n)
