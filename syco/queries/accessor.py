"""`ds.syco`: every registered query as a method."""

from collections.abc import Callable
from functools import partial

import xarray as xr

from syco.queries import registry


class SycoAccessor:
    def __init__(self, ds: xr.Dataset) -> None:
        self._ds = ds

    def __getattr__(self, name: str) -> Callable[..., xr.Dataset]:
        if name not in registry.families():
            raise AttributeError(name)
        return partial(registry.find(name), self._ds)
