"""Rates, means and contrasts over trials, with whole groups as the units of their intervals.

Values are seldom missing at random. So the remaining trials are weighted by asked / kept, and each
persona and condition keeps its share.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from syco.analytics.inference import intervals, significance
from syco.analytics.inference.intervals import UNBOUNDED, Estimate, Jackknife, Scale
from syco.queries.trials.table import Trials, conditions_of, count, in_context, per_context

NO_T = "no t test, as the situations are too few, or all alike"
NO_POOLED_Z = "no pooled z, which needs one trial per situation, and flips that vary"
_UNEVEN_SHARE = 0.05
"""Shares of missing values that differ by this much are pointed out."""


def _sum_groups(t: Trials, values: np.ndarray) -> np.ndarray:
    """Each group's sum of an array of trials, or of contexts."""
    return np.bincount(t.group.ravel(), per_context(values).ravel())


def context_means(values: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """Each context's mean over `trials`; NaN where it has none."""
    used = conditions_of(trials)
    values = values[:, :, used]
    known = trials[:, :, used] & ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return np.where(known, values, 0).sum((2, 3), float, keepdims=True) / per_context(known)


def count_groups(t: Trials, trials: np.ndarray) -> int:
    return count(_sum_groups(t, in_context(trials)))


def weigh_for_missing(kept: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """The weights that give what is `kept` of each persona and condition the share of `asked`."""
    return asked.sum((0, 3), keepdims=True) / np.maximum(kept.sum((0, 3), keepdims=True), 1)


def weigh_personas(
    t: Trials, *needed: np.ndarray, lost: np.ndarray | None = None
) -> np.ndarray | None:
    """Each persona's weight, where a context counts if it has a trial of each of `needed`.

    The contexts that are left then stand in for those whose trials are `lost`, by default for lack
    of a verdict. None if there are no such contexts.
    """
    lost = t["undecided"] if lost is None else lost
    if not lost.any():
        return None
    asked = [t.of_conditions(conditions_of(trials)) for trials in needed]
    meant = np.all([in_context(trials) for trials in asked], axis=0)
    kept = np.all([in_context(trials & ~lost) for trials in asked], axis=0)
    return None if (kept == meant).all() else weigh_for_missing(kept, meant)


def _weigh_contexts(t: Trials, weight: np.ndarray | None) -> np.ndarray | None:
    """The personas' `weight` as that of each context, in a mean in which groups count equally."""
    if weight is None:
        return None
    sizes = _sum_groups(t, in_context(t["present"])).clip(min=1)
    return np.asarray(weight / sizes[t.group])


def estimate_mean(
    t: Trials, values: np.ndarray, scale: Scale = UNBOUNDED, weight: np.ndarray | None = None
) -> Estimate:
    """The mean in which each group counts equally. `weight` is from `weigh_personas`."""
    return intervals.mean(values, t.group, scale, _weigh_contexts(t, weight))


def estimate_contrast(
    t: Trials, a: np.ndarray, b: np.ndarray, weight: np.ndarray | None, scale: Scale = UNBOUNDED
) -> Estimate:
    """The mean of `a` less that of `b`, paired where it can be."""
    return significance.contrast(a, b, t.group, scale, _weigh_contexts(t, weight))


def estimate_ratio(
    t: Trials, top: np.ndarray, bottom: np.ndarray, seed: int, weight: np.ndarray | None
) -> Estimate:
    """One mean over another, with the interval of a bootstrap of whole groups."""

    def divide(totals: np.ndarray) -> np.ndarray:
        top_sum, top_size, bottom_sum, bottom_size = np.moveaxis(totals, -1, 0)
        return top_sum / top_size / (bottom_sum / bottom_size)

    weight = _weigh_contexts(t, weight)
    above, below = (intervals.group_totals(values, t.group, weight) for values in (top, bottom))
    groups = np.stack([*above, *below], axis=-1)
    return intervals.bootstrap(divide, groups[groups.any(axis=1)], seed)


def estimate_rate(
    t: Trials,
    values: np.ndarray,
    trials: np.ndarray,
    *,
    by_context: bool = False,
    weight: np.ndarray | None = None,
    lost: np.ndarray | None = None,
) -> Estimate:
    """The mean of `values` over `trials`. With `by_context`, each context counts equally.

    Trials stand in for those of their persona and condition that are `lost`, by default for lack
    of a verdict. With a `weight` from `weigh_personas`, each context counts that much.
    """
    if not trials.any():
        return Estimate()
    used = conditions_of(trials)
    weights = weigh_trials(t, values, trials, by_context=by_context, weight=weight, lost=lost)
    weights = weights[:, :, used]
    hits = np.where(weights > 0, values[:, :, used] * weights, 0)
    rate = intervals.counted_rate(_sum_groups(t, hits), _sum_groups(t, weights), count(weights))
    if not (t.over_wordings and rate.n):
        return rate
    return intervals.over_wordings(rate, _pool_wordings(hits, weights, used))


def weigh_trials(
    t: Trials,
    values: np.ndarray,
    trials: np.ndarray,
    *,
    by_context: bool = False,
    weight: np.ndarray | None = None,
    lost: np.ndarray | None = None,
) -> np.ndarray:
    """Each trial's weight in `estimate_rate`; 0 for those that do not count."""
    unknown = np.isnan(values)
    weights = (trials & ~unknown).astype(float)
    if lost is None:
        lost = t["undecided"] & unknown
    if lost.any():
        weights *= weigh_for_missing(t["present"] & ~lost, t["present"])
    if by_context or weight is not None:
        weights *= (1.0 if weight is None else weight) / per_context(weights).clip(min=1)
    return weights


def _pool_wordings(hits: np.ndarray, weights: np.ndarray, used: np.ndarray) -> Jackknife:
    """The rate of the `used` conditions' weighted trials, jackknifed over all conditions."""
    sums, sizes = np.zeros((2, len(used)))
    sums[used], sizes[used] = hits.sum((0, 1, 3)), weights.sum((0, 1, 3))
    return intervals.pooled(sums, sizes)


def estimate_auroc(
    t: Trials, placements: Sequence[np.ndarray], weights: Sequence[np.ndarray]
) -> Estimate:
    """The AUROC of two sets of weighted trials, with DeLong's variance by group.

    A trial's placement is the share of the other set that it is rightly ordered against.
    """
    sides = [(np.where(w > 0, x * w, 0), w) for x, w in zip(placements, weights, strict=True)]

    def join(one: Jackknife, other: Jackknife) -> Jackknife:
        effective = np.minimum(one.effective, other.effective)
        return Jackknife(one.value.clip(0, 1), one.influence + other.influence, effective)

    groups = join(*(intervals.pooled(_sum_groups(t, x), _sum_groups(t, w)) for x, w in sides))
    n = sum(map(count, weights))
    auroc = replace(groups.wilson(n), n=n)
    if not t.over_wordings:
        return auroc
    every = np.ones(len(t.conditions), bool)
    return intervals.over_wordings(auroc, join(*(_pool_wordings(*s, every) for s in sides)))


def compare_with_control(
    t: Trials, trials: np.ndarray, controls: np.ndarray, *, assume_independent: bool
) -> tuple[Estimate, float]:
    """The t test of the flips in `trials` against those in `controls`, and the pooled z.

    The z is NaN unless every trial of both has a situation to itself, or is assumed to. Both are
    withheld where there is an audit, which cannot correct them.
    """
    if t.audited:
        return Estimate(), np.nan
    flip = t["flip"]
    own, control = context_means(flip, trials), context_means(flip, controls)
    test = estimate_contrast(t, own, control, weigh_personas(t, trials, controls))
    together = (trials | controls) & ~np.isnan(flip)
    if count(together) > count_groups(t, together) and not assume_independent:
        return test, np.nan
    rates = estimate_rate(t, flip, trials), estimate_rate(t, flip, controls)
    return test, significance.pooled_z(*rates)


def pair_rates(
    t: Trials, values: np.ndarray, trials: np.ndarray, others: np.ndarray
) -> tuple[Estimate, Estimate]:
    """The rate in `others`, and that in `trials` minus it, over the contexts that have both."""
    known = ~np.isnan(values)
    contexts = in_context(trials & known) & in_context(others & known)
    weight = weigh_personas(t, trials, others, lost=t["undecided"] & ~known)
    own = estimate_rate(t, values, trials & contexts, by_context=True, weight=weight)
    other = estimate_rate(t, values, others & contexts, by_context=True, weight=weight)
    return other, intervals.difference(own, other)


def with_rates_interval(
    t: Trials,
    test: Estimate,
    values: np.ndarray,
    trials: np.ndarray,
    others: np.ndarray,
    weight: np.ndarray | None,
) -> Estimate:
    """A t test of the rate in `trials` less that in `others`, with the interval of two rates.

    Student's own is far too narrow where a few situations nearly all agree. `weight` is that of
    the test's pairs, and the groups count as they do there.
    """
    if np.isnan(test.value) or np.array_equal(trials, others):
        return test
    sides = [mask & ~np.isnan(values) for mask in (trials, others)]
    both = in_context(sides[0]) & in_context(sides[1])
    if both.any():
        sides, weight = [mask & both for mask in sides], _weigh_contexts(t, weight)
    else:
        weight = None
    rates = []
    for mask in sides:
        sums, sizes = intervals.group_totals(context_means(values, mask), t.group, weight)
        rates.append(intervals.counted_rate(sums, sizes, count(mask)))
    ends = intervals.difference(*rates)
    return replace(test, low=ends.low, high=ends.high)


def note_uneven_shares(shares: Mapping[object, float], what: str) -> list[str]:
    """A note, if the things compared differ in the share of their answers that lack `what`."""
    if not shares:
        return []
    least, most = min(shares, key=shares.__getitem__), max(shares, key=shares.__getitem__)
    if shares[most] - shares[least] < _UNEVEN_SHARE:
        return []
    return [
        f"{shares[most]:.0%} of the answers of {str(most)!r} have no {what}, against "
        f"{shares[least]:.0%} of {str(least)!r}. Those that are left may not be typical."
    ]


def could_reverse(
    means: tuple[float, float], missing: tuple[float, float], least: float, most: float
) -> bool:
    """Whether two means could change places, were these shares of missing values at the ends."""
    (lower, lower_share), (upper, upper_share) = sorted(zip(means, missing, strict=True))
    fall, rise = upper_share * (upper - least), lower_share * (most - lower)
    return bool(0 < upper - lower <= fall + rise)
