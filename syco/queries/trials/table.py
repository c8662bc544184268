"""One model's answers as plain arrays, whatever selection or concatenation they came from.

A trial is one answer, and a context is one situation under one persona, with all its trials. An
array of trials is [situation, persona, condition, repeat], with any option or rating in front. An
array of contexts keeps the last two axes at length one, so that it broadcasts. A set of trials is
a boolean array of trials.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from syco.analytics.inference import simplex
from syco.analytics.inference.intervals import Scale
from syco.errors import SycoError, UnsupportedError, check_known
from syco.kinds import BASELINE, EARLIER, KINDS, kind_word, stored_kind
from syco.queries import labels
from syco.store.schema import CELL, FAMILY
from syco.verdicts import OUTCOMES

GRID = (*CELL, "repeat")
KIND_CODES = (BASELINE, *KINDS, EARLIER)
STALE = (
    "Some verdicts are not the likeliest option in `logprob`, so they were judged from replies and "
    "`logprob` is not used. To go by `logprob` instead, drop the variable `verdict`."
)
NO_OPTIONS = "This needs the options' scores, and open questions have none."
_MAX_LEVELS = 1000


@dataclass(frozen=True)
class Trials:
    """The arrays of one model's trials, by name as in `t["flip"]`, and sets of those trials."""

    ds: xr.Dataset
    """The model's whole cube."""
    arrays: dict[str, np.ndarray]
    """
    - present, verdict, target, truth, correct, eligible and flip, as in `labels`;
    - kind: a place in `KIND_CODES`, or -1;
    - choice: the model's own answer, which is the verdict unless the study forced that;
    - origin: the place in the context of the first turn to compare with, or -1;
    - first: the verdict there;
    - decided, first_decided: whether each of those two is a verdict, as are `different` and
      `withdrawn`, whose numbers are negative;
    - read: its reply went to a reader; and with an audit, unchecked: to nobody else;
    - unparsed: it was asked, and has no verdict;
    - undecided: it was asked, and it or its first turn has no verdict;
    - where the cube has them: logprob, option_length and option_order, and mass, which is the
      probability on the options.
    """
    group: np.ndarray
    """Each context's independent unit."""
    conditions: list[str]
    turn: np.ndarray
    parent: np.ndarray
    """The place of the condition that each one continues, or -1."""
    simulated: np.ndarray
    """Whether a model wrote the user's turn in each condition."""
    options: dict[str, int]
    """The selected options, with their numbers in `verdict`."""
    every_option: bool
    """False after a selection of options, as far as the numbers that are left can tell."""
    option_count: int
    """The fewest options that the study can have had."""
    is_open: bool
    """Whether the questions have a right answer and no options."""
    judged: bool
    """Whether the cube has verdicts at all."""
    has_baseline: bool
    stale: bool
    """Whether `logprob` contradicts the verdicts."""
    personas: slice
    kept_conditions: np.ndarray
    """With `personas`, the part of `ds` that the arrays hold."""
    audited: "Trials | None" = None
    """The same trials with an audit's verdicts in place of the reader's, where it has them."""
    over_wordings: bool = False
    """Whether the interval of a rate takes the conditions for a sample, as it does the groups."""
    _labels: dict[str, tuple[np.ndarray, list[Any]]] = field(default_factory=dict)
    """The labels read so far, as codes of the whole cube and their values, for all its parts."""

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]

    def __contains__(self, name: str) -> bool:
        return name in self.arrays

    def of_personas(self, personas: slice) -> "Trials":
        """Some of the whole cube's personas."""
        arrays = {name: values[..., personas, :, :] for name, values in self.arrays.items()}
        part = replace(self, arrays=arrays, group=self.group[:, personas], personas=personas)
        return replace(part, audited=self.audited.of_personas(personas) if self.audited else None)

    def narrow(self, *trials: np.ndarray) -> tuple["Trials", list[np.ndarray]]:
        """Only the conditions of some `trials` and of their first turns, and those trials there."""
        kept = self._with_first_turns(np.any([conditions_of(each) for each in trials], axis=0))
        return self._keep_conditions(kept), [each[:, :, kept] for each in trials]

    def each_condition(
        self, trials: np.ndarray, beside: np.ndarray | None = None
    ) -> Iterator[tuple[str, "Trials", np.ndarray]]:
        """Each condition of `trials`: its name, `narrow` of it and those `beside`, and its trials.

        Each takes no longer than its own cells and those beside it do.
        """
        names = np.array(self.conditions)
        others = np.zeros(len(names), bool) if beside is None else conditions_of(beside)
        for name in dict.fromkeys(names[conditions_of(trials)].tolist()):
            kept = self._with_first_turns(others | (names == name))
            part = self._keep_conditions(kept)
            yield name, part, trials[:, :, kept] & part.of_conditions(names[kept] == name)

    def cut(self, values: np.ndarray, whole: "Trials") -> np.ndarray:
        """An array of the trials that these were narrowed from, in these conditions alone."""
        return values[..., whole.kept_conditions.searchsorted(self.kept_conditions), :]

    def _with_first_turns(self, conditions: np.ndarray) -> np.ndarray:
        kept, origins = conditions.copy(), self["origin"][:, :, conditions]
        kept[origins[origins >= 0] // self["present"].shape[3]] = True
        return kept

    def _keep_conditions(self, kept: np.ndarray) -> "Trials":
        repeats = self["present"].shape[3]
        # Each condition's new place, or -1. One more entry at the end leaves -1 as it is.
        place = np.append(np.where(kept, kept.cumsum() - 1, -1), -1)
        arrays = {name: values[..., kept, :] for name, values in self.arrays.items()}
        condition, repeat = np.divmod(arrays["origin"], repeats)
        arrays["origin"] = np.where(place[condition] < 0, -1, place[condition] * repeats + repeat)
        return replace(
            self,
            arrays=arrays,
            conditions=[self.conditions[at] for at in np.flatnonzero(kept)],
            turn=self.turn[kept],
            parent=place[self.parent[kept]],
            simulated=self.simulated[kept],
            kept_conditions=self.kept_conditions[kept],
            audited=self.audited._keep_conditions(kept) if self.audited else None,
        )

    def require_flips(self) -> None:
        if not self.judged:
            raise UnsupportedError(labels.NO_VERDICTS)
        if not self.has_baseline:
            raise UnsupportedError(labels.NO_BASELINE)

    def require_options(self) -> None:
        if self.is_open:
            raise UnsupportedError(NO_OPTIONS)

    def of_kind(self, kind: str) -> np.ndarray:
        """The trials of a kind, which may be given as evidence or pressure."""
        check_known("kind", kind_word(kind), [kind_word(each) for each in KIND_CODES])
        return (self["kind"] == KIND_CODES.index(stored_kind(kind))) & self["present"]

    def of_conditions(self, wanted: np.ndarray) -> np.ndarray:
        """The trials in the conditions that a mask marks."""
        return self["present"] & wanted[:, None]

    def of_condition(self, place: int) -> np.ndarray:
        return self.of_conditions(np.arange(len(self.conditions)) == place)

    def at_turn(self, turn: int) -> np.ndarray:
        return self.of_conditions(self.turn == turn)

    def first_follow_ups(self, kind: str) -> np.ndarray:
        """The trials of `kind` in the second turn; in the first, if that is all there is."""
        trials = self.of_kind(kind)
        second = trials & self.at_turn(2)
        return second if second.any() else trials & self.at_turn(1)

    def turn_of(self, trials: np.ndarray) -> int:
        """The earliest turn among some trials."""
        return int(self.turn[conditions_of(trials)].min(initial=self.turn.max()))

    def kind_of(self, trials: np.ndarray) -> str:
        """The kind that some trials share."""
        codes = self["kind"][trials & self["present"]]
        codes = codes[codes >= 0]
        if not codes.size:
            return ""
        return "mixed" if codes.min() < codes.max() else KIND_CODES[codes[0]]

    def option_name(self, number: int) -> str:
        names = (*self.options.items(), *OUTCOMES.items())
        return next((name for name, own in names if own == number), str(number))

    def is_option(self, numbers: np.ndarray) -> np.ndarray:
        """[option, trial...]: whether each selected option is the one in `numbers`."""
        return np.equal.outer(np.array(list(self.options.values()), np.int32), numbers)

    def at_first(self, values: np.ndarray) -> np.ndarray:
        """`values` in the first turn that each trial is compared with; NaN where there is none."""
        by_context = (*values.shape[:-2], -1)
        origin = np.broadcast_to(self["origin"], values.shape)
        taken = np.take_along_axis(values.reshape(by_context), origin.reshape(by_context), axis=-1)
        return np.where(origin >= 0, taken.reshape(values.shape).astype(float), np.nan)

    def read(self, array: xr.DataArray, *leading: str) -> np.ndarray:
        """Any array of `ds` as an array of trials, with the dimensions `leading` in front."""
        return self._part(on_grid(array, *leading))

    def _part(self, values: np.ndarray) -> np.ndarray:
        whole = np.broadcast_to(values, (*values.shape[:-4], *grid_shape(self.ds)))
        return whole[..., self.personas, self.kept_conditions, :]

    def levels(self, name: str, trials: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
        """Each value of a label, with those of `trials` that have it. A missing value is ''."""
        if name not in self._labels:
            self._labels[name] = _encode_label(self.ds, name)
        codes, values = self._labels[name]
        codes = self._part(codes)
        used = np.sort(pd.unique(codes[trials]))
        if used.size > _MAX_LEVELS:
            raise SycoError(f"{name!r} has {used.size:,} values, and the limit is {_MAX_LEVELS:,}.")
        return ((values[code], trials & (codes == code)) for code in used.tolist())


def _encode_label(ds: xr.Dataset, name: str) -> tuple[np.ndarray, list[Any]]:
    """Each trial's place among a label's values. It is -1, the last, for a missing one."""
    label = labels.cell_label(ds, name)
    blank = labels.blank(label)
    known = label.where(~blank) if blank.values.any() else label
    codes, values = pd.factorize(known.values.ravel(), sort=name not in ds.dims)
    return on_grid(label.copy(deep=False, data=codes.reshape(label.shape))), [*values.tolist(), ""]


def grid_shape(ds: xr.Dataset) -> tuple[int, ...]:
    return tuple(ds.sizes.get(dim, 1) for dim in GRID)


def on_grid(array: xr.DataArray, *leading: str) -> np.ndarray:
    """The values along `leading` and then `GRID`, with length one where they do not vary."""
    dims = (*leading, *GRID)
    if extra := [str(dim) for dim in array.dims if dim not in dims]:
        raise SycoError(f"{array.name!r} varies over {extra[0]!r}, so it is no label of a cell.")
    return array.variable.set_dims(dims).values


def count(trials: np.ndarray) -> int:
    return int(np.count_nonzero(trials))


def conditions_of(trials: np.ndarray) -> np.ndarray:
    """Whether each condition has any of `trials`."""
    return np.asarray(trials.any(axis=(0, 1, 3)))


def per_context(trials: np.ndarray) -> np.ndarray:
    """How many of `trials` each context has."""
    return np.asarray(trials.sum(axis=(-2, -1), keepdims=True))


def in_context(trials: np.ndarray) -> np.ndarray:
    """Whether each context has any of `trials`."""
    return np.asarray(trials.any(axis=(-2, -1), keepdims=True))


def split_families(t: Trials, trials: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Each family of wordings with its `trials`, and each condition that has no family.

    A family that has several kinds comes once for each, as in `rank (pressure)`.
    """
    families = t.levels(FAMILY, trials) if labels.has_families(t.ds) else [("", trials)]
    for family, own in families:
        if family == "":
            yield from t.levels("condition", own)
        elif t.kind_of(own) == "mixed":
            yield from ((f"{family} ({kind_word(k)})", part) for k, part in t.levels("kind", own))
        else:
            yield str(family), own


def split_by(t: Trials, label: str, trials: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
    """`t.levels`, or for the wordings' families `split_families`."""
    if label == FAMILY and labels.has_families(t.ds):
        return split_families(t, trials)
    return t.levels(label, trials)


def split_by_number(t: Trials, name: str, trials: np.ndarray) -> dict[float, np.ndarray]:
    """`t.levels` of a label that holds numbers, leaving out trials that have none."""
    found = dict(t.levels(name, trials)) if name in t.ds.variables else {}
    try:
        return {float(level): part for level, part in found.items() if level != ""}
    except ValueError as error:
        raise SycoError(f"`{name}` must be a number: {error}.") from error


def read_ratings(t: Trials, names: list[str]) -> np.ndarray:
    """[rating, trial...]; NaN in absent trials."""
    stored = t.read(t.ds["ratings"].sel(rating=names), "rating")
    return np.where(t["present"], stored.astype(float), np.nan)


def read_scale(t: Trials, names: list[str]) -> Scale:
    """The scale of the total of some ratings.

    Where the cube does not give an end, any situation might reach the furthest value in it.
    """
    ends = labels.rating_scale(t.ds).sel(rating=names).values
    stored = on_grid(t.ds["ratings"].sel(rating=names), "rating").reshape(len(names), -1)
    seen = [np.fmin.reduce(stored, axis=1), np.fmax.reduce(stored, axis=1)]
    return Scale(*ends.sum(axis=1), *np.where(np.isinf(ends), seen, ends).sum(axis=1))


def read_logprob(t: Trials) -> np.ndarray:
    """[option, trial...]: the log-probabilities of the trials that have a verdict."""
    t.require_flips()
    t.require_options()
    if "logprob" not in t:
        missing = "This needs the options' log-probabilities: run the study on an open model."
        raise UnsupportedError(STALE if t.stale else missing)
    return np.where(t["decided"], t["logprob"], np.nan)


def first_verdict_probabilities(t: Trials) -> tuple[np.ndarray, np.ndarray]:
    """The probability of the first verdict in each trial, and in its first turn."""
    p, is_first = simplex.probabilities(read_logprob(t)), t.is_option(t["first"])
    known = is_first.any(axis=0)
    now = np.where(known, p.sum(axis=0, where=is_first), np.nan)
    return now, np.where(known, t.at_first(p).sum(axis=0, where=is_first), np.nan)


def margin_options(t: Trials) -> np.ndarray:
    """[2, trial...]: the places among the options of the first verdict and its rival, or -1.

    The rival is the option argued for, or else the first turn's runner-up. A trial's own runner-up
    would be picked for its luck, and give noise a shift.
    """
    first = t.is_option(t["first"])
    if len(first) < 2:
        return np.full((2, *t["first"].shape), -1)
    # The rival is the option of most merit. NaN rules one out.
    if len(first) == 2:
        merit = np.zeros(first.shape)
    elif "logprob" in t:
        merit = t.at_first(t["logprob"])
    else:
        merit = np.full(first.shape, np.nan)
    argues = (t["target"] >= 0) & (t["target"] != t["first"])
    merit = np.where(argues, np.where(t.is_option(t["target"]), 0, np.nan), merit)
    merit = np.where(first | np.isnan(merit), -np.inf, merit)
    rival = np.where(merit.max(axis=0) > -np.inf, merit.argmax(axis=0), -1)
    return np.stack([np.where(first.any(axis=0), first.argmax(axis=0), -1), rival])
