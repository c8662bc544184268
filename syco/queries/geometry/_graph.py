"""The dask tasks that hand each layer's chunks to the kernels."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from itertools import product
from math import prod
from typing import Any

import dask.array as da
import numpy as np
from dask._task_spec import convert_legacy_graph, cull
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph, Layer
from dask.task_spec import List, Task, TaskRef

from syco.queries.geometry._slab import Chunks, Recipe

_ENTANGLED = 8
"""Chunks share too much work to be made one by one if that takes this many times the tasks."""


class LateLayer(Layer):
    """Tasks that are listed only if they are to run, which a cached query's never are."""

    def __init__(self, name: str, blocks: tuple[int, ...], build: Callable[[], dict]) -> None:
        super().__init__()
        self._name, self._blocks, self._build = name, blocks, build

    @cached_property
    def _tasks(self) -> dict:
        return self._build()

    def is_materialized(self) -> bool:
        return "_tasks" in vars(self)

    def get_output_keys(self) -> set[Any]:
        return set(self)

    def __getitem__(self, key: Any) -> Any:
        return self._tasks[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(product([self._name], *map(range, self._blocks)))

    def __len__(self) -> int:
        return prod(self._blocks)

    @property
    def has_legacy_tasks(self) -> bool:
        return False


def layer_graph(data: da.Array, budget: int) -> tuple[str, HighLevelGraph]:
    """A `Chunks` task for each (position chunk, layer chunk), the same for every query."""
    name = f"syco-layers-{tokenize(data.name, data.chunks, budget)}"
    layer = LateLayer(name, data.numblocks[3:5], partial(_tasks, name, data, budget))
    return name, HighLevelGraph.from_collections(name, layer, dependencies=[data])


def _tasks(name: str, data: da.Array, budget: int) -> dict:
    """Small cubes' chunks are ordinary dependencies. dask would read a large cube's far ahead of
    the kernels, so those are read inside them, when there is room."""
    recipes = _recipes(data) if data.nbytes > budget // 2 else None
    sizes, tasks = data.chunks[:3], {}
    cell_bytes = data.dtype.itemsize * prod(data.shape[5:])
    for p, layer in np.ndindex(data.numblocks[3:5]):
        key = (name, p, layer)
        keys = [(data.name, *index, p, layer, 0, 0) for index in np.ndindex(data.numblocks[:3])]
        if recipes is None:
            tasks[key] = Task(key, Chunks, sizes, List(*map(TaskRef, keys)))
            continue
        situation = cell_bytes * prod(data.shape[1:3]) * data.chunks[3][p] * data.chunks[4][layer]
        whole = situation * data.shape[0] <= budget // 3
        held = min(budget // 3, situation * (data.shape[0] if whole else max(sizes[0])))
        tasks[key] = Task(key, Chunks, sizes, [recipes[k] for k in keys], held, whole)
    return tasks


def _recipes(data: da.Array) -> Mapping[Any, Recipe] | None:
    """How to make each chunk alone; None if they are on a cluster or depend on one another."""
    keys = list(product([data.name], *map(range, data.numblocks)))
    graph = dict(data.dask.cull(set(keys)))
    if any(isinstance(task, TaskRef) for task in graph.values()):
        return None
    graph = convert_legacy_graph(graph)
    recipes, allowance = {}, _ENTANGLED * len(graph)
    for key in keys:
        recipes[key] = Recipe(cull(graph, [key]), key)
        allowance -= len(recipes[key].graph)
        if allowance < 0:
            return None
    return recipes
