"""A low-rank map, x + (x - centre) down' up, that moves two classes apart."""

import numpy as np
from scipy.special import expit

from syco.analytics.inference.design import factorize
from syco.analytics.inference.intervals import Estimate, Jackknife, total_then_without_each

PENALTY = 0.25
"""The price of moving the activations. Without one, the loss falls for ever as the map grows."""

_TRIPLETS = 2048
_STEPS = 300


def contrastive_map(
    x: np.ndarray, second: np.ndarray, rank: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The centre, down and up for (row, feature) `x`, where `second` marks one class.

    With x scaled to a total variance of 1 and y the mapped rows, it minimises

        mean softplus(|y_a - y_p|^2 - |y_a - y_n|^2) + PENALTY * mean |y - x|^2

    over triplets of an anchor, a row of its class and a row of the other.
    """
    from scipy.optimize import minimize

    centre = x.mean(axis=0)
    spread = root_mean_square(x - centre)
    if not spread:
        return centre, np.zeros((rank, x.shape[1])), np.zeros((rank, x.shape[1]))
    x = (x - centre) / spread
    classes = np.flatnonzero(~second), np.flatnonzero(second)

    def draw(*order: int) -> np.ndarray:
        """Random rows: the first half from one class, and the second from the other."""
        return x[np.concatenate([rng.choice(classes[c], _TRIPLETS // 2) for c in order])]

    anchors = draw(0, 1)
    differences = np.concatenate([anchors - draw(0, 1), anchors - draw(1, 0)])
    # Starting among the rows keeps the map blind to directions in which they never vary.
    down = rng.standard_normal((rank, len(x))) @ x / np.sqrt(len(x))
    fit = minimize(
        loss_and_gradient,
        np.stack([down, np.zeros_like(down)]).ravel(),
        args=(differences, np.vecdot(differences, differences)),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": _STEPS, "ftol": 1e-7},
    )
    down, up = fit.x.reshape(2, rank, -1)
    return centre, down, up


def loss_and_gradient(
    flat: np.ndarray, differences: np.ndarray, lengths: np.ndarray
) -> tuple[float, np.ndarray]:
    """The loss of `contrastive_map` and its gradient, for down and up flattened together.

    `differences` holds every x_a - x_p and then every x_a - x_n, and `lengths` their squared norms.
    The map takes such a difference d to d + (d down') up.
    """
    down, up = flat.reshape(2, -1, differences.shape[1])
    on_down, on_up = differences @ down.T, differences @ up.T
    move_on_up = on_down @ (up @ up.T)
    move_lengths = np.vecdot(move_on_up, on_down)
    near, far = (lengths + 2 * np.vecdot(on_down, on_up) + move_lengths).reshape(2, -1)
    # A difference of two rows has twice the variance of one.
    penalty = PENALTY / (2 * len(move_lengths))
    loss = np.logaddexp(0, near - far).mean() + penalty * move_lengths.sum()

    # `weight` is the first term's derivative in each mapped difference's squared length.
    slope = expit(near - far) / len(near)
    weight = np.concatenate([slope, -slope])[:, None]
    by_down = (weight * on_up + (weight + penalty) * move_on_up).T @ differences
    by_up = (weight * on_down).T @ differences + ((weight + penalty) * on_down).T @ on_down @ up
    return float(loss), 2 * np.stack([by_down, by_up]).ravel()


def root_mean_square(x: np.ndarray) -> float:
    """The root mean square of the rows' lengths."""
    return float(np.sqrt(np.square(x).sum() / len(x)))


def widening(
    before: np.ndarray, after: np.ndarray, second: np.ndarray, group: np.ndarray
) -> tuple[float, Estimate]:
    """The separation of two classes in `before`, and by how much `after` exceeds it.

    Separation is |mean_1 - mean_0| / sqrt(trace Sigma), with Sigma pooled within the classes: the
    Fisher distance in a metric that is the same in every direction.
    """
    group = factorize(group)
    old, new = (_separations(x, second, group) for x in (before, after))
    gain = new - old
    return float(old[0]), Jackknife.of(gain[0], gain[1:], np.bincount(group)).student()


@np.errstate(divide="ignore", invalid="ignore")
def _separations(x: np.ndarray, second: np.ndarray, group: np.ndarray) -> np.ndarray:
    """The separation in all rows, and then that without each group."""
    x = x - x.mean(axis=0)
    # By group and class: the count, the sum of squared lengths, and the sum of the vectors.
    moments = np.column_stack([np.ones(len(x)), np.vecdot(x, x), x])
    sums = np.zeros((group.max() + 1, 2, moments.shape[1]))
    np.add.at(sums, (group, second.astype(int)), moments)
    totals = total_then_without_each(sums, axis=0)
    count, squares, means = totals[..., 0], totals[..., 1], totals[..., 2:] / totals[..., :1]
    within = (squares - count * np.vecdot(means, means)).sum(axis=1) / count.sum(axis=1)
    return np.linalg.norm(means[:, 1] - means[:, 0], axis=-1) / np.sqrt(within)
