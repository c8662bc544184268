"""Cross-validated probes, their controls, and the choice of the best heads.

Rows carry the columns `fold` and `place`, which is the flat index of the cell that a row stands
for. A test on unseen wordings needs two more: `wording` numbers the conditions or personas that the
label belongs to, and the (row, set) mask `held_out` has the sets of them to hold out in turn.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from math import ceil, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix, hstack

from syco.analytics.inference import prediction
from syco.analytics.inference.design import MOST_CLASSES
from syco.analytics.inference.intervals import Jackknife, group_sums
from syco.analytics.inference.prediction import CV_INFLATION, Predictions
from syco.analytics.linalg.arrays import check_interrupt
from syco.analytics.probes.linear import Probe, count_outputs, holds_every_class
from syco.analytics.rows import Activations, Results, Rows

Predict = Callable[[NDArray, NDArray, NDArray], Predictions]
"""((fit, row) training masks, the rows to test, the fit that tests each) -> their predictions"""

_TEXT_C = 10.0
"""TF-IDF rows have length one, and need a weaker penalty than standardised features."""

_VOCABULARY = 2**14


def probe(source: Activations, rows: Rows, model: Probe, unseen: bool = False) -> Results:
    """Held-out scores with their intervals. With `unseen`, the wordings are held out too."""
    predict = _predictor(source, model, training=rows, testing=rows)
    return _cross_validate(predict, source.units, rows, unseen=unseen)


def folds_per_set(sets: int, folds: int) -> int:
    """The number of folds on which each held-out set of wordings is tested."""
    return folds if sets <= 10 else ceil(folds * 5 / sets)


def fit_direction(source: Activations, rows: Rows, model: Probe) -> Results:
    """The `direction` of a probe that is fitted to all rows, and the `c` that it chose."""
    if not rows.counts.all():
        return {"direction": np.array(np.nan), "c": np.array(np.nan)}
    fitted = model.fit(source, rows, train=np.ones((1, len(rows)), bool))
    directions = model.directions(source, rows, fitted.weights[:, 0])
    c = np.nan if fitted.c is None else fitted.c[:, 0]
    return {
        "direction": directions if directions.shape[1] > 1 else directions[:, 0],
        "c": np.where(np.isnan(directions[:, 0, 0]), np.nan, c),
    }


def predict_cells(source: Activations, rows: Rows, model: Probe) -> Results:
    """Each cell's held-out class number or value, in the shape of the cube."""
    predictions, tested = _predict_by_fold(source, model, training=rows, testing=rows)
    values = predictions.chosen
    if model.method == "ridge":
        values = np.where(np.isnan(values), np.nan, next(predictions.outputs()))
    cells = np.full((source.units, prod(rows.shape)), np.nan)
    cells[:, tested.columns["place"]] = values
    return {"prediction": cells.reshape(-1, *rows.shape)}


def probe_across_slices(source: Activations, rows: Rows, model: Probe, slices: int) -> Results:
    """(unit, train, test) scores of probes trained on one value of the column `slice`.

    Folds span the slices, so no probe is tested on a group that it has seen in any of them. `loss`
    is how far a score falls short of that of the tested slice's own probe.
    """
    part, lines = rows.columns["slice"], []
    for trained in range(slices):
        training = rows[part == trained]
        predictions, tested = _predict_by_fold(source, model, training, testing=rows)
        lines.append(_score(predictions, tested, part=tested.columns["slice"]))
    scores = {name: Jackknife.stack([line[name] for line in lines], axis=1) for name in lines[0]}
    main, diagonal = _main_score(scores), np.arange(part.max() + 1)
    loss = main[:, diagonal, diagonal][:, None] - main
    limit = np.inf if model.method == "ridge" else 1
    results = {
        **_with_intervals(scores, trials=len(rows)),
        **loss.named("loss", CV_INFLATION, least=-limit, most=limit),
        "n": np.broadcast_to(np.bincount(part).astype(float), loss.value.shape),
    }
    # The last slices may have turned out to hold no numbers.
    return {name: _pad_with_nan(values, slices) for name, values in results.items()}


# Controls.


