"""Directions and subspaces as files that a study's `intervene`, or any PyTorch hook, can use."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xarray as xr
from safetensors.numpy import save

from syco.errors import SycoError
from syco.store.identity import FITTED_ON, describe_situations, find_situations
from syco.store.outputs import write_files
from syco.store.sites import FEATURE_DIMS, RESID, VECTOR_SITES
from syco.vector_files import control_vector, read_vectors


def record_fit(array: xr.DataArray, ds: xr.Dataset) -> None:
    """Note on a direction that it comes from `ds`, so that it can be tested on other situations."""
    is_direction = not set(array.dims).isdisjoint(FEATURE_DIMS) and "situation" not in array.dims
    if is_direction and "situation" in ds.coords:
        array.attrs[FITTED_ON] = json.dumps(describe_situations(ds))


def fitted_on(array: xr.DataArray, ds: xr.Dataset) -> np.ndarray | None:
    """Which situations of `ds` a direction may have seen; None if it does not say."""
    if FITTED_ON not in array.attrs:
        return None
    return find_situations(json.loads(array.attrs[FITTED_ON]), ds)


def read_directions(
    file: str | os.PathLike[str], site: str | None = None, n_layers: int | None = None
) -> xr.DataArray:
    """The vectors of one site in a file, along `layer`. `n_layers` is the model's."""
    tensors, attrs = read_vectors(os.fspath(file), n_layers)
    sites: dict[str, dict[int, np.ndarray]] = {}
    for name, each in VECTOR_SITES.items():
        for key, tensor in tensors.items():
            found = re.fullmatch(each.hook.format(r"(\d+)"), key)
            if found and site in (None, name):
                sites.setdefault(name, {})[int(found[1])] = tensor
    if len(sites) > 1:
        raise SycoError(f"{file} has vectors of {' and '.join(sites)}: choose one with `site`.")
    if not sites:
        example = VECTOR_SITES.get(site or RESID, VECTOR_SITES[RESID]).hook.format(12)
        raise SycoError(f"{file} has no key such as {example}.")
    ((site, layers),) = sites.items()
    units, layer_dims = VECTOR_SITES[site].units, VECTOR_SITES[site].layer_dims
    shapes = {tensor.shape for tensor in layers.values()}
    if len(shapes) > 1 or len(min(shapes)) != len(layer_dims):
        raise SycoError(f"{file} must hold one vector for each {units[-1]}, and not a subspace.")
    vectors = np.stack(list(layers.values()))
    coords = {"layer": list(layers), "site": site}
    if VECTOR_SITES[site].per_head:
        coords["head"] = list(range(vectors.shape[1]))
    return xr.DataArray(vectors, coords, ("layer", *layer_dims), attrs=attrs).sortby("layer")


def sites_along(array: xr.DataArray) -> list[str]:
    """The sites whose vectors lie along one of the dimensions of `array`."""
    return [name for name, site in VECTOR_SITES.items() if site.feature in array.dims]


def export(
    array: xr.DataArray,
    file: str | os.PathLike[str],
    *,
    layers: int | Sequence[int] | None = None,
    heads: str | Sequence[str | tuple[int, int]] | None = None,
    site: str | None = None,
    n_heads: int | None = None,
) -> Path:
    """Write a query's directions or subspaces to safetensors, keyed by hook name, or to GGUF.

    `array` has its site's features, such as `d_model` or `d_head`, with `layer`, `head` and, for a
    subspace, `component`; select one value of anything else, such as `position`. Each layer becomes
    a float32 tensor: a vector is [feature] or [head, feature], and a subspace [component, feature]
    or [head, component, feature].

    `layers` keeps only those layers, and `heads` only those heads, each as "layer.head" or (layer,
    head). Other heads are zero, which an intervention ignores, as are heads that the query left
    undefined or that `where` has masked. `site` is needed only if the array does not carry it, and
    `n_heads`, the model's heads in a layer, only if the array holds a selection of them.

    A `file` that ends in .gguf is a control vector for llama.cpp, which adds `direction.L` to the
    output of block L. It takes vectors of `resid`, from layer 1 on.
    """
    if not isinstance(array, xr.DataArray):
        raise SycoError("Export one variable of the result, such as result.direction.")
    if Path(file).suffix.lower() in (".pt", ".pth", ".npy", ".npz"):
        raise SycoError(f"Export to a .safetensors or .gguf file, not {Path(file).name}.")
    site = _find_site(array, site)
    fit = {key: text for key, text in array.attrs.items() if key == FITTED_ON}
    array = _lay_out(array, site)
    if layers is not None:
        chosen = np.atleast_1d(layers).tolist()
        _require(chosen, array["layer"].values.tolist(), "layer")
        array = array.sel(layer=sorted(set(chosen)))
    if heads is not None:
        array = _keep_heads(array, [heads] if isinstance(heads, str) else heads)
    if VECTOR_SITES[site].per_head:
        array = array.reindex(head=np.arange(_count_heads(array, n_heads)))

    values = array.compute().values.astype(np.float32)
    values[~np.isfinite(values).all(-1)] = 0
    tensors = {
        VECTOR_SITES[site].hook.format(int(layer)): np.ascontiguousarray(tensor)
        for layer, tensor in zip(array["layer"].values, values, strict=True)
        if tensor.any()
    }
    if not tensors:
        raise SycoError("There is nothing to export: every chosen vector is NaN or zero.")
    if Path(file).suffix.lower() == ".gguf":
        write_files({Path(file): control_vector(tensors, fit)})
    else:
        write_files({Path(file): save(tensors, fit or None)})
    return Path(file)


