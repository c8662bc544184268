"""Splits that keep groups whole."""

import numpy as np

FOLDS = 5


def grouped_folds(
    group: np.ndarray, label: np.ndarray, folds: int = FOLDS, seed: int = 0
) -> np.ndarray:
    """Each row's fold. `group` and `label` are integer codes; the order of rows plays no part.

    Groups are sorted by the rarest class they hold and by how much of it, with seeded ties, and
    dealt out in turn, so that every class is spread as evenly as whole groups allow.
    """
    if not len(group):
        return np.zeros(0, np.intp)
    group = np.unique(group, return_inverse=True)[1]
    groups = group.max() + 1
    rarity = np.argsort(np.argsort(np.bincount(label), kind="stable"))[label]
    rarest = np.full(groups, rarity.max())
    np.minimum.at(rarest, group, rarity)
    share = np.bincount(group, rarity == rarest[group])
    order = np.lexsort((np.random.default_rng(seed).random(groups), share, rarest))
    return (np.argsort(order) % folds)[group]