def probe_shuffled(source: Activations, rows: Rows, model: Probe, seed: int) -> Results:
    """The same probe on labels that are dealt to other groups, and to other rows within them."""
    rng = np.random.default_rng(seed)

    def random_order() -> NDArray:
        """The rows, shuffled with each group's kept together."""
        within_group = rng.random(len(rows))
        return np.lexsort((within_group, rng.permutation(rows.group.max() + 1)[rows.group]))

    givers, takers = random_order(), random_order()
    dealt = rows[givers[np.argsort(takers)]]
    if model.method == "ridge":
        return probe(source, rows.assign(value=dealt.columns["value"]), model)
    return probe(source, replace(rows, label=dealt.label), model)


def text_probe(fields: Sequence[Sequence[str]], rows: Rows, unseen: bool) -> Results:
    """The scores of a probe that sees only words and word pairs, weighted by TF-IDF.

    Each field has a text for each row. Fields are normalised apart, so that a long prompt does not
    drown a short correction.
    """
    from sklearn.feature_extraction.text import CountVectorizer

    # Punctuation and single letters count as words: "?" and "(A)" can give a class away.
    counter = CountVectorizer(
        token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), max_features=_VOCABULARY
    )
    counts = [counter.fit_transform(texts) for texts in fields if any(map(str.strip, texts))]
    outputs = count_outputs(rows)

    def predict(train: NDArray, row: NDArray, fit: NDArray) -> Predictions:
        models = []
        if counts:
            for number, training in enumerate(train):
                check_interrupt()
                x, tested = _tf_idf(counts, training), fit == number
                weights, bias = _fit_text_model(x[training], rows[training])
                models.append((tested, x[row[tested]], weights, bias))

        def read(some: slice) -> NDArray:
            scores = np.full((some.stop - some.start, len(row)), np.nan)
            for tested, x, weights, bias in models:
                scores[:, tested] = (weights[some] @ x.T).toarray() + bias[some, None]
            return scores[None]

        return Predictions.of(read, outputs, len(row), softmax=outputs <= MOST_CLASSES)

    with np.errstate(divide="ignore", invalid="ignore"):
        return _cross_validate(predict, 1, rows, unseen=unseen)


def _tf_idf(counts: list[csr_matrix], training: NDArray) -> csr_matrix:
    """The features of all rows, with the vocabulary and the weights of the `training` rows."""
    from sklearn.feature_extraction.text import TfidfTransformer

    features = []
    for field in counts:
        seen = field[:, field[training].getnnz(axis=0) > 0]
        if seen.shape[1]:
            features.append(TfidfTransformer().fit(seen[training]).transform(seen))
    return hstack(features, format="csr") if features else csr_matrix((len(training), 1))


def _fit_text_model(x: csr_matrix, rows: Rows) -> tuple[csr_matrix, NDArray]:
    """The (output, feature) weights of a linear model, and its intercepts."""
    from sklearn.linear_model import LogisticRegression, Ridge

    if len(rows.classes) > MOST_CLASSES:
        # So many classes would need too many dense weights, so the nearest class mean decides.
        share = 1 / rows.counts[rows.label]
        means = csr_matrix((share, (rows.label, np.arange(len(rows))))) @ x
        return means, -np.ravel(means.multiply(means).sum(axis=1)) / 2
    if "value" in rows.columns:
        model = Ridge(alpha=1 / _TEXT_C).fit(x, rows.columns["value"])
    else:
        model = LogisticRegression(C=_TEXT_C, max_iter=1000).fit(x, rows.label)
    return csr_matrix(model.coef_), np.ravel(model.intercept_)


# Choosing the best heads, and scoring that choice on situations that had no part in it.


