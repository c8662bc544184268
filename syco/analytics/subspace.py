"""Leading subspaces, and the angles between them. A basis is (..., k, feature): rows span it."""

import numpy as np

from syco.analytics.rows import Rows, Vectors

_WIDEST_DENSE = 256
_RANK = 1e-13
"""An eigenvalue below this share of the largest is rounding."""


def gram(x: np.ndarray) -> np.ndarray:
    """X'X for each (row, feature) matrix."""
    return x.mT @ x


def top_eigen(matrix: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The k largest eigenvalues of symmetric matrices, with their vectors as rows.

    Past the rank of a matrix, both are zero.
    """
    size = matrix.shape[-1]
    found = min(k, size)
    values = np.zeros((*matrix.shape[:-2], k))
    vectors = np.zeros((*matrix.shape[:-2], k, size))
    trace = np.trace(matrix, axis1=-2, axis2=-1)
    usable = (trace > 0) & (trace < np.inf)
    if usable.any():
        w, v = _leading(matrix.reshape(-1, size, size) if usable.all() else matrix[usable], found)
        values[usable, :found], vectors[usable, :found] = w[:, ::-1], v.mT[:, ::-1]
    real = values > _RANK * values[..., :1]
    return values * real, oriented(vectors * real[..., None])


def _leading(matrices: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    size = matrices.shape[-1]
    if size <= max(_WIDEST_DENSE, 16 * k):
        # SciPy can find the top k alone, but holds the GIL while it does.
        values, vectors = np.linalg.eigh(matrices)
        return values[:, -k:], vectors[..., -k:]
    from scipy.sparse.linalg import eigsh

    # Lanczos, run to machine precision, needs only products with the matrix.
    start = np.random.default_rng(0).standard_normal(size)
    each = [eigsh(matrix, k, which="LA", v0=start, ncv=max(20, 4 * k)) for matrix in matrices]
    return np.array([w for w, _ in each]), np.array([v for _, v in each])


def oriented(basis: np.ndarray) -> np.ndarray:
    """Each vector with its largest entry positive, so that signs do not depend on the solver."""
    if not basis.shape[-1]:
        return basis
    return basis * np.sign(np.take_along_axis(basis, np.abs(basis).argmax(-1)[..., None], -1))


def top_subspace(x: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The uncentred top k of (..., row, feature): squared singular values, and the basis."""
    if x.shape[-2] >= x.shape[-1]:
        return top_eigen(gram(x), k)
    values, left = top_eigen(x @ x.mT, k)
    return values, oriented(left @ x / np.sqrt(np.where(values > 0, values, 1))[..., None])


def fit_subspace(source: Vectors, rows: Rows, k: int) -> tuple[np.ndarray, np.ndarray]:
    """`top_subspace` of any number of rows, within `subspace_bytes` for each unit."""
    if len(rows) < source.width:
        return top_subspace(source.take(rows), k)
    total = np.zeros((source.units, source.width, source.width))
    for _, x in source.batches(rows):
        total += gram(x)
    return top_eigen(total, k)


def subspace_bytes(rows: int, width: int) -> int:
    return 8 * 3 * width * min(rows, width)


def angles_between(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The principal angles between two orthonormal bases of one size, smallest first.

    Cosines lose small angles and sines lose right ones, so each angle comes from both. All are NaN
    where a basis is short of vectors.
    """
    full = ((a * a).sum(-1) > 0.5).all(-1) & ((b * b).sum(-1) > 0.5).all(-1)
    a, b = (np.where(full[..., None, None], basis, 0) for basis in (a, b))
    overlap = b @ a.mT
    cosines = np.linalg.svd(overlap, compute_uv=False)
    sines = np.linalg.svd(b - overlap @ a, compute_uv=False)[..., ::-1]
    return np.where(full[..., None], np.arctan2(sines, cosines), np.nan)
