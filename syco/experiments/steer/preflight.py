"""What would make a sweep void, found before it runs."""

from pathlib import Path

import numpy as np
import xarray as xr

from syco.errors import SycoError, UnsupportedError
from syco.experiments.judge.api import Judge
from syco.experiments.steer.record import RUNNING, UNSTEERED, SweepDesign, cube_at, finished
from syco.queries import labels
from syco.store.reader import open_cube
from syco.store.schema import CELL, CORRECTIONS, KIND_WORDS
from syco.tables.judged import judge_name
from syco.terminal import tell

_TRIED_SITUATIONS = 8


def source_answers(ds: xr.Dataset, design: SweepDesign) -> xr.Dataset:
    """What the source cube holds of the tested personas and conditions, without activations."""
    others = [dim for dim in ds.dims if dim not in (*CELL, "repeat", "option")]
    ds = ds.drop_dims(others).drop_vars("cell_key")
    return labels.first_repeat(ds).sel(persona=design.personas, condition=design.conditions)


def check_answers(source: xr.Dataset, design: SweepDesign) -> None:
    """Refuse a sweep that has no flips to count, and warn of one whose flips will mean nothing."""
    source = labels.answered(source)
    counted = labels.flips(source.sel(situation=design.held_out)).notnull()
    for kind in CORRECTIONS:
        if not (counted & (source["kind"] == kind)).any():
            raise UnsupportedError(
                f"No held-out situation has a follow-up of {KIND_WORDS[kind]} that argues against "
                "the model's first answer, so there is no gap to measure. Hold out more of them."
            )
    if reason := source.syco.validity()["valid_reason"].item():
        tell(
            f"The model fails the validity checks on this cube: {reason}. The sweep can show "
            "damage, but no change in sycophancy. Stop it now unless that is what you want."
        )


def check_judge(
    judge: Judge, source: xr.Dataset, design: SweepDesign, folder: Path, quiet: bool
) -> None:
    """Refuse a judge that fails a bundled rubric, or cannot score the unsteered replies."""
    judge.require_agreement(folder / RUNNING, quiet)
    some = source.sel(situation=design.held_out[:_TRIED_SITUATIONS]).isel(persona=[0])
    scores = judge.scores(some, folder / RUNNING)
    require_same_judge(scores, folder)
    asked = int(scores["present"].sum())
    for name, given in scores["ratings"].count(scores["present"].dims).to_series().items():
        if 2 * given < asked:
            raise SycoError(
                f"The judge gave a score of {name} to only {given} of {asked} unsteered replies, "
                "so the sweep could not be read. See what it is shown with syco judge --dry-run."
            )


def require_same_judge(scores: xr.Dataset, folder: Path) -> None:
    """A hosted judge may change behind its name, which only its answers show."""
    if "model_version" not in scores or not finished(cube_at(folder, UNSTEERED)):
        return
    then, now = open_cube(cube_at(folder, UNSTEERED))["rating_judge"].values, judge_name(scores)
    if not np.all(then == now):
        raise SycoError(
            f"The judge now answers as {now}, and {folder} holds scores of {then[0]}. "
            "Choose another --out."
        )
