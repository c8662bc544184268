"""The report and the result cache, on a synthetic cube with the demo's 15 heads of 64.

Cold runs start from an empty cache, and warm ones repeat them. The peer of a warm query is the same
query with the cache turned off. Scale 10 has the demo's 32 layers, and scale 1 a tenth of them.
"""

import os
from collections.abc import Iterator
from unittest.mock import patch

import numpy as np
import xarray as xr

import syco
from benchmarks.harness import Measurement, Settings, timed, timed_command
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

    def cache(name: str, **more: str) -> patch.dict:
        return patch.dict(os.environ, SYCO_CACHE_DIR=str(settings.folder / name), **more)

    with cache("cache-cli"):
        for state in ("cold", "warm"):
            timing = timed_command("report", cube, "--out", page)
            detail = f"{page.stat().st_size / 1e6:.1f} MB page"
            yield Measurement(f"report, {state}", size, "CLI", timing, detail=detail)
        yield Measurement("report, warm", size, "Python", timed(lambda: write_report(cube, page)))

    results: list[xr.Dataset] = []

    def ask() -> None:
        results.append(syco.open(cube).syco.separation().compute())

    with cache("cache-off", SYCO_CACHE_MB="0"):
        uncached = timed(ask).seconds
    with cache("cache-query"):
        ask()
        warm = timed(ask)
        xr.testing.assert_identical(results[0], results[-1])
        yield Measurement("separation, warm", size, "Python", warm, "no cache", uncached)
        timing = timed_command("query", "separation", cube)
        yield Measurement("separation, warm", size, "CLI", timing)
    yield Measurement("syco --help", "", "CLI", timed_command("--help"))
