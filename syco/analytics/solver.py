"""Penalised linear models for many heads and training sets at once.

Every training set of a head shares one design matrix: standardising on a training set only
rescales the penalty, and leaving rows out only zeroes their weight. So each iteration is two thin
matrix products per head, whatever the number of folds.

The method is nonlinear conjugate gradients, preconditioned by a Hessian that is renewed only when
progress slows. A rough fit to all rows gives every fold its starting point and its first Hessian.
The losses are strictly convex and are minimised to convergence, so that start leaves no trace.
Products are float32, as the activations are. Gradients accumulate in float64 from the products of
each step's change, so their rounding shrinks with the steps.
"""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from numpy.typing import NDArray

from syco.analytics.curvature import Inverse, Span, invert, span_of
from syco.analytics.losses import Loss, Slopes

_TOLERANCE = 1e-10
"""Of the squared Newton decrement: twice the distance of the summed loss from its minimum."""

_RESOLUTION = 1e-13
"""What each row adds to that tolerance, since its score is rounded to float32."""

_ROUGH = 5.0
"""The decrement from which one more step is near enough for a starting point."""

_PROGRESS = 7.0
"""The fall in the decrement's logarithm that pays for the price of a Hessian in iterations."""

_FLAT = 0.05
"""A line search ends when this share of the slope is left."""

_ROUGH_STEPS = 8
_MAX_ROUNDS = 40
_MAX_SEARCH = 30
_BLOCK = 2**17
"""Numbers of a head's design that are squared at a time."""

_MAX_HESSIANS = 2**24
_MAX_CLASSES = 12
"""Above so many numbers in a head's Hessians, or so many classes, the classes share one."""


@dataclass(frozen=True)
class _Problem:
    design: NDArray
    span: Span
    loss: Loss
    targets: NDArray
    train: NDArray
    """[fit, 1, row]"""
    penalty: NDArray
    """[head, fit, 1, feature]"""

    def take(self, heads: NDArray) -> "_Problem":
        if len(heads) == len(self.design):
            return self
        span = self.span.take(heads)
        design = span.rows if span.basis is None else self.design[heads]
        return replace(self, design=design, span=span, penalty=self.penalty[heads])

    def slopes(self, scores: NDArray) -> Slopes:
        return self.loss(scores, self.targets, self.train)

    def inverse(self, weight: NDArray) -> Inverse:
        too_large = weight[0, ..., 0].size * self.span.rows.shape[-1] ** 2 > _MAX_HESSIANS
        if too_large or len(self.targets) > _MAX_CLASSES:
            weight = weight.mean(-2, keepdims=True)
        return invert(self.span, weight, self.penalty)


def solve(design: NDArray, targets: NDArray, train: NDArray, loss: Loss, c: float) -> NDArray:
    """Minimise `loss` + |w|^2 / 2c, for w on features standardised by each training set.

    `design` is float32 [head, row, feature], standardised over all rows, with a last column of
    ones; `targets` is [output, row]; `train` is boolean [fit, row]. Returns the weights on the
    design's columns, [head, fit, output, feature], which are NaN for a head that did not converge.
    """
    heads, _, width = design.shape
    chosen, targets = train[:, None].astype(np.float32), targets.astype(np.float32)
    penalty = _variances(design, train)[:, :, None] / c
    problem = _Problem(design, span_of(design), loss, targets, chosen, penalty)

    everything = chosen.max(0, keepdims=True)
    shared = penalty.mean(1, keepdims=True) * (everything.mean() / chosen.mean())
    pooled = replace(problem, train=everything, penalty=shared)
    start, inverse = _rough_fit(pooled)
    weights = np.broadcast_to(start, (heads, len(train), len(targets), width)).copy()
    active = np.arange(heads)
    for attempt in range(_MAX_ROUNDS):
        weights[active], done = _round(
            problem.take(active), weights[active], None if attempt else inverse
        )
        active = active[~done]
        if not active.size:
            break
    weights[active] = np.nan
    return weights


def _rough_fit(problem: _Problem) -> tuple[NDArray, Inverse]:
    """A few Newton steps, and the inverse Hessian of the last."""
    heads, n, width = problem.design.shape
    weights = np.zeros((heads, 1, len(problem.targets), width))
    scores = np.zeros((*weights.shape[:-1], n), np.float32)
    slopes = problem.slopes(scores)
    for step in range(_ROUGH_STEPS):
        inverse = problem.inverse(slopes.weight)
        gradient = _product(slopes.residual, problem.design) + problem.penalty * weights
        direction = -_precondition(inverse, gradient)
        slope = _dot(gradient, direction)
        weights, scores, slopes = _line_search(problem, weights, scores, slopes, direction, slope)
        if step and -slope.min() < _ROUGH:
            break
    return weights, inverse


