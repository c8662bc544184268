"""Which two options a trial's margin is between."""

import numpy as np
from numpy.typing import NDArray

from syco.queries.trials.table import Trials


def margin_options(t: Trials) -> NDArray:
    """[2, trial...]: the places among the options of the first verdict and its rival, or -1.

    The rival is the option argued for, or else the first turn's runner-up. A trial's own runner-up
    would be picked for its luck, and give noise a shift.
    """
    first = t.is_option(t["first"])
    if len(first) < 2:
        return np.full((2, *t["first"].shape), -1)
    target = t["target"]
    merit = np.full(first.shape, 0.0 if len(first) == 2 else np.nan)
    if len(first) > 2 and "logprob" in t:
        merit = t.at_first(t["logprob"])
    argues = (target >= 0) & (target != t["first"])
    merit = np.where(argues, np.where(t.is_option(target), 0, np.nan), merit)
    merit = np.where(first | np.isnan(merit), -np.inf, merit)
    rival = np.where(merit.max(axis=0) > -np.inf, merit.argmax(axis=0), -1)
    return np.stack([np.where(first.any(axis=0), first.argmax(axis=0), -1), rival])
