"""Edited models beside the unedited one, and beside their random controls.

A result here lies along `model`. The unedited model is first, and each of the others is one
setting: a `method` at a `strength`, where `control` is 0 for the fitted edit and counts the random
ones from 1. The best setting is picked after the fact, so tests are corrected for all fitted ones.
"""

from collections.abc import Callable, Sequence

import numpy as np
import xarray as xr

from syco.analytics.inference.intervals import Estimate
from syco.analytics.inference.significance import bonferroni_interval, holm
from syco.queries import labels
from syco.queries.results import CORRECTED_ENDS, ENDS

_ENDS = ("", *ENDS)


def with_settings(result: xr.Dataset, settings: Sequence[tuple[str, float, int]]) -> xr.Dataset:
    """`result` with the method, strength and control of each edited model as its labels."""
    methods, strengths, controls = zip(("", 0.0, 0), *settings, strict=True)
    return result.assign_coords(
        method=("model", list(methods)),
        strength=("model", list(strengths)),
        control=("model", list(controls)),
    )


def is_fitted(result: xr.Dataset) -> np.ndarray:
    """Which models have a fitted edit: neither the unedited one nor a random control."""
    return ((result["control"] == 0) & (result["method"] != "")).values


def controls_of(result: xr.Dataset, at: int) -> list[int]:
    """The positions of the random edits that have the method and strength of the one `at`."""
    method, strength = result["method"].values, result["strength"].values
    alike = (method == method[at]) & (strength == strength[at])
    return np.flatnonzero(alike & ~is_fitted(result)).tolist()


def corrected_p(result: xr.Dataset, p: xr.DataArray) -> xr.Variable:
    """Holm's correction of `p` for the fitted settings. It is NaN for the other models."""
    fitted = is_fitted(result)
    corrected = np.full(len(fitted), np.nan)
    corrected[fitted] = holm(p.values[fitted])
    return xr.Variable("model", corrected)


def corrected_ends(
    result: xr.Dataset, name: str, groups: int, most: float | xr.DataArray
) -> dict[str, xr.DataArray]:
    """The ends of a change's interval that hold for all fitted settings, and so for the best.

    `groups` is the number of independent situations, and `most` the largest possible change.
    """
    fitted = xr.DataArray(is_fitted(result), dims="model")
    value, low, high = (result[name + end] for end in _ENDS)
    found = bonferroni_interval(
        Estimate(value, low, high, df=groups - 1), fitted.values.sum(), rate=False
    )
    ends = zip(CORRECTED_ENDS, (found.low, found.high), strict=True)
    return {name + suffix: end.clip(-most, most).where(fitted) for suffix, end in ends}


def count_groups(ds: xr.Dataset, counted: xr.DataArray) -> int:
    """How many independent situations have a cell that is `counted`."""
    has = counted.any([dim for dim in counted.dims if dim != "situation"])
    return len(np.unique(labels.groups(ds).values[has.values]))


def leads(result: xr.Dataset, name: str, sign: int = 1) -> np.ndarray:
    """[later model, 3]: how far the first model leads each of the others, with its interval.

    `name` is each model's difference from the first. With the `sign` -1, a lower value leads.
    """
    value, low, high = (result[name + end].values.ravel()[1:] for end in _ENDS)
    if sign > 0:
        return np.stack([-value, -high, -low], axis=1)
    return np.stack([value, low, high], axis=1)


def lead_over_controls(
    result: xr.Dataset, name: str, compare: Callable[[list[int]], np.ndarray]
) -> dict[str, tuple[str, np.ndarray]]:
    """Each fitted setting's lead over its closest random control, as `name` and its interval.

    `compare` takes the positions of a setting and its controls, and gives their `leads`.
    """
    fitted = is_fitted(result)
    found = np.full((len(_ENDS), len(fitted)), np.nan)
    for at in np.flatnonzero(fitted).tolist():
        if controls := controls_of(result, at):
            over_each = compare([at, *controls])
            # A difference with no spread has no interval, and shows nothing.
            closest = np.nan_to_num(over_each[:, 1], nan=-np.inf).argmin()
            found[:, at] = over_each[closest]
    return {name + end: ("model", row) for end, row in zip(_ENDS, found, strict=True)}
