"""Which classes are compared, and the mean over those comparisons."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

Pairs = Sequence[tuple[int, int]]

MOST_CLASSES = 12
"""With more, each class is compared with the first alone."""


def class_pairs(classes: int) -> Pairs:
    if classes > MOST_CLASSES:
        return tuple((0, other) for other in range(1, classes))
    return tuple(combinations(range(classes), 2))


def known_mean(values: np.ndarray) -> np.ndarray:
    """The mean along axis 1 of the values that are defined."""
    known = np.isfinite(values)
    return np.where(known, values, 0).sum(axis=1) / known.sum(axis=1)


def over_pairs(name: str, values: np.ndarray) -> dict[str, np.ndarray]:
    """(unit, pair, ...) values, and their mean."""
    return {name: known_mean(values), f"pair_{name}": values}
