"""The one list of queries, behind the accessor, the command line, the report and the reference.

A query is a module of `behaviour` or `geometry` that holds a function of the module's own name,
decorated with `@query`. Modules load on demand, so one query does not pay for another's imports.
"""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module

import xarray as xr

from syco.errors import SycoError

FAMILIES = ("behaviour", "geometry")


@dataclass(frozen=True)
class Query:
    function: Callable[..., xr.Dataset]
    variables: Mapping[str, str]
    """Each variable that the result may have, with its meaning."""

    def __call__(self, ds: xr.Dataset, /, *args: object, **options: object) -> xr.Dataset:
        result = self.function(ds, *args, **options)
        for name, variable in result.data_vars.items():
            variable.attrs["long_name"] = self.variables[str(name)]
        return result


def query(**variables: str) -> Callable[[Callable[..., xr.Dataset]], Query]:
    """Declare a query and its variables. Its docstring is its entry in the reference."""
    return lambda function: Query(function, variables)


@cache
def families() -> dict[str, str]:
    """Each query's name, with its family."""
    return {
        module.name: family
        for family in FAMILIES
        for module in pkgutil.iter_modules(import_module(f"syco.queries.{family}").__path__)
        if not module.name.startswith("_")
    }


def find(name: str) -> Query:
    if name not in families():
        raise SycoError(f"There is no query {name!r}. Choose from: {', '.join(families())}.")
    found: Query = getattr(import_module(f"syco.queries.{families()[name]}.{name}"), name)
    return found
