"""Rates from a reader's verdicts, corrected by an audit of a random sample of them.

A share is the reader's on all trials, plus the mean of (audited - read) on the sample:
prediction-powered inference. The errors up and the errors down are each a rate with Wilson's
interval, so an audit that finds none still allows for those it may have missed.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from syco.analytics.inference import intervals
from syco.analytics.inference.intervals import Estimate, Jackknife

FEWEST_GROUPS = 3
"""An audit of fewer groups than this corrects nothing, and rules out no error."""


def corrected_rate(read: NDArray, audited: NDArray, stratum: NDArray, group: NDArray) -> Estimate:
    """hits / (hits + misses), where the reader may be wrong about both.

    `read` and `audited` are (2, trial): the weight with which each trial is a hit and a miss, at
    most 1. A trial that does not count is neither. `audited` is NaN outside the sample, which is
    random within each `stratum`; that is -1 for trials that cannot have been misread.
    """
    hits, misses = (_correct_share(read[at], audited[at], stratum, group) for at in (0, 1))
    total = hits.value + misses.value
    if not total > 0:
        return Estimate()
    least_odds = intervals.lowest_ratio(hits, misses)
    least_odds_against = intervals.lowest_ratio(misses, hits)
    counted = read.any(axis=0)
    return Estimate(
        hits.value / total,
        least_odds / (1 + least_odds),
        1 / (1 + least_odds_against),
        n=int(counted.sum()),
        groups=len(np.unique(group[counted])),
        df=hits.df,
        influence=(misses.value * hits.influence - hits.value * misses.influence) / total**2,
    )


def widen_by_wordings(rate: Estimate, wordings: Jackknife) -> Estimate:
    """A corrected rate whose margins also hold those of a rate that is jackknifed over wordings.

    Much of an audit's margin is for errors that it did not see, so there is no variance to add to.
    """
    if not (wordings.effective > 1 and rate.n):
        return Estimate(rate.value, n=rate.n, groups=rate.groups)
    margins = (intervals.weighted_margins(each, 1) for each in (rate, wordings.wilson(rate.n)))
    below, above = np.hypot(*margins)
    return replace(rate, low=max(rate.value - below, 0), high=min(rate.value + above, 1))


def _correct_share(read: NDArray, audited: NDArray, stratum: NDArray, group: NDArray) -> Estimate:
    """The mean of values in [0, 1], as the audit would have found it in every trial."""
    value, unseen = read.mean(), np.zeros(2)
    terms = [(1.0, intervals.rate(read, group))]
    for each in np.unique(stratum[stratum >= 0]):
        inside = stratum == each
        errors = np.where(inside, audited - read, np.nan)
        up, down = (intervals.rate(np.maximum(sign * errors, 0), group) for sign in (1, -1))
        if up.groups < FEWEST_GROUPS:
            unseen += np.where(inside, read, 0).mean(), np.where(inside, 1 - read, 0).mean()
            continue
        share, bias = intervals.rate(inside.astype(float), group), up.value - down.value
        value += share.value * bias
        terms += [(share.value, up), (-share.value, down), (bias, share)]

    margins = np.array([intervals.weighted_margins(rate, weight) for weight, rate in terms])
    influences = np.nan_to_num([weight * rate.influence for weight, rate in terms])
    lengths = np.linalg.norm(influences, axis=1, keepdims=True)
    directions = influences / np.maximum(lengths, 1e-15)
    # Part of each margin is for errors that were not seen, and nothing shows that those cancel.
    correlations = (directions @ directions.T).clip(min=0)
    np.fill_diagonal(correlations, 1)
    below, above = np.sqrt((margins * (correlations @ margins)).sum(axis=0)) + unseen
    value = float(np.clip(value, 0, 1))
    # For the same reason `df` is 0, so that a difference gains nothing from a correlation.
    return Estimate(
        value, max(value - below, 0), min(value + above, 1), df=0, influence=influences.sum(axis=0)
    )
