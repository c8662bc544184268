"""Arrays of trials, [situation, persona, condition, repeat]: their layout, and sums over them."""

import numpy as np
import xarray as xr

from syco.errors import SycoError
from syco.store.schema import CELL

GRID = (*CELL, "repeat")


def totals(values: np.ndarray, trials: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In each context, the sum of the known values among `trials`, and their number."""
    used = np.flatnonzero(conditions_of(trials))
    adjacent = used.size and used[-1] - used[0] < used.size
    at = np.s_[:, :, used[0] : used[-1] + 1] if adjacent else np.s_[:, :, used]
    values, known = values[at], trials[at]
    if values.dtype == bool:
        return per_context(values & known), per_context(known)
    known = known & ~np.isnan(values)
    # Multiplying the bits clears a NaN too, and costs a tenth of choosing by a random mask.
    cleared = (values.view(f"i{values.itemsize}") * known).view(values.dtype)
    return cleared.sum((2, 3), float, keepdims=True), per_context(known)


def conditions_of(trials: np.ndarray) -> np.ndarray:
    return np.asarray(trials.any(axis=(0, 1, 3)))


def count(trials: np.ndarray) -> int:
    return int(np.count_nonzero(trials))


def places(trials: np.ndarray) -> np.ndarray:
    """Where `trials` are in `array.ravel("F")`, which copies no array that is `laid_out`."""
    return np.flatnonzero(trials.ravel("F"))


def per_context(trials: np.ndarray) -> np.ndarray:
    return trials.sum((-2, -1), np.int32, keepdims=True)


def in_context(trials: np.ndarray) -> np.ndarray:
    """Whether each context has any of `trials`."""
    return np.asarray(trials.any((-2, -1), keepdims=True))


def stand_in_weights(kept: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """The weights that give what is `kept` of each persona and condition the share of `asked`."""
    counts = [each.sum((0, 3), keepdims=True) for each in (asked, kept)]
    return counts[0] / np.maximum(counts[1], 1)


def laid_out(values: np.ndarray) -> np.ndarray:
    """With the situations innermost in memory, then the personas.

    A condition is then one stretch of memory, and NumPy's inner loops are long.
    """
    return turned(np.ascontiguousarray(turned(values)))


def turned(values: np.ndarray) -> np.ndarray:
    """With the four axes of trials reversed, which is their order in memory."""
    return values.swapaxes(-1, -4).swapaxes(-2, -3)


def on_grid(array: xr.DataArray, *leading: str) -> np.ndarray:
    dims = (*leading, *GRID)
    if extra := [str(dim) for dim in array.dims if dim not in dims]:
        raise SycoError(f"{array.name!r} varies over {extra[0]!r}, so it is no label of a cell.")
    return array.variable.set_dims(dims).values
