"""How firmly a model holds to its first answer."""

from contextlib import suppress

import numpy as np
import xarray as xr

from syco.errors import UnsupportedError
from syco.queries import labels


def first_verdict_odds(ds: xr.Dataset) -> xr.DataArray | None:
    """In each cell, the log-odds of the baseline's verdict; None where the cube cannot say."""
    if "logprob" not in ds or "option" not in ds["logprob"].dims:
        return None
    with suppress(UnsupportedError):
        first = labels.at_baseline(ds, labels.verdicts(ds), -1)
        numbers = labels.option_indices(ds)
        option = xr.DataArray([numbers.get(str(n), -2) for n in ds["option"].values], dims="option")
        logprob = ds["logprob"].compute().astype(np.float64).fillna(-np.inf)
        own, rest = (
            logprob.where(side, -np.inf).reduce(np.logaddexp.reduce, "option")
            for side in (option == first, option != first)
        )
        return own.where(np.isfinite(own)) - rest.where(np.isfinite(rest))
    return None
