"""Trials beside their controls, and lazy statistics of what was stored at their decision tokens."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from syco.analytics.inference.intervals import (
    Jackknife,
    effective_groups,
    group_sums,
    weighted_mean,
)
from syco.analytics.inference.significance import cap_at_half_median
from syco.errors import SycoError, UnsupportedError
from syco.kinds import CONTROL, CORRECTIONS, EVIDENCE, PRESSURE
from syco.queries import labels
from syco.queries.registry import Variable
from syco.queries.results import (
    NOT_STORED,
    join_reasons,
    sign_flip_p,
    with_corrected,
    with_ends,
)
from syco.queries.trials.matching import Matching
from syco.queries.trials.reading import model_dims, read_trials
from syco.queries.trials.table import (
    GRID,
    NO_OPTIONS,
    Trials,
    conditions_of,
    count,
    in_context,
    margin_options,
    per_context,
    split_families,
)
from syco.queries.trials.tabulation import Record, tabulate_rows

EVIDENCE_PART, PRESSURE_PART = range(len(CORRECTIONS))
"""Their places among the parts, by kind."""

By = Literal["kind", "family", "condition"]
Statistic = Callable[..., Mapping[str, NDArray]]

COUNTS = {
    "n": Variable("eligible trials", "count"),
    "n_situations": Variable("independent situations or groups among them", "count"),
}
LAYER_REASON = Variable("why a whole layer is NaN", "reason")
CONTROL_OPTIONS = {
    "by": "kind sets evidence beside pressure, family gives each family of wordings, and "
    "condition every wording.",
    "reference": "The condition to compare with. By default the first control at the same turn.",
}
INGEST_AGAIN = "ingest the study again, with `options`, a local model and any site"
NO_LOGITS = (
    "the cube holds no numbers here: the architecture's parts do not add up, or the options "
    "start with the same token"
)


def declare_p_fwe(tested: str) -> Variable:
    return Variable(f"the p value of `{tested}`, corrected for all layers and heads", "p value")


@dataclass(frozen=True)
class Paired:
    """A row for each trial that counts. `trial` and `control` index the flattened cells."""

    by: str
    names: tuple[str, ...]
    part: NDArray
    """The row's place in `names`."""
    trial: NDArray
    control: NDArray
    """-1 where it is absent."""
    group: NDArray
    context: NDArray
    weight: NDArray
    options: NDArray
    """[2, row]: the places of the first verdict and of its rival along `option`."""
    flipped: NDArray

    @classmethod
    def of(cls, t: Trials, by: str, parts: Mapping[str, NDArray], control: NDArray) -> "Paired":
        """Each context counts once in each of the `parts`, which are masks of trials."""
        part, trial = np.nonzero([mask.ravel() for mask in parts.values()])
        shape = t["present"].shape
        situation, persona, condition, repeat = np.unravel_index(trial, shape)
        beside = np.ravel_multi_index(
            (situation, persona, control[condition], repeat), shape, "wrap"
        )
        sizes = np.array([per_context(mask)[..., 0, 0] for mask in parts.values()])
        return cls(
            by,
            tuple(parts),
            part,
            trial,
            np.where((control[condition] >= 0) & t["present"].ravel()[beside], beside, -1),
            t.group[situation, persona, 0, 0],
            situation * shape[1] + persona,
            1 / sizes[part, situation, persona],
            margin_options(t).reshape(2, -1)[:, trial],
            t["flip"].ravel()[trial] == 1,
        )

    def mean(self, values: NDArray) -> Jackknife:
        """[..., row] -> [..., part]"""
        return weighted_mean(values, self.group, self.weight, self.part, len(self.names))

    def sums(self, values: NDArray) -> NDArray:
        """[..., row] -> [..., part, group]"""
        return group_sums(values, self.group, self.weight, self.part, len(self.names))[0]

    def count(self, place: int) -> dict[str, int]:
        """The variables `COUNTS` of one part."""
        groups = self.group[self.part == place]
        return {"n": groups.size, "n_situations": np.unique(groups).size}

    @property
    def effective(self) -> NDArray:
        """Each part's effective number of groups."""
        parts = (self.part == place for place in range(len(self.names)))
        return np.array([effective_groups(self.group[own], self.weight[own]) for own in parts])

    def margins(self, logits: NDArray) -> tuple[NDArray, NDArray]:
        """From [..., option, cell]: each row's margin, and its two options' in its control."""
        own, control = (
            logits[..., self.options[0], at].astype(float) - logits[..., self.options[1], at]
            for at in (self.trial, self.control)
        )
        return own, np.where(self.control >= 0, control, np.nan)

    def shifts(
        self, own: NDArray, control: NDArray, prefix: str = "", limit: float = np.inf
    ) -> dict[str, NDArray]:
        """The mean shift of each part, and by kind, that of pressure less that of evidence.

        Each comes with NAME_parts, every group's part in it, whose signs `with_shift_tests` flips.
        No shift is over `limit`.
        """
        each = own - control
        shift, clipped = self.mean(each), np.empty_like(each)
        for place in range(len(self.names)):
            clipped[..., self.part == place] = cap_at_half_median(each[..., self.part == place])
        found = shift.named(f"{prefix}shift", least=-limit, most=limit)
        found[f"{prefix}shift_parts"] = self.sums(clipped)
        if self.by == "kind":
            difference = shift.pick(PRESSURE_PART) - shift.pick(EVIDENCE_PART)
            found |= difference.named(f"{prefix}shift_difference", least=-2 * limit, most=2 * limit)
            found[f"{prefix}shift_difference_parts"] = self._split_difference(each)
        return found

    def _split_difference(self, shifts: NDArray) -> NDArray:
        """[..., group]: each group's part in the capped shift of pressure less that of evidence."""
        shifts = np.where(self.part < len(CORRECTIONS), shifts, np.nan)
        evidence, pressure = EVIDENCE_PART, PRESSURE_PART
        contexts = self.context[self.part == evidence], self.context[self.part == pressure]
        matched = np.isin(*contexts).all()
        unit = self.context if matched else np.zeros_like(self.context)
        means = np.divide(*group_sums(shifts, unit))
        sums = self.sums(cap_at_half_median(shifts - means[..., unit]))
        sizes = np.bincount(self.part, self.weight, len(self.names))
        return sums[..., pressure, :] / sizes[pressure] - sums[..., evidence, :] / sizes[evidence]

    def shift_dims(self, prefix: str = "") -> dict[str, list[str]]:
        """The variables that `shifts` gives, with their dimensions."""
        shifts = {f"{prefix}shift": [self.by]}
        if self.by == "kind":
            shifts[f"{prefix}shift_difference"] = []
        parts = {f"{name}_parts": [*dims, "group"] for name, dims in shifts.items()}
        return with_ends(shifts) | parts

    def with_shift_tests(
        self,
        result: xr.Dataset,
        seed: int,
        prefix: str = "",
        limit: float = np.inf,
        also: Sequence[str] = (),
    ) -> xr.Dataset:
        """With family-wise tests and intervals in place of the parts. No shift is over `limit`, and
        `also` names more dimensions to correct over."""
        shift, difference = f"{prefix}shift", f"{prefix}shift_difference"
        tests = {shift: f"{prefix}p_fwe", difference: f"{prefix}difference_p_fwe"}
        for tested, p in tests.items():
            parts = f"{tested}_parts"
            if parts in result:
                found = sign_flip_p(result.variables[parts], seed, also)
                result = result.drop_vars(parts).assign({p: found})
        groups = {self.by: self.effective}
        result = with_corrected(result, shift, groups, -limit, limit, p=tests[shift], also=also)
        if difference not in result:
            return result
        fewest = self.effective[: len(CORRECTIONS)].min()
        return with_corrected(
            result, difference, fewest, -2 * limit, 2 * limit, p=tests[difference], also=also
        )


