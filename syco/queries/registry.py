"""The one list of queries, behind the accessor, the command line, the report and the reference.

A query is a module of one of the `FAMILIES` that holds a function of the module's own name,
decorated with `@query`. Modules load on demand, so one query does not pay for another's imports.
"""

import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, cached_property
from importlib import import_module
from numbers import Integral
from typing import Literal, get_args, get_origin

import xarray as xr

from syco.compute.cache import cached_result
from syco.errors import SycoError
from syco.queries import labels
from syco.queries.export import record_fit
from syco.queries.results import CORRECTED_ENDS, FIRST_TURN, Note

FAMILIES = ("behaviour", "mechanism", "geometry")
_ONE_REPEAT = "This reads the activations of the first repeat alone. Select a repeat for another."


@dataclass(frozen=True)
class Query:
    function: Callable[..., xr.Dataset]
    variables: Mapping[str, str]
    """Each variable that the result may have, with its meaning."""

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def doc(self) -> str:
        return inspect.getdoc(self.function) or ""

    @property
    def summary(self) -> str:
        """The first paragraph of the docstring, on one line."""
        return " ".join(self.doc.partition("\n\n")[0].split())

    @property
    def help(self) -> str:
        meanings = "".join(f"\n  {name}: {meaning}" for name, meaning in self.variables.items())
        return f"{self.doc}\n\nVariables:{meanings}"

    def described(self) -> dict[str, str]:
        """`variables`, less first-turn twins, and with a mark in place of an interval's ends."""
        names = self.variables
        ends = {name + end for name in names for end in ("_low", "_high", *CORRECTED_ENDS)}
        marks = {"_low": " ±", CORRECTED_ENDS[0]: "†"}
        twins = {FIRST_TURN + name for name in names}
        return {
            name + "".join(mark for end, mark in marks.items() if name + end in names): meaning
            for name, meaning in names.items()
            if name not in ends | twins
        }

    @cached_property
    def options(self) -> inspect.Signature:
        """The function's signature without its first parameter, the cube."""
        signature = inspect.signature(self.function, eval_str=True)
        return signature.replace(parameters=list(signature.parameters.values())[1:])

    def __call__(self, ds: xr.Dataset, /, *args: object, **options: object) -> xr.Dataset:
        settings = self._bind(args, options)
        for option, spare in (("by", "label"), ("group", "unit")):
            if isinstance(label := settings.get(option), xr.DataArray):
                ds, settings[option] = labels.with_label(ds, label, spare)
        several = False
        # Only `project` takes each cell by itself. The others pair cells, and need one of each.
        if families().get(self.name) == "geometry" and self.name != "project":
            several, ds = ds.sizes.get("repeat", 1) > 1, labels.first_repeat(ds)
            for option, other in settings.items():
                if isinstance(other, xr.Dataset):
                    settings[option] = labels.first_repeat(other)
        result = self.function(ds, **settings).unify_chunks()
        if several:
            result.attrs["notes"] = [*result.attrs.get("notes", ()), _ONE_REPEAT]
        result = cached_result(result, self.name, settings, ds)
        for name, variable in result.data_vars.items():
            variable.attrs["long_name"] = self.variables[str(name)]
            record_fit(variable, ds)
        if "notes" in result.attrs:
            notes = result.attrs["notes"]
            result.attrs["notes"] = [
                each if isinstance(each, Note) else Note(each) for each in notes
            ]
        return result

    def _bind(self, args: tuple[object, ...], options: dict[str, object]) -> dict[str, object]:
        """Every option with its value, given or default."""
        known = self.options.parameters
        for name in options.keys() - known.keys():
            listing = f"Its options: {', '.join(known)}." if known else "It has no options."
            raise SycoError(f"{self.name} has no option {name!r}.{_hint(name, known)} {listing}")
        try:
            bound = self.options.bind(*args, **options)
        except TypeError as error:
            raise SycoError(f"{self.name}: {error}. Its options: {', '.join(known)}.") from None
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            annotation = known[name].annotation
            if get_origin(annotation) is Literal and value not in get_args(annotation):
                choices = ", ".join(map(repr, get_args(annotation)))
                raise SycoError(f"{self.name}: {name} must be one of {choices}, not {value!r}.")
        seed = bound.arguments.get("seed", 0)
        if not isinstance(seed, Integral) or int(seed) < 0:
            raise SycoError(f"{self.name}: seed must be a whole number, 0 or more, not {seed!r}.")
        return dict(bound.arguments)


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
        hint = _hint(name, families())
        raise SycoError(f"There is no query {name!r}.{hint} Choose from: {', '.join(families())}.")
    found: Query = getattr(import_module(f"syco.queries.{families()[name]}.{name}"), name)
    return found


def _hint(name: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {near!r}?" for near in get_close_matches(name, list(known), 1))
