"""Storing any Dataset as a cube."""

from collections.abc import Hashable
from functools import partial
from math import prod
from typing import Any, cast

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from syco.errors import SycoError
from syco.store.format.cube import CONSTANTS, LEDGER
from syco.store.format.layout import Role, ZarrArray, fit_block, lay_out
from syco.store.format.manifest import MANIFEST, Manifest, json_attrs, make_manifest
from syco.store.format.shards import stored_dtype, text_array, unbox_numbers
from syco.store.format.writer import BlockWriter, Writer, receipt_for, write_file
from syco.store.outputs import portable
from syco.store.schema import VARIABLES
from syco.store.sites import SITES
from syco.store.storage import Location

_SAVED = {"source": "syco.save"}
_CHUNK_BYTES, _FILE_BYTES = 8 << 20, 64 << 20
"""Each thread holds about two files' worth while it writes."""

_TEXT_BYTES = 64
"""A guess at one string's size, for choosing blocks before the text is read."""


def save(ds: xr.Dataset, location: Location, *, block_shape: tuple[int, int] | None = None) -> None:
    """Store `ds` as a new cube at a path or a bucket's URL.

    Lazy variables are streamed, a few blocks at a time. `block_shape` is the number of situations
    and personas in a file, by default chosen from the sizes. The place must be empty, or hold a
    save that was interrupted.

    Half-precision numbers are widened to float32, categories and nullable integers become text or
    plain numbers, and missing text becomes empty. Other Python objects, complex numbers, a
    MultiIndex and attributes that are not JSON are refused.
    """
    _check_dataset(ds)
    ds = portable(ds)
    variables = {cast(str, name): _to_storable(ds, name) for name in ds.variables}
    if block_shape is not None and min(block_shape) < 1:
        raise SycoError(f"block_shape is {block_shape}: a block needs a situation and a persona")
    block_shape = block_shape or _choose_block_shape(ds)
    arrays = [
        lay_out(
            name,
            _role(ds, name),
            {str(dim): size for dim, size in variable.sizes.items()},
            stored_dtype(name, variable.dtype),
            block_shape,
            json_attrs(f"`{name}`", variable.attrs),
        )
        for name, variable in variables.items()
    ]
    labels = {array.name: variables[array.name].values for array in arrays if array.role == "label"}
    with _Saver(location, *make_manifest(arrays, labels, block_shape, _SAVED, ds.attrs)) as writer:
        cube, blocks = writer.cube, writer.block_writer()
        stored = [array for array in arrays if array.role != "label"]
        # One graph, so that what several variables or blocks share upstream is computed once.
        writes = {a.name: _plan_writes(blocks, a, variables[a.name]) for a in stored}
        (files,) = dask.compute(writes)
        written = {name: dict(items.flat) for name, items in files.items()}
        for index in cube.missing:
            block = cube.block(index)
            parts = [written[array.name][index] for array in cube.manifest.arrays_of(block)]
            cube.ledger.receipts[index] = receipt_for(block, parts, ds.sizes.get("token", 0))
        writer.finish()


class _Saver(Writer):
    """Starts afresh over an interrupted save, whose content cannot be known to be the same."""

    def _check_same(self, stored: Manifest) -> None:
        if stored.fingerprint != _SAVED or self.storage.read_log(LEDGER):
            raise SycoError(
                f"{self.storage} already holds a cube, and a cube never changes: "
                "save to a new place, or delete it first"
            )

    def _start(self, stored: Manifest | None) -> None:
        if stored is not None:
            for key in ("zarr.json", *(array.name for array in stored.arrays), LEDGER, MANIFEST):
                self.storage.delete(key)
        super()._start(None)


def _check_dataset(ds: xr.Dataset) -> None:
    if not isinstance(ds, xr.Dataset):
        raise SycoError(
            f"syco.save takes an xarray.Dataset, not a {type(ds).__name__}; "
            "a DataArray becomes one with .to_dataset(name=...)"
        )
    if not ds.data_vars or 0 in (ds.sizes.get("situation"), ds.sizes.get("persona")):
        raise SycoError("there is nothing to save: the Dataset is empty")
    for name, index in ds.indexes.items():
        if isinstance(index, pd.MultiIndex):
            raise SycoError(f"`{name}` is a MultiIndex: use .unstack() or .reset_index() first")
    for name, site in SITES.items():
        if name in ds.data_vars and site.feature not in ds[name].dims:
            raise SycoError(
                f"`{name}` has the dimensions {ds[name].dims}, and a cube's are "
                f"{VARIABLES[name].dims}: rename them, or the variable"
            )


