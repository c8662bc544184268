"""A result's numbers as the rows that a chart draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from syco.errors import SycoError
from syco.queries import tidy
from syco.queries.results import shows_wording_interval, with_displayed_ends
from syco.report.phrases import KINDS

_DIGITS = 5


@dataclass
class Records:
    rows: list[dict[str, Any]]
    menus: dict[str, list[Any]] = field(default_factory=dict)
    """The labels of each dimension that has no axis. The first is shown to begin with."""
    valid: bool = True
    over_wordings: bool = False
    """Whether some intervals are those over wordings."""

    def labels(self, name: str) -> list[Any]:
        """The values of a field, in order of appearance."""
        return list(dict.fromkeys(row[name] for row in self.rows if name in row))


def records(
    result: xr.Dataset, series: Mapping[str, str], axes: Sequence[str], extra: Sequence[str] = ()
) -> Records:
    """A row for each defined value of the variables in `series`, which maps captions to names.

    A row has its labels, `value`, `low` and `high` where there is an interval, those of `extra`
    that the result has, and with several series the caption as `series`.
    """
    if not isinstance(result, xr.Dataset):
        raise SycoError("A figure takes a query's whole result: an xarray.Dataset.")
    series = {caption: name for caption, name in series.items() if name in result} or series
    if lacking := [name for name in (*series.values(), *axes) if name not in result.variables]:
        known = ", ".join(map(str, [*result.dims, *result.data_vars]))
        raise SycoError(f"This figure needs {lacking[0]!r}, and the result has only: {known}.")
    over_wordings = any(shows_wording_interval(result, name).any() for name in series.values())
    result = with_displayed_ends(result, series.values())
    result = result.expand_dims([axis for axis in axes if not result[axis].dims])
    fields = [
        {"value": name, "low": f"{name}_low", "high": f"{name}_high"} | {e: e for e in extra}
        for name in series.values()
    ]
    fields = [
        {key: name for key, name in each.items() if name in result.variables} for each in fields
    ]
    valid = "valid" not in result or bool(result["valid"].all())
    result = result[list({name for each in fields for name in each.values()})].compute()
    found = Records([], valid=valid, over_wordings=over_wordings)
    for dim, size in result.sizes.items():
        if dim not in axes and size > 1:
            found.menus[str(dim)] = _plain(result[dim].values)
    shown = {dim: result[dim].values for dim in (*axes, *found.menus) if dim in result.dims}
    result = result.squeeze([dim for dim in result.dims if dim not in shown])
    for caption, each in zip(series, fields, strict=True):
        part = xr.Dataset({key: result[name].variable for key, name in each.items()}, shown)
        columns = {name: _plain(values) for name, values in tidy.columns(part).items()}
        if "kind" in columns:
            columns["_kind"], columns["kind"] = columns["kind"], _worded(columns["kind"])
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        named = {"series": caption} if caption else {}
        found.rows += [named | row for row in rows if row["value"] is not None]
    if "layer" in found.menus:
        # A layer without heads would give an empty figure.
        drawn = set(found.labels("layer"))
        layers = found.menus["layer"]
        found.menus["layer"] = [layer for layer in layers if layer in drawn] or layers
    if "kind" in found.menus:
        found.menus["kind"] = _worded(found.menus["kind"])
    return found


def _worded(kinds: Sequence[str]) -> list[str]:
    return [KINDS.get(kind, kind) for kind in kinds]


def _plain(values: np.ndarray) -> list[Any]:
    """JSON's values. A page is much smaller without digits that nobody reads."""
    if values.dtype.kind != "f":
        return [None if pd.isna(value) else value for value in values.tolist()]
    finite = np.isfinite(values).tolist()
    pairs = zip(values.tolist(), finite, strict=True)
    return [_rounded(value) if known else None for value, known in pairs]


def _rounded(value: float) -> float:
    """A value that would end in 5 keeps all its digits, or a tooltip might round it wrongly."""
    text = f"{value:.{_DIGITS}g}"
    return value if text.partition("e")[0].endswith("5") else float(text)
