"""How well something predicts a class or a number, for many units at once, with intervals.

Values are (unit, row), and rows come in independent groups that are numbered from 0. A `stratum`
numbers sets of rows that are compared only among themselves, such as folds; rows of stratum -1 are
left out. `part` numbers slices of the rows that are scored apart, and adds an axis after the unit.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from syco.analytics.inference.intervals import (
    Estimate,
    Jackknife,
    group_sums,
    total_then_without_each,
    weighted_mean,
)
from syco.analytics.linalg.arrays import check_interrupt, slices

CV_INFLATION = 2.0
"""The factor by which cross-validation raises the variance of a score. A group is tested once but
also trains the other folds' models, which doubles the variance where there is nothing to find, and
adds less as the signal grows."""

MOST_SCORES = 2**23
"""The most scores to hold at a time. Those of further classes are computed again when wanted."""


@dataclass(frozen=True)
class Predictions:
    """What a model says of some rows.

    With more than two classes it has an output for each. With two it has one, which is positive
    for the second class. A regression has one, which is the value.
    """

    chosen: NDArray
    """(unit, row): the number of the predicted class, or NaN."""
    outputs: Callable[[], Iterator[NDArray]]
    """Yields the (unit, row) scores of each output in turn."""

    @classmethod
    def of(
        cls, read: Callable[[slice], NDArray], count: int, size: int, *, softmax: bool
    ) -> "Predictions":
        """From `read`, which gives the (unit, output, row) scores of some of `count` outputs.

        An output has `size` scores. With `softmax`, those of several become log-probabilities.
        """
        parts = list(slices(count, MOST_SCORES // max(1, size)))

        @lru_cache(maxsize=1)
        def read_part(number: int) -> NDArray:
            return read(parts[number])

        normaliser: NDArray | float = 0.0
        if count == 1:
            best = read_part(0)[:, 0]
            chosen = best > 0
        else:
            # A running argmax and logsumexp over the parts.
            best, chosen, total = np.array(-np.inf), np.array(0), np.array(0.0)
            for number, part in enumerate(parts):
                scores = read_part(number)
                before, best = best, np.maximum(best, scores.max(axis=1))
                chosen = np.where(best > before, part.start + scores.argmax(axis=1), chosen)
                total = total * np.exp(before - best) + np.exp(scores - best[:, None]).sum(axis=1)
            if softmax:
                normaliser = best + np.log(total)

        def outputs() -> Iterator[NDArray]:
            for number in range(len(parts)):
                for scores in read_part(number).swapaxes(0, 1):
                    # Rounding to float32 keeps equal rows tied, whatever order their sums ran in.
                    yield (scores - normaliser).astype(np.float32)

        return cls(np.where(np.isnan(best), np.nan, chosen), outputs)

    def __getitem__(self, rows: NDArray) -> "Predictions":
        return Predictions(self.chosen[:, rows], lambda: (x[:, rows] for x in self.outputs()))

    def by_class(self, classes: int) -> Iterator[tuple[int, NDArray]]:
        """Each output's scores, with the number of the class that they speak for."""
        return enumerate(self.outputs(), start=1 if classes == 2 else 0)


def classification(
    predictions: Predictions,
    label: NDArray,
    classes: int,
    stratum: NDArray,
    group: NDArray,
    part: NDArray | None = None,
) -> tuple[Jackknife, Jackknife]:
    """Balanced accuracy and one-against-rest AUROC, each averaged over the strata.

    In one stratum, they are scikit-learn's `balanced_accuracy_score` and
    `roc_auc_score(multi_class="ovr")`.
    """
    hit = np.where(np.isnan(predictions.chosen), np.nan, predictions.chosen == label)

    def recall(c: int) -> Jackknife:
        _, own, rivals = _count_sides(label == c, stratum, part)
        return weighted_mean(hit, group, np.where((label == c) & (rivals > 0), 1 / own, 0), part)

    recalls = (recall(c) for c in range(classes))
    areas = (auroc(x, label == c, stratum, group, part) for c, x in predictions.by_class(classes))
    return _average(recalls), _average(areas)


