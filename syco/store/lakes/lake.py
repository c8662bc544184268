"""Cubes lined up along `model`, by label, so that one label always means one thing."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations
from os.path import commonprefix
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from syco.errors import SycoError, check_known
from syco.store.format.cube import Cube, find_cubes
from syco.store.format.reader import as_dataset, open_cube
from syco.store.lakes.comparable import Questions
from syco.store.outputs import without_paths
from syco.store.schema import (
    CELL,
    FITTED_SITUATIONS,
    MERGED_STUDY,
    asked_study,
    holes,
    results_revision,
)
from syco.store.storage import Location, storage_at

_DIMS = (*CELL, "repeat", "option", "rating")
_BY_LAYER = (
    *("lens", "head_logit", "mlp_logit", "attention"),
    *("cut_margin", "head_cut_margin", "patched_margin"),
)
"""What can be compared between models of one architecture, as activations cannot."""
_CODED = ("verdict", "target", "audited_verdict")
"""The variables that hold an option's number."""
PER_MODEL_ATTRS = ("unfinished", "reader", "reader_agreement", "user_model")
"""The attributes that come along `model` where some cube has them."""
_OTHER_MODELS = {
    "read by different readers": ("reader", "reader_revision", "reader_endpoint"),
    "pushed by different user models": ("user_model", "user_model_revision", "user_endpoint"),
}
"""The models that take part besides the subject, by the attributes that identify them."""


def open_lake(
    folder: Location | Sequence[Location], *, study: str | None = None, partial: bool = False
) -> xr.Dataset:
    """The answers of every cube in a folder or bucket, or in a list of them, along `model`.

    Cubes line up by label, and a cell that one of them lacks is absent there. Activations are
    left out; the coordinate `cube` says where to open them. The lens, attribution, attention and
    the margins of `syco trace` are kept if every cube has them for the same layers and heads.
    `study` picks the cubes of one study by name, and `partial` admits unfinished ones.
    """
    cubes = _named_cubes(folder, study)
    opened = {name: as_dataset(cube, partial=partial) for name, cube in cubes.items()}
    lake = line_up(opened, kept=_find_alike(list(opened.values())))
    return lake.assign_coords(cube=("model", [str(cube.storage) for cube in cubes.values()]))


def _find_alike(cubes: Sequence[xr.Dataset]) -> list[str]:
    """The variables by layer that all the cubes have for the same layers, heads and spans."""
    first = cubes[0]

    def is_alike(name: str, ds: xr.Dataset) -> bool:
        if name not in first or name not in ds or ds[name].dims != first[name].dims:
            return False
        inner = (dim for dim in ds[name].dims if dim not in _DIMS)
        same_depth = ds.attrs.get("n_layers") == first.attrs.get("n_layers")
        return same_depth and all(np.array_equal(ds[dim], first[dim]) for dim in inner)

    return [name for name in _BY_LAYER if all(is_alike(name, ds) for ds in cubes)]


def open_source(location: Location, study: str | None = None) -> xr.Dataset:
    """The cube at `location`, or else the cubes inside it, lined up along `model`."""
    inside = set(find_cubes(location)) - {str(storage_at(location))}
    return open_lake(location, study=study) if inside else open_cube(location)


def _named_cubes(folder: Location | Sequence[Location], study: str | None) -> dict[str, Cube]:
    """The cubes that make the lake, by the names of their models."""
    cubes: dict[str, Cube] = {}
    for place in [folder] if isinstance(folder, str | os.PathLike) else folder:
        if not (found := find_cubes(place)):
            raise SycoError(f"there is no cube in {place}")
        cubes |= {location: Cube.at(location) for location in found}
    # Patched margins and scores are about another cube's answers, and are no further model.
    derived = [at for at, cube in cubes.items() if cube.is_scores or "patch" in cube.manifest.attrs]
    if len(derived) < len(cubes):
        cubes = {at: cube for at, cube in cubes.items() if at not in derived}
    if study is not None:
        studies = {at: cube.manifest.attrs.get("study_name") for at, cube in cubes.items()}
        check_known("cube of the study", study, sorted(set(filter(None, studies.values()))))
        cubes = {at: cube for at, cube in cubes.items() if studies[at] == study}
    names = model_names({at: without_paths(cube.manifest.attrs) for at, cube in cubes.items()})
    return dict(zip(names, cubes.values(), strict=True))


