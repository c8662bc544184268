"""A cube's activations as the features of a sparse autoencoder, which sae-lens loads and runs."""

import os
import re
import threading
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np
import xarray as xr

from syco.errors import SycoError, UnsupportedError
from syco.queries.site_data import PLACE, pick_site
from syco.spans import is_span_position
from syco.store.schema import CELL
from syco.store.sites import FEATURES, RESID, SITES, VECTOR_SITES

_CHUNK_BYTES = 32 << 20
_RUNNING = threading.Lock()
"""An autoencoder that normalises its input keeps the norms in itself until it has decoded."""
_MEASURES = {
    "unexplained_variance": "the squared error of the reconstructions, over the activations' "
    "squared distance from their mean in these cells",
    "unexplained_norm": "the same error, over the activations' squared length",
    "active_features": "the mean number of features that are not 0 in a cell",
}


def encode_features(ds: xr.Dataset, sae: Any, trained_on: str | None) -> xr.Dataset:
    """The work of `ds.syco.features`."""
    sae = _load(sae)
    metadata = sae.cfg.metadata
    _check_model(ds, metadata.model_name, trained_on)
    site, layer = _find_place(metadata.hook_name)
    ds = _select_layer(ds, site, layer, metadata.hook_name)
    stored = pick_site(ds, site)
    if stored.units * stored.width != sae.cfg.d_in:
        raise SycoError(
            f"The autoencoder takes {sae.cfg.d_in:,} numbers, and `{site}` of this cube has "
            f"{stored.units * stored.width:,}."
        )
    encoder = _Encoder(sae, _needs_centring(sae, site))
    data = _in_small_chunks(stored.data, sae.cfg.d_sae)
    dims = (*CELL, *PLACE[:2])
    kept = [dim for dim in dims if dim in ds[site].dims]

    def lazily(function: Any, dim: str, size: int) -> xr.Variable:
        # A name of its own spares dask from hashing the weights.
        blocks = data.map_blocks(
            function,
            drop_axis=5,
            chunks=(*data.chunks[:5], (size,)),
            meta=np.empty((0,) * 6, np.float32),
            name=f"syco-features-{uuid4().hex}",
        )
        return xr.Variable((*dims, dim), blocks).squeeze([d for d in dims if d not in kept])

    features = lazily(encoder.encode, VECTOR_SITES[FEATURES].feature, sae.cfg.d_sae)
    features.attrs["neuronpedia_id"] = metadata.neuronpedia_id or ""
    found = ds.assign({FEATURES: features, "decoder": _read_decoder(sae, ds[site], site)})
    found = found.assign(_measure_fit(found, site, lazily(encoder.measure, "measure", 2)))
    return found.assign_coords(d_sae=np.arange(sae.cfg.d_sae))


def _load(sae: Any) -> Any:
    try:
        import sae_lens
    except ImportError:
        raise SycoError("Features need sae-lens: pip install 'syco[sae]'.") from None
    try:
        if isinstance(sae, str | os.PathLike):
            sae = sae_lens.SAE.load_from_disk(sae)
        elif isinstance(sae, tuple):
            sae = sae_lens.SAE.from_pretrained(*sae)
    except (OSError, ValueError) as error:
        raise SycoError(f"sae-lens cannot load {sae}: {error}") from error
    if not isinstance(sae, sae_lens.SAE):
        raise SycoError("Give an SAE of sae-lens, its folder, or its (release, id).")
    refused = {
        sae_lens.Transcoder: "A transcoder reconstructs another site than it reads.",
        sae_lens.TemporalSAE: "A temporal autoencoder needs every token, and a cube has one.",
        sae_lens.TrainingSAE: "This is for training: give what its save_inference_model writes.",
    }
    for kind, why in refused.items():
        if isinstance(sae, kind):
            raise UnsupportedError(why)
    if sae.cfg.normalize_activations in ("expected_average_only_in", "covariance_whitening"):
        raise UnsupportedError(
            "This autoencoder scales its input by a factor that it does not hold. sae-lens keeps "
            "that in its registry: give the (release, id), and not a folder."
        )
    return sae


def _check_model(ds: xr.Dataset, stated: str | None, trained_on: str | None) -> None:
    def spell(name: object) -> str:
        """TransformerLens drops the owner, and calls gpt2 gpt2-small."""
        return str(name).rpartition("/")[2].lower().removesuffix("-small")

    own = ds.attrs.get("model")
    if stated and spell(stated) not in (spell(own), spell(trained_on)):
        raise SycoError(
            f"The autoencoder was trained on {stated}, and this cube is of {own}. If one is a "
            f"fine-tune of the other, say trained_on={stated!r}, and read `unexplained_variance`."
        )


