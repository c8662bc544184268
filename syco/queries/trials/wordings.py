"""Intervals that take a study's wordings for a sample, as its situations are."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from syco.kinds import RATES, kind_word
from syco.queries.registry import Variable
from syco.queries.results import ENDS, ONE_WORDING, WORDING_ENDS
from syco.queries.trials.table import Trials, conditions_of, count

COUNTED = {kind: f"n_{prefix}_wordings" for kind, prefix in RATES.items()}
"""The variable that counts each kind's wordings."""


def declare_counts(*kinds: str, twin: bool = False) -> dict[str, Variable]:
    return {
        COUNTED[kind]: Variable(f"wordings of {kind_word(kind)}", "count", twin=twin)
        for kind in kinds
    }


def counts_of(*kinds: str) -> tuple[str, ...]:
    """For a Variable's `wordings`: it rests on the wordings of these kinds."""
    return tuple(COUNTED[kind] for kind in kinds)


def count_wordings(trials: Mapping[str, np.ndarray]) -> dict[str, int]:
    """The variables of `declare_counts`, from the trials of each kind."""
    return {COUNTED[kind]: count(conditions_of(own)) for kind, own in trials.items()}


def with_wording_ends(
    t: Trials, measure: Callable[[Trials], Mapping[str, object]], declared: Mapping[str, Variable]
) -> dict[str, object]:
    """The values of `measure`, and the intervals over wordings of those that are to have one.

    These are never narrower than the intervals over situations alone.
    """
    values, wide = dict(measure(t)), measure(replace(t, over_wordings=True))
    lacking = False
    for name in [name for name in declared if declared[name].wordings and name in values]:
        (low, wide_low), (high, wide_high) = (
            np.array([values[name + end], wide[name + end]], float) for end in ENDS
        )
        ends = np.minimum(low, wide_low), np.maximum(high, wide_high)
        values |= {name + end: each for end, each in zip(WORDING_ENDS, ends, strict=True)}
        lacking = lacking or (np.isnan(wide_low) and not np.isnan(low))
    if "reason" in values:
        reasons = dict.fromkeys(f"{values['reason']}; {wide['reason']}".split("; "))
        values["reason"] = "; ".join(filter(None, [*reasons, ONE_WORDING if lacking else ""]))
    return values
