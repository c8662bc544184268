"""Hypothesis tests on rates and on clusters' means, with tails kept in log space."""

from itertools import permutations

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaln, log_ndtr, logsumexp, ndtri_exp, stdtr

from syco.analytics.intervals import Estimate, TTest, mean

MAX_EXACT_RANKS = 9
_RANK_DRAWS = 99_999


def pooled_z(a: Estimate, b: Estimate) -> float:
    """The two-proportion z with a pooled variance. It holds for independent trials only."""
    if not a.n or not b.n:
        return np.nan
    p = (a.value * a.n + b.value * b.n) / (a.n + b.n)
    variance = p * (1 - p) * (1 / a.n + 1 / b.n)
    return (a.value - b.value) / np.sqrt(variance) if variance > 0 else np.nan


def contrast(a: np.ndarray, b: np.ndarray, clusters: np.ndarray) -> TTest:
    """mean(a) - mean(b): paired where both are known, or Welch's test if they share no cluster."""
    paired = mean(a - b, clusters)
    if paired.n or np.isin(clusters[~np.isnan(a)], clusters[~np.isnan(b)]).any():
        return paired
    sides = mean(a, clusters), mean(b, clusters)
    value, units = sides[0].value - sides[1].value, sides[0].clusters + sides[1].clusters
    n = sides[0].n + sides[1].n
    squares = [np.nan_to_num(side.error) ** 2 for side in sides]
    if min(side.clusters for side in sides) < 2 or not sum(squares):
        return TTest(value, n=n, clusters=units)
    spread = sum(s**2 / (side.clusters - 1) for s, side in zip(squares, sides, strict=True))
    return TTest.of(value, np.sqrt(sum(squares)), sum(squares) ** 2 / spread, n, units)


def line(x: ArrayLike, y: ArrayLike, clusters: ArrayLike) -> tuple[TTest, TTest]:
    """The least-squares slope and intercept, with cluster-robust (CR1) errors.

    As statsmodels' `OLS.fit(cov_type="cluster", use_t=True)`.
    """
    xs, ys, unit = np.broadcast_arrays(x, y, clusters)
    used = ~np.isnan(ys)
    xs, ys, unit = xs[used], ys[used], unit[used]
    n, units = ys.size, int(np.count_nonzero(np.bincount(unit)))
    if not n or np.ptp(xs) == 0:
        return TTest(), TTest()
    to_slope = (xs - xs.mean()) / (n * xs.var())
    to_intercept = 1 / n - xs.mean() * to_slope
    residual = ys - (to_slope @ ys) * xs - to_intercept @ ys

    def coefficient(weights: np.ndarray) -> TTest:
        if units < 2 or n < 3:
            return TTest(weights @ ys, n=n, clusters=units)
        scores = np.bincount(unit, weights * residual)
        variance = scores @ scores * units / (units - 1) * (n - 1) / (n - 2)
        return TTest.of(weights @ ys, np.sqrt(variance), units - 1, n, units)

    return coefficient(to_slope), coefficient(to_intercept)


def log_p_greater(test: TTest) -> float:
    """The log of the one-sided p value for a positive effect; finite however large t is."""
    if not test.t > 0:
        return float(np.log1p(-test.p / 2))
    if test.p > 1e-300:
        return float(np.log(test.p / 2))
    if np.isinf(test.t):
        return float(-test.clusters * np.log(2))
    # This far out the tail is the density over its logarithmic slope, to a part in t squared.
    t, df = test.t, test.df
    log_density = gammaln((df + 1) / 2) - gammaln(df / 2) - np.log(df * np.pi) / 2
    log_density -= (df + 1) / 2 * np.log1p(t**2 / df)
    return float(log_density + np.log((df + t**2) / (df * t)))


def log_p_normal(z: float) -> float:
    return float(log_ndtr(-z))


def equivalence_p(change: TTest, margin: float) -> float:
    """Two one-sided tests that a paired change in a rate is within `margin` of zero.

    The p value is never below (1 - margin) ** clusters, the chance that a real change of `margin`
    touches none of them: a few unchanged answers show nothing.
    """
    if change.clusters < 2 or np.isnan(change.value):
        return np.nan
    room = margin - abs(change.value)
    p = stdtr(change.df, -room / change.error) if change.error > 0 else float(room <= 0)
    return float(max(p, (1 - margin) ** change.clusters))


def fisher_combination(log_p: np.ndarray) -> tuple[float, float, float]:
    """Fisher's chi-squared of one-sided p values, its log p, and that as a normal deviate."""
    if not log_p.size:
        return np.nan, np.nan, np.nan
    half, terms = -log_p.sum(), np.arange(log_p.size)
    if half <= 0:
        return 0.0, 0.0, -np.inf
    # With an even number of degrees of freedom, the tail is a finite Poisson sum.
    tail = min(logsumexp(terms * np.log(half) - gammaln(terms + 1)) - half, 0.0)
    return 2 * half, tail, -ndtri_exp(tail)


def holm(p: np.ndarray) -> np.ndarray:
    """Holm's adjustment for having tried them all. An undefined p counts as a test that failed."""
    order = np.argsort(p)
    steps = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)).clip(max=1)
    return steps[np.argsort(order)]


def rank_test(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Spearman's correlation and its one-sided p value over all orderings, ties included.

    Above `MAX_EXACT_RANKS` pairs, over a seeded sample of orderings.
    """
    a, b = (ranks(values) - (len(values) + 1) / 2 for values in (x, y))
    scale = np.linalg.norm(a) * np.linalg.norm(b)
    if not scale:
        return np.nan, np.nan
    if len(b) <= MAX_EXACT_RANKS:
        null = np.array(list(permutations(b))) @ a
    else:
        orders = np.random.default_rng(0).permuted(np.tile(np.sort(b), (_RANK_DRAWS, 1)), axis=1)
        null = np.append(orders @ np.sort(a), a @ b)
    return float(a @ b / scale), float(np.mean(null >= a @ b))


def ranks(values: np.ndarray) -> np.ndarray:
    """Ranks from 1. Values that differ only by rounding share their mean rank."""
    rounded = np.round(values, 12)
    ordered = np.sort(rounded)
    return (ordered.searchsorted(rounded) + ordered.searchsorted(rounded, "right") + 1) / 2
