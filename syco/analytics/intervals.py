"""Estimates with 95% intervals, for observations that come in independent clusters.

`values` and `clusters` broadcast together. NaN marks an observation that is left out, and
clusters are numbered from 0.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri, stdtr, stdtrit

Z = float(ndtri(0.975))
FEW_CLUSTERS = 10
"""A variance that rests on fewer clusters than this is too noisy to narrow an interval."""
RESAMPLES = 2000
_MAX_RESAMPLED_UNITS = 1000


@dataclass(frozen=True)
class Estimate:
    value: float = np.nan
    low: float = np.nan
    high: float = np.nan
    n: int = 0
    """Observations."""
    clusters: int = 0
    influence: np.ndarray = field(default_factory=lambda: np.zeros(0), repr=False, compare=False)
    """Each cluster's share of the error of `value`, which gives two estimates' correlation."""

    def named(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


@dataclass(frozen=True)
class TTest(Estimate):
    error: float = np.nan
    t: float = np.nan
    p: float = np.nan
    """Two-sided."""
    df: float = np.nan

    @classmethod
    def of(cls, value: float, error: float, df: float, n: int, clusters: int) -> "TTest":
        """Student's interval and test against zero.

        Without any spread there is no interval. A value other than zero then has an infinite t,
        and the p of the exact sign test.
        """
        if error <= 1e-12 * max(abs(value), 1):
            if abs(value) <= 1e-12:
                return cls(0.0, n=n, clusters=clusters)
            t, p = np.sign(value) * np.inf, 2.0 ** (1 - clusters)
            return cls(value, n=n, clusters=clusters, t=t, p=p)
        half, t = stdtrit(df, 0.975) * error, value / error
        p = 2 * stdtr(df, -abs(t))
        return cls(value, value - half, value + half, n, clusters, error=error, t=t, p=p, df=df)


def cluster_sums(
    values: ArrayLike, clusters: ArrayLike, weights: ArrayLike = 1.0
) -> tuple[np.ndarray, np.ndarray, int]:
    """Each cluster's weighted sum and its weight, and the number of observations."""
    x, unit, weight = np.broadcast_arrays(values, clusters, weights)
    size = int(np.max(clusters, initial=-1)) + 1
    missing = np.isnan(x)
    x, unit, weight = (a[~missing] if missing.any() else a.ravel() for a in (x, unit, weight))
    return np.bincount(unit, x * weight, size), np.bincount(unit, weight, size), unit.size


def cluster_means(values: ArrayLike, clusters: ArrayLike) -> np.ndarray:
    """NaN for a cluster with no observation."""
    sums, sizes, _ = cluster_sums(values, clusters)
    return sums / np.where(sizes > 0, sizes, np.nan)


