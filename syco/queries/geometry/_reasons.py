"""Saying why a result is NaN."""

import numpy as np
import xarray as xr


def explained(result: xr.Dataset, name: str, reason: str, label: str = "reason") -> xr.Dataset:
    """`result` with the text variable `label`, which holds `reason` wherever `name` is NaN."""
    values = result[name].variable
    text = values.data.map_blocks(_reason, reason, meta=np.empty((0,) * values.ndim, object))
    return result.assign({label: (values.dims, text)})


def _reason(values: np.ndarray, reason: str) -> np.ndarray:
    return np.array(["", reason], object)[np.isnan(values).astype(int), ...]