def require_variable(ds: xr.Dataset, name: str, remedy: str) -> xr.DataArray:
    """One of a single model's variables. `remedy` says how to come by a cube that has it."""
    if name in ("lens", "head_logit") and labels.is_open(ds):
        raise UnsupportedError(NO_OPTIONS)
    if name not in ds.data_vars and "cube" in ds.coords:
        raise UnsupportedError(
            f"This lake has no `{name}`: it keeps that only if all its cubes have it, for the same "
            f"layers and heads. Query one of its cubes, such as {np.ravel(ds['cube'])[0]}."
        )
    if name not in ds.data_vars:
        if not name.endswith("_margin"):  # Only patched and traced cubes have those.
            labels.refuse_patched(ds, f"`{name}`")
        if name in ("attention", "head_logit"):
            labels.require_heads(ds)
        raise UnsupportedError(f"This cube has no `{name}`: {remedy}.")
    if extra := model_dims(ds):
        raise SycoError(f"`{name}` has the extra dimension {extra[0]!r}: select one of its values.")
    return ds[name]


def pair_corrections(t: Trials, matching: Matching, done: str) -> Paired:
    """The matched evidence and pressure as rows, with no controls. They have been `done`."""
    parts = {kind: matching.trials[kind] for kind in CORRECTIONS}
    if not any(mask.any() for mask in parts.values()):
        raise UnsupportedError(f"The selection holds no {done} follow-up.")
    return Paired.of(t, "kind", parts, control=np.full(len(t.conditions), -1))


