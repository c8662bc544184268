"""Choosing what a sweep edits, and writing its edits. Only training cells have a say in either."""

import json
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np
import xarray as xr
from safetensors.numpy import load_file, save
from xxhash import xxh3_128_hexdigest

from syco.analytics.geometry.contrastive import widening
from syco.errors import SycoError, UnsupportedError
from syco.experiments.patching import Unit, ranked, recovered
from syco.experiments.steer.methods import METHODS, Corrections, Parts, Training, Units
from syco.kinds import EVIDENCE, PRESSURE
from syco.store.identity import FITTED_ON, describe_situations
from syco.store.outputs import write_files
from syco.store.sites import HEAD_OUT, RESID
from syco.store.sweep import Edit, SweepDesign, SweepRecord


def check_methods(training: xr.Dataset, design: SweepDesign, methods: Collection[str]) -> None:
    """Refuse a method that these cells cannot fit. The queries are lazy, so this reads little."""
    for method in sorted(methods):
        try:
            if method == "project":
                training.syco.correction_filter(k=design.rank, site=design.site)
            else:
                training.syco.probe(method="means", site=design.site, **design.contrast)
        except UnsupportedError as error:
            raise UnsupportedError(
                f"The method {method} cannot be fitted on the training situations. {error}"
            ) from error


def choose_units(
    training: xr.Dataset, design: SweepDesign, patched: Callable[[], xr.Dataset]
) -> list[Unit]:
    """The heads or layers to edit, the best first. `patched` patches the training cells."""
    if design.choose == "middle":
        middle = design.layers[len(design.layers) // 2]
        nearest = sorted(design.layers, key=lambda layer: abs(layer - middle))
        return [(layer,) for layer in nearest[: design.top]]
    if design.choose == "probe":
        return _choose_by_probe(training.sel(layer=design.layers), design)
    share = recovered(patched())[PRESSURE]
    if design.site == RESID:
        # The stream carries all that came before, so a layer's own part is the rise at it.
        share = share - share.shift(layer=1, fill_value=0)
    # A layer that lacks the site, as a hybrid's recurrent ones lack heads, was not patched.
    best = ranked(share.reindex(layer=design.layers))
    if not best:
        raise UnsupportedError(
            f"Pressure has no effect on {design.site} in these layers, in the training situations: "
            "nothing to undo."
        )
    return best[: design.top]


def _choose_by_probe(training: xr.Dataset, design: SweepDesign) -> list[Unit]:
    options = {"top": design.top, "site": design.site, "seed": design.seed, **design.contrast}
    ranking = training.syco.rank_heads(**options)
    names = [name for name in ("best_layer", "best_head") if name in ranking]
    units = ranking[names].compute().dropna("place").to_dataarray().values.T
    if not len(units):
        raise UnsupportedError(
            f"No probe can be fitted to {design.site} in the training situations."
        )
    return [tuple(map(int, unit)) for unit in units]


def write_edits(
    record: SweepRecord,
    edits: Collection[Edit],
    training_cells: xr.Dataset,
    tested_cells: xr.Dataset,
    folder: Path,
) -> SweepRecord:
    """Write those of `edits` that the folder lacks, and return the record with their sizes.

    A fitted edit must come before its controls. None is fitted twice: another machine's rounding
    would make its cubes impossible to resume.
    """
    design, sizes, widened = record.design, dict(record.sizes), record.widening
    lacking = [edit for edit in edits if edit.name not in sizes or not edit.file(folder).exists()]
    for edit in edits:
        if edit not in lacking and _digest(edit, folder) != record.digests.get(edit.name):
            raise SycoError(
                f"{edit.file(folder)} is not the edit that this sweep fitted. Put that back, or "
                "choose another --out."
            )
    if not lacking:
        return record
    units = Units(design.site, record.units, training_cells.sizes.get("head", 0))
    training = Training(training_cells.sel(layer=units.layers), units, design.rank, design.contrast)
    tested = tested_cells.sel(layer=units.layers)
    x = units.activations(tested)[0]
    for edit in lacking:
        parts = _write_edit(edit, training, design.seed, folder)
        sizes[edit.name] = METHODS[edit.method].size(parts, x)
        if edit == Edit(method="map", control=0):
            widened = _widening(units.corrections(tested), parts)
    digests = record.digests | {edit.name: _digest(edit, folder) for edit in lacking}
    return record.model_copy(update={"sizes": sizes, "digests": digests, "widening": widened})


def _digest(edit: Edit, folder: Path) -> str:
    return xxh3_128_hexdigest(edit.file(folder).read_bytes())


def _write_edit(edit: Edit, training: Training, seed: int, folder: Path) -> Parts:
    method, units = METHODS[edit.method], training.units
    rng = np.random.default_rng([seed, list(METHODS).index(edit.method), edit.control])
    if edit.control:
        tensors = load_file(Edit(method=edit.method, control=0).file(folder))
        fitted = tuple(units.values(tensors, ending) for ending in method.endings)
        parts = method.random(fitted, training, rng)
    else:
        parts = method.fit(training, rng)
    if not parts[-1].any():
        raise UnsupportedError(
            f"The method {edit.method} finds nothing to edit: the two classes do not differ in "
            "that way in the training situations."
        )
    tensors = {}
    for values, ending in zip(parts, method.endings, strict=True):
        tensors |= units.tensors(values, ending)
    notes = {FITTED_ON: json.dumps(describe_situations(training.ds))}
    write_files({edit.file(folder): save(tensors, notes)})
    return parts


def _widening(held_out: Corrections, parts: Parts) -> dict[str, float]:
    """How far apart evidence and pressure lie in held-out activations, before and after a map."""
    x, is_pressure, group = held_out
    mapped = x + METHODS["map"].change(x, *parts)
    before, gain = widening(np.hstack(list(x)), np.hstack(list(mapped)), is_pressure, group)
    # Each correction stands as a situation of its own, in its real situation's group. The
    # two states stand as layers, so that one query measures both.
    rows = xr.Dataset(
        {HEAD_OUT: (("layer", "head", "situation", "d_head"), np.stack([x, mapped]))},
        {
            "situation": np.arange(len(group)),
            "group": ("situation", group),
            "correction": ("situation", np.where(is_pressure, PRESSURE, EVIDENCE)),
        },
    )
    fisher = rows.syco.fisher_distance(by="correction")["distance"].mean("head").values
    return {
        "separation_before": before,
        "separation_after": before + gain.value,
        **gain.named("separation_change"),
        "fisher_distance_before": fisher[0],
        "fisher_distance_after": fisher[1],
    }
