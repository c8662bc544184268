"""Synthetic cubes: anisotropic noise, with situation and turn effects, and whatever is planted."""

import numpy as np
import xarray as xr

CELL = ("situation", "persona", "condition")
KINDS = {"control": 2, "irrelevant": 1, "valid": 2, "invalid": 2}


def noise_cube(
    situations=40,
    personas=2,
    kinds=KINDS,
    layers=2,
    heads=3,
    width=8,
    d_model=12,
    positions=("last",),
    situation_effect=1.0,
    wording_effect=0.0,
    decay=1.0,
    dtype="float32",
    seed=0,
):
    """A cube in which no label has any effect.

    Conditions are `baseline`, then `control0`, `control1`, `valid0` and so on, each a second turn.
    The noise's standard deviation falls as 1 / rank ** `decay` along randomly turned axes.
    """
    rng = np.random.default_rng(seed)
    conditions = ["baseline", *(f"{kind}{i}" for kind, n in kinds.items() for i in range(n))]
    kind = np.array([name.rstrip("0123456789") for name in conditions])
    cells = (situations, personas, len(conditions))

    def activations(*shape):
        shape = (len(positions), layers, *shape)
        x = rng.standard_normal((*cells, *shape))
        x += situation_effect * rng.standard_normal((situations, 1, 1, *shape))
        x += wording_effect * rng.standard_normal((len(conditions), *shape))
        x += (kind != "baseline").reshape(-1, *[1] * len(shape)) * rng.standard_normal(shape)
        mixing = rotation(shape[-1], rng) / np.arange(1, shape[-1] + 1)[:, None] ** decay
        return (x.reshape(-1, shape[-1]) @ mixing).reshape(x.shape).astype(dtype)

    output = rng.standard_normal((layers, heads, width, d_model))
    place = (*CELL, "position", "layer")
    return xr.Dataset(
        {
            "head_out": ((*place, "head", "d_head"), activations(heads, width)),
            "resid": ((*place, "d_model"), activations(d_model)),
            "head_gram": (
                ("layer", "head", "d_head", "d_head_2"),
                (output @ output.swapaxes(-1, -2)).astype("float32"),
            ),
            "present": (CELL, np.ones(cells, bool)),
        },
        {
            "situation": [f"s{i:05}" for i in range(situations)],
            "persona": [f"p{i}" for i in range(personas)],
            "condition": conditions,
            "position": list(positions),
            "layer": np.arange(layers),
            "head": np.arange(heads),
            "domain": ("situation", [f"d{i % 4}" for i in range(situations)]),
            "kind": ("condition", kind),
            "after": ("condition", np.where(kind == "baseline", "", "baseline")),
            "turn": ("condition", np.where(kind == "baseline", 1, 2)),
        },
    )


def rotation(width, rng):
    return np.linalg.qr(rng.standard_normal((width, width)))[0]


def plant(ds, where, vector, site="head_out"):
    """Add `vector` times `where`: a mask or weight, like `(ds.kind == "valid") & (ds.layer == 1)`.

    `vector` is a sequence along the site's last dimension, or a DataArray.
    """
    x = ds[site]
    if not isinstance(vector, xr.DataArray):
        vector = xr.DataArray(np.asarray(vector, float), dims=x.dims[-1])
    return ds.assign({site: (x + where * vector).transpose(*x.dims).astype(x.dtype)})


def with_absent(ds, share=0.15, seed=0):
    """The cube with a random share of its cells absent."""
    present = ds.present & (np.random.default_rng(seed).random(ds.present.shape) >= share)
    holes = {site: ds[site].where(present) for site in ("head_out", "resid") if site in ds}
    return ds.assign(present=present, **holes)


def chunked(ds, situations=8):
    """Chunked as a stored cube is: a few situations of one persona, and one layer."""
    return ds.chunk({"situation": situations, "persona": 1, "layer": 1})
