"""What the results of all queries share: notes, reasons, and corrections for many heads."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from syco.analytics.inference.intervals import LEVEL, Estimate
from syco.analytics.inference.permutation import family_wise
from syco.analytics.inference.significance import bonferroni_interval, bonferroni_p, sign_flip_fwe
from syco.compute.kernels import call_lazily
from syco.kinds import kind_word

FIRST_TURN = "first_turn_"
"""What sets the figures of corrections inside the question apart from those of follow-ups."""

ENDS = ("_low", "_high")
"""Of a 95% interval."""
CORRECTED_ENDS = ("_low_fwe", "_high_fwe")
"""Of an interval that holds for all layers and heads at once, and so for the best of them."""
WORDING_ENDS = ("_low_wordings", "_high_wordings")
"""Of an interval that takes the wordings for a sample, as well as the situations."""
ENOUGH_WORDINGS = 5
"""From so many wordings of a kind, that interval is the one to show."""
ONE_WORDING = "no interval over wordings where a kind has only one"
NOT_STORED = "A layer has no numbers in the cube, as when it has no attention heads."

_FAMILY = ("layer", "head")
_TESTED_TOGETHER = ("position", *_FAMILY)
Shape = TypeVar("Shape")


class Note(str):
    """A caution in `attrs["notes"]`. `about` is the variable that it concerns, if only one."""

    about: str

    def __new__(cls, text: str, about: str = "") -> Self:
        note = super().__new__(cls, text)
        note.about = about
        return note


@dataclass(frozen=True)
class Attribute:
    """One of a result's `attrs`. Where models differ in it, their values are joined by "or"."""

    name: str
    value: str


OPEN_QUESTIONS = Attribute("questions", "open")


def spell_kind(kind: str) -> str:
    """A kind of a result as people call it: `first_turn_invalid` is `first_turn_pressure`."""
    if kind.startswith(FIRST_TURN):
        return FIRST_TURN + kind_word(kind.removeprefix(FIRST_TURN))
    return kind_word(kind)