def _round(problem: _Problem, weights: NDArray, inverse: Inverse | None) -> tuple[NDArray, NDArray]:
    """Iterate under one preconditioner for as long as that is cheaper than renewing it."""
    scores = _product(weights, problem.design.mT)
    slopes = problem.slopes(scores)
    gradient = _product(slopes.residual, problem.design) + problem.penalty * weights
    inverse = inverse or problem.inverse(slopes.weight)
    tolerance = _TOLERANCE + _RESOLUTION * scores.shape[-1]
    patience = 3 + weights.shape[-1] // 48
    newton = _precondition(inverse, gradient)
    direction = -newton
    history = [_dot(gradient, newton)]
    while (moving := history[-1] > tolerance).any():
        if len(history) > patience:
            gains = history[-1][moving] / history[-1 - patience][moving]
            if np.log(gains).mean() > -_PROGRESS:
                break
        direction *= moving[..., None, None]
        before, residual = weights, slopes.residual
        weights, scores, slopes = _line_search(
            problem, weights, scores, slopes, direction, _dot(gradient, direction)
        )
        change = _product(slopes.residual - residual, problem.design)
        change = change + problem.penalty * (weights - before)
        gradient += change
        newton = _precondition(inverse, gradient)
        # Polak-Ribiere, restarted wherever the sum would not lead downhill.
        memory = np.maximum(_dot(change, newton), 0) / np.maximum(history[-1], tolerance)
        history.append(_dot(gradient, newton))
        memory *= memory * _dot(gradient, direction) < history[-1] / 2
        direction = memory[..., None, None] * direction - newton
    return weights, history[-1].max(1) <= tolerance


def _line_search(
    problem: _Problem,
    weights: NDArray,
    scores: NDArray,
    slopes: Slopes,
    direction: NDArray,
    slope: NDArray,
) -> tuple[NDArray, NDArray, Slopes]:
    """Move near the minimum along `direction`, by bracketed Newton steps on the derivative."""
    change = _product(direction, problem.design.mT)
    first, residual = slope, slopes.residual
    stiffness = _dot(problem.penalty * direction, direction)
    enough = np.where(slope < 0, -_FLAT * slope, np.inf)
    step, low, high = np.zeros_like(slope), np.zeros_like(slope), np.full_like(slope, np.inf)
    for _ in range(_MAX_SEARCH):
        searching = np.abs(slope) > enough
        low, high = np.where(slope < 0, step, low), np.where(slope > 0, step, high)
        guess = step - slope / np.maximum(slopes.curvature(change) + stiffness, 1e-300)
        guess = np.where((low < guess) & (guess < high), guess, (low + high) / 2)
        step = np.where(searching, guess, step)
        moved = step.astype(np.float32)[..., None, None] * change
        moved += scores
        slopes = problem.slopes(moved)
        # From the change alone, as the gradient is updated, or rounding would set the two at odds.
        slope = first + _dot(slopes.residual - residual, change) + step * stiffness
        if (np.abs(slope) <= enough).all():
            break
    return weights + step[..., None, None] * direction, moved, slopes


def _precondition(inverse: Inverse, gradient: NDArray) -> NDArray:
    if gradient.shape[-2] == 1:
        return inverse(gradient)
    # Competing classes ignore whatever they share, and at the minimum their weights sum to zero.
    step = inverse(gradient - gradient.mean(-2, keepdims=True))
    return step - step.mean(-2, keepdims=True)


def _variances(design: NDArray, train: NDArray) -> NDArray:
    """Each feature's variance on each training set; 1 where it is constant, 0 for the intercept."""
    heads, n, width = design.shape
    shares = (train / train.sum(-1, keepdims=True)).astype(np.float32)
    square, height = np.zeros((heads, len(train), width)), max(_BLOCK // width, 128)
    for head, first in product(range(heads), range(0, n, height)):
        rows = slice(first, first + height)
        square[head] += shares[:, rows] @ np.square(design[head, rows])
    variance = square - np.square(shares @ design, dtype=np.float64)
    # Where the training rows huddle far from the overall mean, that difference has few digits.
    for head, fit, feature in np.argwhere(variance[..., :-1] <= square[..., :-1] / 4):
        column = design[head, train[fit], feature]
        variance[head, fit, feature] = (column - column[0]).var(dtype=np.float64) or 1
    variance[..., -1] = 0
    return variance


def _product(stacked: NDArray, matrix: NDArray) -> NDArray:
    """[..., fit, output, i] @ [..., i, j] as one float32 product."""
    flat = stacked.reshape(*stacked.shape[:-3], -1, stacked.shape[-1])
    return (flat.astype(np.float32, copy=False) @ matrix).reshape(*stacked.shape[:-1], -1)


def _dot(a: NDArray, b: NDArray) -> NDArray:
    return np.vecdot(a, b).sum(-1)