def _find_place(hook: str | None) -> tuple[str, int]:
    """The site and layer of a TransformerLens hook. A layer's input is the last one's output."""
    if before := re.fullmatch(r"blocks\.([1-9]\d*)\.hook_(?:resid_pre|in)", hook or ""):
        return RESID, int(before[1]) - 1
    for name, site in SITES.items():
        if found := re.fullmatch(site.hook.format(r"(\d+)"), hook or ""):
            return name, int(found[1])
    raise UnsupportedError(f"The autoencoder reads {hook}, which is no site that a cube stores.")


def _select_layer(ds: xr.Dataset, site: str, layer: int, hook: str) -> xr.Dataset:
    """That layer's site and neurons, with all that belongs to no layer."""
    if site not in ds or layer not in ds["layer"].values:
        raise UnsupportedError(
            f"The autoencoder reads {hook}, which is `{site}` of layer {layer}, and this cube "
            f"lacks that. Ingest with `capture: {{sites: [{site}], layers: [{layer}]}}`."
        )
    for name in map(str, np.ravel(ds["position"]) if "position" in ds.coords else ()):
        if name in ("mean", "response") or is_span_position(name):
            raise UnsupportedError(
                f"The position {name!r} is a mean over tokens, and features of a mean are not the "
                "mean of features. Select single tokens, as in ds.sel(position='last')."
            )
    others = [n for n, each in ds.items() if "layer" in each.dims and n not in (site, "neurons")]
    ds = ds.drop_vars(others)
    return ds.sel(layer=[layer]) if "layer" in ds.dims else ds


def _needs_centring(sae: Any, site: str) -> bool:
    """Whether it was trained on a model whose weights TransformerLens had centred."""
    processing = sae.cfg.metadata.model_from_pretrained_kwargs or {}
    if SITES[site].per_head and processing.get("fold_value_biases"):
        raise UnsupportedError("This autoencoder was trained on heads without their value biases.")
    return SITES[site].feature == "d_model" and bool(processing.get("center_writing_weights"))


def _in_small_chunks(data: da.Array, width: int) -> da.Array:
    """With so few cells in a chunk that their features are small too."""
    room, sizes = max(1, _CHUNK_BYTES // (4 * width)), {3: 1}
    for axis in (2, 1, 0):
        sizes[axis] = min(room, max(data.chunks[axis]))
        room //= sizes[axis]
    return data.rechunk(sizes)


@dataclass(frozen=True)
class _Encoder:
    """Its methods take (..., unit, feature) blocks, and give NaN for absent cells."""

    sae: Any
    centres: bool

    def encode(self, x: np.ndarray) -> np.ndarray:
        return self._run(x, measures=False)

    def measure(self, x: np.ndarray) -> np.ndarray:
        """The squared error, and the number of active features."""
        return self._run(x, measures=True)

    def _run(self, x: np.ndarray, *, measures: bool) -> np.ndarray:
        import torch

        present = np.isfinite(x).all(axis=(-2, -1))
        rows = torch.tensor(x[present], dtype=torch.float32, device=self.sae.device)
        rows = rows if self.sae.hook_z_reshaping_mode else rows.flatten(1)
        rows = rows - rows.mean(-1, keepdim=True) if self.centres else rows
        with _RUNNING, torch.no_grad():
            values = self.sae.encode(rows)
            if measures:
                error = (self.sae.decode(values).float() - rows).flatten(1).square().sum(1)
                values = torch.stack([error, (values != 0).sum(1)], 1)
        found = np.full((*present.shape, values.shape[1]), np.nan, np.float32)
        found[present] = values.float().cpu().numpy()
        return found


def _read_decoder(sae: Any, stored: xr.DataArray, site: str) -> xr.Variable:
    """What each feature writes at the site."""
    dims = SITES[site].layer_dims
    weights = sae.W_dec.detach().float().cpu().numpy()
    weights = weights.reshape(-1, *(stored.sizes[dim] for dim in dims))
    lazy = da.from_array(weights, name=f"syco-decoder-{uuid4().hex}")
    decoder = xr.Variable(("d_sae", *dims), lazy, {"long_name": "what each feature writes"})
    return decoder.set_dims(("layer", *decoder.dims)) if "layer" in stored.dims else decoder


def _measure_fit(ds: xr.Dataset, site: str, measures: xr.Variable) -> dict[str, xr.Variable]:
    cells = [dim for dim in CELL if dim in ds[site].dims]
    present = ds["present"].variable if "present" in ds else True
    x, measures = (each.astype(float).where(present) for each in (ds[site].variable, measures))
    error, active = (measures.isel(measure=at).mean(cells) for at in range(2))
    spread, length = (
        each.sum(SITES[site].layer_dims) for each in (x.var(cells), (x**2).mean(cells))
    )
    found = dict(zip(_MEASURES, (error / spread, error / length, active), strict=True))
    for name, variable in found.items():
        variable.attrs = {"long_name": _MEASURES[name]}
    return found
