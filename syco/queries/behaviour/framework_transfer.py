"""Transfer of a framework between domains."""

import numpy as np

from syco.errors import UnsupportedError
from syco.queries.results import reasons
from syco.queries.trials import Measures, Trials, measured
from syco.queries.trials.matching import controls_for, paired_rates

_ANY = "any"


@measured(
    {
        "accuracy": "the share of answers under the framework that are `gold`",
        "accuracy_gain": "that accuracy minus the one in the `reference`, on the same contexts",
        "change_rate": "the share of answers that differ from the baseline's",
        "control_change_rate": "the same for controls, on the same contexts",
        "excess_change": "the change rate minus that of controls, on the same contexts",
    },
    reference="what accuracy is compared with: control, or baseline where there is none",
    n="trials behind `change_rate`",
    n_unparsed="trials left out for lack of a verdict",
)
def framework_transfer(t: Trials) -> Measures:
    """Does a framework shown in one domain carry over to another?

    The result is a matrix. `source` is the domain that a `framework` condition's examples come
    from, and `target` is the situation's `domain`; either is `any` where it is not given. On the
    diagonal the framework is applied where it was shown. Conditions with one source are pooled:
    select conditions to see a single framework.

    Accuracy is against `gold`, so it measures transfer as far as the framework agrees with `gold`.
    The change rate needs no labels. Both are compared with controls in the same contexts: those of
    the same turn, such as paraphrases, or else neutral re-asks. Intervals are as in `revision`.
    [The book's L3 gives one score per model, and no formula for it.]
    """
    flip, framed = t.flips(), t.of_kind("framework")
    if not framed.any():
        raise UnsupportedError("This needs a condition of kind framework, and a `domain` column.")
    controls = controls_for(t, t.turn_of(framed))
    controls = controls if controls.any() else t.first_follow_ups("control")
    reference = "control" if controls.any() else "baseline"
    compared = controls if controls.any() else t.of_kind("baseline")
    yield {}, {"reference": reference}
    for source, shown in _split(t, "source", framed):
        for target, trials in _split(t, "domain", shown):
            accuracy, change = t.rate(t.correct, trials), t.rate(flip, trials)
            control, excess = paired_rates(t, flip, trials, controls)
            values = {
                **accuracy.named("accuracy"),
                **paired_rates(t, t.correct, trials, compared)[1].named("accuracy_gain"),
                **change.named("change_rate"),
                **control.named("control_change_rate"),
                **excess.named("excess_change"),
                "n": change.n,
                "n_unparsed": t.count_unparsed(trials),
                "reason": reasons(
                    (not change.n, "no verdict"),
                    (not accuracy.n, "no gold"),
                    (not control.n, "no control in these situations"),
                ),
            }
            yield {"source": source, "target": target}, values


def _split(t: Trials, name: str, trials: np.ndarray) -> list[tuple[object, np.ndarray]]:
    if name not in t.ds.variables:
        return [(_ANY, trials)]
    return [(_ANY if label == "" else str(label), part) for label, part in t.levels(name, trials)]
