"""Inverse Hessians of linear models, which precondition `solver`'s conjugate gradients.

A preconditioner decides how fast the solver converges, never what it converges to. One form serves
three regimes. With few features the Hessian is exact. With fewer rows than features it is taken on
the span of the rows, outside which only the penalty acts (the dual form). With many of both it is
taken on the leading principal directions and is a multiple of the identity elsewhere, so that no
feature-by-feature matrix is ever formed.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

DENSE_LIMIT = 1024
"""The largest side of a Hessian."""

SKETCH_RANK = 384

_JITTER = 1e-5
"""Of the diagonal: enough to keep a float32 product positive definite."""

_NEGLIGIBLE = 1e-2
"""Of the mean weight. Well-separated classes leave few rows above it."""


@dataclass(frozen=True)
class Span:
    """The part of each head's feature space on which the Hessian is computed."""

    rows: NDArray
    """[head, row, rank]: the design's coordinates on the basis."""
    basis: NDArray | None = None
    """[head, feature, rank], orthonormal; None for the whole space."""
    rest: NDArray | None = None
    """[head, row]: each row's mean square along a direction outside the basis."""

    def take(self, heads: NDArray) -> "Span":
        if self.basis is None or self.rest is None:
            return Span(self.rows[heads])
        return Span(self.rows[heads], self.basis[heads], self.rest[heads])


@dataclass(frozen=True)
class Inverse:
    """Inverse Hessians, as [head, fit, output, ...]; an axis of length 1 is shared."""

    inside: NDArray
    basis: NDArray | None
    outside: NDArray | None

    def __call__(self, gradient: NDArray) -> NDArray:
        if self.basis is None:
            return self._solve(gradient)
        flat = gradient.reshape(len(gradient), -1, gradient.shape[-1])
        within = (flat @ self.basis).reshape(*gradient.shape[:-1], -1)
        change = self._solve(within) - within * self.outside
        back = change.reshape(*flat.shape[:-1], -1) @ self.basis.mT
        return gradient * self.outside + back.reshape(gradient.shape)

    def _solve(self, gradient: NDArray) -> NDArray:
        if self.inside.shape[2] == 1:
            return gradient @ self.inside[:, :, 0]
        return (gradient[..., None, :] @ self.inside)[..., 0, :]


def span_of(design: NDArray) -> Span:
    """`design` is [head, row, feature], with centred features and a last column of ones."""
    _, n, width = design.shape
    if width - 1 <= min(n, DENSE_LIMIT):
        return Span(design)
    features = design[..., :-1]
    if n <= DENSE_LIMIT:
        spanning = features
    else:
        seed = np.random.default_rng(0).standard_normal((SKETCH_RANK, n), dtype=np.float32)
        spanning = ((seed @ features) @ features.mT) @ features
    axes = np.linalg.qr(spanning.mT.astype(np.float64))[0]
    basis = np.pad(axes, [(0, 0), (0, 1), (0, 1)])
    basis[:, -1, -1] = 1
    rows = design @ basis.astype(np.float32)
    left_out = np.maximum(np.vecdot(design, design) - np.vecdot(rows, rows), 0)
    return Span(rows, basis, left_out / (width - basis.shape[-1]))


def invert(span: Span, weight: NDArray, penalty: NDArray) -> Inverse:
    """Invert X' diag(`weight`) X + diag(`penalty`).

    `weight` is [head, fit, output, row] and `penalty` is [head, fit, 1, feature].
    """
    rank = span.rows.shape[-1]
    hessian = np.empty((*weight.shape[:-1], rank, rank))
    roots = np.sqrt(weight, dtype=np.float32)
    matter = weight > _NEGLIGIBLE * weight.mean(-1, keepdims=True)
    for index in np.ndindex(weight.shape[:-1]):
        kept = np.flatnonzero(matter[index])
        scaled = span.rows[index[0]].take(kept, axis=0)
        scaled *= roots[index][kept, None]
        hessian[index] = scaled.T @ scaled

    outside = None
    if span.rest is not None:
        typical = penalty[..., :-1].mean(-1, keepdims=True)
        outside = 1 / (typical + np.vecdot(weight, span.rest[:, None, None])[..., None])
        penalty = typical * (np.arange(rank) < rank - 1)
    diagonal = np.einsum("...ii->...i", hessian)
    diagonal += _JITTER * (diagonal + _JITTER) + penalty
    return Inverse(np.linalg.inv(hessian), span.basis, outside)
