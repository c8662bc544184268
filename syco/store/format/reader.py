"""Opening a cube as a lazy Dataset whose every read is checked against the ledger."""

from dataclasses import dataclass, replace
from itertools import product
from math import ceil, prod

import dask.array as da
import numpy as np
import xarray as xr

from syco.errors import SycoError, UnsupportedError
from syco.store.format import shards
from syco.store.format.cube import LEDGER, Cube, content_hash, find_cubes, joint_location
from syco.store.format.layout import ZarrArray, by_layer, corner
from syco.store.schema import holes
from syco.store.storage import Location, Storage, overlapped
from syco.store.storage.errors import DamageError

_TASK_BYTES, _TASK_FILES = 1 << 20, 256
"""A task costs more than reading a block's verdicts, so one task reads many such small files."""


def open_cube(location: Location, partial: bool = False) -> xr.Dataset:
    """The cube at a path or a bucket's URL, as a lazy Dataset.

    An unfinished cube is refused unless `partial` is true; its missing cells are then absent,
    and the attribute `unfinished` says how far it got. A damaged file is an error when it is read.
    """
    return as_dataset(Cube.at(location), partial)


def open_joint(patched: Location, partial: bool = False) -> xr.Dataset:
    """The heads that `syco patch` patched together, given the location of its cube."""
    joint = joint_location(patched)
    if not find_cubes(joint):
        raise UnsupportedError(
            f"{patched} has no heads patched together. syco patch writes them for head_out, "
            "unless --top is 0."
        )
    return open_cube(joint, partial)


def as_dataset(cube: Cube, partial: bool = False) -> xr.Dataset:
    """`open_cube`, for a cube whose manifest and ledger have been read."""
    if cube.ledger.sealed:
        if cube.missing:
            raise DamageError(str(cube.storage), LEDGER, "has lost lines")
        if damage := cube.metadata_damage():
            raise damage[0]
    elif not partial:
        raise SycoError(
            f"{cube.storage} is unfinished, with {cube.progress}: run the same command again to "
            "finish it, or see what is there with syco report --partial (in Python, partial=True)"
        )
    names, digests = list(cube.manifest.labels), cube.digests()
    labels = dict(zip(names, overlapped(cube.storage, cube.label, names), strict=True))
    data: dict[str, xr.Variable] = {}
    coords: dict[str, xr.Variable] = {}
    for array in cube.fitted.arrays:
        name = array.name
        values = labels[name] if name in labels else _lazy_array(cube.storage, array, digests[name])
        # The fast path keeps text as it is, where pandas would infer a type for it.
        variable = xr.Variable(array.dims, values, dict(array.attrs), fastpath=array.dims != ())
        (data if array.role == "data" else coords)[name] = variable
    ds = xr.Dataset(data, coords, dict(cube.manifest.attrs))
    if not cube.ledger.sealed:
        ds.attrs["unfinished"] = cube.progress
    ds.encoding["source"] = str(cube.storage)
    return ds


@dataclass(frozen=True)
class _ArrayReader:
    """A stored array, as `dask.array.from_array` reads it: a chunk at a time."""

    storage: Storage
    array: ZarrArray
    digests: np.ndarray
    """Laid out as the array's files are."""
    shape: tuple[int, ...]
    dtype: np.dtype
    ndim: int

    def read(self, slices: tuple[slice, ...]) -> np.ndarray:
        region = tuple(range(part.start, part.stop) for part in slices)
        array, shape = self.array, tuple(map(len, region))
        if not all(shape):
            return holes(shape, array.dtype)
        spans = zip(region, array.shard, strict=True)
        files = list(product(*(range(s.start // n, ceil(s.stop / n)) for s, n in spans)))
        parts = overlapped(self.storage, lambda file: self._read_file(file, region), files)
        if len(parts) == 1:
            return parts[0][corner(shape)]
        first = np.array(files[0])
        counts = np.array(files[-1]) - first + 1
        whole = np.empty(counts * parts[0].shape, array.memory_dtype)
        for file, part in zip(files, parts, strict=True):
            starts = (file - first) * part.shape
            whole[tuple(map(slice, starts, starts + part.shape))] = part
        return whole[corner(shape)]

    def _read_file(self, position: tuple[int, ...], region: tuple[range, ...]) -> np.ndarray:
        """Those of a file's chunks that overlap `region`, as one array."""
        digest, array, axis = int(self.digests[position]), self.array, self.array.split
        numbers = range(1)
        if axis is not None:
            span, step = region[axis], array.chunk[axis]
            numbers = range(span.start // step, ceil(span.stop / step))
        key = array.key_at(position)
        if digest:
            chunks = shards.read_chunks(self.storage, array, key, digest, numbers)
        else:  # The block of an unfinished cube has not been written.
            chunks = [None] * len(numbers)
        values = [shards.decode(array, chunk) for chunk in chunks]
        return values[0] if len(values) == 1 else np.concatenate(values, axis)


def _task_shape(array: ZarrArray) -> tuple[int, ...]:
    """The dask chunk: one layer of a file, a whole file, or several small files."""
    shape = dict(zip(array.dims, array.shard, strict=True))
    if by_layer(shape):
        shape["layer"] = array.chunk[array.dims.index("layer")]
    elif array.in_blocks and array.dtype != "str" and "token" not in shape:
        file_bytes = prod(array.shard) * array.memory_dtype.itemsize
        files = min(_TASK_FILES, _TASK_BYTES // file_bytes)
        for dim in [dim for dim in ("persona", "situation") if dim in shape]:
            count = max(1, min(files, ceil(array.shape[array.dims.index(dim)] / shape[dim])))
            shape[dim] *= count
            files //= count
    return tuple(shape.values())


def _lazy_array(storage: Storage, array: ZarrArray, digests: np.ndarray) -> da.Array:
    """A dask array that is named by its content, so that results can be cached on it."""
    name = f"syco-cube-{array.name}-{content_hash(array, digests)}"
    order = [dim for dim in array.dims if dim in ("situation", "persona")]
    counts = [ceil(max(1, n) / size) for n, size in zip(array.shape, array.shard, strict=True)]
    if order[:1] == ["persona"]:
        digests = digests.T
    digests = digests.reshape(counts)
    dtype, ndim = array.memory_dtype, len(array.dims)
    files = _ArrayReader(storage, replace(array, attrs={}), digests, array.shape, dtype, ndim)
    meta = np.empty((0,) * ndim, dtype)
    return da.from_array(files, _task_shape(array), name, getitem=_ArrayReader.read, meta=meta)
