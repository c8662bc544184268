"""Results as aligned text."""

import shutil
import textwrap
from collections.abc import Iterator

import numpy as np
import xarray as xr

from syco.terminal import plain
from syco.queries import registry, tidy

_SIDEWAYS = 6
"""A table with at most this many rows, and more variables than that, has a line per variable."""


def print_listing() -> None:
    names = registry.families()
    indent = max(map(len, names)) + 4
    width = max(shutil.get_terminal_size().columns, indent + 40)
    for family in registry.FAMILIES:
        print(f"{family.capitalize()}:")
        for name in (name for name in names if names[name] == family):
            lead, summary = f"  {name}".ljust(indent), registry.find(name).summary
            print(
                textwrap.fill(summary, width, initial_indent=lead, subsequent_indent=" " * indent)
            )


def as_text(result: xr.Dataset) -> str:
    """One table for each set of dimensions, with intervals beside their estimates."""
    tidy.check_rows(result)
    return "\n".join(_table(part) for part in tidy.by_dimensions(result.compute()))


def _table(part: xr.Dataset) -> str:
    values = tidy.columns(
        part.reset_coords([c for c in part.coords if c != "kind" and c not in part.dims], drop=True)
    )
    columns = list(_columns(values))
    rows = len(columns[0]) - 1
    lines = columns if rows <= _SIDEWAYS < len(columns) else list(zip(*columns, strict=True))
    # A last cell pads nothing, so a long sentence there does not widen the other lines.
    lines = [list(line) for line in lines]
    for line in lines:
        while len(line) > 1 and not line[-1]:
            line.pop()
    count = max(map(len, lines))
    widths = [
        max((len(line[n]) for line in lines if n < len(line) - 1), default=0) for n in range(count)
    ]
    return "".join("  ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in lines)


def _columns(values: dict[str, np.ndarray]) -> Iterator[list[str]]:
    """Each column as text under its name. Text that is empty throughout is left out."""
    bounded = {name for name in values if {f"{name}_low", f"{name}_high"} <= values.keys()}
    for name, column in values.items():
        if name.removesuffix("_low") in bounded - {name} or name.removesuffix(
            "_high"
        ) in bounded - {name}:
            continue
        cells = [_cell(value) for value in column.tolist()]
        if name in bounded:
            bounds = zip(cells, values[f"{name}_low"], values[f"{name}_high"], strict=True)
            cells = [c if np.isnan(a) else f"{c} [{_cell(a)}, {_cell(b)}]" for c, a, b in bounds]
        if any(cells) or not cells:
            yield [plain(name), *cells]


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"
    return plain(str(value)).replace("\n", "\\n").replace("\t", " ")