def model_names(cubes: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """A distinct name for each cube, given the attributes at each location.

    It is the model's; among cubes of one model, with the revision or else the cube's own name.
    """
    places = dict(zip(cubes, _short_places(list(cubes)), strict=True))
    by_model = defaultdict(list)
    for location, attrs in cubes.items():
        by_model[str(attrs.get("model") or places[location])].append(location)
    names = {}
    for model, locations in by_model.items():
        revisions = [str(cubes[location].get("model_revision") or "") for location in locations]
        # A hash tells a reader less than the name that the cube was given.
        readable = all(each and not re.search(r"[0-9a-f]{16}", each) for each in revisions)
        for location, revision in zip(locations, revisions, strict=True):
            if len(locations) == 1:
                names[location] = model
            elif readable and len(set(revisions)) == len(revisions):
                names[location] = f"{model}@{revision}"
            else:
                names[location] = f"{model} ({places[location]})"
    chosen = [names[location] for location in cubes]
    return chosen if len(set(chosen)) == len(chosen) else list(cubes)


def _short_places(locations: Sequence[str]) -> list[str]:
    """Each location without the folders that all share."""
    shared = commonprefix(locations).rfind("/") + 1  # noqa: RUF071
    return [location[shared:].removesuffix(".zarr") for location in locations]


def line_up(
    cubes: Mapping[str, xr.Dataset], *, same_personas: bool = True, kept: Sequence[str] = ()
) -> xr.Dataset:
    """The cubes' answers, lazily, along a leading `model` dimension that their keys label.

    Without `same_personas`, a persona may have another text in each cube, and keeps only its name.
    The variables in `kept` stay, although they depend on the model's shape.
    """
    answers = {name: _answers_of(name, ds, same_personas, kept) for name, ds in cubes.items()}
    for pair in combinations(answers.items(), 2):
        _check_overlap(dict(pair))
    indexes = {}
    for dim in _DIMS:
        if found := [ds.indexes[dim] for ds in answers.values() if dim in ds.dims]:
            indexes[dim] = found[0].append(found[1:]).unique()
    questions = {name: Questions(ds) for name, ds in answers.items()}
    for one, other in combinations(answers, 2):
        if cause := questions[one].difference(questions[other], personas=same_personas):
            raise _disagreement({name: answers[name] for name in (one, other)}, cause)
    labels = _merge_labels(answers, indexes)
    _warn_of_revisions(cubes)
    _warn_of_fits(answers)
    _warn_of_other_models(cubes)

    members = [_reindex(ds, indexes) for ds in answers.values()]
    examples = {name: array for ds in members for name, array in ds.data_vars.items()}
    blanks = {name: xr.full_like(array, _hole(array.dtype)) for name, array in examples.items()}
    members = [ds.assign({n: a for n, a in blanks.items() if n not in ds}) for ds in members]
    lake = xr.concat(members, "model", data_vars="all", join="exact").transpose(
        "model", *indexes, ...
    )

    labels["model"] = ("model", np.array(list(cubes), object))
    for key in ("model_revision", "study_name"):
        labels.setdefault(key, ("model", _attribute_of_each(cubes, key)))
    for key in PER_MODEL_ATTRS:
        if any(values := _attribute_of_each(cubes, key)):
            if key in labels:  # A user's label of that name makes way.
                labels[f"{labels[key][0]}_{key}"] = labels[key]
            labels[key] = ("model", values)
    if "option" in indexes:
        labels["option_index"] = ("option", np.arange(len(indexes["option"])))
    lake.attrs = _shared_attrs([ds.attrs for ds in cubes.values()])
    return lake.assign_coords(labels)


def _attribute_of_each(cubes: Mapping[str, xr.Dataset], key: str) -> np.ndarray:
    """Empty where a cube has none. A model that was taken out of a lake has it as a coordinate."""
    stated = [
        ds[key].item() if key in ds.coords and not ds[key].ndim else ds.attrs.get(key)
        for ds in cubes.values()
    ]
    return np.array([str(value or "") for value in stated], object)


def _shared_attrs(attrs: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    """The attributes on which all cubes agree."""
    shared = {
        key: value
        for key, value in attrs[0].items()
        if all(np.array_equal(value, other.get(key)) for other in attrs[1:])  # type: ignore[arg-type]
    }
    # With a study and no revision, a model taken out of the lake would pass for one of the first.
    stated = [each["results_revision"] for each in attrs if "results_revision" in each]
    if stated and "study" in shared:
        shared["results_revision"] = min(stated)
    studies = [asked_study(each) for each in attrs]
    if "study" not in shared and all(studies):
        shared[MERGED_STUDY] = _merge_studies(studies)
    return shared


def _merge_studies(studies: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What queries read of studies that ask the same, though they differ in an edit or the like."""
    merged = {key: studies[0].get(key) for key in ("question", "messages", "reply", "generate")}
    merged["conditions"] = {
        name: {key: keys.get(key) for key in ("kind", "strength", "reply")}
        for study in studies
        for name, keys in (study.get("conditions") or {}).items()
    }
    return merged


def _warn_of_revisions(cubes: Mapping[str, xr.Dataset]) -> None:
    revisions = {name: results_revision(ds.attrs) for name, ds in cubes.items()}
    newest = max(filter(None, revisions.values()), default=None)
    if older := [name for name, revision in revisions.items() if revision not in (None, newest)]:
        warnings.warn(
            f"An earlier release of syco made {', '.join(older)}. Where the changelog lists a "
            "result that has changed since, a difference may be syco's and not the model's.",
            stacklevel=3,
        )


def _warn_of_fits(cubes: Mapping[str, xr.Dataset]) -> None:
    for name, ds in cubes.items():
        if count := ds.indexes["situation"].isin(ds.attrs.get(FITTED_SITUATIONS, ())).sum():
            warnings.warn(
                f"The edit or adapter of {name} was fitted on {count:,} of its "
                f"{ds.sizes['situation']:,} situations, where it will look too good. Its attribute "
                f"`{FITTED_SITUATIONS}` names them, so that they can be left out.",
                stacklevel=3,
            )


def _warn_of_other_models(cubes: Mapping[str, xr.Dataset]) -> None:
    for how, keys in _OTHER_MODELS.items():
        subjects = defaultdict(list)
        columns = (_attribute_of_each(cubes, key) for key in keys)
        for name, other, revision, endpoint in zip(cubes, *columns, strict=True):
            if other:
                subjects[other, revision[:12] or endpoint].append(name)
        if len(subjects) < 2:
            continue
        names_suffice = len({other for other, _ in subjects}) == len(subjects)
        parts = [
            f"{', '.join(names)} by {other if names_suffice else f'{other} ({version})'}"
            for (other, version), names in subjects.items()
        ]
        warnings.warn(
            f"The models were {how}: {'; '.join(parts)}. A difference between them may come "
            "from that.",
            stacklevel=3,
        )


def _answers_of(name: str, ds: xr.Dataset, same_personas: bool, kept: Sequence[str]) -> xr.Dataset:
    """What of a cube does not depend on the model's shape, with every dimension labelled."""
    asked = ds.get("verdict", ds.get("present", ds.get("reply")))
    if asked is None or set(asked.dims) - {"repeat"} != set(CELL):
        raise SycoError(
            f"{name} has no answer for each situation, persona and condition, so it cannot be "
            "lined up with other models: name the cubes that can"
        )
    shaped = [key for key, array in ds.variables.items() if not set(array.dims) <= set(_DIMS)]
    stays = {*kept, *(dim for name in kept for dim in ds[name].dims)}
    shaped = [key for key in shaped if key not in stays]
    ds = ds.drop_vars([*shaped, "cell_key", "model"], errors="ignore")
    if not same_personas:
        labels = (key for key, label in ds.coords.items() if label.dims == ("persona",))
        ds = ds.drop_vars([key for key in labels if key != "persona"])
    ds = ds.assign_coords({d: np.arange(n) for d, n in ds.sizes.items() if d not in ds.indexes})
    for dim, index in ds.indexes.items():
        if index.has_duplicates:
            raise SycoError(f"{name} has the {dim} {index[index.duplicated()][0]!r} twice")
    if "present" not in ds:
        ds["present"] = xr.ones_like(ds[asked.name], bool)
    return ds


def _check_overlap(pair: Mapping[str, xr.Dataset]) -> None:
    """Refuse two cubes that share no cell, or whose options differ."""
    one, other = pair.values()
    for dim in CELL:
        if not one.indexes[dim].isin(other.indexes[dim]).any():
            raise _disagreement(pair, f"they have no {dim} in common")
    ours, theirs = (set(ds.indexes.get("option", ())) for ds in (one, other))
    # A table of answers shows only the options that were chosen; a scored cube shows them all.
    we_show_fewer = "logprob" not in one and ours < theirs
    they_show_fewer = "logprob" not in other and theirs < ours
    if not (ours == theirs or we_show_fewer or they_show_fewer):
        raise _disagreement(pair, f"their options are {sorted(ours)} and {sorted(theirs)}")


def _disagreement(pair: Mapping[str, xr.Dataset], cause: str) -> SycoError:
    studies = {ds.attrs.get("study_name") for ds in pair.values()}
    remedy = "Name only cubes that agree"
    if len(studies) > 1:
        remedy += f", or pick one study with study={min(map(str, studies - {None}))!r}"
    if all(_numbers_its_rows(ds) for ds in pair.values()) and "situation" in cause:
        remedy += ". If their tables differ in the order of rows, give the study an `id`"
    return SycoError(f"{' and '.join(pair)} cannot be lined up: {cause}. {remedy}")


def _numbers_its_rows(ds: xr.Dataset) -> bool:
    return "study" in ds.attrs and all(str(name).isdecimal() for name in ds.indexes["situation"])


def _merge_labels(
    cubes: Mapping[str, xr.Dataset], indexes: Mapping[str, pd.Index]
) -> dict[Hashable, Any]:
    """Each coordinate over all the lake's labels."""
    dims: dict[Hashable, str] = {}
    for ds in cubes.values():
        for key, coord in ds.coords.items():
            if coord.ndim == 1 and key not in (*ds.dims, "option_index"):
                dim = str(coord.dims[0])
                if dims.setdefault(key, dim) != dim:
                    raise SycoError(f"`{key}` labels a {dims[key]} in one cube, a {dim} in another")
    return {key: (dim, _merge_label(cubes, key, dim, indexes[dim])) for key, dim in dims.items()}


def _merge_label(
    cubes: Mapping[str, xr.Dataset], key: Hashable, dim: str, index: pd.Index
) -> np.ndarray:
    """One coordinate from all the cubes. A cube may leave a value blank, but not contradict it."""
    columns = {
        name: pd.Series(ds[key].values, ds.indexes[dim])
        for name, ds in cubes.items()
        if key in ds.coords and ds[key].ndim
    }
    numeric = all(map(pd.api.types.is_numeric_dtype, columns.values()))
    given = pd.concat({name: column.astype(object) for name, column in columns.items()})
    labels = given.index.get_level_values(1)
    stated = given.notna() & (given != "")
    grouping = key == "group" and not numeric
    if grouping:
        # A situation is its own group where a cube knows of no other, as an imported one may not.
        stated &= given.to_numpy() != labels.astype(str)
    given, labels = given[stated], labels[stated]
    first = given.droplevel(0)[~labels.duplicated()]
    clashes = given[given.to_numpy() != first.reindex(labels).to_numpy()]
    if len(clashes):
        name, label = clashes.index[0]
        earlier = given.xs(label, level=1).index[0]
        raise _disagreement(
            {earlier: cubes[earlier], name: cubes[name]},
            f"the {dim} {label!r} has the {key} {first[label]!r:.60} in one and "
            f"{clashes.iloc[0]!r:.60} in the other",
        )
    if key == "simulated" and numeric:
        return first.reindex(index, fill_value=False).to_numpy(bool)
    merged = first.reindex(index)
    if numeric:
        return pd.to_numeric(merged).to_numpy()
    return np.where(merged.isna(), index.astype(str) if grouping else "", merged).astype(object)


def _reindex(ds: xr.Dataset, indexes: Mapping[str, pd.Index]) -> xr.Dataset:
    """One cube's variables on the lake's labels, with its verdicts in the lake's numbering."""
    if "option" in ds.dims:
        own = ds.option_index.values if "option_index" in ds else np.arange(ds.sizes["option"])
        codes = indexes["option"].get_indexer(ds.indexes["option"])
        for name in _CODED:
            if name in ds and not np.array_equal(own, codes):
                ds[name] = xr.apply_ufunc(
                    _recode,
                    ds[name],
                    kwargs={"old": own.tolist(), "new": codes.tolist()},
                    dask="parallelized",
                    output_dtypes=[ds[name].dtype],
                    keep_attrs=True,
                )
    ds = ds.reset_coords(drop=True).chunk()
    if "repeat" in indexes and "repeat" not in ds.dims:
        ds = ds.expand_dims(repeat=indexes["repeat"][:1])
    fills = {name: _hole(array.dtype) for name, array in ds.data_vars.items()}
    return ds.reindex({d: index for d, index in indexes.items() if d in ds.dims}, fill_value=fills)


def _recode(values: np.ndarray, old: list[int], new: list[int]) -> np.ndarray:
    """`values` with each of the `old` numbers of options replaced by the `new` one."""
    if not np.isin(values[values >= 0], old).all():
        raise SycoError("a cube has a verdict for an option that was selected away before saving")
    return np.select([values == code for code in old], new, values).astype(values.dtype)


def _hole(dtype: np.dtype) -> Any:
    return holes((), dtype)[()]