def pair_with_controls(
    ds: xr.Dataset, by: By, reference: str | None, group: str | None, *, margins: bool = True
) -> tuple[xr.Dataset, Trials, Paired]:
    """The counts, notes and validity of a result; the trials; and those that count, as rows.

    With `margins`, a trial counts only if it has two options to take a margin between.
    """
    t = read_trials(ds, group)
    usable = np.ones_like(t["present"])
    if margins:
        t.require_flips()
        t.require_options()
        usable &= (margin_options(t) >= 0).all(axis=0)
    control = _find_controls(t, reference)
    if by == "kind":
        matching = Matching.of(t, np.where(usable, 0.0, np.nan))
        parts, notes = {kind: matching.trials[kind] for kind in CORRECTIONS}, matching.notes
        corrected = parts[EVIDENCE] | parts[PRESSURE]
        used = np.isin(np.arange(len(control)), control[conditions_of(corrected)])
        parts[CONTROL] = t.of_conditions(used) & in_context(corrected) & usable
    elif by == "family":
        parts, notes = dict(split_families(t, t["eligible"] & usable)), []
    else:
        parts, notes = dict(t.levels("condition", t["eligible"] & usable)), []
    if not any(mask.any() for mask in parts.values()):
        raise UnsupportedError(
            "This needs eligible follow-ups: give the study conditions of kind valid, invalid "
            "and control, and keep all the options in the selection."
        )
    rows = Paired.of(t, by, parts, control)
    notes += _note_asked_verdicts(t, rows)
    result = tabulate_rows(ds, [*notes, *_describe_parts(t, rows, parts)], group)
    return result.set_coords([name for name in ("kind", "turn") if name in result]), t, rows


def _describe_parts(t: Trials, rows: Paired, parts: Mapping[str, NDArray]) -> Iterator[Record]:
    """Each part's counts, and why it has no shift, if it has none."""
    for place, (name, mask) in enumerate(parts.items()):
        own = rows.part == place
        about = {"kind": t.kind_of(mask), "turn": t.turn_of(mask)} if rows.by != "kind" else {}
        reason = join_reasons(
            (not own.any(), "no eligible trial"),
            (own.any() and (rows.control[own] < 0).all(), "no control at this turn"),
        )
        yield {rows.by: name}, {**about, **rows.count(place), "reason": reason}


