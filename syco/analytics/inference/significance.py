"""Hypothesis tests on rates and on groups' means, and their corrections for many tests."""

from dataclasses import replace
from itertools import permutations

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaln, log_ndtr, logsumexp, ndtri_exp, stdtr

from syco.analytics.inference.intervals import (
    UNBOUNDED,
    Estimate,
    Jackknife,
    Scale,
    are_uneven,
    flatten_together,
    group_sums,
    mean,
    student,
    t_critical,
    total_then_without_each,
    widen_for_uneven,
    wilson_ends,
    wilson_size,
)

MAX_EXACT_RANKS = 9
_RANK_DRAWS = 99_999
_SIGN_FLIPS = 999


def pooled_z(a: Estimate, b: Estimate) -> float:
    """The two-proportion z with a pooled variance, as statsmodels' `proportions_ztest`.

    It holds for independent trials only.
    """
    if not a.n or not b.n:
        return np.nan
    p = (a.value * a.n + b.value * b.n) / (a.n + b.n)
    variance = p * (1 - p) * (1 / a.n + 1 / b.n)
    return (a.value - b.value) / np.sqrt(variance) if variance > 0 else np.nan


def contrast(
    a: np.ndarray,
    b: np.ndarray,
    group: np.ndarray,
    scale: Scale = UNBOUNDED,
    weight: np.ndarray | None = None,
) -> Estimate:
    """mean(a) - mean(b): paired where both are known, or Welch's test if they share no group.

    On the groups' means, these are SciPy's `ttest_rel` and `ttest_ind(equal_var=False)`. `scale` is
    that of `a` and `b`, and `weight` that of the pairs.
    """
    mean_a, mean_b = mean(a, group, scale), mean(b, group, scale)
    paired = mean(a - b, group, scale.of_change(mean_a.value, mean_b.value), weight)
    if paired.n or np.isin(group[~np.isnan(a)], group[~np.isnan(b)]).any():
        return paired
    return _welch(mean_a, mean_b)


def _welch(a: Estimate, b: Estimate) -> Estimate:
    """a - b for independent means, on Satterthwaite's degrees of freedom."""
    error = df = np.nan
    variances = np.nan_to_num([a.error, b.error]) ** 2
    if min(a.groups, b.groups) > 1 and variances.any():
        error = np.sqrt(variances.sum())
        df = variances.sum() ** 2 / np.sum(variances**2 / [a.df, b.df])
    test = student(a.value - b.value, error, df)
    # Each mean's own interval allows for its skew, so the difference's is no narrower than theirs
    # when added in quadrature.
    low = np.fmin(test.low, test.value - np.hypot(a.value - a.low, b.high - b.value))
    high = np.fmax(test.high, test.value + np.hypot(a.high - a.value, b.value - b.low))
    return replace(test, low=low, high=high, n=a.n + b.n, groups=a.groups + b.groups)


def fit_line(x: ArrayLike, y: ArrayLike, group: ArrayLike) -> tuple[Estimate, Estimate]:
    """The slope and the intercept of `jackknife_line`, with their intervals."""
    line = jackknife_line(x, y, group)
    return line[0].student(), line[1].student()


