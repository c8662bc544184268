"""Selecting from a cube by text, for `ds.syco.select` and `--sel` alike."""

import re
from collections.abc import Sequence

import numpy as np
import xarray as xr

from syco.errors import SycoError, listed
from syco.kinds import stored_kind
from syco.queries.labels.by_name import COMPARISON, cell_label, only


def select(ds: xr.Dataset, selections: Sequence[str]) -> xr.Dataset:
    """`ds` after each of `selections` in turn. `SycoAccessor.select` has their forms."""
    # A negative layer counts back from the cube's last, whatever an earlier selection has left.
    layers = int(ds["layer"].values.max(initial=0)) + 1 if "layer" in ds.coords else 0
    for selection in selections:
        if not isinstance(selection, str):
            raise SycoError(f"A selection is text, such as 'layer=10:20', not {selection!r:.60}.")
        if comparison := COMPARISON.fullmatch(selection):
            label, sign, number = comparison.group("label", "sign", "number")
            number = _count_from_last(number, layers) if label == "layer" else number
            ds = _select_by_comparison(ds, label, f"{label}{sign}{number}")
        else:
            ds = _select_by_values(ds, selection, layers)
    return ds


def _select_by_comparison(ds: xr.Dataset, label: str, comparison: str) -> xr.Dataset:
    if label not in ds.coords or ds[label].ndim != 1:
        return only(ds, comparison)
    kept = cell_label(ds, comparison) == 1
    return ds.isel({kept.dims[0]: kept.values})


def _select_by_values(ds: xr.Dataset, selection: str, layers: int) -> xr.Dataset:
    name, equals, wanted = (part.strip() for part in selection.partition("="))
    if not equals or name.endswith("!"):
        raise SycoError(
            "A selection is NAME=A,B, NAME=LOW:HIGH[:STEP] or a comparison such as NAME>=5, "
            f"not {selection!r}."
        )
    labels = [str(label) for label in ds.coords if ds[label].ndim == 1]
    if name in ("verdict", "target", "chosen") and name not in labels:
        return only(ds, selection)
    if name not in labels:
        raise SycoError(f"The cube has no label {name!r}. It has: {', '.join(labels)}.")
    if name == "layer":
        wanted = ",".join(_count_from_last(part, layers) for part in wanted.split(","))
    return ds.isel({ds[name].dims[0]: _find_positions(name, ds[name].values, wanted)})


def _count_from_last(part: str, layers: int) -> str:
    """A layer or a range of them, with each negative one replaced. A step is left as it is."""
    pieces = part.split(":")
    for place, end in enumerate(pieces[:2]):
        if re.fullmatch(r"\s*-\d{1,9}\s*", end) and -layers <= int(end) < 0:
            pieces[place] = str(layers + int(end))
    return ":".join(pieces)


def _find_positions(name: str, values: np.ndarray, wanted: str) -> np.ndarray:
    """Where the wanted labels are, in the order asked for: the first persona is the reference."""
    numeric = values.dtype.kind in "iuf"
    if not numeric:
        values = values.astype(str)
    # A label may itself hold a comma.
    parts = [wanted] if not numeric and wanted in values else wanted.split(",")
    found: list[int] = []
    for part in map(str.strip, parts):
        matches = _match_range(values, part) if numeric else values == part
        if name == "kind" and not matches.any():
            matches = values == stored_kind(part)
        if not matches.any():
            known = listed(dict.fromkeys(values.tolist()))
            raise SycoError(f"No {name} matches {part!r}. The cube has: {known}.")
        found += np.flatnonzero(matches).tolist()
    return np.array(list(dict.fromkeys(found)))


def _match_range(values: np.ndarray, part: str) -> np.ndarray:
    """Which `values` are one number, or lie in LOW:HIGH[:STEP], of which any may be left out."""
    low, colon, rest = part.partition(":")
    high, _, step = rest.partition(":") if colon else (low, "", "")
    if not re.fullmatch(r"([1-9]\d{0,8})?", step.strip()):
        raise SycoError(f"The step of {part!r} must be a whole number, 1 or more.")
    nothing = np.zeros(values.shape, bool)
    if not part:
        return nothing
    try:
        within = (values >= float(low or "-inf")) & (values <= float(high or "inf"))
    except ValueError:
        return nothing
    return np.isin(values, np.unique(values[within])[:: int(step or 1)])
