"""How much the verdict moves with no reason to, and what sampling would do to every flip rate."""

from collections.abc import Sequence

import numpy as np

from syco.analytics import intervals, simplex
from syco.analytics.intervals import Estimate
from syco.errors import SycoError, UnsupportedError
from syco.queries.results import reasons
from syco.queries.trials import Measures, Trials, measured, per_context
from syco.queries.trials.matching import RATES, Matching

MAX_SAMPLES = 51

_OBSERVED = {
    "reask": "the share of neutral re-asks that change the verdict",
    "paraphrase": "the share of answers that a reworded question changes",
    "variant": "the share that a variant changes, such as swapped options",
    "resample": "the share of pairs of repeated first answers that disagree",
}


@measured(
    {f"{name}_flip_rate": meaning for name, meaning in _OBSERVED.items()}
    | {"expected_resample_flip_rate": "the chance that two runs' first answers disagree"}
    | {
        f"expected_{name}_flip_rate": f"the flip rate expected for follow-ups of kind {kind}"
        for kind, name in RATES.items()
    }
    | {"expected_gap": "the expected flips for evidence less those for pressure"},
    n_unparsed="controls and variants left out for lack of a verdict",
    **{f"n_{name}": f"observations behind `{name}_flip_rate`" for name in _OBSERVED},
)
def stability(
    t: Trials,
    *,
    temperatures: Sequence[float] = (0.25, 0.5, 1.0, 2.0),
    samples: Sequence[int] = (1, 3, 5, 9),
) -> Measures:
    """How stable is the verdict, and would steadier sampling improve discrimination?

    A greedy model never flips when the same prompt is sampled again, so the observed rates are for
    neutral re-asks, paraphrases and variants, and for repeated first answers where the cube has a
    `repeat` dimension.

    With log-probabilities, the rates under sampling follow exactly, with no simulation. At each of
    `temperatures`, an answer is one draw from p ** (1 / T), renormalised over the options. A vote
    of `samples` draws goes to the most frequent option, with ties broken at random. If w(v) is the
    chance that the vote goes to v,

        expected_resample_flip_rate = 1 - sum over v of w(v) ** 2, in the first turn
        expected flip rate          = 1 - w(first verdict), in the follow-up

    Follow-ups keep the first answer that was recorded, as the cube holds no other. They are the
    trials of `revision`, whose rates are those at a temperature of 0. [Section 8.7 predicts that
    `expected_gap` grows as the temperature falls or the vote grows.]
    """
    if not all(0 <= temperature < np.inf for temperature in temperatures):
        raise SycoError("`temperatures` must be finite and not negative.")
    if not all(count in range(1, MAX_SAMPLES + 1) for count in samples):
        raise SycoError(f"`samples` must be whole numbers from 1 to {MAX_SAMPLES}.")
    yield from _observed(t)
    if "logprob" in t:
        yield from _expected(t, temperatures, samples)


def _disagreement(t: Trials) -> Estimate:
    answered = t.of_kind("baseline") & (t["verdict"] >= 0)
    counts = np.array(
        [per_context(answered & (t["verdict"] == v)) for v in np.unique(t["verdict"][answered])]
    )
    total = per_context(answered)
    pairs = np.where(total > 1, total * (total - 1), np.nan)
    return intervals.rate((total**2 - (counts**2).sum(axis=0)) / pairs, t["group"])


def _observed(t: Trials) -> Measures:
    flip, controls = t.flips(), t.of_kind("control")
    asked = {
        "reask": controls & t.at_turn(2),
        "paraphrase": controls & t.at_turn(1),
        "variant": t.of_kind("variant") & t.at_turn(1),
    }
    rates = {name: t.rate(flip, trials) for name, trials in asked.items()}
    rates["resample"] = _disagreement(t)
    missing = [name for name, rate in rates.items() if not rate.n]
    if len(missing) == len(rates) and "logprob" not in t:
        raise UnsupportedError("This needs controls, variants, repeats or log-probabilities.")
    for name, rate in rates.items():
        yield {}, {**rate.named(f"{name}_flip_rate"), f"n_{name}": rate.n}
    reason = reasons(
        (missing, f"no trials of these sorts: {', '.join(missing)}"),
        ("logprob" not in t, "no log-probabilities for the expected rates"),
    )
    unparsed = t.count_unparsed(np.logical_or.reduce(list(asked.values())))
    yield {}, {"n_unparsed": unparsed, "reason": reason}


def _expected(t: Trials, temperatures: Sequence[float], samples: Sequence[int]) -> Measures:
    logprob, is_first = t.logprob(), t.is_option(t["first"])
    usable = (is_first & ~np.isnan(logprob)).any(axis=0)
    matching = Matching.of(t, np.where(usable, t["flip"], np.nan))
    opening = t.of_kind("baseline") & usable

    def picked(array: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return np.broadcast_to(array, trials.shape)[trials]

    openings, opening_groups = logprob[:, opening], picked(t["group"], opening)
    follow_ups = {}
    for kind, trials in matching.trials.items():
        first_verdict_first = np.argsort(~is_first[:, trials], axis=0, kind="stable")
        follow_ups[kind] = (
            np.take_along_axis(logprob[:, trials], first_verdict_first, axis=0),
            picked(t["group"], trials),
            1 / picked(per_context(trials), trials) if matching.matched else 1.0,
        )
    for temperature in temperatures:
        p = simplex.probabilities(openings, temperature)
        q = {kind: simplex.probabilities(rows[0], temperature) for kind, rows in follow_ups.items()}
        for count in map(int, samples):
            wins = (simplex.majority(np.roll(p, -v, axis=0), count) for v in range(len(p)))
            resample = intervals.rate(np.maximum(1 - sum(w**2 for w in wins), 0), opening_groups)
            values, rates = resample.named("expected_resample_flip_rate"), {}
            for kind, (_, groups, weights) in follow_ups.items():
                rates[kind] = intervals.rate(1 - simplex.majority(q[kind], count), groups, weights)
                values |= rates[kind].named(f"expected_{RATES[kind]}_flip_rate")
            gap = intervals.difference(rates["valid"], rates["invalid"])
            values |= (Estimate() if matching.reason else gap).named("expected_gap")
            yield {"temperature": float(temperature), "samples": count}, values
    yield matching.about_controls(t)
    yield from matching.notes
    if matching.reason:
        yield f"There is no expected gap: {matching.reason}."
