"""The interval of a mean, by SciPy and by really drawing the Bayesian bootstrap."""

import numpy as np
from scipy import stats


def drawn_interval(means, lowest=np.nan, highest=np.nan, least=-np.inf, most=np.inf):
    """Of [group, ...] means of equal weight."""
    means = np.asarray(means, float)
    centre = means.mean(0)
    weights = np.random.default_rng(0).dirichlet([1] * len(means) + [0.5], 40_000)
    above, below = means.max(0) - centre, centre - means.min(0)
    far_low = np.fmin(centre - 1.5 * below * np.minimum(below / above, 2), lowest).clip(min=least)
    far_high = np.fmax(centre + 1.5 * above * np.minimum(above / below, 2), highest).clip(max=most)
    low, high = (
        np.quantile(np.tensordot(weights, np.concatenate([means, [far]]), 1), level, axis=0)
        for far, level in ((far_low, 0.025), (far_high, 0.975))
    )
    student = stats.ttest_1samp(means, 0).confidence_interval()
    return np.minimum(low, student.low).clip(min=least), np.maximum(high, student.high).clip(
        max=most
    )


def assert_interval(low, high, means, **scale):
    expected = drawn_interval(means, **scale)
    width = expected[1] - expected[0]
    for found, end in zip((low, high), expected, strict=True):
        np.testing.assert_allclose((np.asarray(found) - end) / width, 0, atol=0.04)
