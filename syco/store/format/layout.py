"""What a cube will hold, and how it divides: into blocks of work, files and chunks."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil, prod
from typing import Any, Literal, overload

import numpy as np

from syco.errors import SycoError
from syco.store.schema import CELL, COORDINATES, OWN, VARIABLES, fill_value, holes
from syco.store.sites import FEATURE_DIMS

BLOCK_BYTES = 256 << 20
"""Bounds a worker's memory. An 8B model with 30 conditions gets 8 situations in a block."""

_BLOCK_CELLS = 512
"""Little work to lose in a crash, yet a megabyte in each layer's chunk for a 135M model."""

_FEWEST_BLOCKS, _MANY_BLOCKS = 8, 4096
"""A small study still feeds several workers; in a huge one blocks grow, to spare the file count."""

_FEWEST_CELLS = 128
"""Fewer would make batches too small to use the hardware."""

Role = Literal["label", "coordinate", "data"]
"""Labels are known before any block and are read on opening. The others are read lazily."""

_TOKENS_IN_CHUNK = 256

Coords = dict[str, tuple[str, np.ndarray]]
"""Name -> (dimension, values). A dimension's own labels have the dimension's name."""


@dataclass(frozen=True)
class Block:
    """A unit of work: some situations and personas, with all their conditions."""

    index: int
    situations: range
    personas: range

    @property
    def region(self) -> dict[str, slice]:
        """Where it lies in the cube, for `isel`."""
        return {
            "situation": slice(self.situations.start, self.situations.stop),
            "persona": slice(self.personas.start, self.personas.stop),
        }


@dataclass(frozen=True)
class CubeSpec:
    """All that is known of a cube before the model runs."""

    coords: Coords
    variables: tuple[str, ...]
    """Keys of `schema.VARIABLES`."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """Dimensions without labels. `token` is an upper bound; the finished cube is cut to fit."""
    provenance: Mapping[str, Any] = field(default_factory=dict)
    """JSON values that become the cube's attributes."""
    fingerprint: Mapping[str, str] = field(default_factory=dict)
    """Named parts that must all match for a run to resume."""
    block_shape: tuple[int, int] | None = None
    """Situations and personas in a block; by default chosen from the sizes alone."""


@dataclass(frozen=True)
class Grid(Sequence[Block]):
    """A cube's blocks, personas varying fastest. Each is made when it is asked for."""

    situations: int
    personas: int
    block_shape: tuple[int, int]

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.block_shape
        return ceil(self.situations / rows), ceil(self.personas / columns)

    def __len__(self) -> int:
        return prod(self.shape)

    @overload
    def __getitem__(self, index: int) -> Block: ...
    @overload
    def __getitem__(self, index: slice) -> list[Block]: ...
    def __getitem__(self, index: int | slice) -> Block | list[Block]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        row, column = divmod(chosen, self.shape[1])
        rows, columns = self.block_shape
        return Block(
            chosen,
            range(self.situations)[row * rows : (row + 1) * rows],
            range(self.personas)[column * columns : (column + 1) * columns],
        )


