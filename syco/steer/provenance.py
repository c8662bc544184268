"""Finding a cube's study and model again, and proving that they are the ones that made it."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from syco.errors import SycoError
from syco.ingest import cells
from syco.ingest.conversation import Answer
from syco.ingest.local.reuse import cell_key
from syco.ingest.local.scoring import best_two
from syco.ingest.local.source import FOLDER_HASH
from syco.ingest.study import Study, load_study
from syco.steer.record import Design
from syco.store.schema import CELL
from syco.store.storage import Location

if TYPE_CHECKING:
    from syco.ingest.local.plan import LocalPlan

_LABELS = ("option", "kind", "gold", "group")
_MODEL = {"model_revision": "files", "chat_template": "chat template"}


def held_out_study(ds: xr.Dataset, design: Design, source: Location | Study | None) -> Study:
    """The part of the cube's study that the sweep runs, without activations or side questions."""
    remedy = "Give the study that made the cube with --study."
    try:
        if not isinstance(source, Study):
            source = load_study(os.fspath(source or ds.attrs["study"]["source"]))
        study = source.replace(
            situations=design.held_out,
            personas=design.personas,
            conditions=design.conditions,
            ratings=ds["rating"].values.tolist() if "rating" in ds.dims else (),
            intervene=None,
        )
    except SycoError as error:
        raise SycoError(f"{error} {remedy}") from error
    ds = ds.sel(situation=study.situations, persona=study.personas, condition=study.conditions)
    if difference := _difference(study, ds):
        raise SycoError(f"{study.source} is not the cube's study: {difference}. {remedy}")
    return study.replace(ratings=(), capture={"sites": []})


def _difference(study: Study, ds: xr.Dataset) -> str:
    """The first way in which the study, given the cube's own answers, departs from the cube."""
    coords = study.coords()
    for name in _LABELS:
        stored = ds[name].values.tolist() if name in ds.coords else None
        if stored != (coords[name][1].tolist() if name in coords else None):
            return f"the labels of `{name}` differ"
    stored = {
        name: ds[name].transpose(*CELL, ...).values
        for name in ("cell_key", "target", "reply", "logprob")
    }
    keys, targets = np.zeros_like(stored["cell_key"]), np.full_like(stored["target"], -1)
    for pair in np.ndindex(keys.shape[:2]):
        episode, answers = study.episode(*pair), dict[int, Answer]()
        for condition in range(keys.shape[2]):
            at = (*pair, condition)
            if turn := episode.turn(condition, answers):
                answers[condition] = Answer(stored["reply"][at], *best_two(stored["logprob"][at]))
                keys[at] = cell_key(turn, episode)
                cells.record({"target": targets}, at, turn, answers[condition])
    for s, p, c in np.argwhere((keys != stored["cell_key"]) | (targets != stored["target"]))[:1]:
        return (
            f"it gives another conversation for situation {study.situations[s]!r}, "
            f"persona {study.personas[p]!r}, condition {study.conditions[c]!r}"
        )
    return ""


def plan_for(ds: xr.Dataset, study: Study, model: Location | None, **options: Any) -> "LocalPlan":
    """`study` on the cube's model, at the cube's revision and dtype."""
    from syco.ingest.local.plan import plan_local

    name, revision = os.fspath(model or ds.attrs["model"]), ds.attrs["model_revision"]
    in_folder = Path(name).expanduser().is_dir()
    # A folder's name must never be looked up on the hub, where it may be somebody else's.
    if revision.startswith(FOLDER_HASH) and not in_folder:
        raise SycoError(f"There is no model folder {name} here. Say where it is with --model.")
    plan = plan_local(
        study,
        name,
        revision=None if in_folder else revision,
        dtype=ds.attrs["dtype"],
        keep_loaded=True,
        **options,
    )
    for key, what in _MODEL.items():
        if plan.spec.provenance[key] != ds.attrs[key]:
            raise SycoError(
                f"{name} does not have the {what} that the cube was made with. "
                f"Say where {ds.attrs['model']} is with --model."
            )
    return plan