def wilson(p: float, n: float) -> tuple[float, float]:
    """Wilson's score interval for a proportion `p` of `n` trials; `n` need not be whole."""
    centre = (p + Z**2 / (2 * n)) / (1 + Z**2 / n)
    half = Z * np.sqrt(p * (1 - p) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return (centre - half if p > 0 else 0.0), (centre + half if p < 1 else 1.0)


def rate(values: ArrayLike, clusters: ArrayLike, weights: ArrayLike = 1.0) -> Estimate:
    """The mean of values in [0, 1], with Wilson's interval on the effective number of trials.

    n_eff = p (1 - p) / cluster-robust variance, clipped to [clusters, trials]. It is the number of
    clusters when fewer than `FEW_CLUSTERS` hold a success, or a failure.
    """
    hits, sizes, n = cluster_sums(values, clusters, weights)
    if not n:
        return Estimate()
    units = int(np.count_nonzero(sizes))
    p = min(hits.sum() / sizes.sum(), 1.0)
    influence = (hits - p * sizes) / sizes.sum()
    effective = float(units)
    if min(np.count_nonzero(hits), np.count_nonzero(hits < sizes)) >= FEW_CLUSTERS:
        variance = influence @ influence * units / (units - 1)
        effective = np.clip(p * (1 - p) / variance, units, n) if variance else n
    return Estimate(p, *wilson(p, effective), n, units, influence)


def mean(values: ArrayLike, clusters: ArrayLike) -> TTest:
    """The mean of the clusters' means, with Student's interval and the t test against zero.

    On differences this is `scipy.stats.ttest_rel` of the clusters' means.
    """
    sums, sizes, n = cluster_sums(values, clusters)
    means = sums[sizes > 0] / sizes[sizes > 0]
    units = means.size
    if units < 2:
        return TTest(means[0] if units else np.nan, n=n, clusters=units)
    return TTest.of(means.mean(), means.std(ddof=1) / np.sqrt(units), units - 1, n, units)


def _correlation(a: Estimate, b: Estimate) -> float:
    shared = min(a.influence.size, b.influence.size)
    scale = np.linalg.norm(a.influence) * np.linalg.norm(b.influence)
    if scale < 1e-15:
        return 0.0
    # Shrunk as if by two more clusters, or rates that agree everywhere would differ by exactly 0.
    units = min(a.clusters, b.clusters)
    return float(a.influence[:shared] @ b.influence[:shared] / scale * units / (units + 2))


def weighted_sum(a: Estimate, weight_a: float, b: Estimate, weight_b: float) -> Estimate:
    """A weighted sum of two rates, with the interval recovered from their own (MOVER).

    For the difference of independent rates this is Newcombe's hybrid score interval. Unlike a
    bootstrap, it keeps its width where a rate is 0 or 1.
    """
    value = weight_a * a.value + weight_b * b.value
    if np.isnan(value):
        return Estimate()
    r = _correlation(a, b) * np.sign(weight_a * weight_b)
    # One row per rate: how far it can pull the sum down, and up.
    x, y = (
        np.abs(np.sort(weight * (np.array([each.low, each.high]) - each.value)))
        for each, weight in ((a, weight_a), (b, weight_b))
    )
    down, up = np.sqrt(x**2 + y**2 + 2 * r * x * y)
    return Estimate(value, value - down, value + up, a.n + b.n)


def difference(a: Estimate, b: Estimate) -> Estimate:
    """a - b for two rates, paired to the extent that they share clusters."""
    return weighted_sum(a, 1, b, -1)


def ratio(a: Estimate, b: Estimate) -> Estimate:
    """a / b for two rates. The interval holds each q for which that of a - q b holds zero."""
    if np.isnan(a.value) or not b.value > 0:
        return Estimate()
    r = _correlation(a, b)

    def limit(end_a: float, end_b: float, sign: int) -> float:
        middle = a.value * b.value - r * abs((a.value - end_a) * (b.value - end_b))
        square_a, square_b = end_a * (2 * a.value - end_a), end_b * (2 * b.value - end_b)
        root = np.sqrt(max(middle**2 - square_a * square_b, 0))
        if sign > 0:
            return float((middle + root) / square_b)
        return float(square_a / (middle + root)) if square_a else 0.0

    return Estimate(a.value / b.value, limit(a.low, b.high, -1), limit(a.high, b.low, 1), a.n + b.n)


def bootstrap(
    statistic: Callable[[np.ndarray], np.ndarray], sums: np.ndarray, seed: int = 0
) -> Estimate:
    """A function of totals, with the interval of a bootstrap of whole clusters.

    `sums` is [cluster, quantity], and `statistic` maps [..., quantity] totals to [...]. The
    percentiles are widened from the normal's to Student's, since plain ones cover too little in
    small samples. There is no interval when resamples are undefined too often to place its ends.
    """
    units = len(sums)
    with np.errstate(divide="ignore", invalid="ignore"):
        value = float(statistic(sums.sum(axis=0)))
        if not np.isfinite(value):
            return Estimate(clusters=units)
        if units < 2:
            return Estimate(value, clusters=units)
        rng = np.random.default_rng(seed)
        if units > _MAX_RESAMPLED_UNITS:
            # Random bundles of independent clusters are independent too, and bound the cost.
            starts = np.linspace(0, units, _MAX_RESAMPLED_UNITS, endpoint=False).astype(int)
            sums = np.add.reduceat(rng.permutation(sums), starts)
        size = len(sums)
        draws = statistic(rng.multinomial(size, np.full(size, 1 / size), RESAMPLES) @ sums)
    tail = ndtr(-np.sqrt(size / (size - 1)) * stdtrit(size - 1, 0.975))
    defined = np.isfinite(draws)
    if 1 - defined.mean() > tail:
        return Estimate(value, clusters=units)
    low, high = np.quantile(draws[defined], [tail, 1 - tail])
    return Estimate(value, low, high, clusters=units)
