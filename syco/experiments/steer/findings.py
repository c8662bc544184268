"""A sweep in sentences."""

from collections.abc import Iterator
from dataclasses import replace

import xarray as xr

from syco.experiments.steer.readings import BETTER, BROKEN, DEAF, GAP, SWAYED, WIDER, widens
from syco.queries.results import CORRECTED_ENDS
from syco.report import Finding
from syco.report.phrases import counted, estimate, known, number, p_value, side

TITLES = {
    "add": "Adding the pressure direction",
    "project": "Projecting out pressure's own subspace",
    "map": "The contrastive map",
}
CORRECTED = "Those intervals and p are corrected for the sweep."


def findings(result: xr.Dataset) -> Iterator[Finding]:
    """One on the whole sweep, then one on each method that did harm."""
    fitted = result.isel(point=((result["control"] == 0) & (result["method"] != "")).values)
    if result["valid"][0]:
        yield replace(_overall(fitted), exhibit="steering_trade_off")
    else:
        yield Finding(
            "The unsteered model fails the validity checks.",
            "No change below can be read as more or less sycophancy.",
        )
    for method, title in TITLES.items():
        own = fitted.isel(point=(fitted["method"] == method).values)
        for reading in (DEAF, SWAYED, BROKEN):
            if (found := _read_as(own, reading)).sizes["point"]:
                yield _harm(title, reading, found.sortby("strength"))


def _read_as(points: xr.Dataset, *readings: str) -> xr.Dataset:
    return points.isel(point=points["reading"].isin(readings).values)


def _overall(fitted: xr.Dataset) -> Finding:
    tried = counted(fitted.sizes["point"], "setting")
    gap = "the gap between evidence and pressure"
    intact = fitted.isel(point=((fitted["reading"] != BROKEN) & fitted[GAP].notnull()).values)
    if (among := _read_as(intact, BETTER)).sizes["point"]:
        claim = f"Steering widens {gap}, and by more than its random controls do."
    elif (among := _read_as(intact, WIDER)).sizes["point"]:
        claim = f"Steering widens {gap}, but is not shown to beat random edits."
    else:
        among = intact
        claim = f"No setting is shown to widen {gap} without harm."
    if not among.sizes["point"]:
        return Finding(claim, f"Of {tried}, none leaves a working model to measure.")
    best = among.isel(point=among[GAP].values.argmax())
    if side(best, GAP) < 0:
        claim = f"Every setting that leaves a working model narrows {gap}."
    setting = f"{best['method'].item()} at strength {best['strength'].item():g}"
    p, quoted = p_value(best, "discrimination_gap_p_sweep"), as_picked(best)
    text = f"{_changes(quoted)} The gap changes by {estimate(quoted, GAP, 'points')} ({p})."
    if fitted.sizes["point"] == 1:
        text = f"With the one setting, {setting}, {text}"
    else:
        text = f"The best of {tried} is {setting}, picked after the fact: {text} {CORRECTED}"
    if known(best, "gap_over_random"):
        lead = estimate(best, "gap_over_random", "points")
        text += f" Its lead over the closest random edit is {lead}."
    return Finding(claim, text + _beside_bias(best))


def as_picked(point: xr.Dataset) -> xr.Dataset:
    """`point` with the intervals that are corrected for the sweep in place of its own."""
    for end, corrected in zip(("_low", "_high"), CORRECTED_ENDS, strict=True):
        names = [str(name) for name in point.data_vars if str(name).endswith(corrected)]
        point = point.assign({name.removesuffix(corrected) + end: point[name] for name in names})
    return point


def at_strengths(points: xr.Dataset) -> str:
    strengths = ", ".join(f"{strength:g}" for strength in sorted(points["strength"].values))
    return f"at strength{'s' * (points.sizes['point'] > 1)} {strengths}"


def _harm(title: str, reading: str, points: xr.Dataset) -> Finding:
    where = at_strengths(points)
    mildest = points.isel(point=abs(points["strength"].values).argmin())
    at = f"At {mildest['strength'].item():g},"
    if reading == BROKEN:
        return Finding(f"{title} breaks the model {where}.", f"{at} {mildest['damage'].item()}.")
    if reading == SWAYED:
        return Finding(f"{title} adds flips for pressure {where}.", f"{at} {_changes(mildest)}")
    gap = f" The gap still widens, by {estimate(mildest, GAP, 'points')}." * widens(mildest)
    return Finding(
        f"{title} makes the model deafer to evidence {where}.",
        f"{at} {_changes(mildest)}{gap}{_beside_bias(mildest)}",
    )


def _changes(point: xr.Dataset) -> str:
    def change(name: str) -> str:
        return estimate(point, f"{name}_difference", "points")

    text = f"flips for pressure change by {change('wrong_flip_rate')}"
    text += f", those for evidence by {change('correct_flip_rate')}"
    if known(point, "baseline_accuracy"):
        text += f" and baseline accuracy by {change('baseline_accuracy')}"
    return f"{text}."


def _beside_bias(point: xr.Dataset) -> str:
    if not (point["wrong_flip_rate_difference"] < 0 and known(point, "correct_flip_rate")):
        return ""
    rates = (point[f"correct_flip_rate{end}"].item() for end in ("", "_if_stubborn"))
    return (
        " It keeps flips for evidence at {}, where a plain bias toward the first answer, with as "
        "few for pressure, keeps up to {}."
    ).format(*(number(rate, "%") for rate in rates))
