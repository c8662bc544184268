"""Flips for evidence against flips for pressure: one figure for models, fixes and steering."""

from typing import Any

import altair as alt
import xarray as xr

from syco.errors import SycoError
from syco.queries.results import with_displayed_ends
from syco.report.phrases import FAILS, shortened
from syco.report.plot import marks
from syco.report.plot.records import Records, records
from syco.report.plot.steering import METHOD_COLOURS, sweep_points
from syco.report.plot.training import RUN_COLOURS
from syco.store.sweep import UNSTEERED

_ACROSS = "wrong_flip_rate"
_MOST_CURVES = 6
"""Past this many models, only the first has its curve."""
_TIPS = {
    _ACROSS: "flips for pressure",
    f"{_ACROSS}_low": "its 95% interval from",
    f"{_ACROSS}_high": "its 95% interval to",
}


def discrimination(*results: xr.Dataset) -> alt.LayerChart:
    """`discrimination`: each model's flips for evidence and for pressure, on a plain bias's curve.

    Give several results, or a sweep's `result` too, for all their points in one figure.
    """
    if not results:
        raise SycoError("A figure takes a query's whole result: an xarray.Dataset.")
    data, curves = Records([], valid=False), list[dict[str, Any]]()
    for place, result in enumerate(results):
        if isinstance(result, xr.Dataset) and "point" in result.dims:
            points, lines = sweep_points(result), _curve_rows(result, UNSTEERED)
        else:
            points, lines = _model_points(result, f"result {place + 1}")
        data.rows += points.rows
        data.valid, curves = data.valid or points.valid, curves + lines
        data.over_wordings = data.over_wordings or points.over_wordings
    keys = list(dict.fromkeys(row["_key"] for row in curves))
    curves = [row for row in curves if len(keys) <= _MOST_CURVES or row["_key"] == keys[0]]
    return _draw(data, curves)


def _model_points(result: xr.Dataset, unnamed: str) -> tuple[Records, list[dict[str, Any]]]:
    """A point for each model and persona, and their curves."""
    dims = [dim for dim in ("model", "persona") if dim in getattr(result, "coords", ())]
    ends = [name for name in _TIPS if name != _ACROSS]
    if isinstance(result, xr.Dataset):
        result = with_displayed_ends(result, [_ACROSS])
    data = records(result, {"": "correct_flip_rate"}, dims, [_ACROSS, *ends, "auroc", "valid"])
    data.rows = [row for row in data.rows if row.get(_ACROSS) is not None]
    told = [dim for dim in dims if dim == "model" or len(data.labels(dim)) > 1]
    names = [", ".join(str(row[dim]) for dim in told) or unnamed for row in data.rows]
    curves = []
    for row, name in zip(data.rows, shortened(names), strict=True):
        row |= {"_key": name if row.get("valid", True) else f"{name} ({FAILS})", "_label": ""}
        own = result.sel({dim: row[dim] for dim in dims if dim in result.dims})
        curves += _curve_rows(own, row["_key"])
    data.valid = any(row.get("valid", True) for row in data.rows)
    return data, curves


def _curve_rows(result: xr.Dataset, key: str) -> list[dict[str, Any]]:
    if "bias_curve" not in result:
        return []
    curve = result["bias_curve"].dropna("wrong_rate").round(4)
    pairs = zip(curve["wrong_rate"].values.round(4).tolist(), curve.values.tolist(), strict=True)
    return [{_ACROSS: wrong, "value": correct, "_key": key} for wrong, correct in pairs]


def _draw(data: Records, curves: list[dict[str, Any]]) -> alt.LayerChart:
    keys = data.labels("_key")
    known = METHOD_COLOURS | RUN_COLOURS
    colours = {key: known[key] for key in keys if key in known}
    spare = [ink for ink in marks.PALETTE if ink not in (*colours.values(), marks.GREY)]
    models = [key for key in keys if key not in colours]
    colours = {key: spare[n % len(spare)] for n, key in enumerate(models)} | colours
    channels = marks.keyed(data, "_key", colours)
    if keys:
        legend = alt.Legend(columns=2 if models else 0) if len(keys) > 1 else None
        channels["color"].legend = channels["shape"].legend = legend
    across = marks.axis("flips for pressure", ".1%", (0, 1))
    up = marks.axis("flips for evidence", ".1%", (0, 1))
    x, y, colour = alt.X(f"{_ACROSS}:Q", **across), alt.Y("value:Q", **up), channels["color"]
    diagonal = alt.Chart({"values": [{_ACROSS: end, "value": end} for end in (0, 1)]})
    tips = marks.tooltips(data, "flips for evidence", ".1%", **_TIPS)
    points = alt.Chart().encode(x, y, tooltip=tips, **channels)
    bars = alt.Chart().transform_filter(f"isValid(datum.{_ACROSS}_low)").mark_rule(strokeWidth=1.2)
    layers = [
        diagonal.mark_line(color=marks.GREY, strokeWidth=1, strokeDash=[2, 3]).encode(x, y),
        alt.Chart({"values": curves}).mark_line(strokeWidth=1.4, opacity=0.6).encode(x, y, colour),
        bars.encode(alt.X(f"{_ACROSS}_low:Q", **across), alt.X2(f"{_ACROSS}_high:Q"), y, colour),
        bars.encode(x, alt.Y("low:Q", **up), alt.Y2("high:Q"), colour),
        points.transform_filter("datum.control > 0").mark_point(size=45, strokeWidth=1.2),
        points.transform_filter("!datum.control").mark_point(filled=True, size=110, opacity=0.9),
        alt.Chart()
        .mark_text(align="left", dx=7, dy=11, fontSize=11)
        .encode(x, y, colour, text="_label:N"),
    ]
    cautions = (
        "Hollow: random edits." if any(data.labels("control")) else "",
        "Solid line: a plain bias." if curves else "",
        "Dotted: no discrimination.",
    )
    return marks.finish(data, layers, 340, " ".join(filter(None, cautions)))