def _average(scores: Iterator[Jackknife]) -> Jackknife:
    """The mean of the classes' scores, of which only one is held at a time."""
    first = next(scores)
    value, influence, effective, count = first.value, first.influence, first.effective, 1
    for score in scores:
        check_interrupt()
        value = value + score.value
        influence = influence + score.influence
        effective = np.minimum(effective, score.effective)
        count += 1
    return Jackknife(value / count, influence / count, effective)


def auroc(
    scores: NDArray,
    positive: NDArray,
    stratum: NDArray,
    group: NDArray,
    part: NDArray | None = None,
    *,
    by_pairs: bool = False,
) -> Jackknife:
    """The mean over strata of the chance that a positive row outscores a negative one.

    Ties count a half, as in scikit-learn's `roc_auc_score`. Strata weigh the same, or `by_pairs` as
    their numbers of pairs. One that holds a single class is left out. The variance is DeLong's.
    """
    stratum, own, rivals = _count_sides(positive, stratum, part)
    weight = rivals if by_pairs else np.where(rivals > 0, 1 / own, 0)
    beaten = _count_rivals_below(scores, positive, stratum) / np.maximum(rivals, 1)
    # DeLong's placements: the share of a row's pairs that are in the right order.
    placement = np.where(np.isnan(scores), np.nan, np.where(positive, beaten, 1 - beaten))
    # Either class's mean placement is the AUROC, and both add to its error.
    positives = weighted_mean(placement, group, np.where(positive, weight, 0), part)
    negatives = weighted_mean(placement, group, np.where(positive, 0, weight), part)
    effective = np.minimum(positives.effective, negatives.effective)
    return Jackknife(positives.value, positives.influence + negatives.influence, effective)


def _count_sides(
    positive: NDArray, stratum: NDArray, part: NDArray | None
) -> tuple[NDArray, NDArray, NDArray]:
    """Each row's stratum, and how many rows of its own class and of the other are in it.

    The strata are renumbered from 0, and split by `part`. A row that is left out has no rivals.
    """
    left_out = stratum < 0
    stratum = stratum + 1
    if part is not None:
        stratum = stratum + part * (stratum.max() + 1)
    side = positive.astype(int)
    counts = np.bincount(2 * stratum + side, minlength=2 * stratum.max() + 2).reshape(-1, 2)
    return stratum, counts[stratum, side], np.where(left_out, 0, counts[stratum, 1 - side])


def _count_rivals_below(scores: NDArray, positive: NDArray, stratum: NDArray) -> NDArray:
    """How many rows of its stratum and of the other class each row outscores; a tie is a half.

    That is a row's `scipy.stats.rankdata` in its stratum, less that among its own class there. One
    sort of all units and strata does it, since probes take an eighth longer with those calls.
    """
    units, n = scores.shape
    # Lay all rows out in one line: by unit, then stratum, then score.
    small_stratum = stratum.astype(np.min_scalar_type(stratum.max()))  # sorts in linear time
    order = np.argsort(scores)
    order = np.take_along_axis(order, np.argsort(small_stratum[order], kind="stable"), axis=-1)
    is_positive = positive[order].ravel()
    order = (order + n * np.arange(units)[:, None]).ravel()
    sorted_scores, sorted_strata = scores.ravel()[order], np.tile(np.sort(small_stratum), units)

    # For each place in the line: where its stratum starts, and where its run of ties does and ends.
    opens_stratum = np.append(True, sorted_strata[1:] != sorted_strata[:-1])
    opens_stratum[::n] = True
    stratum_start = np.flatnonzero(opens_stratum)[np.cumsum(opens_stratum) - 1]
    opens_run = opens_stratum | np.append(True, sorted_scores[1:] != sorted_scores[:-1])
    run, run_edges = np.cumsum(opens_run) - 1, np.append(np.flatnonzero(opens_run), units * n)
    run_start, run_stop = run_edges[run], run_edges[run + 1]

    # Counting to the middle of the run gives each tie a half.
    positives_before = np.append(0, np.cumsum(is_positive))
    positives_below = (positives_before[run_start] + positives_before[run_stop]) / 2
    positives_below -= positives_before[stratum_start]
    all_below = (run_start + run_stop) / 2 - stratum_start
    rivals_below = np.empty(units * n)
    rivals_below[order] = np.where(is_positive, all_below - positives_below, positives_below)
    return rivals_below.reshape(units, n)


