"""A pass's attention as a few dense problems, for devices without the tree kernel.

One mask over a whole packed tree costs the square of its size. Here neighbouring tokens form a
tile with only their own ancestors as keys, and tiles of like size run as one padded group.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from syco.models.local.batch import Chains
from syco.models.tree import common_length

MOST_QUERIES = 128
_FETCH = 8
"""Fetching a key costs about as much as comparing it with this many queries."""


class Depths(NamedTuple):
    """What a group's mask is made from. It is far smaller than the mask."""

    queries: np.ndarray
    """(tile, query)"""
    chains: np.ndarray
    """(tile, query): the chain that each query is on."""
    keys: np.ndarray
    """(chain, key). A key that is not on the chain's path lies far in the future."""


@dataclass(frozen=True)
class Group:
    rows: np.ndarray
    """(tile, query): the batch's rows. Padding repeats a neighbour."""
    keys: np.ndarray
    """(tile, key): slots."""
    depths: Depths | None
    """None for a whole sequence, which needs no mask but the causal one."""


@dataclass(frozen=True)
class Tiling:
    groups: list[Group]
    order: np.ndarray
    """Where each row of the batch lies among the groups' flattened queries."""


@dataclass
class _Tile:
    start: int
    queries: int
    keys: int
    chains: list[tuple[int, np.ndarray, int]]
    """Runs of rows: their number, the last one's path, and what that shares with the one before."""


def _cost(queries: int, keys: int) -> int:
    return keys * (queries + _FETCH)


def _tiles(chains: Iterator[tuple[int, int, np.ndarray]]) -> list[_Tile]:
    tiles: list[_Tile] = []
    for start, rows, path in chains:
        tile = tiles[-1] if tiles else None
        if tile and tile.start + tile.queries == start and tile.queries + rows <= MOST_QUERIES:
            shared = common_length(tile.chains[-1][1], path)
            queries, keys = tile.queries + rows, tile.keys + len(path) - shared
            if _cost(queries, keys) <= _cost(tile.queries, tile.keys) + _cost(rows, len(path)):
                tile.queries, tile.keys = queries, keys
                tile.chains.append((rows, path, shared))
                continue
        tiles.append(_Tile(start, rows, len(path), [(rows, path, 0)]))
    return tiles


def _batched(tiles: list[_Tile], call_cost: int, most_keys: int) -> list[list[_Tile]]:
    """Put each tile in the first group where its padding costs less than a call of its own."""
    groups: list[list[_Tile]] = []
    widths: list[int] = []
    for tile in sorted(tiles, key=lambda tile: (tile.queries, tile.keys), reverse=True):
        own = _cost(tile.queries, tile.keys)
        for index, group in enumerate(groups):
            queries, keys = group[0].queries, max(widths[index], tile.keys)
            added = _cost(queries, keys + len(group) * (keys - widths[index]))
            if added - own <= call_cost and keys * len(group) < most_keys:
                group.append(tile)
                widths[index] = keys
                break
        else:
            groups.append([tile])
            widths.append(tile.keys)
    return groups


def _group(tiles: list[_Tile]) -> Group:
    queries = tiles[0].queries
    # CUDA's fused attention wants a mask whose rows are aligned.
    width = -(-max(tile.keys for tile in tiles) // 8) * 8
    keys = np.empty((len(tiles), width), np.int64)
    depths = np.full((sum(len(tile.chains) for tile in tiles), width), 2**30, np.int32)
    counts, lengths, count = list[int](), list[int](), np.arange(width, dtype=np.int32)
    for index, tile in enumerate(tiles):
        keys[index], used = tile.chains[0][1][0], 0
        for rows, path, shared in tile.chains:
            own, new = depths[len(counts)], slice(used, used + len(path) - shared)
            if shared:
                np.copyto(own, depths[len(counts) - 1], where=depths[len(counts) - 1] < shared)
            keys[index, new], own[new], used = path[shared:], count[shared : len(path)], new.stop
            counts.append(rows)
            lengths.append(len(path))
    chain = np.repeat(np.arange(len(counts)), counts)
    at = (np.arange(len(chain)) + (lengths - np.cumsum(counts))[chain]).astype(np.int32)
    starts, sizes = np.array([(tile.start, tile.queries) for tile in tiles]).T[..., None]
    within = np.minimum(np.arange(queries), sizes - 1)
    query = within + np.cumsum(sizes)[:, None] - sizes
    return Group(starts + within, keys, Depths(at[query], chain[query], depths))


def tile(chains: Chains, call_cost: int, most_keys: int, unmasked: int) -> Tiling:
    """Arrange the attention of one pass.

    `call_cost` is what one more attention call costs, in query-key pairs; `most_keys` bounds the
    keys that a group copies; `unmasked` is the longest sequence that may go without a mask.
    """
    groups, order, done, pieces = [], np.empty(chains.table[:, 1].sum(), np.int64), 0, []
    for first, rows, start, depth in chains.table.tolist():
        path = chains.slots[start : start + depth + rows]
        if rows > max(MOST_QUERIES, 3 * depth) and len(path) <= unmasked:
            queries = first + np.arange(-depth, rows).clip(0)
            groups.append(Group(queries[None], path[None].astype(np.int64), None))
            order[first : first + rows] = done + depth + np.arange(rows)
            done += len(path)
            continue
        for at in range(0, rows, MOST_QUERIES):
            count = min(MOST_QUERIES, rows - at)
            pieces.append((first + at, count, path[: depth + at + count]))
    for tiles in _batched(_tiles(iter(pieces)), call_cost, most_keys):
        groups.append(_group(tiles))
        for each in tiles:
            order[each.start : each.start + each.queries] = done + np.arange(each.queries)
            done += tiles[0].queries
    return Tiling(groups, order)
