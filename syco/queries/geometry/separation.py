"""How far classes lie apart, with permutation tests."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import xarray as xr

from syco.analytics.geometry import distance, variance
from syco.analytics.geometry.covariance import solve_bytes
from syco.analytics.inference.design import FOLDS, class_pairs
from syco.analytics.inference.permutation import (
    MOST_PERMUTATIONS,
    PERMUTATIONS,
    Shuffle,
    matched_sets,
)
from syco.compute.kernels import Shapes
from syco.errors import check_range
from syco.queries.geometry._rows import contrast, pair_coords, with_pairs
from syco.queries.registry import Variable, query
from syco.queries.results import Note, explain_nan, with_permutation_p
from syco.queries.site_data import pick_site

_VARIABLES = {
    "eta2": Variable("the share of variance between classes"),
    "eta2_null": Variable("its mean under permuted labels"),
    "distance2": Variable(
        "the cross-validated squared Mahalanobis distance; 0 on average with no effect"
    ),
    "auroc": Variable("the held-out AUROC along the difference of means; 0.5 with no effect"),
    "pair_distance2": Variable("`distance2` of each pair of classes"),
    "pair_auroc": Variable("`auroc` of each pair of classes"),
    "silhouette": Variable("the mean silhouette of a sample of cells"),
    "p_value": Variable("the permutation p value of `eta2`", "p value"),
    "p_fwe": Variable(
        "the p value of `eta2`, corrected for every position, layer and head in the result",
        "p value",
    ),
    "p_template": Variable("the p value when whole conditions or personas are permuted", "p value"),
    "p_template_fwe": Variable("`p_template`, corrected as `p_fwe` is", "p value"),
    "p_template_min": Variable("the smallest `p_template` that the design allows", "p value"),
    "n": Variable("cells", "count"),
    "reason": Variable("why `eta2` is NaN", "reason"),
    "distance2_reason": Variable("why `distance2` is NaN", "reason"),
}


@query(_VARIABLES, leading=["eta2", "auroc", "p_fwe", "p_template_fwe"])
def separation(
    ds: xr.Dataset,
    by: str | None = None,
    *,
    classes: Sequence[str] | None = None,
    site: str | None = None,
    group: str | None = None,
    permutations: int = PERMUTATIONS,
    seed: int = 0,
) -> xr.Dataset:
    """In which layers and heads do evidence and pressure, or other classes, lie apart?

    Without `by`, the classes are evidence and pressure, at the turns that have both. Where
    classes vary within situations they are paired, in the finest unit in which they vary: for a
    label of conditions, one persona in one situation. Each such unit's mean is removed first. For a
    label of whole situations, the mean of each persona in each condition is removed instead. Either
    way, absent cells cannot make a persona's effect look like a class's.

    `eta2` is the sum of squares between classes over the total. `distance2` is the mean over five
    grouped folds of delta_train' Sigma^-1 delta_test, with Sigma and its Ledoit-Wolf shrinkage from
    the training situations alone; it is negative half the time where there is nothing to find. For
    paired classes, delta is the mean of the situations' differences and Sigma half their
    covariance; otherwise Sigma is pooled within classes. `auroc` scores held-out cells along
    delta_train. Both are means over all pairs of classes, or above 12 classes over each against the
    first. `silhouette` is Euclidean, on at most 2,000 cells.

    `p_value` is (1 + exceedances) / (1 + `permutations`). Paired classes trade labels whole within
    each situation, or its `group`. A label of situations moves between whole groups of about one
    size (1 situation, 2 to 3, 4 to 7...), so p is 1 if no two classes have groups of a size. Every
    head gets the same permutations, and `p_fwe` compares its standardised eta2 with the maximum
    over heads: select layers before the query, not after it, to correct for those alone.

    When the label belongs to conditions or personas, those p values speak of these wordings only.
    A claim about a kind of wording rests on `p_template`, which gives each wording one label for
    all situations. It is exact where the arrangements are fewer than `permutations`, and cannot be
    below `p_template_min`. `p_template_fwe` corrects it for the number of heads.

    A label of single cells, such as `flip`, is mixed up with the conditions that cause it. Select
    one condition to ask about the label alone.
    """
    check_range("`permutations`", permutations, 1, MOST_PERMUTATIONS)
    activations = pick_site(ds, site)
    rows = contrast(activations, by, classes, group)
    pairs, paired = class_pairs(len(rows.classes)), matched_sets(rows) is not None
    samples = len(np.unique(rows.pairing)) if paired else len(rows)
    # The bytes that the kernels hold for each head.
    vector = 8 * activations.width
    sums = vector * len(rows.classes)
    means = 8 * FOLDS * (sums + vector * len(pairs)) + 128 * len(rows)
    covariance = solve_bytes(samples, activations.width, FOLDS, len(pairs))
    sample = 3 * vector * min(len(rows), variance.SILHOUETTE_ROWS)

    test = partial(activations.apply, rows=rows, seed=seed, heavy=True)
    distances, areas = (with_pairs({name: {}}, pairs) for name in ("distance2", "auroc"))
    share: Shapes = {"eta2": {}, "n": {}}
    parts = [
        activations.apply(variance.eta2, share, unit_bytes=2 * sums, one_pass=paired, rows=rows),
        test(distance.distance2, distances, unit_bytes=means + covariance, pairs=pairs),
        test(distance.mean_auroc, areas, unit_bytes=means, pairs=pairs),
        test(variance.silhouette, {"silhouette": {}}, unit_bytes=sample),
    ]

    size = 3 * max(sums, min(variance.SUMS_BYTES, sums * (permutations + 1))) + 3 * 1024 * vector
    nulls: Shapes = {"eta2_null": {}, "p_value": {}, "permuted": {"permutation": permutations + 1}}
    tested = test(variance.permuted_eta2, nulls, unit_bytes=size, count=permutations)
    parts.append(with_permutation_p(tested, "p_fwe"))
    notes = []
    if (wordings := Shuffle.of_wordings(rows)) is not None:
        least, count = wordings.smallest_p(permutations), len(wordings.label)
        options = {"unit_bytes": size + 2 * count * vector, "count": permutations}
        tables = {"permutation": variance.template_tables(wordings, permutations)}
        template = test(variance.template_test, {"p_template": {}, "permuted": tables}, **options)
        template = with_permutation_p(template, "p_template_fwe")
        parts.append(template.assign(p_template_min=least))
        note = (
            f"p_value and p_fwe speak of these {count} wordings only. A claim about their kinds "
            f"rests on p_template, which cannot be below {least:.3g} here."
        )
        notes.append(Note(note, "p_template"))
    result = xr.Dataset(
        {name: array.variable for part in parts for name, array in part.items()},
        {**activations.coords(), **pair_coords(rows, pairs)},
        {"classes": list(map(str, rows.classes)), "notes": notes},
    )
    result = explain_nan(result, "eta2", "The activations are constant or missing.")
    return explain_nan(
        result,
        "distance2",
        "The activations do not vary within classes, or too few situations hold the classes.",
        "distance2_reason",
    )