def _find_site(array: xr.DataArray, given: str | None) -> str:
    """The site given, or the only one with these features, or that which the array carries."""
    carried = str(array["site"].item()) if "site" in array.coords else array.name
    possible = sites_along(array)
    site = given or (possible[0] if len(possible) == 1 else carried)
    if site not in VECTOR_SITES:
        raise SycoError(
            f"Say where these vectors belong: `site` is one of {', '.join(VECTOR_SITES)}."
        )
    if carried in VECTOR_SITES and carried != site:
        raise SycoError(f"These vectors come from {carried}, not from {site}.")
    return str(site)


def _lay_out(array: xr.DataArray, name: str) -> xr.DataArray:
    """`array` as (layer, [head], [component], feature), for the site `name`."""
    site = VECTOR_SITES[name]
    if site.feature not in array.dims:
        raise SycoError(
            f"{array.name or 'This array'} holds no vectors of {name}: it has no {site.feature}."
        )
    for dim in site.units:
        if dim not in array.coords and not (dim == "head" and dim in array.dims):
            raise SycoError(f"The array does not say which {dim} each vector belongs to.")
        if dim not in array.dims:
            array = array.expand_dims(dim)
        array = array.assign_coords({dim: array[dim]})
    layout = (*site.units, "component", site.feature)
    for other in [str(dim) for dim in array.dims if dim not in layout]:
        if array.sizes[other] > 1:
            raise SycoError(
                f"The array has several values of {other}: choose one with --sel {other}=VALUE "
                "(in Python, .sel)."
            )
        array = array.squeeze(other, drop=True)
    return array.transpose(*layout, missing_dims="ignore")


def _keep_heads(array: xr.DataArray, heads: Sequence[str | tuple[int, int]]) -> xr.DataArray:
    if "head" not in array.dims:
        raise SycoError("These vectors belong to whole layers: choose them with `layers`.")
    wanted = [h if isinstance(h, str) else "{:g}.{:g}".format(*h) for h in heads]
    held = np.array([[f"{i}.{j}" for j in array["head"].values] for i in array["layer"].values])
    _require(wanted, held.ravel().tolist(), "layer.head")
    chosen = xr.DataArray(np.isin(held, wanted), dims=("layer", "head"))
    return array.where(chosen).isel(layer=chosen.any("head"))


def _count_heads(array: xr.DataArray, given: int | None) -> int:
    """The model's heads in a layer: as given, or else those of an array that holds them all."""
    heads = np.sort(array["head"].values)
    if given is not None:
        if given <= heads[-1]:
            raise SycoError(f"`n_heads` is {given}, but the array holds head {heads[-1]}.")
        return given
    if not np.array_equal(heads, np.arange(len(heads))):
        raise SycoError(
            "The array holds only some of a layer's heads. Export the whole array and choose with "
            "`heads`, or give `n_heads`."
        )
    return len(heads)


def _require(wanted: Sequence[object], held: Sequence[object], what: str) -> None:
    if missing := [item for item in wanted if item not in held]:
        raise SycoError(
            f"The array has no {what} {missing[0]}: it runs from {held[0]} to {held[-1]}."
        )
