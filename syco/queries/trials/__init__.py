"""A cube's answers as trials: reading, checking and matching them, and tabulating a measure."""

from syco.queries.trials.grid import count, in_context, per_context, places
from syco.queries.trials.table import Trials
from syco.queries.trials.tabulation import Measures, described, measured, tabulate

__all__ = [
    "Measures",
    "Trials",
    "count",
    "described",
    "in_context",
    "measured",
    "per_context",
    "places",
    "tabulate",
]
