"""Estimates with 95% intervals, for observations that come in independent groups.

There is one rule. A statistic's variance is that of the jackknife over groups, and groups count by
their weight: with w their shares of the data, there are G = 1 / sum w^2 of them (Kish's effective
number). A `Jackknife` holds both, and gives an `Estimate` in one of two ways:

    student   for a mean: Student's interval on G - 1 degrees of freedom, widened for skew
    wilson    for a rate: Wilson's interval on the effective number of trials

Groups are numbered from 0, and NaN marks an observation that is left out. Leading axes are kept, so
that many heads are estimated at once.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

# These are the distributions of scipy.stats, which would take a third of a command's time to load.
from scipy.special import ndtr, ndtri, stdtr, stdtrit

LEVEL = 0.05
Z = float(ndtri(1 - LEVEL / 2))
FEW_GROUPS = 10
"""A variance that rests on fewer groups than this is too noisy to narrow an interval."""
UNEVEN = 2 / 3
"""Groups are uneven where G is less than this share of their number."""
FAR_WEIGHT = 0.5
"""The weight of the one unseen group that an interval allows for, at the far end of the scale. For
a score of 0 or 1 this is Jeffreys' prior."""
RESAMPLES = 2000
_MOST_RESAMPLED_GROUPS = 1000


@dataclass(frozen=True)
class Scale:
    """The range of a quantity, and the values that a whole group is known to be able to reach."""

    least: float = -np.inf
    most: float = np.inf
    """No interval goes beyond these."""
    lowest: float = np.nan
    highest: float = np.nan
    """An unseen group might lie this far out, even if no observed one comes near."""

    @classmethod
    def of_score(cls, least: float, most: float) -> "Scale":
        """That of a score, which any situation might have at either end of its range."""
        return cls(least, most, lowest=least, highest=most)

    def of_change(self, after: float, before: float) -> "Scale":
        """That of the difference of two such means, of which either might go to an end."""
        span = self.most - self.least
        lowest = np.fmin(self.lowest - before, after - self.highest)
        highest = np.fmax(self.highest - before, after - self.lowest)
        return Scale(-span, span, lowest, highest)


UNBOUNDED = Scale()


@dataclass(frozen=True)
class Estimate:
    """A value with its interval and its test. The fields are numbers, or arrays of one shape."""

    value: Any = np.nan
    low: Any = np.nan
    high: Any = np.nan
    n: int = 0
    """The number of observations."""
    groups: int = 0
    error: Any = np.nan
    """The standard error."""
    df: Any = np.nan
    t: Any = np.nan
    p: Any = np.nan
    """Two-sided, against zero."""
    influence: NDArray = field(default_factory=lambda: np.zeros(0), repr=False, compare=False)
    """Each group's part in the error of a rate, which gives two rates' correlation."""

    def named(self, name: str, least: float = -np.inf, most: float = np.inf) -> dict[str, Any]:
        """`NAME`, `NAME_low` and `NAME_high`, within the range that the quantity can take."""
        ends = {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}
        return {key: np.minimum(np.maximum(end, least), most) for key, end in ends.items()}


def t_critical(df: Any, family: Any = 1) -> Any:
    """The two-sided critical value of Student's t, with Bonferroni's correction for a `family`."""
    return stdtrit(df, 1 - LEVEL / 2 / family)


@np.errstate(divide="ignore", invalid="ignore")
def student(value: Any, error: Any, df: Any) -> Estimate:
    """Student's interval, value +- t error, and his test against zero.

    Without any spread there is no interval and no t, and p is that of the exact sign test.
    """
    no_spread = _is_rounding(error, value)
    # Indexing with () turns an array without axes back into a number.
    value = np.where(no_spread & (abs(value) <= 1e-12), 0.0, value)[()]
    error = np.where(no_spread, np.nan, error)[()]
    margin, t = t_critical(df) * error, value / error
    p = np.where(no_spread & (value != 0), 2.0**-df, 2 * stdtr(df, -abs(t)))[()]
    return Estimate(value, value - margin, value + margin, error=error, df=df, t=t, p=p)


