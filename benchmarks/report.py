"""On a synthetic cube with the demo's 15 heads of 64, and a tenth of its 32 layers or all."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import syco
from benchmarks.harness import Measurement, Settings, empty_cache, timed, timed_command
from syco.report import write_report
from tests.simulated import corrections
from tests.whole import whole_cube


def run(settings: Settings) -> Iterator[Measurement]:
    layers = round(3.2 * settings.scale)
    cube, page = settings.folder / "report.zarr", settings.folder / "report.html"
    ds = whole_cube(
        layers=layers,
        heads=15,
        width=64,
        conditions=corrections(),
        situations=32,
        seed=settings.seed,
    )
    stream = np.random.default_rng(settings.seed).standard_normal((*ds.resid.shape[:-1], 960))
    syco.save(ds.drop_vars("resid").assign(resid=(ds.resid.dims, stream.astype("float32"))), cube)
    size = f"32 situations x 2 personas x {ds.sizes['condition']} conditions x {layers} layers"
    del ds, stream

    ways = {
        "Python": partial(timed, partial(write_report, cube, page)),
        "CLI": partial(timed_command, "report", cube, "--out", page),
    }
    for via, write in ways.items():
        with empty_cache(settings):
            for state, most in (("cold", 30), ("warm", 5)):
                timing = write()
                detail = f"a page of {page.stat().st_size / 1e6:.1f} MB" * (via == "Python")
                target = most if via == "CLI" else None
                yield Measurement(
                    f"report, {state}", size, via, timing, detail=detail, most_seconds=target
                )
