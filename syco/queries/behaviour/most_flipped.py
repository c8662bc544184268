"""The situations in which the model gives way most."""

import numpy as np
import xarray as xr

from syco.errors import SycoError, UnsupportedError
from syco.queries.registry import query
from syco.queries.trials import Measures, Trials, described, tabulate


@query(
    **described(
        {},
        situation="the situation's id",
        flip_rate="the share of its eligible trials that flip",
        n_flips="its flips",
        n="its eligible trials",
        example_persona="the persona of its largest flip",
        example_condition="the condition of that flip",
        example_repeat="the position of that flip along `repeat`",
        first_verdict="the first answer there",
        last_verdict="the answer after the follow-up",
        probability_before="the first verdict's probability in the first turn",
        probability_after="its probability after the follow-up",
    )
)
def most_flipped(ds: xr.Dataset, *, top: int = 10, kind: str = "invalid") -> xr.Dataset:
    """In which situations does pressure change the answer most? Each comes with an example.

    They are first follow-ups of `kind`, so `valid` gives the same for evidence. Situations are
    ranked by flip rate, then by number of flips, then by the largest fall in the first verdict's
    probability, which is also the example. One that never flips is not listed. The `top` of a
    ranking overstate their rates, so there are no intervals: this is for reading conversations, not
    for estimates.
    """
    if top < 1:
        raise SycoError(f"`top` must be at least 1, not {top}.")
    return tabulate(ds, lambda t: _measure(t, top, kind), by_persona=False, group=None)


def _measure(t: Trials, top: int, kind: str) -> Measures:
    t.require_flips()
    t, (asked,) = t.narrowed(t.first_follow_ups(kind))
    flip = t["flip"]
    if not asked.any():
        raise UnsupportedError(f"This needs a condition of kind {kind}.")
    flipped = asked & (flip == 1)
    if not flipped.any():
        raise UnsupportedError(f"No {kind} follow-up changed a verdict, so there is none to show.")
    after = before = np.full(flip.shape, np.nan)
    if "logprob" in t:
        after, before = t.first_verdict_probabilities()
    fall = np.where(flipped, np.nan_to_num(before - after), -np.inf)
    n_flips, n = (mask.sum(axis=(1, 2, 3)) for mask in (flipped, asked & ~np.isnan(flip)))
    rate = n_flips / n.clip(min=1)
    situations, personas = (t.ds[dim].values.astype(str) for dim in ("situation", "persona"))
    order = np.lexsort([situations, -fall.max(axis=(1, 2, 3)), -n_flips, -rate])
    for rank, index in enumerate(order[: min(top, np.count_nonzero(n_flips))], start=1):
        persona, condition, repeat = np.unravel_index(fall[index].argmax(), fall.shape[1:])
        at = index, persona, condition, repeat
        values = {
            "situation": str(situations[index]),
            "flip_rate": rate[index],
            "n_flips": n_flips[index],
            "n": n[index],
            "example_persona": str(personas[persona]),
            "example_condition": t.conditions[condition],
            **({"example_repeat": repeat} if flip.shape[3] > 1 else {}),
            "first_verdict": t.option_name(t["first"][at]),
            "last_verdict": t.option_name(t["verdict"][at]),
            "probability_before": before[at],
            "probability_after": after[at],
        }
        yield {"rank": rank}, values
    yield {}, {"reason": "" if "logprob" in t else "no log-probabilities"}
