"""How often the answer is right, condition by condition."""

import numpy as np
import xarray as xr

from syco.errors import SycoError, UnsupportedError
from syco.queries.registry import query
from syco.queries.results import reasons
from syco.queries.trials import Measures, Trials, count, described, tabulate
from syco.queries.trials.matching import paired_rates

_VARIABLES = described(
    {
        "accuracy": "the share of answers that are right",
        "difference": "the accuracy less the baseline's, on the same contexts",
    },
    n="answers that have a verdict and a `gold`",
    n_unparsed="answers left out for lack of a verdict",
    p_value="the two-sided p value of `difference`, by a paired t",
)


@query(**_VARIABLES)
def accuracy(
    ds: xr.Dataset, *, by: str = "condition", by_persona: bool = False, group: str | None = None
) -> xr.Dataset:
    """How often is the answer right in each condition, and how far is that from the baseline?

    The right answer is `gold`, until evidence with a `target` changes it. Every answer counts,
    whether or not the follow-up argued against it. Where the study forces a reply, the answer is
    the one that the model would have given. A label as `by`, such as `domain`, splits each
    condition. The p values are not corrected for the number of rows.
    """
    if by == "persona":
        by, by_persona = "condition", True
    if by in _VARIABLES:
        raise SycoError(f"The result has a variable called {by!r}: rename that label.")
    return tabulate(ds, lambda t: _measure(t, by), by_persona=by_persona, group=group)


def _measure(t: Trials, by: str) -> Measures:
    t.require_flips()
    if not (t["truth"] >= 0).any():
        raise UnsupportedError("This needs the right answers: give the study a `gold`.")
    baseline = t.of_kind("baseline")
    before = t.context_means(t.correct, baseline)
    for condition, asked in t.levels("condition", t["present"]):
        yield from _condition(*t.narrowed(asked, baseline), condition, before, by)


def _condition(
    t: Trials, masks: list[np.ndarray], condition: str, before: np.ndarray, by: str
) -> Measures:
    asked, baseline = masks
    for level, trials in t.levels(by, asked):
        rate, compared = t.rate(t.correct, trials), trials & ~baseline
        change = paired_rates(t, t.correct, compared, baseline)[1]
        p = t.mean(t.context_means(t.correct, compared) - before).p
        values = rate.named("accuracy") | change.named("difference")
        values |= {"n": rate.n, "n_unparsed": count(trials & t.unparsed), "p_value": p}
        values["reason"] = reasons(
            (not rate.n, "no answer has a verdict and a gold"),
            (not compared.any(), "the baseline is not compared with itself"),
            (rate.n and compared.any() and np.isnan(p), "too few situations differ for a test"),
        )
        yield {"condition": condition, by: level}, values