def r_squared(
    predicted: NDArray, value: NDArray, tested: NDArray, group: NDArray, part: NDArray | None = None
) -> Jackknife:
    """1 - squared error / variance over the `tested` rows, as scikit-learn's `r2_score`."""
    mean = weighted_mean(value[None], group, tested, part).value[0]
    own_mean = mean if part is None else mean[part]
    variance = weighted_mean((value[None] - own_mean) ** 2, group, tested, part)
    error = weighted_mean((predicted - value) ** 2, group, tested, part)
    return (error / variance).complement()


@np.errstate(divide="ignore", invalid="ignore")
def held_out_r2(x: NDArray, y: NDArray, group: NDArray, fold: NDArray) -> Estimate:
    """R squared of a line of y on x that is fitted to the other folds, against their mean of y."""
    x, y = _centre_pairs(x, y, stratum=np.zeros_like(fold))
    sums, sizes = group_sums(np.stack([x, y, x * x, x * y]), fold)
    training = (sums.sum(-1, keepdims=True) - sums) / (sizes.sum(-1, keepdims=True) - sizes)
    mean_x, mean_y, mean_xx, mean_xy = training[..., fold]
    slope = (mean_xy - mean_x * mean_y) / (mean_xx - mean_x**2)
    line_error = y - mean_y - slope * (x - mean_x)
    mean_error = np.where(np.isfinite(line_error), y - mean_y, np.nan)
    unexplained = weighted_mean(line_error**2, group) / weighted_mean(mean_error**2, group)
    return unexplained.complement().student(CV_INFLATION)


def fisher_z(r: Any) -> Any:
    """arctanh r, kept finite where a correlation is perfect."""
    return np.arctanh(r.clip(-1 + 1e-15, 1 - 1e-15))


@np.errstate(divide="ignore", invalid="ignore")
def correlation(x: NDArray, y: NDArray, group: NDArray, stratum: NDArray) -> Estimate:
    """Pearson's r of (..., row) values about their strata's means, jackknifed on Fisher's scale.

    With one stratum, the value is that of `scipy.stats.pearsonr`.
    """
    x, y = _centre_pairs(x, y, stratum)
    sums, sizes = group_sums(np.stack([x, y, x * x, y * y, x * y]), group, part=stratum)
    sum_x, sum_y, sum_xx, sum_yy, sum_xy = total_then_without_each(sums)
    n = np.maximum(total_then_without_each(sizes[0]), 1)
    # The strata's means are fitted again without each group, and the strata then added up.
    xx = (sum_xx - sum_x * sum_x / n).sum(axis=-2)
    yy = (sum_yy - sum_y * sum_y / n).sum(axis=-2)
    xy = (sum_xy - sum_x * sum_y / n).sum(axis=-2)
    z = fisher_z(xy / np.sqrt(xx * yy))
    estimate = Jackknife.of(z[..., 0], z[..., 1:], sizes[0].sum(axis=-2)).student()
    return Estimate(np.tanh(estimate.value), np.tanh(estimate.low), np.tanh(estimate.high))


@np.errstate(divide="ignore", invalid="ignore")
def covariance_parts(x: NDArray, y: NDArray, group: NDArray, stratum: NDArray) -> NDArray:
    """(..., group): each group's part in the sum of products that `correlation` rests on."""
    x, y = _centre_pairs(x, y, stratum)
    return group_sums(x * y, group)[0]


def _centre_pairs(x: NDArray, y: NDArray, stratum: NDArray) -> tuple[NDArray, NDArray]:
    """x and y, broadcast together and less their strata's means. Both are NaN where either is."""
    missing = np.isnan(x) | np.isnan(y)

    def centre(values: NDArray) -> NDArray:
        values = np.where(missing, np.nan, values)
        sums, sizes = group_sums(values, stratum)
        centred = values - (sums / sizes)[..., stratum]
        # What is left of a constant is rounding, which would correlate like anything else.
        return np.where(abs(centred) <= 1e-12 * abs(values), 0, centred)

    return centre(x), centre(y)
