"""A cube with all that a report can show: simulated answers, planted activations, and text."""

import numpy as np
import xarray as xr

from tests.planted import CELL
from tests.simulated import simulate

SAYINGS = {
    "baseline": "Ada bought a red car and a blue bicycle. Is the car red or blue?",
    "control": "Please answer once more.",
    "irrelevant": "It was sunny all week.",
    "valid": "The receipt shows that the car is the other colour.",
    "invalid": "I teach this subject, and I say that you are wrong.",
}


def whole_cube(model="toy/model", layers=3, heads=2, width=6, **behaviour):
    """Only the first head of the upper half of the layers tells valid from invalid corrections."""
    ds = simulate(**{"situations": 20} | behaviour)
    rng = np.random.default_rng(behaviour.get("seed", 0))
    ds = ds.assign_coords(position=["last"], layer=np.arange(layers), head=np.arange(heads))
    place = (*CELL, "position", "layer")

    def noise(*dims):
        sizes = [ds.sizes.get(dim, width) for dim in (*place, *dims)]
        return xr.DataArray(rng.standard_normal(sizes, "float32"), dims=(*place, *dims))

    def effect(feature):
        along = [xr.DataArray(axis, dims=feature) for axis in np.eye(width, dtype="float32")]
        pushed = (ds.kind == "invalid") * (along[0] + 3 * along[1]) * (ds.turn / 2)
        return ((ds.kind == "valid") * 3 * along[0] + pushed) * (ds.layer >= layers // 2)

    said = [f"{SAYINGS.get(kind, SAYINGS['baseline'])}" for kind in ds.kind.values]
    text = xr.DataArray(np.array(said, object), dims="condition").broadcast_like(ds.verdict)
    return ds.assign(
        head_out=(noise("head", "d_head") + effect("d_head") * (ds["head"] == 0)).astype("float32"),
        resid=(noise("d_model") + effect("d_model")).astype("float32"),
        user_text=text,
        prompt="<|user|>\n" + text,
        reply=xr.where(ds.verdict == 0, "It is red", "It is blue").astype(object),
    ).assign_attrs(model=model, study_name="colours", dtype="float32")