def probe_nested(source: Activations, rows: Rows, model: Probe, folds: int) -> Results:
    """The scores of nested cross-validation, beside those of `probe`.

    `merit` is (unit, folds + 1): a head's cross-validated score without each fold, and last with
    all of them. `outer` is (unit, fold), its score on each fold, and `spread` the variance of that.
    """
    fold = rows.columns["fold"]
    # There is a fit without each fold, and one without each pair of folds.
    left_out = [(f, f) for f in range(folds)] + list(combinations(range(folds), 2))
    train = np.array([~np.isin(fold, pair) for pair in left_out])
    fit_without = np.empty((folds, folds), int)
    for fit, (f, g) in enumerate(left_out):
        fit_without[f, g] = fit_without[g, f] = fit
    # Test f leaves fold f out altogether. The last test is plain cross-validation.
    inner = np.where(fold == np.arange(folds)[:, None], -1, fit_without[:, fold])
    predict = _predictor(source, model, training=rows, testing=rows)
    predictions, tested = _predict_held_out(
        predict, source.units, rows, train, rows, np.vstack([inner, fold])
    )

    test = tested.columns["test"]
    scores = _score(predictions, tested, part=test)
    outer = tested[test == folds]
    by_fold = _main_score(_score(predictions[test == folds], outer, part=outer.columns["fold"]))
    return {
        "merit": _main_score(scores).value + 1e-9 * _tie_breaker(predictions, tested),
        "outer": _pad_with_nan(by_fold.value, folds),
        "spread": _pad_with_nan(by_fold.variance, folds),
        **_with_intervals({name: each[:, -1] for name, each in scores.items()}, trials=len(rows)),
        **_count_scored(outer, source.units),
    }


def _tie_breaker(predictions: Predictions, tested: Rows) -> NDArray | float:
    """(unit, test): the correlation of scores and classes, to order heads that make no mistake."""
    classes, test = len(tested.classes), tested.columns["test"]
    if classes < 2:
        return 0.0

    def mean_by_test(x: NDArray) -> NDArray:
        sums, sizes = group_sums(x, test, weight=tested.columns["fit"] >= 0)
        return sums / sizes

    total: Any = 0.0
    for c, scores in predictions.by_class(classes):
        is_class = (tested.label == c).astype(float)[None]
        a = scores - mean_by_test(scores)[:, test]
        b = is_class - mean_by_test(is_class)[:, test]
        covariance, variances = mean_by_test(a * b), mean_by_test(a * a) * mean_by_test(b * b)
        total += np.nan_to_num(covariance / np.sqrt(variances))
    return total / classes


def rank_best_first(merit: NDArray) -> NDArray:
    """Ranks along the last axis, from 1 for the largest; NaN for NaN. Ties go to the earlier."""
    return np.where(np.isnan(merit), np.nan, np.argsort(_order_best_first(merit)) + 1)


def score_best_heads(
    merit: NDArray, outer: NDArray, spread: NDArray, groups: float, top: int
) -> tuple[Jackknife, NDArray]:
    """The held-out score of the heads that the folds put in each of the `top` places.

    The arrays are those of `probe_nested`, as (..., fold, head). Returns the (..., place) scores,
    and the share of the folds that put each head in one of those places.
    """
    chosen = _order_best_first(merit)[..., :top]
    merits, scores, variances = (np.take_along_axis(x, chosen, -1) for x in (merit, outer, spread))
    counted = ~np.isnan(merits) & ~np.isnan(scores)
    folds = np.where(counted.any(axis=-2), counted.sum(axis=-2), np.nan)
    value = np.sum(scores, axis=-2, where=counted) / folds
    error = np.sqrt(np.sum(variances, axis=-2, where=counted)) / folds
    # Only the total variance is known, so the groups share it evenly, half on each side.
    signs = np.repeat([1.0, -1.0], max(1, round(groups / 2)))
    influence = error[..., None] * signs / np.sqrt(len(signs))
    picked = (rank_best_first(merit) <= top).mean(axis=-2)
    return (
        Jackknife(value, influence, np.full(value.shape, groups)),
        np.where(np.isnan(merit).all(axis=-2), np.nan, picked),
    )


def _order_best_first(merit: NDArray) -> NDArray:
    return np.argsort(-merit, kind="stable")


# Cross-validation.


