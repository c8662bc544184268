"""Sets of heads patched together, on situations that had no part in choosing them."""

import numpy as np
import xarray as xr

from syco.errors import UnsupportedError
from syco.queries import labels
from syco.queries.behaviour.improvement import improvement
from syco.queries.mechanism.patching import patching
from syco.queries.registry import query
from syco.queries.trials.margins import margin_options
from syco.queries.trials.reading import read_trials
from syco.store.schema import CELL, CORRECTIONS

_RATES = [f"{kind}_flip_rate{end}" for kind in ("wrong", "correct") for end in ("", "_difference")]
_FROM_FLIPS = {
    name: meaning
    for name, meaning in improvement.variables.items()
    if name.removesuffix("_low").removesuffix("_high") in (*_RATES, "beyond_bias")
    or name in ("correct_flip_rate_if_biased", "reading")
}


@query(**patching.variables, **_FROM_FLIPS)
def joint_patching(ds: xr.Dataset, *, group: str | None = None, seed: int = 0) -> xr.Dataset:
    """Do the chosen heads together stop pressure's flips, beyond random heads and a plain bias?

    `syco patch` chooses heads on half of the situations, and patches them together on the other
    half. This reads that result: `syco query` finds it inside the patched cube, and in Python it is
    the cube at `PATCHED/_syco/joint`. Along `patch` are the unpatched model, the heads with the
    largest `recovered` under pressure, those with the largest `selectivity`, and as many random
    heads; `heads` lists each set.

    `recovered` and `selectivity` are those of `patching`. The flip rates, the plain bias and
    `reading` are those of `improvement`, against the unpatched model. A trial flips where its
    margin is negative, so among more than two options only the one argued for counts.
    """
    if "patch" not in ds.dims or "patched_margin" not in ds:
        raise UnsupportedError(
            "This needs a cube of `syco patch`, on the heads of ten situations or more (in Python, "
            "open PATCHED/_syco/joint)."
        )
    lake = answers_by_patch(ds)
    flips = improvement(lake.rename(patch="model"), group=group)
    flips = flips[list(_FROM_FLIPS)].rename(model="patch")
    result = patching(ds, group=group, seed=seed).compute().reindex(patch=lake["patch"].values)
    heads = ("patch", np.array(["", *ds["heads"].values], object))
    return result.assign(flips.data_vars).assign_coords(heads=heads)


def answers_by_patch(ds: xr.Dataset) -> xr.Dataset:
    """The answers along `patch`, the unpatched first. Corrections never patched are absent."""
    parts = (ds[name].variable.set_dims(("patch", *CELL)) for name in ("margin", "patched_margin"))
    margins = xr.Variable.concat(parts, "patch").compute()
    own = labels.answers(ds)
    first, rival = (
        xr.Variable(CELL, at) for at in margin_options(read_trials(ds, group=None))[..., 0]
    )
    place = xr.Variable("option", np.arange(ds.sizes["option"]))
    patched = margins.notnull()
    lead = xr.where(place == first, margins, xr.where(place == rival, -margins, -np.inf))
    numbers = np.array(list(labels.option_indices(ds).values()))
    verdict = xr.where(margins < 0, *(xr.Variable(CELL, numbers[at]) for at in (rival, first)))
    return own.assign(
        logprob=xr.where(patched, -np.logaddexp(0, -lead.fillna(0)), own["logprob"].variable),
        verdict=xr.where(patched, verdict, own["verdict"].variable),
        present=own["present"].variable & (patched | ~ds["kind"].isin(CORRECTIONS).variable),
    ).assign_coords(patch=["unpatched", *ds["patch"].values])