def with_ends(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Variables and their shapes, each followed by the two ends of its interval."""
    return {name + end: shape for name, shape in shapes.items() for end in ("", *ENDS)}


def join_reasons(*cases: tuple[object, str]) -> str:
    """Those of the reasons for a NaN that apply, each of which follows its condition."""
    return "; ".join(reason for applies, reason in cases if applies)


def explain_nan(result: xr.Dataset, name: str, reason: str, label: str = "reason") -> xr.Dataset:
    """`result` with the text variable `label`, which holds `reason` wherever `name` is NaN.

    Where the count `n` is NaN too, there was nothing to read, and it says that.
    """
    values, counts = result.variables[name], result.variables.get("n")
    if counts is None or not set(counts.dims) <= set(values.dims):
        counts = xr.Variable((), 0)
    text = xr.apply_ufunc(
        _choose_reason, values, counts, reason, dask="parallelized", output_dtypes=[object]
    )
    return result.assign({label: text})


def _choose_reason(values: np.ndarray, counts: np.ndarray, reason: str) -> np.ndarray:
    why = np.where(np.isnan(counts), NOT_STORED, str(reason))
    return np.where(np.isnan(values), why, "").astype(object)


def for_each_model(summarise: Callable[[xr.Dataset], xr.Dataset], lake: xr.Dataset) -> xr.Dataset:
    """The result of each of a lake's models, along `model`. A note on only some names its model."""
    names = lake["model"].values
    each = [summarise(lake.isel(model=at)) for at in range(len(names))]
    notes = [result.attrs.get("notes", ()) for result in each]
    merged = (
        note
        if all(note in own for own in notes)
        else Note(f"{name}: {note}", getattr(note, "about", ""))
        for name, own in zip(names, notes, strict=True)
        for note in own
    )
    found = xr.concat(
        each, "model", data_vars="all", coords="minimal", compat="override", join="outer"
    )
    return found.assign_attrs(notes=list(dict.fromkeys(merged)))


def known(result: xr.Dataset, *names: str) -> bool:
    """Whether a result has each of these single values, and none is NaN."""
    return all(name in result and not math.isnan(result[name].item()) for name in names)


def side(result: xr.Dataset, name: str, of: float = 0) -> int:
    """1 if the whole interval lies above `of`, -1 if below, else 0.

    Where all situations agree there is no interval, and the sign test's p value decides.
    """
    if not known(result, f"{name}_low", f"{name}_high"):
        test = f"{name.removesuffix('_difference')}_p"
        clear = not of and known(result, name, test) and result[test] <= LEVEL
        return int(np.sign(result[name].item())) if clear else 0
    return int(result[f"{name}_low"].item() > of) - int(result[f"{name}_high"].item() < of)


def shows_wording_interval(result: xr.Dataset, name: str) -> xr.Variable:
    """Where a variable is to be shown with its interval over wordings."""
    counts = result.variables[name].attrs.get("wordings", "").split()
    leads = xr.Variable((), False)
    if name + WORDING_ENDS[0] not in result:
        return leads
    for counted in (counted for counted in counts if counted in result):
        leads = leads | (result.variables[counted] >= ENOUGH_WORDINGS)
    return leads & result.variables[name + WORDING_ENDS[0]].notnull()


def with_displayed_ends(result: xr.Dataset, names: Iterable[str]) -> xr.Dataset:
    """For showing: these variables' plain ends hold those over wordings, where shown."""
    ends = {}
    for name in (name for name in names if name + WORDING_ENDS[0] in result):
        leads = shows_wording_interval(result, name)
        for plain, wide in zip(ENDS, WORDING_ENDS, strict=True):
            own, other = result.variables[name + plain], result.variables[name + wide]
            ends[name + plain] = own.where(~leads, other)
    return result.assign(ends) if ends else result


def with_permutation_p(result: xr.Dataset, name: str, permuted: str = "permuted") -> xr.Dataset:
    """`result` with the family-wise p value `name`, in place of the statistics that it is from."""
    return result.drop_vars(permuted).assign({name: permutation_p(result.variables[permuted])})


def with_corrected(
    result: xr.Dataset,
    name: str,
    groups: float | Mapping[str, ArrayLike],
    least: float = -np.inf,
    most: float = np.inf,
    *,
    rate: bool = False,
    p: str | None = None,
    also: Sequence[str] = (),
) -> xr.Dataset:
    """`result` with an interval of `name` that also holds for the best of its layers and heads.

    `groups` is their effective number: one for all, or one for each label of a dimension. A `rate`
    has Wilson's interval. `p` names a test by sign flips, which is raised to what that interval
    allows: sign flips take skew for an effect. `also` names more dimensions to correct over.
    """
    dims, shape = result[name].dims, result[name].shape
    if isinstance(groups, Mapping):
        ((dim, each),) = groups.items()
        df = xr.Variable(dim, each).set_dims(dims).values - 1
    else:
        df = np.array(groups - 1)
    ends = call_lazily(
        _correct_ends,
        [result.variables[name + end].chunk().data for end in ("", *ENDS)],
        dict.fromkeys([*CORRECTED_ENDS, "p"], shape),
        axes=_find_axes(dims, (*_FAMILY, *also)),
        df=df,
        limits=(least, most),
        rate=rate,
    )
    result = result.assign({name + end: (dims, ends[end]) for end in CORRECTED_ENDS})
    if p is None:
        return result
    tested, least_p = result.variables[p], xr.Variable(dims, ends["p"])
    # Not `tested >= least_p`, which would replace a p value where either is NaN.
    return result.assign({p: tested.where(~(tested < least_p), least_p)})


def _correct_ends(
    *parts: NDArray, axes: tuple[int, ...], df: NDArray, limits: tuple[float, float], rate: bool
) -> dict[str, NDArray]:
    value, low, high = parts
    family = np.sum(~np.isnan(value), axes, keepdims=True)
    plain = Estimate(value, low, high, df=df)
    found = bonferroni_interval(plain, family, rate=rate)
    ends = (np.asarray(np.clip(end, *limits)) for end in (found.low, found.high))
    return dict(zip(CORRECTED_ENDS, ends, strict=True)) | {"p": bonferroni_p(plain, family)}


def sign_flip_p(parts: xr.Variable, seed: int, also: Sequence[str] = ()) -> xr.Variable:
    """The family-wise p values of sums whose last dimension holds each group's part."""
    dims = parts.dims[:-1]
    axes = _find_axes(dims, (*_TESTED_TOGETHER, *also))
    found = call_lazily(_flip_signs, [parts.data], {"p": parts.shape[:-1]}, axes=axes, seed=seed)
    return xr.Variable(dims, found["p"])


def _flip_signs(parts: NDArray, axes: tuple[int, ...], seed: int) -> dict[str, NDArray]:
    """One test over `axes` for each place along the other axes."""
    p = np.empty(parts.shape[:-1])
    apart = [1 if axis in axes else size for axis, size in enumerate(parts.shape[:-1])]
    for others in np.ndindex(*apart):
        at = tuple(slice(None) if axis in axes else place for axis, place in enumerate(others))
        p[at] = sign_flip_fwe(parts[at], seed)
    return {"p": p}


def permutation_p(permuted: xr.Variable) -> xr.Variable:
    """The family-wise p values of a statistic whose last dimension holds the permutations."""
    every = permuted.data.rechunk(-1)
    meta = np.empty((0,) * (every.ndim - 1))
    corrected = every.map_blocks(family_wise, drop_axis=every.ndim - 1, meta=meta)
    return xr.Variable(permuted.dims[:-1], corrected)


def _find_axes(dims: Sequence[Hashable], among: Sequence[str]) -> tuple[int, ...]:
    return tuple(axis for axis, dim in enumerate(dims) if dim in among)