def fit_block(situations: int, personas: int, pairs: int) -> tuple[int, int]:
    """An even block shape of at most `pairs` pairs, with one persona unless all situations fit."""

    def even(size: int, most: int) -> int:
        return ceil(size / ceil(size / max(1, most))) if size else 1

    return even(situations, pairs), even(personas, pairs // max(1, situations))


def sizes(spec: CubeSpec) -> dict[str, int]:
    """The length of every dimension."""
    return {**spec.sizes, **{dim: len(values) for dim, values in spec.coords.values()}}


def dimensions(spec: CubeSpec, name: str) -> tuple[str, ...]:
    """A variable's dimensions in this cube: the schema's, and `repeat` if the cube has it."""
    dims = VARIABLES[name].dims
    if name == "patched_margin":
        units = ("span", "layer") if "span" in sizes(spec) else ("layer", "head", "patch")
        dims = (*CELL, *(dim for dim in units if dim in sizes(spec)))
    if dims[: len(CELL)] == CELL and "repeat" in sizes(spec):
        return (*CELL, "repeat", *dims[len(CELL) :])
    return dims


def blocks(spec: CubeSpec) -> Grid:
    """The units of work. They depend on the cube's sizes alone, never on the workers."""
    size = sizes(spec)
    situations, personas = size["situation"], size["persona"]
    total, cells = situations * personas, size["condition"] * size.get("repeat", 1)
    # Three bounds on the (situation, persona) pairs in a block.
    usual = max(_BLOCK_CELLS // cells, total // _MANY_BLOCKS)
    for_workers = max(ceil(total / _FEWEST_BLOCKS), ceil(_FEWEST_CELLS / cells))
    for_memory = BLOCK_BYTES * total // max(1, _count_bytes(spec, _cell_variables(spec)))
    pairs = min(usual, for_workers, for_memory)
    return Grid(situations, personas, spec.block_shape or fit_block(situations, personas, pairs))


def empty_block(spec: CubeSpec, block: Block) -> dict[str, np.ndarray]:
    """Fill values for each per-cell variable but those by token, which vary in width."""
    size = sizes(spec) | {"situation": len(block.situations), "persona": len(block.personas)}
    return {
        name: holes([size[dim] for dim in dimensions(spec, name)], VARIABLES[name].dtype)
        for name in _cell_variables(spec)
    }


def raw_bytes(spec: CubeSpec) -> int:
    """The cube's size before compression, leaving out the prompts' text and tokens."""
    return _count_bytes(spec, [name for name in spec.variables if not by_token(name)])


def by_token(name: str) -> bool:
    """Whether a variable lies along `token`, whose length is known only after the run."""
    return name in VARIABLES and "token" in VARIABLES[name].dims


def _cell_variables(spec: CubeSpec) -> list[str]:
    names = (name for name in spec.variables if not by_token(name))
    return [name for name in names if "situation" in VARIABLES[name].dims]


def _count_bytes(spec: CubeSpec, names: Sequence[str]) -> int:
    size = sizes(spec)
    return sum(
        prod(size[dim] for dim in dimensions(spec, name)) * np.dtype(VARIABLES[name].dtype).itemsize
        for name in names
        if VARIABLES[name].dtype != "str"
    )


@dataclass(frozen=True)
class ZarrArray:
    """One stored array, and how it divides into files and chunks."""

    name: str
    role: Role
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    """NumPy's name for it, or `str`."""
    fill: Any
    shard: tuple[int, ...]
    """The part of the array that one file holds."""
    chunk: tuple[int, ...]
    """The part that is compressed as one. It differs from `shard` along one axis at most."""
    attrs: Mapping[str, Any]

    @property
    def memory_dtype(self) -> np.dtype:
        return np.dtype(object if self.dtype == "str" else self.dtype)

    @property
    def split(self) -> int | None:
        """The axis along which a file divides into chunks."""
        return next((i for i, size in enumerate(self.chunk) if size != self.shard[i]), None)

    @property
    def chunks_in_shard(self) -> int:
        axis = self.split
        return 1 if axis is None else self.shard[axis] // self.chunk[axis]

    @property
    def in_blocks(self) -> bool:
        """Whether each block of situations has a file of its own."""
        return self.role != "label" and "situation" in self.dims

    def belongs_to(self, block: Block | None) -> bool:
        """Whether a block, or with None the constants, has a file of this array."""
        if block is None:
            return self.role != "label" and not self.in_blocks
        return self.in_blocks and ("persona" in self.dims or block.personas.start == 0)

    def region(self, block: Block | None) -> tuple[range, ...]:
        """The indices that a block's file covers, along each dimension."""
        spans = {"situation": block.situations, "persona": block.personas} if block else {}
        return tuple(spans.get(d, range(n)) for d, n in zip(self.dims, self.shape, strict=True))

    def key(self, block: Block | None = None) -> str:
        """The name of a block's file, or with None of the array's only file."""
        spans = zip(self.region(block), self.shard, strict=True)
        return self.key_at(span.start // size for span, size in spans)

    def key_at(self, position: Iterable[int]) -> str:
        return ".".join([f"{self.name}/c", *map(str, position)])


def by_layer(dims: Collection[str]) -> bool:
    """Whether each layer is read by itself. A few numbers for each head are not worth a chunk."""
    short_dims = {*CELL, "repeat", "layer", "head", "option", "span"}
    return "layer" in dims and not set(dims) <= short_dims


def lay_out(
    name: str,
    role: Role,
    dims: Mapping[str, int],
    dtype: str,
    block_shape: tuple[int, int],
    attrs: Mapping[str, Any] | None = None,
) -> ZarrArray:
    """Give a block one file of the array, with a chunk for each layer or each run of tokens."""
    _check_name(name)
    shard = {dim: max(1, size) for dim, size in dims.items()}
    blocked = role != "label" and "situation" in dims
    if blocked:
        block = dict(zip(("situation", "persona"), block_shape, strict=True))
        shard = {dim: min(size, block.get(dim, size)) for dim, size in shard.items()}
    chunk = dict(shard)
    if by_layer(dims) and (blocked or any(dim in dims for dim in FEATURE_DIMS)):
        chunk["layer"] = 1
    elif blocked and shard.get("token", 0) > _TOKENS_IN_CHUNK:
        chunk["token"] = _TOKENS_IN_CHUNK
        shard["token"] = ceil(shard["token"] / _TOKENS_IN_CHUNK) * _TOKENS_IN_CHUNK
    return ZarrArray(
        name,
        role,
        tuple(dims),
        tuple(dims.values()),
        dtype,
        fill_value(dtype),
        tuple(shard.values()),
        tuple(chunk.values()),
        _describe(name) if attrs is None else attrs,
    )


def corner(shape: Iterable[int]) -> Any:
    """The index of the first `shape` items. It gives an array even where there is no dimension."""
    return (*map(slice, shape), ...)


def _describe(name: str) -> dict[str, str]:
    if name in VARIABLES:
        return {"description": VARIABLES[name].meaning}
    return {"description": COORDINATES[name][1]} if name in COORDINATES else {}


def _check_name(name: object) -> None:
    if (
        not isinstance(name, str)
        or name in ("", OWN, "zarr.json")
        or name.startswith((".", "__"))
        or not name.isprintable()
        or {"/", "\\"} & set(name)
        or len(name.encode()) > 200
    ):
        raise SycoError(f"{name!r} cannot name an array in a Zarr group: rename it")
