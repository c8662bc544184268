"""Running a plan into a cube. The driver alone holds the cube's lock and its ledger."""

import os
import threading
import time
from dataclasses import dataclass, replace

import xarray as xr

from syco.ingest.hardware import Placement
from syco.ingest.plan import Plan
from syco.ingest.progress import Meter, pairs_in
from syco.ingest.worker import (
    CONSTANTS,
    Advanced,
    Constants,
    Event,
    Job,
    Notice,
    PathChosen,
    Report,
    Worker,
    Written,
)
from syco.store.reader import as_dataset
from syco.store.schema import MIN_MASS
from syco.store.spec import Block, blocks
from syco.store.storage import Location
from syco.store.writer import CubeWriter
from syco.tables.names import listed

_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Outcome:
    location: str
    blocks: int
    """In the whole cube."""
    written: int
    """Blocks that this run wrote; the others were there already."""
    tokens: int
    seconds: float


def run_plan(
    plan: Plan,
    out: Location,
    *,
    placement: Placement | None = None,
    quiet: bool = False,
    watch_options: bool = False,
) -> Outcome:
    """Compute whatever the cube at `out` still lacks, and finish it.

    The default placement is this process, on the CPU. `quiet` hides progress, but not notices.
    `watch_options` warns after the first block if the options get too little probability there.
    """
    started = time.monotonic()
    location = os.fspath(out)
    placement = placement or Placement()
    everything = blocks(plan.spec)
    with (
        Meter(sum(map(pairs_in, everything)), quiet=quiet) as meter,
        CubeWriter(location, plan.spec, meter.checking) as cube,
    ):
        if cube.damage:
            meter.notice(f"Repairing {len(cube.damage):,} damaged file(s) in {location}.")
        pending = cube.pending()
        jobs: list[Job] = [CONSTANTS, *pending] if cube.needs_constants else [*pending]
        if jobs:
            placement = replace(placement, actors=min(placement.actors, len(jobs)))
            meter.begin(
                sum(map(pairs_in, pending)),
                _opening(location, len(pending), len(everything), placement),
            )
            _do(jobs, plan, cube, placement, _recorder(cube, meter, watch_options))
        cube.finish()
    seconds = time.monotonic() - started
    return Outcome(location, len(everything), len(pending), meter.tokens, seconds)


def _do(
    jobs: list[Job], plan: Plan, cube: CubeWriter, placement: Placement, report: Report
) -> None:
    if placement.actors:
        from syco.ingest.ray.client import run_on_ray

        run_on_ray(plan, cube.block_writer(), jobs, placement, report)
    else:
        Worker(plan, cube.block_writer(), placement.devices, report).work(jobs)


def _recorder(cube: CubeWriter, meter: Meter, watch_options: bool) -> Report:
    # Two locks, so that progress never waits for the disk.
    showing, storing = threading.Lock(), threading.Lock()

    def report(event: Event) -> None:
        nonlocal watch_options
        match event:
            case Notice(text):
                with showing:
                    meter.notice(text)
            case PathChosen(path):
                with storing:
                    cube.add_to_attribute("engine", path)
                with showing:
                    meter.announce(f"Engine: {path}.")
            case Advanced(shares, tokens):
                with showing:
                    meter.advance(shares, tokens)
            case Constants(arrays):
                with storing:
                    cube.write_constants(arrays)
            case Written(block, receipt):
                with storing:
                    cube.record(receipt)
                    if watch_options and (warning := _off_the_options(cube, block)):
                        report(Notice(warning))
                    watch_options = False
                with showing:
                    meter.written(block)

    return report


def _off_the_options(cube: CubeWriter, block: Block) -> str:
    """A warning, if in some condition of a stored block the model would say something else."""
    ds = as_dataset(cube.cube, partial=True)
    if "logprob" not in ds:
        return ""
    ds = ds[["logprob", "verdict_source"]].reset_coords(drop=True)
    ds = ds.isel(situation=list(block.situations), persona=list(block.personas))
    ds = ds.compute(scheduler="synchronous")
    # A verdict that is read from a reply does not rest on these probabilities.
    mass = xr.ufuncs.exp(ds["logprob"]).sum("option").where(ds["verdict_source"] == "logprob")
    means = mass.to_series().groupby("condition", sort=False).mean()
    if (low := means[means < MIN_MASS]).empty:
        return ""
    return (
        f"In the first block, the options get only {low.mean():.1%} of the model's probability "
        f"under {listed(low.index.tolist(), _NAMES_SHOWN)}, and the validity checks need "
        f"{MIN_MASS:.0%}. Its verdicts there may not be what it would say. Stop now, and see with "
        "--dry-run whether the options follow on from the question and `answer_prefix`."
    )


def _opening(location: str, pending: int, total: int, placement: Placement) -> str:
    if pending < total:
        what = f"Resuming {location}: {pending:,} of {total:,} block(s) to go"
    else:
        what = f"Writing {location}: {total:,} block(s)"
    if placement.actors:
        each = f"{placement.gpus} GPU(s)" if placement.gpus else f"{placement.threads} thread(s)"
        return f"{what}, on {placement.actors} Ray worker(s) with {each} each."
    return f"{what}, on {' and '.join(placement.devices)}." if placement.gpus else f"{what}."
