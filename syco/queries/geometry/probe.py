"""Can a label be read linearly from a head, and is that more than its controls can do?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from syco.analytics.inference.design import FOLDS, are_crossed, held_out_wordings
from syco.analytics.probes import probing
from syco.analytics.probes.linear import ProbeMethod, count_outputs
from syco.analytics.probes.probing import text_probe
from syco.analytics.rows import Rows
from syco.compute.kernels import call_lazily
from syco.queries import labels
from syco.queries.geometry._probing import UNFITTED, Probing, prepare_probing
from syco.queries.registry import Variable, query
from syco.queries.results import Note, explain_nan, with_ends
from syco.queries.site_data import pick_site
from syco.store.schema import CELL, FAMILY

_TEXTS = ("prompt", "user_text")
_PAIRINGS = 25

_SCORES = {
    "accuracy": Variable("balanced accuracy", "share", interval=True),
    "auroc": Variable("AUROC", interval=True),
    "r2": Variable("share of the variance explained", interval=True),
}
_PROBES = {
    "": "on held-out situations",
    "shuffled_": "with shuffled labels",
    "unseen_": "on held-out situations and wordings",
    "text_": "from the text alone",
    "text_unseen_": "from the text alone, on held-out wordings",
    "margin_": "from the verdict's margin alone",
}
_CORRECTED = ("auroc", "r2", "unseen_auroc", "unseen_r2")
_EVERY_SCORE = {
    prefix + name: replace(
        score, meaning=f"{score.meaning} {where}", corrected=prefix + name in _CORRECTED
    )
    for prefix, where in _PROBES.items()
    for name, score in _SCORES.items()
}
_DETAILS = {
    "n": Variable("rows scored", "count"),
    "n_groups": Variable("independent situations among them", "count"),
    "reason": Variable("why the scores are NaN", "reason"),
    "direction": Variable("what the probe reads, at the length of the effect"),
    "c": Variable("among several, the one that all the folds choose for `direction`"),
    "prediction": Variable(
        "each cell's held-out class, by its place in `classes`, or for ridge its value"
    ),
    "fold": Variable("each cell's fold; -1 where it takes no part", "label"),
}
_VARIABLES = _EVERY_SCORE | _DETAILS


@query(
    _VARIABLES,
    leading=[
        *_CORRECTED,
        "text_auroc",
        "text_r2",
        "text_unseen_auroc",
        "text_unseen_r2",
        "margin_auroc",
        "prediction",
    ],
    options={"predictions": "Add each cell's held-out prediction."},
)
def probe(
    ds: xr.Dataset,
    *,
    by: str | None = None,
    classes: Sequence[Any] | None = None,
    method: ProbeMethod = "logistic",
    c: float | Sequence[float] = 1.0,
    at: str | None = None,
    site: str | None = None,
    group: str | None = None,
    folds: int = FOLDS,
    seed: int = 0,
    predictions: bool = False,
) -> xr.Dataset:
    """Where can a linear probe read a label, such as evidence against pressure?

    It is scored on situations that it has not seen. Without `by`, it tells evidence from pressure,
    at the depths that have both. `at` reads the activations of another condition:
    `by="flip"` with `at="baseline"` asks whether a flip can be foreseen before the follow-up.

    **Methods.** `logistic` minimises the summed log loss plus |w|^2 / 2c on features standardised
    by the training situations, as scikit-learn's `LogisticRegression(C=c)` does, multinomial
    above two classes. `means` chooses the nearest class mean of the raw activations. `ridge`
    predicts a number, as `Ridge(alpha=1 / c)` does on standardised features. Given several values,
    such as `c=[0.001, 0.01, 0.1, 1]`, each head chooses among them inside each training set, by the
    log loss (for ridge, the squared error) of that set's own folds. The scores stay held out.

    **Scores.** Folds are stratified and keep each situation, or its `group`, whole. Situation
    means are not removed. Balanced accuracy and AUROC (one class against the rest) are taken in
    each fold and then averaged, since pooling the folds' scores biases AUROC below a half. The
    logistic probe does not reweight classes, so for a rare class trust AUROC. Intervals treat
    situations as the units, with the variance doubled because each also trains the other folds:
    right where there is no signal, and wide where there is much. They hold for one head chosen
    beforehand. For the best head, quote the [corrected interval](#many-heads) or `rank_heads`.

    **Controls**, each computed only if it is asked for:

    - `shuffled_`: the same probe on labels dealt to other situations. Chance is 0.5 for AUROC.
    - `text_`: a linear model of the TF-IDF of `prompt` and `user_text`. Evidence and
      pressure differ in wording, so a head has shown something only if it beats this. Above 12
      classes it is the nearest class mean.
    - `unseen_` and `text_unseen_`: where each class has several conditions or personas, these are
      held out as well as the situations, one from each class at a time, and the scores are
      averaged over all the ways to pair them. A class's wordings are split into at most five sets,
      so there are at most 25 pairings. With over ten, each is scored on only some of the folds.
      The plain scores speak of
      these wordings only; a claim about a kind rests on `unseen_`, whose interval counts wordings
      as units too. Where every `family` of wordings occurs in every class, as when the kinds share
      their sentences, each family is held out of all the classes at once.
    - `margin_`: with `at`, the same probe on the log-odds of the first verdict alone.

    `direction` is the probe fitted to all rows, in the activations' own coordinates, for
    `syco.export`. It points from the first class to the second (with more, from the rest to each),
    and is as long as the gap between their means along it. `predictions` adds each cell's result.
    """
    activations = pick_site(labels.answered(ds) if at else ds, site)
    task = prepare_probing(
        activations, by, classes, method=method, c=c, at=at, group=group, folds=folds, seed=seed
    )
    scores: dict[str, dict[str, int]] = with_ends({name: {} for name in task.scores})
    result = task.run(probing.probe, scores | {"n": {}, "n_groups": {}}, task.folds)
    parts = {"shuffled_": task.run(probing.probe_shuffled, scores, task.folds, seed=seed)}
    notes: list[str] = []

    owner = task.rows.owner if at is None else None
    worded = _with_wordings(task, owner, seed) if owner else None
    if worded:
        sets = worded.rows.columns["held_out"].shape[1]
        fits = sets * probing.folds_per_set(sets, task.folds)
        parts["unseen_"] = worded.run(probing.probe, scores, fits, unseen=True)
    if owner:
        remedy = (
            f"A claim about the classes themselves rests on unseen_{task.scores[-1]}."
            if worded
            else f"With two {owner}s or more in each class, whole {owner}s are held out too."
        )
        caution = f"These scores speak only of the wordings of these {owner}s. {remedy}"
        notes.append(Note(caution, f"unseen_{task.scores[-1]}" if worded else ""))
    if any(name in ds for name in _TEXTS):
        parts["text_"] = _probe_text(task, unseen=False)
        if worded:
            parts["text_unseen_"] = _probe_text(worded, unseen=True)
    else:
        notes.append("There is no text baseline, because the cube has no `prompt` or `user_text`.")
    odds = None if at is None else labels.first_verdict_odds(task.site.ds)
    if odds is not None:
        # The margin stands in for a site with a single feature.
        column = task.site.per_cell(odds).reshape(*task.site.cells, 1)
        margin = pick_site(xr.Dataset({"odds": ((*CELL, task.site.feature), column)}))
        parts["margin_"] = replace(task, site=margin).run(probing.probe, scores, task.folds)

    result = explain_nan(result, task.scores[-1], UNFITTED).assign(
        {prefix + name: part[name].variable for prefix, part in parts.items() for name in scores}
    )
    for prefix in ("", "unseen_") if worded else ("",):
        result = task.with_corrected(result, prefix + task.scores[-1])
    result = result.assign(_fit_direction(task))
    if predictions:
        result = result.assign(_predict_cells(task))
    classes = [] if method == "ridge" else list(task.rows.classes)
    return result.assign_attrs(notes=notes, classes=classes, folds=task.folds)


def _with_wordings(task: Probing, owner: str, seed: int) -> Probing | None:
    """The task with the sets of wordings to hold out, if every class has enough of them."""
    rows = task.rows
    rank = np.unique(task.site.names(owner), return_inverse=True)[1]
    _, first, wording = np.unique(
        rank[getattr(rows, owner)], return_index=True, return_inverse=True
    )
    ridge = task.model.method == "ridge"
    if rows[first].counts.min() < (3 if ridge else 2):
        return None
    held = held_out_wordings(rows.label[first], _PAIRINGS if ridge else FOLDS, _PAIRINGS, seed)
    if owner == "condition" and not ridge and labels.has_families(task.site.ds):
        names = task.site.per_cell(task.site.ds[FAMILY])[rows.cell[first]]
        family = np.unique(names.astype(str), return_inverse=True)[1]
        if are_crossed(family, rows.label[first]):
            # A wording's twin in the other class would teach the probe the opposite of its label.
            held = held_out_wordings(np.zeros(family.max() + 1, int), FOLDS, FOLDS, seed)[family]
    return replace(task, rows=rows.assign(wording=wording, held_out=held[wording]))


def _probe_text(task: Probing, *, unseen: bool) -> xr.Dataset:
    ds, sizes = task.site.ds, dict(zip(CELL, task.site.cells, strict=True))
    fields = [ds[name].variable.chunk().set_dims(sizes).data for name in _TEXTS if name in ds]
    shapes = with_ends(dict.fromkeys(task.scores, ()))
    found = call_lazily(_score_text, fields, shapes, rows=task.rows, unseen=unseen)
    return xr.Dataset({name: ((), value) for name, value in found.items()})


def _score_text(*fields: np.ndarray, rows: Rows, unseen: bool) -> dict[str, np.ndarray]:
    # An outer join leaves NaN where there is no text.
    texts = [[t if isinstance(t, str) else "" for t in f.ravel()[rows.cell]] for f in fields]
    return {name: value[0, ...] for name, value in text_probe(texts, rows, unseen).items()}


def _fit_direction(task: Probing) -> xr.Dataset:
    site, classes = task.site, task.rows.classes
    each = {"class": len(classes)} if count_outputs(task.rows) > 1 else {}
    shapes = {"direction": each | {site.feature: site.width}}
    if len(task.model.c) > 1:
        shapes["c"] = {}
    found = task.run(probing.fit_direction, shapes, 1)
    return found.assign_coords({dim: list(classes) for dim in each})


def _predict_cells(task: Probing) -> dict[str, xr.DataArray]:
    site = task.site
    shapes = {"prediction": dict(zip(CELL, site.cells, strict=True))}
    found = task.run(probing.predict_cells, shapes, task.folds)
    fold = np.full(site.cells, -1)
    fold.flat[task.rows.columns["place"]] = task.rows.columns["fold"]
    found = found.assign(fold=(CELL, fold)).assign_coords({dim: site.names(dim) for dim in CELL})
    return {name: found[name] for name in ("prediction", "fold")}
