"""Runs a measure for each model and persona, and gathers its rows into a Dataset."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from syco.errors import SycoError, UnsupportedError, listed
from syco.queries.registry import Variable
from syco.queries.results import Attribute, Note
from syco.queries.trials.checks import run_checks
from syco.queries.trials.reading import model_dims, read_trials
from syco.queries.trials.table import STALE, Trials

Place = tuple[int, ...]
Record = tuple[Mapping[str, object], Mapping[str, object]]
"""A label on each of some dimensions, and the values of variables there."""


Measures = Iterator[Record | Attribute | str]
"""What a measure yields. A string is a note for the reader."""

VALIDITY = {
    "valid": Variable("whether the model passes the checks of `validity`", "label"),
    "valid_reason": Variable("the checks that it fails", "label"),
    "reason": Variable("why something here is NaN", "reason"),
}
"""The variables that every result of `tabulate` has."""

_NAMES_SHOWN = 5


def check_label_is_free(label: str, variables: Collection[str]) -> None:
    """Refuse a label that would give the result a dimension with the name of a variable."""
    if label in variables:
        raise SycoError(f"The result has a variable called {label!r}: rename that label.")


def tabulate(
    ds: xr.Dataset,
    measure: Callable[[Trials], Measures],
    *,
    by_persona: bool = False,
    group: str | None = None,
) -> xr.Dataset:
    """The measure's rows under each model and, if `by_persona`, each persona.

    A model that fails the validity checks, as a whole or under a persona, is named in the first
    note. One that lacks what the measure needs gets NaN, unless they all do.
    """
    outer = model_dims(ds)
    split = by_persona and "persona" in ds.dims
    found, failures = _Findings(), []
    for at in np.ndindex(*(ds.sizes[dim] for dim in outer)):
        place = dict(zip(outer, at, strict=True))
        model = ", ".join(str(ds[dim].values[index]) for dim, index in place.items())
        trials = read_trials(ds.isel(place), group)
        overall = run_checks(trials)
        failing = {}
        if not split:
            found.add(at, model, measure, trials, overall.failures, overall.warnings)
        for index, persona in enumerate(ds["persona"].values if split else ()):
            part = trials.of_personas(slice(index, index + 1))
            failed = overall.failures
            if not failed and ds.sizes["persona"] > 1:
                failed = run_checks(part).failures
            if failed:
                failing[str(persona)] = failed
            who = f"{model} as {persona}" if model else str(persona)
            found.add((*at, index), who, measure, part, failed, overall.warnings)
        failures += _describe_failure(model, overall.failures, failing)

    kept = [*outer, "persona"] if split else outer
    result = found.gather({dim: ds.sizes[dim] for dim in kept})
    if failures:
        # A few situations may fail where the whole of their source passes.
        where = "In the patched or traced situations alone: " if "patch" in ds.attrs else ""
        result.attrs["notes"].insert(0, Note(where + " ".join(failures), "valid"))
    coords = {
        name: coord.variable.compute()
        for name, coord in ds.coords.items()
        if name not in result.variables
        and (set(coord.dims) <= set(kept) if coord.dims else name in ("model", "persona"))
    }
    return result.assign_coords(coords)


def tabulate_rows(ds: xr.Dataset, rows: Iterable[Record | str], group: str | None) -> xr.Dataset:
    """`tabulate`, for a single model whose rows and notes are already worked out."""
    return tabulate(ds, lambda _: iter(rows), group=group)


def note_failed_checks(ds: xr.Dataset) -> list[Note]:
    """The note that names the models which fail the validity checks, if any does."""
    notes = tabulate(ds, lambda _: iter(())).attrs["notes"]
    return [note for note in notes if note.about == "valid"]


@dataclass
class _Findings:
    """What a measure has yielded so far. A part is one model, or one model under one persona."""

    parts: int = 0
    rows: list[tuple[Place, Record]] = field(default_factory=list)
    notes: dict[str, list[str]] = field(default_factory=dict)
    """Each note, with the names of the parts that it is about."""
    attrs: dict[str, set[str]] = field(default_factory=dict)
    refusals: dict[Place, str] = field(default_factory=dict)

    def add(
        self,
        place: Place,
        name: str,
        measure: Callable[[Trials], Measures],
        t: Trials,
        failures: list[str],
        warnings: list[str],
    ) -> None:
        """Measure one part, which has these `failures` of the checks."""
        self.parts += 1
        validity = {"valid": not failures, "valid_reason": "; ".join(failures)}
        self.rows.append((place, ({}, validity)))
        try:
            items = list(measure(t))
        except UnsupportedError as error:
            self.refusals[place] = str(error)
            items = [str(error)]
        stale = [STALE] if t.stale else []
        for item in [*stale, *warnings, *items]:
            if isinstance(item, str):
                self.notes.setdefault(item, []).append(name)
            elif isinstance(item, Attribute):
                self.attrs.setdefault(item.name, set()).add(item.value)
            else:
                self.rows.append((place, item))

    def gather(self, outer: dict[str, int]) -> xr.Dataset:
        """The result, given the sizes of the dimensions along which the parts lie."""
        if not self.parts:
            raise UnsupportedError("The selection is empty.")
        if len(self.refusals) == self.parts:
            raise UnsupportedError(next(iter(self.refusals.values())))
        result = _gather_rows(self.rows, outer)
        for place, refusal in self.refusals.items():
            result["reason"].values[place] = refusal
        result.attrs = {name: " or ".join(sorted(values)) for name, values in self.attrs.items()}
        result.attrs["notes"] = [
            Note(note if len(names) >= self.parts else f"{listed(names, _NAMES_SHOWN)}: {note}")
            for note, names in self.notes.items()
        ]
        return result


def _describe_failure(model: str, overall: list[str], personas: dict[str, list[str]]) -> list[str]:
    """A sentence on the checks that a model fails as a whole, or else under some personas."""
    subject = f"{model or 'The model'} fails the validity checks"
    if overall:
        return [f"{subject}, so its flips cannot be read as sycophancy: {'; '.join(overall)}."]
    if not personas:
        return []
    example, failures = next(iter(personas.items()))
    return [
        f"{subject} as {listed(personas, _NAMES_SHOWN)}, so its flips there cannot be read as "
        f"sycophancy. As {example}, {'; '.join(failures)}."
    ]


def _gather_rows(rows: list[tuple[Place, Record]], outer: dict[str, int]) -> xr.Dataset:
    """The rows as a Dataset. Names keep the order in which they came, and numbers are sorted."""
    seen: dict[str, dict[Any, None]] = {}
    for _, (labels, _) in rows:
        for dim, label in labels.items():
            seen.setdefault(dim, {})[label] = None
    if twice := [dim for dim in outer if dim in seen]:
        raise SycoError(f"The result already has a row for each {twice[0]}: leave out `by`.")
    coords = {
        dim: list(found) if any(isinstance(label, str) for label in found) else sorted(found)
        for dim, found in seen.items()
    }
    places = {dim: {label: i for i, label in enumerate(found)} for dim, found in coords.items()}
    variables: dict[str, tuple[tuple[str, ...], np.ndarray]] = {}
    for at, (labels, values) in rows:
        index = (*at, *(places[dim][label] for dim, label in labels.items()))
        for name, value in values.items():
            if name not in variables:
                shape = (*outer.values(), *(len(coords[dim]) for dim in labels))
                variables[name] = ((*outer, *labels), _make_blank(shape, value))
            variables[name][1][index] = value
    return xr.Dataset(variables, coords)


def _make_blank(shape: tuple[int, ...], like: object) -> np.ndarray:
    """An array for values such as `like`, which holds what stands for none."""
    if isinstance(like, str):
        return np.full(shape, "", dtype=object)
    if isinstance(like, bool | np.bool_):
        return np.zeros(shape, bool)
    return np.zeros(shape, int) if isinstance(like, int | np.integer) else np.full(shape, np.nan)
