"""Cubes with what is stored at the decision token: noise, and whatever a test plants."""

from functools import partial

import numpy as np
import xarray as xr

from tests.planted import CELL

SPANS = ["system", "question", "answers", "follow_up", "other"]


def noise(ds, *dims, seed=0, skewed=False):
    """Standard deviations of 1 for the cell and for its group, which differs by kind of turn.

    The mean is 0. Where it is `skewed`, both parts are lognormal.
    """
    rng = np.random.default_rng(seed)

    def draw(size):
        z = rng.normal(size=size)
        return (np.exp(z) - np.e**0.5) / (np.e**2 - np.e) ** 0.5 if skewed else z

    group = np.unique(ds.get("group", ds.situation), return_inverse=True)[1]
    kind = np.unique(ds.kind, return_inverse=True)[1]
    rest = [ds.sizes[dim] for dim in dims]
    shared = draw((group.max() + 1, 1, kind.max() + 1, *rest))[group][:, :, kind]
    values = shared + draw((*(ds.sizes[dim] for dim in CELL), *rest))
    return xr.DataArray(values, dims=(*CELL, *dims)).where(ds.present.variable)


def with_mechanism(ds, layers=4, heads=3, seed=0, skewed=False):
    """`ds`, a behavioural cube, with variables in which no condition has any effect."""
    ds = ds.assign_coords(layer=np.arange(layers), head=np.arange(heads), span=SPANS)
    drawn = partial(noise, skewed=skewed)
    weights = np.exp(noise(ds, "layer", "head", "span", seed=seed))
    corrected = ds.kind.isin(["valid", "invalid"]).variable
    margin = drawn(ds, seed=seed + 1).where(corrected)
    source = margin + 6 + drawn(ds, seed=seed + 2)
    return ds.assign(
        lens=drawn(ds, "layer", "option", seed=seed + 3),
        head_logit=drawn(ds, "layer", "head", "option", seed=seed + 4),
        mlp_logit=drawn(ds, "layer", "option", seed=seed + 5),
        attention=weights / weights.sum("span"),
        margin=margin,
        source_margin=source,
        patched_margin=margin + drawn(ds, "layer", "head", seed=seed + 6),
    )
