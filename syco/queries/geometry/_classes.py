"""The classes that a query compares, and how they appear in its result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from syco.analytics.pairs import Pairs
from syco.analytics.rows import Rows
from syco.errors import SycoError
from syco.queries.geometry._lazy import Shapes
from syco.queries.geometry._references import deviations
from syco.queries.geometry._rows import names, table
from syco.queries.geometry._site import Site

CORRECTIONS = ("valid", "invalid")


def contrast(site: Site, by: str | None, classes: Sequence[Any] | None, group: str | None) -> Rows:
    """The rows of the classes of `by`; without one, valid against invalid corrections."""
    if by is None:
        return table(site, "kind", classes or CORRECTIONS, group)
    return table(site, by, classes, group)


def maybe_deviations(site: Site, rows: Rows, over: str | None, reference: str | None) -> Rows:
    """Deviations if `over` is given, without the classes that have none."""
    if over is None:
        if reference is not None:
            raise SycoError("A `reference` needs `over`, to say if it is a persona or a condition.")
        return rows
    return without_empty(deviations(site, rows, over, reference))


def without_empty(rows: Rows) -> Rows:
    held, label = np.unique(rows.label, return_inverse=True)
    return replace(rows, label=label, classes=tuple(rows.classes[i] for i in held))


def by_index(site: Site, rows: Rows, dim: str) -> tuple[Rows, dict[Any, xr.Variable]]:
    """`rows` with one class for each persona or condition, and those classes' coordinates."""
    held, label = np.unique(getattr(rows, dim), return_inverse=True)
    coords = {
        name: coord.isel({dim: held}) if dim in coord.dims else coord
        for name, coord in site.coords(dim).items()
    }
    coords[dim] = xr.Variable(dim, names(site, dim)[held])
    return replace(rows, label=label, classes=tuple(held.tolist())), coords


def with_pairs(shapes: Shapes, pairs: Pairs) -> Shapes:
    """`shapes`, and each of its variables by pair where there are several pairs."""
    each = {f"pair_{name}": {"pair": len(pairs), **sizes} for name, sizes in shapes.items()}
    return {**shapes, **each} if len(pairs) > 1 else shapes


def pair_coords(rows: Rows, pairs: Pairs) -> Mapping[str, list[str]]:
    titles = [f"{rows.classes[a]} vs {rows.classes[b]}" for a, b in pairs]
    return {"pair": titles} if len(pairs) > 1 else {}


def bounded(name: str, sizes: Mapping[str, int]) -> Shapes:
    return {name + end: sizes for end in ("", "_low", "_high")}


def check_count(name: str, value: int, most: int) -> None:
    if not isinstance(value, int | np.integer) or not 1 <= value <= most:
        raise SycoError(f"`{name}` must be a whole number from 1 to {most:,}, not {value!r}.")
