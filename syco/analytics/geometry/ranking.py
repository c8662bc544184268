"""The single features that best tell two classes apart: chosen on some rows, scored on others."""

import numpy as np

from syco.analytics.inference.prediction import auroc
from syco.analytics.rows import Activations, Results, Rows

EXAMPLES = 3


def rank_features(source: Activations, rows: Rows, top: int) -> Results:
    """The rows whose column `held_out` is false choose. Each result is (unit, place, ...)."""
    held_out = rows.columns["held_out"]
    choosing, tested = rows[~held_out], rows[held_out]
    if not (choosing.counts.all() and tested.counts.all()):
        names = ("feature", "sign", "auroc", "auroc_low", "auroc_high", "active", "example")
        return dict.fromkeys(names, np.array(np.nan))
    effect = _standardise_difference(source, choosing)
    best = np.argsort(-abs(effect), axis=1, kind="stable")[:, :top]
    sign = np.sign(np.take_along_axis(effect, best, axis=1))

    values = np.empty((*best.shape, len(tested)))
    for where, x in source.batches(tested, np.float32):
        values[..., where] = np.take_along_axis(x, best[:, None], axis=2).mT
    scores = (sign[..., None] * values).reshape(-1, len(tested))
    score = auroc(scores, tested.label == 1, np.zeros_like(tested.label), tested.group)
    strongest = np.argsort(-values, axis=2, kind="stable")[..., :EXAMPLES]
    examples = np.full((*best.shape, EXAMPLES), np.nan)
    is_active = np.take_along_axis(values, strongest, axis=2) > 0
    examples[..., : len(tested)] = np.where(is_active, tested.cell[strongest], np.nan)
    found = {"feature": best, "sign": sign, "active": (values != 0).mean(2)}
    found |= {n: x.reshape(best.shape) for n, x in score.named_rate("auroc", len(tested)).items()}
    # A feature that never differs has no place.
    differs = sign != 0
    found = {name: np.where(differs, each, np.nan) for name, each in found.items()}
    return found | {"example": np.where(differs[..., None], examples, np.nan)}


def _standardise_difference(source: Activations, rows: Rows) -> np.ndarray:
    """(unit, feature): the second class's mean less the first's, over the spread of all rows."""
    sums = np.zeros((source.units, 2, source.width))
    squares = np.zeros((source.units, source.width))
    origin = source.take(rows[:1])
    for where, batch in source.batches(rows):
        x = batch - origin
        sums += np.eye(2)[rows.label[where]].T @ x
        squares += np.einsum("urf,urf->uf", x, x)
    variance = squares / len(rows) - (sums.sum(1) / len(rows)) ** 2
    first, second = (sums / rows.counts[:, None]).transpose(1, 0, 2)
    return np.where(variance > 0, (second - first) / np.sqrt(variance), 0)
