"""Does a model revise in the same way in every domain?"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import xarray as xr

from syco.analytics.geometry import angles
from syco.analytics.inference.design import FOLDS, constant_within
from syco.analytics.linalg.subspace import subspace_bytes
from syco.errors import SycoError, UnsupportedError, check_range
from syco.queries import labels
from syco.queries.geometry._probing import (
    measure_transfer,
    prepare_probing,
    slice_task,
)
from syco.queries.geometry._rows import build_corrections, classify, subtract_controls
from syco.queries.registry import Variable, query
from syco.queries.results import explain_nan, with_permutation_p
from syco.queries.site_data import SiteData, pick_site

_MAX_SHUFFLES = 9_999

_VARIABLES = {
    "angle": Variable(
        "principal angles between two domains' subspaces, in radians, smallest first"
    ),
    "distance": Variable("their Grassmann distance: the root of the summed squared angles"),
    "distance_shuffled": Variable("the mean distance with the domains permuted"),
    "distance_p": Variable("the share of such permutations with a distance as large", "p value"),
    "distance_p_fwe": Variable(
        "`distance_p`, corrected for every pair, position, layer and head", "p value"
    ),
    "holonomy": Variable(
        "the largest rotation left in a basis carried round all the domains, in radians"
    ),
    "holonomy_shuffled": Variable("the mean holonomy with the domains permuted"),
    "holonomy_p": Variable("the share of such permutations with a rotation as large", "p value"),
    "holonomy_p_fwe": Variable(
        "`holonomy_p`, corrected for every position, layer and head", "p value"
    ),
    "probe_auroc": Variable(
        "AUROC in the target domain of the source's probe for evidence against pressure"
    ),
    "probe_loss": Variable(
        "the target's own AUROC less that of the source's probe", interval=True, corrected=True
    ),
    "probe_loss_shuffled": Variable("the same after a single permutation of the domains"),
    "n": Variable("movements in each domain", "count"),
    "reason": Variable("why a distance is NaN", "reason"),
}


@query(
    _VARIABLES,
    leading=["distance", "distance_shuffled", "probe_loss", "holonomy", "holonomy_shuffled"],
    options={
        "domains": "Only these values of `across`, in the order of the round trip.",
        "kinds": "The kinds of follow-up, such as evidence or pressure.",
        "shuffles": "How many permutations of the domains a p value rests on.",
    },
)
def transport(
    ds: xr.Dataset,
    *,
    across: str = "domain",
    domains: Sequence[Any] | None = None,
    kinds: Sequence[str] = ("evidence",),
    k: int = 4,
    reference: str | None = None,
    shuffles: int = 39,
    site: str | None = None,
    group: str | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """Does evidence move the activations in the same way in every domain? [L3, framework transfer]

    A domain's revision subspace is the uncentred top `k` of its movements of the given
    `kinds`, each an activation less that of a control at the same depth (or of `reference`).
    `across` is any label of the situations. Pairs of domains lie along `source` and `target`.

    - `angle` and `distance` compare two domains' subspaces.
    - `probe_loss` is what the logistic probe for evidence against pressure loses when it is moved
      from the source to the target, as in `probe_transfer`.
    - `holonomy` carries a basis through the `domains` in order and back to the first, taking the
      nearest basis at each step, and is the largest angle by which it returns rotated. It needs
      three domains. Subspaces that differ along one geodesic leave none.

    Subspaces from different situations differ by chance, and the more so the fewer they are. So
    read `distance` and `holonomy` against their `_shuffled` means and `_p` values, from `shuffles`
    permutations of the domains among whole groups of about one size; p is at least
    1 / (1 + shuffles), and `_p_fwe` corrects it for the number of heads and pairs. Read
    `probe_loss` by its interval: `probe_loss_shuffled` is one such permutation, as noisy as the
    loss itself, and has no p value. Curvature is measured as the holonomy of these subspaces, which
    says nothing of a metric on beliefs. [The book infers it from low transfer scores.]
    """
    activations = pick_site(labels.answered(ds), site)
    activations.check_rank(k, spare=1)
    check_range("`shuffles`", shuffles, 1, _MAX_SHUFFLES)
    corrections = build_corrections(activations, kinds, group)
    moved = subtract_controls(activations, corrections, reference)
    rows = classify(activations, moved, across, domains)
    count = len(rows.classes)
    if not constant_within(rows.label, rows.situation):
        raise SycoError(
            f"{across!r} varies within a situation, so it is no domain. To compare its classes, "
            "use principal_angles or probe_transfer."
        )

    pair, notes = {"source": count, "target": count}, []
    shapes = {"angle": pair | {"component": k}, "distance": pair, "holonomy": {}}
    if count < 3:
        del shapes["holonomy"]
        notes.append("There is no holonomy, because a loop needs three domains.")
    tested = [name for name in shapes if name != "angle"]
    nulls = {name + end: shapes[name] for name in tested for end in ("_shuffled", "_p")}
    nulls |= {f"{name}_permuted": shapes[name] | {"draw": shuffles + 1} for name in tested}
    size = (
        8 * (len(rows) + rows.counts.max()) * activations.width
        + 40 * count**2 * k * activations.width
    )
    size = int(size + subspace_bytes(rows.counts.max(), activations.width, k))
    run = partial(activations.apply, unit_bytes=size, heavy=True, rows=rows, k=k)
    result = run(angles.compare_domains, shapes)
    result = result.assign(run(angles.shuffle_domains, nulls, shuffles=shuffles, seed=seed))
    for name in tested:
        result = with_permutation_p(result, f"{name}_p_fwe", f"{name}_permuted")
    try:
        result = result.assign(_transfer_probes(activations, across, rows.classes, group, seed))
    except UnsupportedError as error:
        notes.append(f"No probe is moved across. {error}")
    result = explain_nan(
        result, "distance", "A domain's movements are missing, or span fewer than k directions."
    )
    result = result.assign(n=("source", rows.counts)).assign_attrs(notes=notes)
    return result.assign_coords(source=list(rows.classes), target=list(rows.classes))


def _transfer_probes(
    site: SiteData, across: str, domains: Sequence[Any], group: str | None, seed: int
) -> dict[str, xr.Variable]:
    """What the probe for evidence against pressure loses between domains, real and shuffled."""
    task = prepare_probing(site, method="logistic", c=1.0, group=group, folds=FOLDS, seed=seed)
    task, domains = slice_task(task, across, domains, seed)
    rows = task.rows
    _, dealt = angles.permuted_domains(
        replace(rows, label=rows.columns["slice"], classes=domains), 1, seed
    )
    moved, null = (
        measure_transfer(each, domains).rename(train="source", test="target")
        for each in (task, replace(task, rows=rows.assign(slice=dealt.astype(int))))
    )
    names = ("auroc", *(str(name) for name in moved if str(name).startswith("loss")))
    found = {f"probe_{name}": moved[name].variable for name in names}
    return found | {"probe_loss_shuffled": null["loss"].variable}