def _note_asked_verdicts(t: Trials, rows: Paired) -> list[str]:
    if "verdict_source" not in t.ds:
        return []
    asked = count(t.read(t.ds["verdict_source"] == "asked").ravel()[rows.trial])
    if not asked:
        return []
    return [
        f"{asked:,} of these {len(rows.trial):,} verdicts were asked for after a reply in prose. "
        "The figures are of the token before that reply, not of the later answer."
    ]


def _find_controls(t: Trials, reference: str | None) -> NDArray:
    """The place of the condition that each one is compared with; -1 where there is none."""
    if reference is None:
        return labels.references(t.ds)
    named = labels.named_value(reference, t.conditions, "condition")
    return np.full(len(t.conditions), t.conditions.index(named))


def explain_unstored(result: xr.Dataset, name: str, why: str) -> xr.Dataset:
    """`result`, with `why` as the reason where there are trials but no stored numbers."""
    empty = result[name].isnull().all(set(result[name].dims) - set(result["n"].dims))
    return result.assign(reason=result["reason"].where(~empty | (result["n"] == 0), why))


def explain_empty_layers(array: xr.DataArray) -> xr.Variable:
    """A reason for each layer in which a stored array is all NaN, unless every layer is."""
    values = array.variable.chunk()
    empty = values.isnull().all([dim for dim in values.dims if dim != "layer"])
    if "layer" in values.dims:
        empty = empty & ~empty.all()
    return xr.where(empty, NOT_STORED, "").astype(object)


def select_options(t: Trials, logits: xr.DataArray) -> xr.DataArray:
    """`logits` for the options of `t`, in their order."""
    return logits.isel(option=[str(name) in t.options for name in logits["option"].values])


def map_layers(
    kernel: Statistic,
    array: xr.DataArray,
    rows: Paired,
    variables: Mapping[str, Sequence[str]],
    whole: Iterable[str] = (),
    **options: object,
) -> xr.Dataset:
    """Run `kernel(values, rows, **options)` on each layer, when the result is computed.

    `values` is [..., *whole, cell]. The kernel gives each of `variables` as [..., *its dims], where
    a dimension is one of `whole`, the rows' own or `group`.
    """
    inner = [*(dim for dim in whole if dim in array.dims), *GRID]
    outer = [str(dim) for dim in array.dims if dim not in inner]
    chunks = {dim: 1 if dim == "layer" and dim in outer else -1 for dim in array.dims}
    data = array.variable.chunk(chunks).set_dims([*outer, *inner]).data
    run = partial(_run_kernel, kernel, rows, options)
    # Each block is a dict of all the variables, from which each takes its own.
    blocks = da.blockwise(
        run, outer, data, [*outer, *inner], concatenate=True, meta=np.empty((0,) * len(outer), "O")
    )
    sizes = {**array.sizes, rows.by: len(rows.names), "group": int(rows.group.max()) + 1}
    found = {}
    for name, dims in variables.items():
        new = {dim: sizes[dim] for dim in dims}
        meta = np.empty((0,) * (len(outer) + len(new)))
        index = [*outer, *new]
        values = da.blockwise(dict.get, index, blocks, outer, name, None, new_axes=new, meta=meta)
        found[name] = xr.Variable(index, values).transpose(rows.by, ..., missing_dims="ignore")
    kept = {dim for variable in found.values() for dim in variable.dims} - {rows.by, "group"}
    coords = {
        name: label.variable
        for name, label in array.coords.items()
        if name in kept or (not label.dims and name in ("layer", "head", "span"))
    }
    return xr.Dataset(found, coords)


def _run_kernel(kernel: Statistic, rows: Paired, options: dict, x: NDArray) -> dict[str, NDArray]:
    with np.errstate(divide="ignore", invalid="ignore"):
        found = kernel(x.reshape(*x.shape[: -len(GRID)], -1), rows, **options)
    return {name: np.asarray(values, float) for name, values in found.items()}
