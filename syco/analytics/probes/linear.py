"""Linear probes of activations: logistic, difference of means and ridge.

The first two predict `rows.label`. Ridge predicts the column `value`.
"""

from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from syco.analytics.inference.design import factorize, first_rows
from syco.analytics.inference.prediction import MOST_SCORES, Predictions
from syco.analytics.linalg.arrays import Array, namespace, pick, put_like, slices, to_numpy
from syco.analytics.linalg.products import dots, sums_by
from syco.analytics.probes import solver
from syco.analytics.probes.curvature import DENSE_LIMIT, SKETCH_RANK
from syco.analytics.rows import Activations, Rows, class_sums

ProbeMethod = Literal["logistic", "means", "ridge"]

_MOST_WEIGHTS = 2**20
"""The most weights of one unit to solve for at a time."""


@dataclass(frozen=True)
class LinearModels:
    """score = x . weights + bias, for each unit and training set.

    Two classes have one output, which is positive for the second; more have one each. Weights are
    NaN for a unit that is constant, is not finite or did not converge.
    """

    weights: NDArray
    """(unit, fit, output, feature)"""
    bias: NDArray
    """(unit, fit, output)"""
    c: NDArray | None = None
    """(unit, fit): the inverse penalty. A difference of means has none."""

    def predict(self, source: Activations, rows: Rows, row: NDArray, fit: NDArray) -> Predictions:
        """The predictions for each index in `row`, by the model at the same place in `fit`."""
        read = partial(self._scores, source, rows, row, fit)
        outputs, size = self.weights.shape[2], source.units * len(row)
        return Predictions.of(read, outputs, size, softmax=self.c is not None)

    def _scores(
        self, source: Activations, rows: Rows, row: NDArray, fit: NDArray, outputs: slice
    ) -> NDArray:
        """(unit, output, len(row)). Every model scores a whole batch, in one product."""
        units, fits, count, width = self.weights[:, :, outputs].shape
        weights = source.device.put(self.weights[:, :, outputs].reshape(units, -1, width))
        scores = np.empty((units, count, len(row)))
        # A batch and its scores together fill four blocks.
        size = 4 * (source.device.block * width // (width + fits * count))
        place_in_batch = np.full(len(rows), -1)
        for where, x in source.batches(rows, size=size):
            place_in_batch[where] = np.arange(len(where))
            tests = np.flatnonzero(place_in_batch[row] >= 0)
            by_row_and_fit = namespace(x).reshape(dots(weights, x).mT, (units, -1, count))
            wanted = place_in_batch[row[tests]] * fits + fit[tests]
            scores[..., tests] = to_numpy(pick(by_row_and_fit, wanted)).mT
            place_in_batch[where] = -1
        scores += self.bias[:, :, outputs].mT.take(fit, axis=-1)
        return scores


def count_outputs(rows: Rows) -> int:
    """The number of scores that a probe gives a row."""
    return len(rows.classes) if len(rows.classes) > 2 else 1


@dataclass(frozen=True)
class Probe:
    """A method, with its inverse penalty `c`. Among several, each fit chooses by its own folds."""

    method: ProbeMethod
    c: tuple[float, ...]

    def unit_bytes(self, rows: Rows, width: int, fits: int) -> int:
        """The memory that fitting and scoring one unit takes."""
        outputs, n = count_outputs(rows), len(rows)
        if len(self.c) > 1:
            fits *= int(rows.columns["fold"].max())
        weights = fits * outputs * width
        scores = min(outputs * n * max(1, fits // 16), MOST_SCORES)
        scoring = 32 * weights + 32 * scores + n * (200 + 40 * fits)
        if self.method == "means":
            return scoring
        rank = width if width <= DENSE_LIMIT else SKETCH_RANK
        hessians = prod(solver.count_hessians(fits, outputs, rank, n))
        lbfgs = 320 * min(weights, max(_MOST_WEIGHTS, outputs * width))
        design = 8 * n * (width + rank)
        return scoring + lbfgs + design + hessians * (40 * rank**2 + 16 * n)

    def fit(self, source: Activations, rows: Rows, train: NDArray) -> LinearModels:
        """One model for each line of the (fit, row) mask `train`. Each must hold every class."""
        if self.method == "means":
            return _fit_nearest_mean(source, rows, train)
        step = 16 * source.device.block // (len(rows) * source.width)
        parts = [self._fit(source.of(some), rows, train) for some in slices(source.units, step)]
        weights, bias, c = (np.concatenate(each) for each in zip(*parts, strict=True))
        return LinearModels(weights, bias, c)

    def directions(self, source: Activations, rows: Rows, weights: NDArray) -> NDArray:
        """(unit, output, feature) `weights`, scaled to the size of the effect that they read.

        That size is the slope on the label of the activations along them. For classes, it is the
        distance from the mean of the other rows to the mean of the class.
        """
        if self.method == "ridge":
            value = rows.columns["value"] - rows.columns["value"].mean()
            products = (put_like(value[None, where], x) @ x for where, x in source.batches(rows))
            effect = to_numpy(sum(products)) / (value @ value)
        else:
            sums, counts = class_sums(source, rows), rows.counts[:, None]
            others = (sums.sum(axis=1, keepdims=True) - sums) / (len(rows) - counts)
            # Two classes have one output, which is the last class's.
            effect = (sums / counts - others)[:, -weights.shape[1] :]
        return weights * (np.vecdot(effect, weights) / np.vecdot(weights, weights))[..., None]

    def _fit(
        self, source: Activations, rows: Rows, train: NDArray
    ) -> tuple[NDArray, NDArray, NDArray]:
        """The fields of `LinearModels`, for units whose rows are held all at once."""
        origin = _sample_median(source, rows)
        design = source.take(rows, source.device.single, source.device.put(origin))
        c = np.full((source.units, len(train)), self.c[0])
        if len(self.c) > 1:
            c = np.take(self.c, self._inner_losses(design, rows, train).argmin(axis=0))
        solved = self._solve(design, rows, train, c)
        weights = solved[..., :-1]
        return weights, solved[..., -1] - np.vecdot(weights, origin[:, None]), c

    def _solve(self, design: Array, rows: Rows, train: NDArray, c: NDArray) -> NDArray:
        """`solver.solve` for this method, some fits at a time."""
        loss: solver.Loss
        if self.method == "ridge":
            value = rows.columns["value"]
            mean, spread = value.mean(), value.std() or 1.0
            targets, loss = (value - mean) / spread, solver.squared
        else:
            mean, spread, targets = 0.0, 1.0, rows.label
            loss = solver.binomial if count_outputs(rows) == 1 else solver.multinomial
        step = _MOST_WEIGHTS // (count_outputs(rows) * design.shape[-1])
        parts = [
            solver.solve(design, targets, train[some], loss, c[:, some])
            for some in slices(len(train), step)
        ]
        solved = spread * np.concatenate(parts, axis=1)
        solved[..., -1] += mean
        return solved

    def _inner_losses(self, design: Array, rows: Rows, train: NDArray) -> NDArray:
        """(c, unit, fit): the held-out loss, summed over the folds inside each training set."""
        splits = _inner_splits(rows, train)
        losses = np.zeros((len(self.c), design.shape[0], len(train)))
        if not splits:
            return losses
        # Two fits that each leave out the other's fold have one inner training set.
        distinct = {inner.tobytes(): inner for _, inner, _ in splits}
        number = {key: index for index, key in enumerate(distinct)}
        inner_train = np.array(list(distinct.values()))
        for c, total in zip(self.c, losses, strict=True):
            every_c = np.full((design.shape[0], len(distinct)), c)
            solved = self._solve(design, rows, inner_train, every_c)
            for fit, inner, test in splits:
                model = solved[:, number[inner.tobytes()]]
                weights, bias = put_like(model[..., :-1], design), model[..., -1:]
                for part in slices(len(test), MOST_SCORES // bias.size):
                    scores = to_numpy(weights @ pick(design, test[part]).mT) + bias
                    total[:, fit] += self._loss(scores, rows[test[part]]).sum(axis=-1) / len(test)
        return np.nan_to_num(losses, nan=np.inf)

    def _loss(self, scores: NDArray, rows: Rows) -> NDArray:
        """(unit, row): the squared error, or the log loss."""
        if self.method == "ridge":
            return (scores[:, 0] - rows.columns["value"]) ** 2
        if scores.shape[1] == 1:
            return np.logaddexp(0, np.where(rows.label == 1, -scores[:, 0], scores[:, 0]))
        return -log_softmax(scores, axis=1)[:, rows.label, np.arange(len(rows))]


def holds_every_class(rows: Rows, mask: NDArray) -> bool:
    return bool(np.bincount(rows.label[mask], minlength=len(rows.classes)).all())


def _inner_splits(rows: Rows, train: NDArray) -> list[tuple[int, NDArray, NDArray]]:
    """For each fold within each training set: the fit, a mask to train on and indices to test."""
    fold, splits = rows.columns["fold"], []
    for fit, own in enumerate(train):
        for tested in np.unique(fold[own]):
            inner = own & (fold != tested)
            if holds_every_class(rows, inner):
                splits.append((fit, inner, np.flatnonzero(own & ~inner)))
    return splits


def _sample_median(source: Activations, rows: Rows) -> NDArray:
    """(unit, 1, feature): the medians of a few rows.

    With these subtracted, a large offset costs float32 no digits, and a constant is exactly zero.
    """
    some = np.sort(np.random.default_rng(0).choice(len(rows), min(len(rows), 31), replace=False))
    return np.sort(to_numpy(source.take(rows[some])), axis=1)[:, [len(some) // 2]]


def _fit_nearest_mean(source: Activations, rows: Rows, train: NDArray) -> LinearModels:
    """The models that choose the class whose training mean is nearest, in one pass."""
    # The rows of one class that are in the same training sets form a part, and are summed together.
    part = factorize(*np.packbits(train, axis=0).astype(np.intp), rows.label)
    first = first_rows(part)
    origin = to_numpy(source.take(rows[:1]))
    sums = source.device.zeros(source.units, len(first), source.width)
    for where, x in source.batches(rows):
        x -= put_like(origin, x)
        sums += sums_by(x, part[where], len(first))
    sums = to_numpy(sums)
    sums[~sums.any(axis=(1, 2))] = np.nan  # a constant unit

    classes, each_fit = len(rows.classes), []
    for own in train:
        used = own[first]
        total = sums_by(sums[:, used], rows.label[first[used]], classes)
        each_fit.append(total / np.bincount(rows.label[own])[:, None])
    means = np.stack(each_fit, axis=1)
    middle = means.mean(axis=2, keepdims=True)
    weights = means - middle
    bias = -np.vecdot(weights, origin[:, None] + middle + weights / 2)
    if classes == 2:
        weights, bias = np.diff(weights, axis=2), np.diff(bias, axis=2)
    return LinearModels(weights, bias)
