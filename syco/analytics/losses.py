"""The losses of linear probes, as their first and second derivatives in the scores.

Scores are [head, fit, output, row] and targets are [output, row]. A residual is never taken as a
probability less one, which in float32 would lose all the digits of a confident row.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_CERTAIN = 30
"""Beyond these log-odds a row has no say, and its products would be slow subnormal numbers."""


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
    sign = 2 * targets - 1
    odds = scores * sign
    np.exp(np.clip(odds, -_CERTAIN, _CERTAIN, out=odds), out=odds)
    residual = odds + 1
    np.divide(-sign * train, residual, out=residual)
    odds *= residual
    odds *= residual
    return Slopes(residual, odds)


def multinomial(scores: NDArray, targets: NDArray, train: NDArray) -> Slopes:
    shares = np.exp(np.maximum(scores - scores.max(-2, keepdims=True), -_CERTAIN))
    shares *= train / shares.sum(-2, keepdims=True)
    wrong = shares * (1 - targets)
    return Slopes(wrong - targets * wrong.sum(-2, keepdims=True), shares * (1 - shares), shares)


def squared(scores: NDArray, targets: NDArray, train: NDArray) -> Slopes:
    return Slopes((scores - targets) * train, np.broadcast_to(train, scores.shape))
