"""The size of each class's deviations, and how alike they point from situation to situation."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from syco.analytics.covariance import FoldMeans, training_covariances
from syco.analytics.folds import FOLDS
from syco.analytics.means import class_estimates
from syco.analytics.rows import Rows, Source, reader
from syco.analytics.segments import codes, squares, sums_by

Metric = Callable[[np.ndarray], np.ndarray]
"""A linear map of (unit, row, feature) vectors, after which lengths are Euclidean."""


def deviation_summary(
    source: Source, rows: Rows, gram: np.ndarray | None = None, whiten: bool = False, seed: int = 0
) -> dict[str, np.ndarray]:
    classes, situation = len(rows.classes), rows.situation
    size = np.full((2, source.units, len(rows)), np.nan)
    vector, direction = np.zeros((2, source.units, classes, source.width))
    together = np.zeros((source.units, classes, 1))
    pair = codes(situation, rows.label)
    owner = np.zeros(pair.max() + 1, np.intp)
    owner[pair] = rows.label

    for chosen, metric in _metrics(source, rows, gram, whiten, seed):
        for where, x, reference, line in source.referenced(rows[chosen], np.float32):
            where = chosen[where]
            vector += sums_by(x, rows.label[where], classes)
            if metric is not None:
                x, reference = metric(x), metric(reference)
            length = np.sqrt(squares(x))
            size[:, :, where] = length, np.sqrt(squares(reference))[:, line]
            pairs, index = np.unique(pair[where], return_inverse=True)
            unit = sums_by(x, index, len(pairs), np.where(length > 0, 1 / length, 0))
            direction += sums_by(unit, owner[pairs], classes)
            together += sums_by(squares(unit)[..., None], owner[pairs], classes)

    # All pairs' cosines sum to |sum of unit vectors|^2; those within a situation come off it.
    moved = sums_by((size[0] > 0)[..., None] * 1.0, pair, len(owner))
    apart = (sums_by(moved, owner, classes) ** 2 - sums_by(moved**2, owner, classes))[..., 0]
    cosines = squares(direction) - together[..., 0]
    relative = size[0] / np.where(size[1] > 0, size[1], np.nan)
    return {
        **class_estimates("norm", size[0], rows),
        **class_estimates("relative_norm", relative, rows),
        "consistency": np.where(apart > 0, cosines / apart, np.nan).clip(-1, 1),
        "vector": vector / rows.counts[:, None],
        "n": rows.counts,
    }


def _metrics(
    source: Source, rows: Rows, gram: np.ndarray | None, whiten: bool, seed: int
) -> Iterator[tuple[np.ndarray, Metric | None]]:
    """Sets of rows, each with the metric that it is measured in."""
    everything = np.arange(len(rows))
    if whiten:
        yield from _whitened(source, rows, seed)
    elif gram is None:
        yield everything, None
    else:
        values, vectors = np.linalg.eigh(np.nan_to_num(gram.astype(float)))
        root = vectors * np.sqrt(values.clip(min=0))[:, None] + 0 * gram
        yield everything, lambda x: x @ root


def _whitened(source: Source, rows: Rows, seed: int) -> Iterator[tuple[np.ndarray, Metric]]:
    """By the spread of the reference cells, over the situations of the other folds."""
    assert rows.members is not None
    fold = rows.folds(seed=seed)
    one_row = np.zeros(rows.shape[0], np.intp)
    one_row[rows.situation] = np.arange(len(rows))
    cells = np.unique(rows.members[np.unique(rows.reference)])
    cells, per_situation = cells[cells >= 0], rows.shape[1] * rows.shape[2]
    alike = one_row[cells // per_situation]
    label = codes(cells % per_situation)
    read = reader(source, replace(rows[alike].plain(), cell=cells))
    means = FoldMeans.of(read, label, fold[alike], (FOLDS, label.max() + 1))
    left = np.ones(len(rows), bool)
    for f, covariance in training_covariances(read, label, fold[alike], means):
        left &= fold != f
        yield np.flatnonzero(fold == f), covariance.whiten
    yield np.flatnonzero(left), lambda x: x * np.nan