def wilson_ends(p: Any, n: Any) -> tuple[Any, Any]:
    """Wilson's score interval for a share p of n trials.

    This is statsmodels' `proportion_confint(p * n, n, method="wilson")`.
    """
    centre = (p + Z**2 / (2 * n)) / (1 + Z**2 / n)
    margin = Z * np.sqrt(p * (1 - p) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return np.where(p == 0, 0, centre - margin)[()], np.where(p == 1, 1, centre + margin)[()]


def wilson_size(rate: Estimate) -> Any:
    """The number of trials that gives a rate's Wilson interval, by the end that is further out."""
    end = np.where(rate.value - rate.low > rate.high - rate.value, rate.low, rate.high)
    return Z**2 * end * (1 - end) / (end - rate.value) ** 2


def _is_rounding(error: Any, value: Any) -> Any:
    return error <= 1e-12 * np.maximum(abs(value), 1)


def _count_groups(sizes: NDArray) -> NDArray:
    """The number of groups that have any weight."""
    return np.asarray(np.count_nonzero(sizes > 0, axis=-1))


@np.errstate(divide="ignore", invalid="ignore")
def _margin_for_skew(deviations: NDArray, groups: Any, reachable: Any, limit: Any) -> Any:
    """How far above a mean its upper bound lies, if a rare high group may have been missed.

    This is the 97.5th percentile of a Bayesian bootstrap of the groups' (..., group) `deviations`
    from the mean, and of one more group far above them. That one lies 1.5 to 3 times as high as the
    highest, the more so the longer their upper tail is, but between `reachable` and `limit`.
    Nothing is drawn: the percentile comes from the first three moments.
    """
    highest, lowest = deviations.max(-1, initial=0), deviations.min(-1, initial=0)
    far = 1.5 * highest * np.fmin(highest / abs(lowest), 2)
    far = np.minimum(np.fmax(far, reachable), limit).clip(min=0)

    # The mean and the central moments of all the groups, the far one included.
    weight, squares = groups + FAR_WEIGHT, deviations * deviations
    mean = FAR_WEIGHT * far / weight
    second = (squares.sum(-1) + FAR_WEIGHT * far**2) / weight - mean**2
    third = (np.vecdot(squares, deviations) + FAR_WEIGHT * far**3) / weight
    third = third - 3 * mean * second - mean**3

    # The spread and the skewness of their mean under Dirichlet weights.
    spread = np.sqrt(second / (weight + 1))
    skew = np.nan_to_num(2 * third / ((weight + 1) * (weight + 2)) / spread**3)

    # Wilson and Hilferty's quantile, 2 ((1 + skew step)^3 - 1) / skew, expanded to allow skew = 0.
    step = Z / 6 - skew / 36
    return mean + spread * 2 * step * (3 + 3 * skew * step + (skew * step) ** 2)


@dataclass(frozen=True)
class Jackknife:
    """A statistic with what its interval needs. Arithmetic on two of them keeps them paired."""

    value: NDArray
    influence: NDArray
    """(..., group): each group's part in the error. Their squares add up to the variance."""
    effective: NDArray
    """G, the effective number of groups."""
    widening: Any = 1.0
    """The factor by which `widen_for_uneven` has multiplied `influence`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "widening", np.broadcast_to(self.widening, np.shape(self.value)))

    @classmethod
    @np.errstate(divide="ignore", invalid="ignore")
    def of(cls, value: Any, without: NDArray, sizes: NDArray) -> "Jackknife":
        """From the statistic `without` each of n groups, and the groups' weights, as (..., group).

        The variance is (n - 1) / n times the sum of (value - without)^2.
        """
        influence = np.where(sizes > 0, value[..., None] - without, 0)
        influence *= np.sqrt(1 - 1 / _count_groups(sizes))[..., None]
        # Rounded, so that n equal groups count as exactly n.
        effective = (sizes.sum(-1) ** 2 / np.vecdot(sizes, sizes)).round(9)
        return cls(value, influence, np.broadcast_to(effective, value.shape))

    @classmethod
    def stack(cls, each: "list[Jackknife]", axis: int) -> "Jackknife":
        """The statistics along a new `axis`, which is counted from the front."""
        return cls(
            np.stack([one.value for one in each], axis),
            np.stack([one.influence for one in each], axis),
            np.stack([one.effective for one in each], axis),
            np.stack([one.widening for one in each], axis),
        )

    @property
    def variance(self) -> NDArray:
        return np.vecdot(self.influence, self.influence)

    def __getitem__(self, index: Any) -> "Jackknife":
        """Some of the statistics. The index counts axes from the front."""
        return Jackknife(
            self.value[index], self.influence[index], self.effective[index], self.widening[index]
        )

    def pick(self, part: int) -> "Jackknife":
        """The statistics at one place on the value's last axis."""
        return self[(slice(None),) * (self.value.ndim - 1) + (part,)]

    def __sub__(self, other: "Jackknife") -> "Jackknife":
        return self._combine(other, self.value - other.value, slopes=(1.0, -1.0))

    def __truediv__(self, other: "Jackknife") -> "Jackknife":
        """The ratio, which is undefined unless `other` is positive."""
        denominator = np.where(other.value > 0, other.value, np.nan)
        value = self.value / denominator
        return self._combine(other, value, slopes=(1 / denominator, -value / denominator))

    def _combine(self, other: "Jackknife", value: Any, slopes: tuple[Any, Any]) -> "Jackknife":
        """A function of both by the delta method, given its `value` and its slope in each.

        Errors that were widened unequally could cancel where the plain ones do not, so both take
        the larger widening.
        """
        widening = np.maximum(self.widening, other.widening)
        own, others = (
            side.influence * np.asarray(slope * widening / side.widening)[..., None]
            for side, slope in zip((self, other), slopes, strict=True)
        )
        return Jackknife(value, own + others, np.minimum(self.effective, other.effective), widening)

    def complement(self) -> "Jackknife":
        """One minus the statistic."""
        return replace(self, value=1 - self.value, influence=-self.influence)

    @np.errstate(invalid="ignore")
    def student(self, inflation: float = 1.0, scale: Scale = UNBOUNDED) -> Estimate:
        """Student's test on G - 1 degrees, and his interval, widened for skew on each side.

        `inflation` multiplies the variance.
        """
        groups = np.where(self.effective > 1, self.effective, np.nan)
        error = np.where(groups > 1, np.sqrt(inflation * self.variance), np.nan)
        plain = student(self.value, error, self.effective - 1)
        value = plain.value

        # The influences, scaled to how G groups of equal weight would lie about their mean.
        stretch = np.where(np.isnan(plain.error), 0, np.sqrt(inflation * groups * (groups - 1)))
        deviations = self.influence * stretch[..., None]
        up = _margin_for_skew(deviations, groups, scale.highest - value, scale.most - value)
        down = _margin_for_skew(-deviations, groups, value - scale.lowest, value - scale.least)
        no_width = _is_rounding(up + down, value)
        low = np.fmin(plain.low, np.where(no_width, np.nan, value - down))
        high = np.fmax(plain.high, np.where(no_width, np.nan, value + up))
        return replace(plain, low=low.clip(min=scale.least), high=high.clip(max=scale.most))

    @np.errstate(divide="ignore", invalid="ignore")
    def wilson(
        self,
        trials: ArrayLike,
        inflation: float = 1.0,
        rarer: int | None = None,
        least_variance: ArrayLike = 0.0,
        least_n: NDArray | None = None,
    ) -> Estimate:
        """For a value p in [0, 1]: Wilson's interval on the effective number of trials,

            n = p (1 - p) / variance * (z / t)^2, within [`least_n` or G, `trials`]

        n is at most G when G is small, or when the number of groups that hold the `rarer` outcome
        is. For a score that is no count, min(p, 1 - p) n stands for that number.
        """
        p, groups = np.clip(self.value, 0, 1), self.effective
        variance = np.maximum(inflation * self.variance, least_variance)
        n = p * (1 - p) / variance * (Z / t_critical(groups - 1)) ** 2
        # A rate of 0 or 1 has no variance to go by.
        n = np.where(p * (1 - p) < 1e-12, groups, n)
        n = np.fmax(n, groups / inflation if least_n is None else least_n).clip(max=trials)
        rarer_groups = np.minimum(p, 1 - p) * n if rarer is None else rarer
        n = np.where(np.minimum(groups, rarer_groups) < FEW_GROUPS, np.minimum(n, groups), n)
        return Estimate(p, *wilson_ends(p, n), df=groups - 1, influence=self.influence)

    def named(self, name: str, inflation: float = 1.0, **bounds: float) -> dict[str, Any]:
        """`Estimate.named` of `student`. A value that no group moves is its own interval."""
        estimate = self.student(inflation, Scale(**bounds))
        exact = _is_rounding(np.sqrt(inflation * self.variance), self.value)
        low = np.where(exact, self.value, estimate.low)
        high = np.where(exact, self.value, estimate.high)
        return Estimate(self.value, low, high).named(name, **bounds)

    def named_rate(self, name: str, trials: float, inflation: float = 1.0) -> dict[str, Any]:
        """`Estimate.named` of `wilson`."""
        return self.wilson(trials, inflation).named(name)


# Means of (..., row) values, for many units at once.


def total_then_without_each(sums: NDArray, axis: int = -1) -> NDArray:
    """Along the groups' `axis`: the total of their sums, and then the total without each."""
    total = sums.sum(axis=axis, keepdims=True)
    return np.concatenate([total, total - sums], axis=axis)


def group_sums(
    values: NDArray,
    group: NDArray,
    weight: NDArray | float = 1.0,
    part: NDArray | None = None,
    parts: int = 1,
) -> tuple[NDArray, NDArray]:
    """Each group's weighted sum of (..., row) values, and its weight, both as (..., group).

    `part` numbers slices of the rows that are summed apart. It adds an axis before the group's,
    whose length is at least `parts`.
    """
    groups = int(group.max(initial=0)) + 1
    shape: tuple[int, ...] = (groups,)
    bins = group
    if part is not None:
        shape = (int(part.max(initial=parts - 1)) + 1, groups)
        bins = part * groups + group

    def add_up(each: NDArray) -> NDArray:
        leading = each.shape[:-1]
        lines = each.reshape(prod(leading), len(bins))
        sums = [np.bincount(bins, weights=line, minlength=prod(shape)) for line in lines]
        return np.reshape(sums, (*leading, *shape))

    known = ~np.isnan(values)
    if known.all():
        # All units then share their weights.
        sums = add_up(values * weight)
        return sums, np.broadcast_to(add_up(np.ones(len(bins)) * weight), sums.shape)
    return add_up(np.where(known, values * weight, 0)), add_up(np.where(known, weight, 0.0))


@np.errstate(divide="ignore", invalid="ignore")
def pooled(sums: NDArray, sizes: NDArray) -> Jackknife:
    """The mean, sum(sums) / sum(sizes), of groups with these (..., group) sums and weights."""
    total, size = sums.sum(-1, keepdims=True), sizes.sum(-1, keepdims=True)
    return Jackknife.of((total / size)[..., 0], (total - sums) / (size - sizes), sizes)


def weighted_mean(
    values: NDArray,
    group: NDArray,
    weight: NDArray | float = 1.0,
    part: NDArray | None = None,
    parts: int = 1,
) -> Jackknife:
    """The mean of (..., row) values, as `numpy.average`. With `part`, that of each slice."""
    sums, sizes = group_sums(values, group, weight, part, parts)
    mean = pooled(sums, sizes)
    if not are_uneven(sizes).any():
        return mean
    own_mean = mean.value[..., None] if part is None else mean.value[..., part]
    return widen_for_uneven(mean, values - own_mean, group, weight, part, parts)


def effective_groups(group: NDArray, weight: NDArray | None = None) -> float:
    """G for rows in these groups; 0 if there are none."""
    sizes = np.bincount(group, weight)
    return float(sizes.sum() ** 2 / (sizes @ sizes)) if sizes.any() else 0.0


def are_uneven(sizes: NDArray) -> NDArray:
    """Whether a few of these (..., group) weights are far above the rest."""
    return sizes.sum(-1) ** 2 < UNEVEN * _count_groups(sizes) * np.vecdot(sizes, sizes)


@np.errstate(divide="ignore", invalid="ignore")
def widen_for_uneven(
    statistic: Jackknife,
    errors: NDArray,
    group: NDArray,
    weight: NDArray | float = 1.0,
    part: NDArray | None = None,
    parts: int = 1,
) -> Jackknife:
    """`statistic` with at least the variance of `_least_variance`, where groups are uneven.

    Its error is taken to be the mean of the (..., row) `errors`.
    """
    (sums, squares), (sizes, _) = group_sums(
        np.stack([errors, errors**2]), group, weight, part, parts
    )
    error = np.sqrt(statistic.variance)
    factor = np.sqrt(_least_variance(sums, squares, sizes)) / error
    needed = are_uneven(sizes) & ~_is_rounding(error, statistic.value) & (factor > 1)
    factor = np.where(needed, factor, 1)
    return replace(statistic, influence=statistic.influence * factor[..., None], widening=factor)


@np.errstate(divide="ignore", invalid="ignore")
def _least_variance(sums: NDArray, squares: NDArray, sizes: NDArray) -> NDArray:
    """A floor for the variance of a mean, from each group's sum, sum of squares and weight:

        sum over groups of w^2 (the variance of all observations - that within the group)

    A few large groups may all lean one way by luck, and the jackknife then sees little spread.
    Where groups are even, this is less than the jackknife finds.
    """
    total = sizes.sum(-1)
    variance = squares.sum(-1) / total - (sums.sum(-1) / total) ** 2
    within = np.vecdot(sizes, squares) - np.vecdot(sums, sums)
    return (variance * np.vecdot(sizes, sizes) - within) / total**2


@np.errstate(divide="ignore", invalid="ignore")
def proportion(
    hits: NDArray, sizes: NDArray, trials: ArrayLike, rarer: int | None = None
) -> Estimate:
    """The share of hits in groups of these (..., group) sizes, with Wilson's interval.

    Its variance is at least `_least_variance`. One large group may also hold most of a rare
    outcome, so n may fall to 1 / max w. Neither changes anything where groups are even.
    """
    return pooled(hits, sizes).wilson(
        trials,
        rarer=rarer,
        least_variance=_least_variance(sums=hits, squares=hits, sizes=sizes),
        least_n=sizes.sum(-1) / sizes.max(-1),
    )


# One rate or mean of a whole array of trials. The arguments broadcast together.


def flatten_together(*arrays: ArrayLike) -> list[NDArray]:
    """The arrays, broadcast against each other and flattened."""
    return [each.ravel() for each in np.broadcast_arrays(*arrays)]


def rate(values: ArrayLike, group: ArrayLike, weight: ArrayLike = 1.0) -> Estimate:
    """The mean of values in [0, 1], with Wilson's interval."""
    x, groups, weights = flatten_together(values, group, weight)
    hits, sizes = group_sums(x, groups, weights)
    return counted_rate(hits, sizes, n=int(np.count_nonzero(~np.isnan(x))))


def counted_rate(hits: NDArray, sizes: NDArray, n: int) -> Estimate:
    """The `rate` of `n` observations, from each group's weighted sum and weight."""
    if not n:
        return Estimate()
    with_a_hit, with_a_miss = np.count_nonzero(hits > 0), np.count_nonzero(hits < sizes)
    estimate = proportion(hits, sizes, n, rarer=int(min(with_a_hit, with_a_miss)))
    return replace(estimate, n=n, groups=int(_count_groups(sizes)))


@np.errstate(divide="ignore", invalid="ignore")
def over_wordings(rate: Estimate, wordings: Jackknife) -> Estimate:
    """A `rate` over groups, with the interval that takes its wordings for a sample too.

    `wordings` is the same rate, jackknifed over them. The two variances add, with Satterthwaite's
    degrees of freedom, and the interval is Wilson's at that effective size.
    """
    p, df = rate.value, np.array([wordings.effective - 1, rate.df])
    if not wordings.effective > 1:
        return Estimate(p, n=rate.n, groups=rate.groups)
    if not rate.df > 0:
        return rate  # One group's interval is already that of a single trial.
    # With few groups, the rate's own interval stands for more variance than the jackknife finds.
    of_groups = p * (1 - p) / wilson_size(rate) * (Z / t_critical(rate.df)) ** 2
    variances = np.array([wordings.variance, max(rate.influence @ rate.influence, of_groups)])
    n = fewest = df.min() + 1
    pooled_df = fewest - 1
    if not _is_rounding(np.sqrt(variances.sum()), p):
        pooled_df = variances.sum() ** 2 / np.sum(variances**2 / df)
        n = np.clip(p * (1 - p) / variances.sum() * (Z / t_critical(pooled_df)) ** 2, 1, rate.n)
    low, high = wilson_ends(p, n)
    # Wordings that all agree on a rate near 0 or 1 may have missed a rare one that does not.
    unseen = (1 - 2 * p) * wilson_ends(0.0, wordings.effective)[1]
    low, high = min(low, rate.low, p + unseen), max(high, rate.high, p + unseen)
    influence = np.concatenate([wordings.influence, rate.influence])
    return replace(rate, low=low, high=high, df=pooled_df, influence=influence)


def group_means(values: ArrayLike, group: ArrayLike) -> NDArray:
    """Each group's mean; NaN for a group with no observation."""
    x, groups = flatten_together(values, group)
    sums, sizes = group_sums(x, groups)
    return sums / np.where(sizes > 0, sizes, np.nan)


def group_totals(
    values: NDArray, group: ArrayLike, weight: NDArray | None
) -> tuple[NDArray, NDArray]:
    """Each group's weighted sum and its weight. Without `weight`, its mean and a weight of 1."""
    if weight is not None:
        x, groups, weights = flatten_together(values, group, weight)
        return group_sums(x, groups, weights)
    means = group_means(values, group)
    return np.nan_to_num(means), np.where(np.isnan(means), 0.0, 1.0)


def mean(
    values: NDArray, group: ArrayLike, scale: Scale = UNBOUNDED, weight: NDArray | None = None
) -> Estimate:
    """The mean of the groups' means or, with `weight`, the weighted mean of the values.

    On differences, its test is `scipy.stats.ttest_rel` of the groups' means.
    """
    sums, sizes = group_totals(values, group, weight)
    estimate = pooled(sums, sizes).student(scale=scale)
    n = int(np.count_nonzero(~np.isnan(values)))
    return replace(estimate, n=n, groups=int(_count_groups(sizes)))


# Functions of two rates.


def weighted_sum(a: Estimate, weight_a: float, b: Estimate, weight_b: float) -> Estimate:
    """A weighted sum of two rates, with the interval recovered from their own (MOVER).

    If the rates can pull the sum x and y to one side, and r is their correlation, that side's
    margin is sqrt(x^2 + y^2 + 2 r x y). For the difference of independent rates this is Newcombe's
    hybrid score interval. Unlike a bootstrap, it keeps its width where a rate is 0 or 1.
    """
    value = weight_a * a.value + weight_b * b.value
    if np.isnan(value):
        return Estimate()
    r = _correlation(a, b) * np.sign(weight_a * weight_b)
    x, y = weighted_margins(a, weight_a), weighted_margins(b, weight_b)
    down, up = np.sqrt(x**2 + y**2 + 2 * r * x * y)
    return Estimate(value, value - down, value + up, n=a.n + b.n)


def weighted_margins(estimate: Estimate, weight: float) -> NDArray:
    """How far below and above its value `weight` times the estimate may lie."""
    ends = np.array([estimate.low, estimate.high])
    return np.abs(np.sort(weight * (ends - estimate.value)))


def difference(a: Estimate, b: Estimate) -> Estimate:
    """a - b for two rates, paired to the extent that they share groups."""
    return weighted_sum(a, 1, b, -1)


def ratio(a: Estimate, b: Estimate) -> Estimate:
    """a / b for two rates. The interval holds each q for which that of a - q b holds zero.

    This is Fieller's method on the intervals of `weighted_sum`. Each end is a root of a quadratic,
    `square` q^2 - 2 `middle` q + `constant`, whose terms come from one end of each rate.
    """
    if np.isnan(a.value) or not b.value > 0:
        return Estimate()
    square, _, scaled_root = _solve_fieller(a, b, a.high, b.low)
    high = float(scaled_root / square) if square else np.nan
    return Estimate(a.value / b.value, lowest_ratio(a, b), high, n=a.n + b.n)


def lowest_ratio(a: Estimate, b: Estimate) -> float:
    """The low end of `ratio`, which there is even where b is 0."""
    # The smaller root is taken from the larger, which holds even where `square` is 0.
    _, constant, scaled_root = _solve_fieller(a, b, a.low, b.high)
    return float(constant / scaled_root) if constant else 0.0


def _solve_fieller(
    a: Estimate, b: Estimate, end_a: float, end_b: float
) -> tuple[float, float, float]:
    """`square`, `constant`, and `square` times the larger root."""
    square, constant = end_b * (2 * b.value - end_b), end_a * (2 * a.value - end_a)
    middle = a.value * b.value - _correlation(a, b) * abs((a.value - end_a) * (b.value - end_b))
    return square, constant, middle + np.sqrt(max(middle**2 - constant * square, 0))


def fieller(top: Jackknife, bottom: Jackknife) -> Estimate:
    """top / bottom, with each q for which Student's interval of top - q bottom holds zero.

    There is no interval unless that of `bottom` leaves out zero.
    """
    value = top.value / bottom.value
    spread = t_critical(np.minimum(top.effective, bottom.effective) - 1) ** 2
    square = bottom.value**2 - spread * bottom.variance
    middle = top.value * bottom.value - spread * np.vecdot(top.influence, bottom.influence)
    constant = top.value**2 - spread * top.variance
    if not square > 0:
        return Estimate(value)
    root = np.sqrt(max(middle**2 - square * constant, 0))
    return Estimate(value, (middle - root) / square, (middle + root) / square)


def _correlation(a: Estimate, b: Estimate) -> float:
    """That of two rates' errors over the groups. If positive, it is shrunk towards zero."""
    scale = np.linalg.norm(a.influence) * np.linalg.norm(b.influence)
    if not scale > 1e-15:
        return 0.0
    shared = min(a.influence.size, b.influence.size)
    r = float(a.influence[:shared] @ b.influence[:shared] / scale)
    if r <= 0:
        return r
    # Few groups often agree by luck, and rates that agree everywhere would differ by exactly 0.
    groups = min(a.df, b.df) + 1
    return max(r - 4 / groups, 0)


def bootstrap(
    statistic: Callable[[np.ndarray], np.ndarray], sums: np.ndarray, seed: int = 0
) -> Estimate:
    """A function of totals, with the percentile interval of a bootstrap of whole groups.

    `sums` is (group, quantity), for groups of equal weight, and `statistic` maps (..., quantity)
    totals to (...). The percentiles are widened from the normal's to Student's, since plain ones
    cover too little in small samples. There is no interval when resamples are undefined too often.
    """
    groups = len(sums)
    with np.errstate(divide="ignore", invalid="ignore"):
        value = float(statistic(sums.sum(axis=0)))
        if not np.isfinite(value):
            return Estimate(groups=groups)
        if groups < 2:
            return Estimate(value, groups=groups)
        order, counts = _resamples(groups, seed)
        if order is not None:
            # Random bundles of independent groups are independent too, and bound the cost.
            starts = np.linspace(0, groups, _MOST_RESAMPLED_GROUPS, endpoint=False).astype(int)
            sums = np.add.reduceat(sums[order], starts)
        draws = statistic(counts @ sums)
    size = len(sums)
    tail = ndtr(-np.sqrt(size / (size - 1)) * t_critical(size - 1))
    defined = np.isfinite(draws)
    if 1 - defined.mean() > tail:
        return Estimate(value, groups=groups)
    low, high = np.quantile(draws[defined], [tail, 1 - tail])
    return Estimate(value, low, high, groups=groups)


@lru_cache(maxsize=2)
def _resamples(groups: int, seed: int) -> tuple[NDArray | None, NDArray]:
    """The order in which many groups are bundled, and the (resample, group or bundle) counts.

    Drawing them is nearly all of a bootstrap's cost, and each persona would draw the same ones.
    """
    rng, size = np.random.default_rng(seed), min(groups, _MOST_RESAMPLED_GROUPS)
    order = rng.permutation(groups) if groups > size else None
    return order, rng.multinomial(size, np.full(size, 1 / size), RESAMPLES).astype(np.uint16)
