"""The losses of linear probes, as their first and second derivatives in the scores.

Scores are [head, fit, output, row] and targets are [output, row].
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Slopes:
    residual: NDArray
    """The first derivative."""
    weight: NDArray
    """The diagonal of the second derivative."""
    shares: NDArray | None = None
    """Class probabilities, where the outputs compete for them."""

    def curvature(self, change: NDArray) -> NDArray:
        """The second derivative of each fit's loss along a change of its scores."""
        if self.shares is None:
            return np.vecdot(self.weight * change, change).sum(-1)
        centred = change - (self.shares * change).sum(-2, keepdims=True)
        return np.vecdot(self.shares * centred, centred).sum(-1)


Loss = Callable[[NDArray, NDArray, NDArray], Slopes]
"""(scores, targets, train) -> slopes, which are zero on rows where `train` is."""


def binomial(scores: NDArray, targets: NDArray, train: NDArray) -> Slopes:
    odds_against = np.negative(scores)
    # Beyond this a row has no say, and its products would be slow subnormal numbers.
    np.clip(odds_against, -40, 40, out=odds_against)
    np.exp(odds_against, out=odds_against)
    share = odds_against + 1
    np.divide(train, share, out=share)
    odds_against *= share
    odds_against *= share
    share -= targets * train
    return Slopes(share, odds_against)


def multinomial(scores: NDArray, targets: NDArray, train: NDArray) -> Slopes:
    shares = np.exp(np.maximum(scores - scores.max(-2, keepdims=True), -40))
    shares *= train / shares.sum(-2, keepdims=True)
    return Slopes(shares - targets * train, shares * (1 - shares), shares)


def squared(scores: NDArray, targets: NDArray, train: NDArray) -> Slopes:
    return Slopes((scores - targets) * train, np.broadcast_to(train, scores.shape))