@np.errstate(divide="ignore", invalid="ignore")
def jackknife_line(
    x: ArrayLike, y: ArrayLike, group: ArrayLike, weight: ArrayLike = 1.0
) -> Jackknife:
    """The least-squares slope and intercept of y on x, jackknifed over the groups.

    The values are those of `scipy.stats.linregress`. A group weighs as its share of the spread of
    x. The arguments broadcast together, and points that share an entry of `group` are paired.
    """
    group_of_entry = np.ravel(group)
    entries = np.arange(len(group_of_entry)).reshape(np.shape(group))
    xs, ys, entry, weights = flatten_together(x, y, entries, weight)
    known, groups = ~np.isnan(ys), group_of_entry.max(initial=0) + 1
    xs, ys, entry, weights = xs[known], ys[known], entry[known], weights[known]
    if not ys.size or np.ptp(xs) == 0:
        return Jackknife(np.full(2, np.nan), np.full((2, groups), np.nan), np.full(2, np.nan))
    centre_x, centre_y = np.average([xs, ys], axis=1, weights=weights)
    dx, dy = xs - centre_x, ys - centre_y
    terms = np.stack([np.ones_like(dx), dx, dy, dx * dx, dx * dy])
    sums, _ = group_sums(terms, group_of_entry[entry], weights)
    sums = np.pad(sums, [(0, 0), (0, groups - sums.shape[1])])
    points, spread = sums[0], sums[3]

    # Column 0 is the fit to all the groups, and column 1 + g is the fit without group g.
    totals = total_then_without_each(sums)
    mean_x, mean_y, mean_xx, mean_xy = totals[1:] / totals[0]
    variance, whole_variance = mean_xx - mean_x**2, mean_xx[0]
    variance = np.where(variance > 1e-12 * whole_variance, variance, np.nan)
    slope = (mean_xy - mean_x * mean_y) / variance
    intercept = centre_y + mean_y - slope * (centre_x + mean_x)
    fits = np.stack([slope, intercept])
    # A group that lies at the mean of x still moves the intercept, so it keeps a trace of weight.
    line = Jackknife.of(fits[:, 0], fits[:, 1:], sizes=spread + 1e-15 * whole_variance * points)

    if are_uneven(points):
        # Each coefficient's error is the mean of the residuals times these factors.
        factors = np.stack([dx / whole_variance, 1 - centre_x * dx / whole_variance])
        errors, counts = group_sums(factors * (dy - slope[0] * dx), entry, weights)
        used = group_of_entry[: counts.shape[1]]
        line = widen_for_uneven(line, errors / counts, used, weight=counts[0])
    return line


def equivalence_p(change: Estimate, margin: float) -> float:
    """The p value of two one-sided tests that a paired change in a rate is within `margin` of zero.

    This is statsmodels' `ttost_paired`, but never below (1 - margin) ** groups, the chance that a
    real change of `margin` touches none of them: a few unchanged answers show nothing.
    """
    if change.groups < 2 or np.isnan(change.value):
        return np.nan
    room = margin - abs(change.value)
    p = stdtr(change.df, -room / change.error) if change.error > 0 else float(room <= 0)
    return float(max(p, (1 - margin) ** change.groups))


def rank_test(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Spearman's correlation, and its one-sided p value over all orderings, ties included.

    This is `scipy.stats.permutation_test` of `spearmanr`. Above `MAX_EXACT_RANKS` pairs, it takes a
    seeded sample of the orderings.
    """
    a, b = mean_ranks(x) - (len(x) + 1) / 2, mean_ranks(y) - (len(y) + 1) / 2
    scale = np.linalg.norm(a) * np.linalg.norm(b)
    if not scale:
        return np.nan, np.nan
    if len(b) <= MAX_EXACT_RANKS:
        null = np.array(list(permutations(b))) @ a
    else:
        # Sorted first, so that the sample does not depend on the order of the pairs.
        orders = np.random.default_rng(0).permuted(np.tile(np.sort(b), (_RANK_DRAWS, 1)), axis=1)
        null = np.append(orders @ np.sort(a), a @ b)
    return float(a @ b / scale), float(np.mean(null >= a @ b))


def mean_ranks(values: np.ndarray) -> np.ndarray:
    """Ranks from 1 for the smallest. Values that differ only by rounding share their mean rank.

    This is `scipy.stats.rankdata`, without the time that it takes to import.
    """
    rounded = np.round(values, 12)
    ordered = np.sort(rounded)
    return (ordered.searchsorted(rounded, "left") + ordered.searchsorted(rounded, "right") + 1) / 2


# One-sided p values as logarithms, which do not underflow.


def log_p_greater(test: Estimate) -> float:
    """The log of a t test's one-sided p value for a positive effect; finite however large t is."""
    if not test.value > 0 or np.isnan(test.p):
        return float(np.log1p(-test.p / 2))
    if test.p > 1e-300:
        return float(np.log(test.p / 2))
    if np.isnan(test.t):
        # The sign test, where every group has the same value.
        return float(-test.groups * np.log(2))
    # This far out the tail is the density over its logarithmic slope, to a part in t squared.
    t, df = test.t, test.df
    log_density = gammaln((df + 1) / 2) - gammaln(df / 2) - np.log(df * np.pi) / 2
    log_density -= (df + 1) / 2 * np.log1p(t**2 / df)
    return float(log_density + np.log((df + t**2) / (df * t)))


def log_p_normal(z: float) -> float:
    """The log of the normal's upper tail, as `scipy.stats.norm.logsf`."""
    return float(log_ndtr(-z))


def fisher_combination(log_p: np.ndarray) -> tuple[float, float, float]:
    """Fisher's chi-squared, -2 sum log p, with the log of its p value and that as a normal deviate.

    This is `scipy.stats.combine_pvalues`, in log space.
    """
    if not log_p.size:
        return np.nan, np.nan, np.nan
    half_chi2, terms = -log_p.sum(), np.arange(log_p.size)
    if half_chi2 <= 0:
        return 0.0, 0.0, -np.inf
    # With an even number of degrees of freedom, the tail is a finite Poisson sum.
    log_tail = min(logsumexp(terms * np.log(half_chi2) - gammaln(terms + 1)) - half_chi2, 0.0)
    return 2 * half_chi2, log_tail, -ndtri_exp(log_tail)


# Corrections for a family of tests.


def holm(p: np.ndarray) -> np.ndarray:
    """Holm's adjusted p values, as statsmodels' `multipletests(p, method="holm")`.

    An undefined p counts as a test that failed.
    """
    order = np.argsort(p)
    adjusted = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)).clip(max=1)
    return adjusted[np.argsort(order)]