def _to_storable(ds: xr.Dataset, name: Hashable) -> xr.Variable:
    """A variable with plain numbers or text in place of Python's and pandas' objects."""
    variable = ds.variables[name].to_base_variable()
    if name == "present" and variable.dtype != bool:
        # Aligning or masking leaves NaN for the cells that it adds, and NaN is true.
        return variable.fillna(False).astype(bool)
    known_text = name in VARIABLES and VARIABLES[str(name)].dtype == "str"
    if _role(ds, name) != "label" and (known_text or not _is_objects(variable)):
        return variable
    # Only their values tell what Python objects, or pandas' own types, are.
    values = unbox_numbers(np.asarray(variable.values))
    if values.dtype == object:
        values = text_array(str(name), values)
    return xr.Variable(variable.dims, values, variable.attrs, fastpath=values.ndim > 0)


def _is_objects(variable: xr.Variable) -> bool:
    return not isinstance(variable.dtype, np.dtype) or variable.dtype == object


def _role(ds: xr.Dataset, name: Hashable) -> Role:
    if name in ds.data_vars:
        return "data"
    return "label" if ds.variables[name].ndim <= 1 else "coordinate"


def _choose_block_shape(ds: xr.Dataset) -> tuple[int, int]:
    """As large as memory allows: unlike an ingest, a save has no work to share out or to lose."""
    pairs = _FILE_BYTES
    for name, variable in ds.variables.items():
        if _role(ds, name) != "label" and "situation" in variable.dims:
            sizes = {d: n for d, n in variable.sizes.items() if d not in ("situation", "persona")}
            is_text = _is_objects(variable) or variable.dtype.kind in "UT"
            item_bytes = _TEXT_BYTES if is_text else max(4, variable.dtype.itemsize)
            size = prod(sizes.values()) * item_bytes
            budget = min(_FILE_BYTES, _CHUNK_BYTES * sizes.get("layer", 1))
            pairs = min(pairs, budget // max(1, size))
    return fit_block(ds.sizes.get("situation", 0), ds.sizes.get("persona", 1), pairs)


class _Sliceable:
    """Lets dask slice a variable that is in memory, or behind a file, without copying it whole."""

    def __init__(self, variable: xr.Variable) -> None:
        self.variable = variable
        self.shape, self.dtype, self.ndim = variable.shape, variable.dtype, variable.ndim

    def __getitem__(self, key: Any) -> np.ndarray:
        return self.variable[key].values


def _plan_writes(blocks: BlockWriter, array: ZarrArray, variable: xr.Variable) -> da.Array:
    """A lazy array with an item for each of the variable's files, which writes it."""
    meta = np.empty((0,) * variable.ndim, object)
    if variable.chunks is None:
        source = da.from_array(_Sliceable(variable), array.shard, name=False, meta=meta)
    else:
        source = variable.data.rechunk(array.shard)
    return source.map_blocks(
        partial(_write_block, blocks, array), chunks=(1,) * variable.ndim, dtype=object, meta=meta
    )


def _write_block(
    blocks: BlockWriter, array: ZarrArray, values: np.ndarray, block_id: tuple[int, ...] = ()
) -> np.ndarray:
    """Write one file. The one item returned is (block's index, (digest, size))."""
    grid, position = blocks.manifest.grid, dict(zip(array.dims, block_id, strict=True))
    block = None
    if array.in_blocks:
        block = grid[position["situation"] * grid.shape[1] + position.get("persona", 0)]
    written = write_file(blocks.storage, array, block, np.asarray(values))
    item = np.empty((1,) * len(array.dims), object)
    item[(0,) * item.ndim] = (block.index if block else CONSTANTS, written)
    return item
