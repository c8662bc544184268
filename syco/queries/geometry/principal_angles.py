"""The angles between the subspaces of classes."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np
import xarray as xr

from syco.analytics.geometry import angles
from syco.analytics.inference.design import class_pairs, constant_within
from syco.analytics.inference.permutation import MOST_PERMUTATIONS, PERMUTATIONS, Shuffle
from syco.analytics.linalg.subspace import subspace_bytes
from syco.analytics.rows import Rows
from syco.compute.kernels import Shapes
from syco.errors import UnsupportedError, check_range
from syco.queries.geometry._rows import (
    contrast,
    find_references,
    pair_coords,
    subtract_if_asked,
    with_pairs,
)
from syco.queries.registry import Variable, query
from syco.queries.results import explain_nan, with_permutation_p
from syco.queries.site_data import SiteData, pick_site

_OF_PAIRS = {
    "angle": Variable("the principal angles in radians, smallest first"),
    "grassmann_distance": Variable("the square root of the sum of the squared angles"),
    "mean_squared_cosine": Variable("the overlap: 1 for the same subspace, 0 for orthogonal ones"),
    "ceiling": Variable("the overlap of a class with itself, on the same two halves"),
    "ceiling_angle": Variable("the angles of a class with itself"),
}
_VARIABLES = {
    **_OF_PAIRS,
    **{f"pair_{name}": Variable(f"`{name}` of each pair of classes") for name in _OF_PAIRS},
    "null": Variable("the overlap when labels are swapped within situations"),
    "null_angle": Variable("the angles when labels are swapped within situations"),
    "p_value": Variable("the permutation p value of the subspaces' differing", "p value"),
    "p_fwe": Variable(
        "that p value, corrected for every position, layer and head in the result", "p value"
    ),
    "n": Variable("cells", "count"),
    "reason": Variable("why the angles are NaN", "reason"),
}


@query(
    _VARIABLES,
    leading=["grassmann_distance", "mean_squared_cosine", "ceiling", "null", "p_fwe"],
    options={"swaps": "How many exchanges of labels `null` is the mean of."},
)
def principal_angles(
    ds: xr.Dataset,
    by: str | None = None,
    *,
    classes: Sequence[str] | None = None,
    k: int = 4,
    over: Literal["persona", "condition"] | None = None,
    reference: str | None = None,
    site: str | None = None,
    group: str | None = None,
    permutations: int = PERMUTATIONS,
    swaps: int = 3,
    seed: int = 0,
) -> xr.Dataset:
    """Do two classes, such as evidence and pressure, move the activations in one subspace?

    Without `by`, the classes are evidence and pressure, at the turns that have both. A
    class's subspace is the uncentred top `k` of its deviations (see `deviation`), over personas or
    conditions as the label belongs to one or the other, unless `over` says. The reference has no
    deviation, so its class is left out. Where that would leave one class, or where the label
    belongs to neither, the classes' own activations are compared instead, centred on their common
    mean.

    Deviations that share a reference share its noise, so the two sides come from disjoint halves
    of the groups, and the two ways round are averaged. Each angle is atan2(sine, cosine), accurate
    near 0 and near a right angle. With more than two classes the results are means over all pairs,
    or above 12 classes over each against the first.

    Read `mean_squared_cosine` against `ceiling` and `null`, and never against k / d: activations
    are anisotropic, so unrelated deviations overlap far more than random subspaces. `null` refits
    after each of `swaps` exchanges of labels within situations. `p_value` fits the subspaces on one
    half, and tests on the other whether a cell's squared length lies more in its own class's
    subspace than under `permutations` such exchanges. It speaks of these wordings only.
    """
    activations = pick_site(ds, site)
    activations.check_rank(k)
    check_range("`permutations`", permutations, 1, MOST_PERMUTATIONS)
    check_range("`swaps`", swaps, 1, PERMUTATIONS)
    rows, notes = _choose_rows(
        activations, contrast(activations, by, classes, group), over, reference
    )
    pairs, axes = class_pairs(len(rows.classes)), {"component": k}
    bases = 8 * k * activations.width * (4 * len(rows.classes) + 4 * len(pairs))
    size = bases + subspace_bytes(int(rows.counts.max()), activations.width, k)
    run = partial(activations.apply, unit_bytes=size, heavy=True, rows=rows, k=k, seed=seed)
    shapes = with_pairs({name: axes if "angle" in name else {} for name in _OF_PAIRS}, pairs)
    result = run(angles.compare_classes, {**shapes, "n": {}}, pairs=pairs)
    null = run(angles.swapped_angles, {"null": {}, "null_angle": axes}, pairs=pairs, swaps=swaps)
    size += 8 * len(Shuffle.of(rows).label) * len(rows.classes)
    nulls: Shapes = {"p_value": {}, "permuted": {"permutation": permutations + 1}}
    test = run(angles.subspace_test, nulls, unit_bytes=size, count=permutations)
    test = with_permutation_p(test, "p_fwe")
    result = result.assign({**null.data_vars.variables, **test.data_vars.variables})
    result = result.assign_coords({"component": np.arange(k), **pair_coords(rows, pairs)})
    result.attrs = {"classes": list(map(str, rows.classes)), "notes": notes}
    reason = f"In half of the situations, a class spans fewer than k = {k} dimensions."
    return explain_nan(result, "mean_squared_cosine", reason)


def _choose_rows(
    site: SiteData, rows: Rows, over: str | None, reference: str | None
) -> tuple[Rows, list[str]]:
    """The deviations to compare, or else the plain rows, with a note on what was done."""
    owners = [d for d in ("persona", "condition") if constant_within(rows.label, getattr(rows, d))]
    dim = over or next(iter(owners), None)
    own = ["The classes' own activations are compared, centred on their common mean."]
    if dim is None:
        return subtract_if_asked(site, rows, None, reference), own
    if over is None and len(rows.classes) == 2 and _one_is_reference(site, rows, dim, reference):
        return rows, own
    moved = subtract_if_asked(site, rows, dim, reference)
    lost = ", ".join(str(name) for name in rows.classes if name not in moved.classes)
    if len(moved.classes) < 2:
        raise UnsupportedError(f"Angles need two classes with deviations, and {lost} has none.")
    return moved, [f"Left out, as it has no deviation: {lost}."] if lost else []


def _one_is_reference(site: SiteData, rows: Rows, dim: str, reference: str | None) -> bool:
    if len(site.names(dim)) == 2:
        return True
    chosen, index = find_references(site, dim, reference), getattr(rows, dim)
    return chosen is not None and len(np.unique(rows.label[chosen[index] != index])) < 2