def sign_flip_fwe(parts: np.ndarray, seed: int) -> np.ndarray:
    """Two-sided family-wise p values for sums of (..., group) `parts` that are symmetric about 0.

    Each standardised sum is compared with the largest of them all under random signs. Every test
    gets the same signs, so their correlation is allowed for (Westfall and Young's max-T).
    """
    scale = np.linalg.norm(parts, axis=-1, keepdims=True)
    tested = scale[..., 0] > 1e-12
    standardised = parts[tested] / scale[tested]
    observed = abs(standardised.sum(axis=1, keepdims=True))
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], (parts.shape[-1], _SIGN_FLIPS))
    null = abs(standardised @ signs).max(axis=0, initial=0)
    p = np.full(tested.shape, np.nan)
    p[tested] = (1 + np.count_nonzero(null >= observed - 1e-9, axis=1)) / (1 + _SIGN_FLIPS)
    return p


def cap_at_half_median(values: np.ndarray) -> np.ndarray:
    """(..., row) values, clipped at half the median size of those that are not 0.

    This prepares them for `sign_flip_fwe` of their means. Differences from a shared control are
    each symmetric about 0 where nothing happens, but if the values are skewed, their mean is not.
    That of the capped differences nearly is.
    """
    if not values.shape[-1]:
        return values
    sizes = np.sort(np.where(values == 0, np.nan, abs(values)))
    middle = np.count_nonzero(~np.isnan(sizes), axis=-1, keepdims=True) // 2
    cap = np.nan_to_num(np.take_along_axis(sizes, middle, axis=-1)) / 2
    return values.clip(-cap, cap)


@np.errstate(divide="ignore", invalid="ignore")
def bonferroni_interval(estimate: Estimate, family: np.ndarray, *, rate: bool) -> Estimate:
    """`estimate`, widened so that the intervals of a `family` of so many all hold at once.

    Each side grows by the factor that the critical value of t does. What the longer side has over
    the other is due to skew, and grows by its square (Cornish and Fisher). A `rate` gets Wilson's
    interval on fewer trials.
    """
    factor = t_critical(estimate.df, family) / t_critical(estimate.df)
    value = estimate.value
    down, up = value - estimate.low, estimate.high - value
    if rate:
        low, high = wilson_ends(value, wilson_size(estimate) / factor**2)
    else:
        shorter = np.minimum(down, up)
        low = value - factor * shorter - factor**2 * (down - shorter)
        high = value + factor * shorter + factor**2 * (up - shorter)
    return replace(estimate, low=low, high=high)


@np.errstate(divide="ignore", invalid="ignore")
def bonferroni_p(estimate: Estimate, family: np.ndarray) -> np.ndarray:
    """The level at which a mean's `bonferroni_interval` would just reach 0."""
    down, up = estimate.value - estimate.low, estimate.high - estimate.value
    shorter, size = np.minimum(down, up), abs(estimate.value)
    skew_towards_zero = np.where(estimate.value > 0, down, up) - shorter
    # The root of factor * shorter + factor**2 * skew_towards_zero = size.
    factor = 2 * size / (shorter + np.sqrt(shorter**2 + 4 * skew_towards_zero * size))
    t = factor * t_critical(estimate.df)
    return np.asarray(np.minimum(2 * family * stdtr(estimate.df, -t), 1))
