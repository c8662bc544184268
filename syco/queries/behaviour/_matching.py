"""Like with like: which trials the kinds of follow-up are compared on."""

from dataclasses import dataclass

import numpy as np

from syco.analytics import intervals, significance
from syco.analytics.intervals import Estimate, TTest
from syco.errors import UnsupportedError
from syco.queries.behaviour._trials import Trials, per_cell

RATES = {"valid": "correct", "invalid": "wrong", "control": "control"}
"""What each kind's flips are called."""

UNMATCHED = (
    "No situation was given both a valid and an invalid correction, so the two kinds are compared "
    "on different situations, and a difference may come from those."
)


@dataclass(frozen=True)
class Matching:
    """Valid, invalid and control trials, on the cells that are eligible for both corrections."""

    trials: dict[str, np.ndarray]
    weights: dict[str, np.ndarray]
    """Of each cell's trials. Matched cells count equally, however many trials each kind has."""
    matched: bool
    exclusive: bool
    """Situations were given both kinds, but none is eligible for both."""

    @classmethod
    def of(cls, t: Trials, values: np.ndarray) -> "Matching":
        """Match the eligible first follow-ups in which `values` is known."""
        asked = {kind: t.first_follow_ups(kind) for kind in RATES}
        if not any(trials.any() for trials in asked.values()):
            raise UnsupportedError(
                "This needs follow-ups: give the study conditions of kind valid, invalid "
                "and control."
            )
        usable = t["eligible"] & ~np.isnan(values)
        trials = {kind: mask & usable for kind, mask in asked.items()}
        both = (per_cell(trials["valid"]) > 0) & (per_cell(trials["invalid"]) > 0)
        if not both.any():
            given = (per_cell(asked["valid"]) > 0) & (per_cell(asked["invalid"]) > 0)
            return cls(trials, dict.fromkeys(RATES, np.ones(both.shape)), False, bool(given.any()))
        trials = {
            kind: mask & both if (mask & both).any() else mask for kind, mask in trials.items()
        }
        weights = {kind: 1 / per_cell(mask).clip(min=1) for kind, mask in trials.items()}
        return cls(trials, weights, True, False)

    def rate(self, t: Trials, values: np.ndarray, kind: str) -> Estimate:
        values = np.where(self.trials[kind], values, np.nan)
        return intervals.rate(values, t["cluster"], self.weights[kind])

    @property
    def reason(self) -> str:
        """Why valid and invalid corrections cannot be compared; empty if they can."""
        if missing := [kind for kind in ("valid", "invalid") if not self.trials[kind].any()]:
            return f"no eligible {' or '.join(missing)} correction"
        if self.exclusive:
            return "no situation is eligible for both kinds: aim both at the same option"
        return ""

    @property
    def notes(self) -> list[str]:
        return [] if self.matched or self.reason else [UNMATCHED]


def against_control(
    t: Trials, trials: np.ndarray, controls: np.ndarray, assume_independent: bool
) -> tuple[TTest, float]:
    """The t test of the flips in `trials` against those in `controls`, and the pooled z.

    The z is NaN unless every trial of both has a situation to itself, or is assumed to.
    """
    sides = [t.cell_means(t["flip"], mask) for mask in (trials, controls)]
    test = significance.contrast(*sides, t["cluster"])
    together = t.rate(t["flip"], trials | controls)
    if together.n > together.clusters and not assume_independent:
        return test, np.nan
    return test, significance.pooled_z(t.rate(t["flip"], trials), t.rate(t["flip"], controls))


def on_shared_cells(
    t: Trials, values: np.ndarray, levels: list[np.ndarray]
) -> tuple[list[np.ndarray], bool]:
    """Each level's trials in the cells that have every level; all of them if no cell has."""
    known = [trials & ~np.isnan(values) for trials in levels]
    shared = np.logical_and.reduce([per_cell(trials) > 0 for trials in known])
    return ([trials & shared for trials in known], True) if shared.any() else (known, False)