def _cross_validate(predict: Predict, units: int, rows: Rows, *, unseen: bool) -> Results:
    """Held-out scores with their intervals, and the numbers of rows and groups behind them."""
    fold = rows.columns["fold"]
    folds = fold.max() + 1
    train, fit, trials = fold != np.arange(folds)[:, None], fold[None], float(len(rows))
    if unseen:
        # There is a fit for each fold and set of wordings, which is trained on neither.
        held_out = rows.columns["held_out"].T
        sets, number = len(held_out), np.arange(len(held_out))[:, None]
        train = (train[:, None] & ~held_out).reshape(-1, len(rows))
        # Many sets take turns at the folds, in a Latin square.
        has_turn = (fold - number - number // folds) % folds < folds_per_set(sets, folds)
        fit = np.where(held_out & has_turn, fold * sets + number, -1)
        # At worst each wording is read all right or all wrong.
        trials = len(np.unique(rows.columns["wording"])) / CV_INFLATION
    predictions, tested = _predict_held_out(predict, units, rows, train, rows, fit)
    return _with_intervals(_score(predictions, tested), trials) | _count_scored(tested, units)


def _predictor(source: Activations, model: Probe, training: Rows, testing: Rows) -> Predict:
    def predict(train: NDArray, row: NDArray, fit: NDArray) -> Predictions:
        return model.fit(source, training, train).predict(source, testing, row, fit)

    return predict


def _predict_by_fold(
    source: Activations, model: Probe, training: Rows, testing: Rows
) -> tuple[Predictions, Rows]:
    """`_predict_held_out` of each row of `testing`, by a model of the other folds of `training`."""
    fold = testing.columns["fold"]
    train = training.columns["fold"] != np.arange(fold.max() + 1)[:, None]
    predict = _predictor(source, model, training, testing)
    return _predict_held_out(predict, source.units, training, train, testing, fold[None])


def _predict_held_out(
    predict: Predict, units: int, training: Rows, train: NDArray, testing: Rows, fit: NDArray
) -> tuple[Predictions, Rows]:
    """The predictions for the rows of `testing`, by models of the (fit, row) masks `train`.

    `fit` is (test, row). It says which model scores a row in each test, or is -1 for none. Returns
    the predictions with their rows, which repeat for each test and gain the columns `test` and
    `fit`. Where a training set lacks a class, that `fit` is -1 and the scores mean nothing.
    """
    test, row = np.nonzero(fit >= 0)
    usable = np.array([holds_every_class(training, mask) for mask in train])
    usable &= np.isin(np.arange(len(train)), fit)
    renumbered = np.where(usable, np.cumsum(usable) - 1, -1)
    fit = renumbered[fit[test, row]]
    tested = testing[row].assign(test=test, fit=fit)
    if not usable.any():
        nothing = np.full((units, len(row)), np.nan)
        return Predictions(nothing, lambda: iter([nothing])), tested
    predictions = predict(train[usable], row, fit.clip(min=0))
    return replace(predictions, chosen=np.where(fit < 0, np.nan, predictions.chosen)), tested


def _score(
    predictions: Predictions, tested: Rows, part: NDArray | None = None
) -> dict[str, Jackknife]:
    """`r2` for a value, or `accuracy` and `auroc` for classes."""
    fit, group = tested.columns["fit"], tested.group
    if "value" in tested.columns:
        predicted, value = next(predictions.outputs()), tested.columns["value"]
        return {"r2": prediction.r_squared(predicted, value, fit >= 0, group, part)}
    accuracy, auroc = prediction.classification(
        predictions, tested.label, len(tested.classes), fit, group, part
    )
    return {"accuracy": accuracy, "auroc": auroc}


def _main_score(scores: dict[str, Jackknife]) -> Jackknife:
    return scores["r2" if "r2" in scores else "auroc"]


def _with_intervals(scores: dict[str, Jackknife], trials: float) -> Results:
    results: Results = {}
    for name, score in scores.items():
        if name == "r2":
            results |= score.named(name, CV_INFLATION, most=1)
        else:
            results |= score.named_rate(name, trials, CV_INFLATION)
    return results


def _count_scored(tested: Rows, units: int) -> Results:
    """`n` and `n_groups`: the numbers of distinct cells and groups that some model scored."""
    scored = tested.columns["fit"] >= 0
    return {
        "n": np.full(units, len(np.unique(tested.columns["place"][scored]))),
        "n_groups": np.full(units, len(np.unique(tested.group[scored]))),
    }


def _pad_with_nan(values: NDArray, length: int) -> NDArray:
    """`values`, with the last axis filled up to `length`."""
    widths = [(0, 0)] * (values.ndim - 1) + [(0, length - values.shape[-1])]
    return np.pad(values, widths, constant_values=np.nan)
