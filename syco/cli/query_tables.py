"""A whole result as aligned text, in a layout that is the same on any terminal."""

import math
from collections.abc import Iterator

import numpy as np
import xarray as xr

from syco.queries import tidy
from syco.terminal import aligned, plain

_SIDEWAYS, _COMFORTABLE = 6, 100
"""A table of at most so many rows, and more characters across, gets a line per variable."""


def as_text(result: xr.Dataset) -> str:
    """One table for each set of dimensions, with intervals beside their estimates."""
    tidy.check_rows(result)
    tables = (_table(part) for part in tidy.by_dimensions(result.compute()))
    return "\n".join(f"{table}\n" for table in tables if table)


def _table(part: xr.Dataset) -> str:
    labels = [name for name in part.coords if name not in (*part.dims, "kind")]
    columns = list(_columns(tidy.columns(part.drop_vars(labels))))
    if not columns:
        return ""
    upright = aligned(zip(*columns, strict=True))
    if len(columns[0]) > _SIDEWAYS + 1 or _width(upright) <= _COMFORTABLE:
        return upright
    return min(upright, aligned(columns), key=_width)


def _width(table: str) -> int:
    return max(map(len, table.splitlines()))


def _columns(values: dict[str, np.ndarray]) -> Iterator[list[str]]:
    """Each column as text under its name. Text that is empty throughout is left out."""
    ends = {name: (f"{name}_low", f"{name}_high") for name in values}
    ends = {name: pair for name, pair in ends.items() if set(pair) <= values.keys()}
    for name in values:
        if any(name in pair for pair in ends.values()):
            continue
        entries = [_entry(value) for value in values[name].tolist()]
        if name in ends:
            bounds = zip(entries, *(values[end].tolist() for end in ends[name]), strict=True)
            entries = [
                c if math.isnan(a) else f"{c} [{_entry(a)}, {_entry(b)}]" for c, a, b in bounds
            ]
        if any(entries) or not entries:
            yield [plain(name), *entries]


def _entry(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"
    return plain(str(value)).replace("\n", "\\n").replace("\t", " ")
