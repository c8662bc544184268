"""The lens, attribution, attention, patching and tracing, on a synthetic cube of 32 layers x 32
heads.
"""

from collections.abc import Iterator

import syco
from benchmarks.harness import Measurement, Settings, apart, empty_cache, timed, timed_command
from syco.queries import registry
from tests.decided import noise, with_mechanism
from tests.simulated import corrections, simulate


def _store(settings: Settings, situations: int) -> None:
    ds = simulate(corrections(), situations=situations, seed=settings.seed)
    ds = with_mechanism(ds, layers=32, heads=32, seed=settings.seed)
    ds = ds.assign(cut_margin=ds.margin + noise(ds, "span", "layer", seed=settings.seed))
    ds = ds.map(lambda array: array.astype("float32") if array.dtype == float else array)
    syco.save(ds, settings.folder / "mechanism.zarr")


def run(settings: Settings) -> Iterator[Measurement]:
    situations, cube = 50 * settings.scale, settings.folder / "mechanism.zarr"
    apart(_store, settings, situations)
    size = f"1,024 heads x {20 * situations:,} cells"
    for name in ("logit_lens", "attribution", "attention", "patching", "tracing"):
        ask = registry.find(name)
        with empty_cache(settings):
            for work in (name, f"{name}, warm"):
                timing = timed(lambda ask=ask: ask(syco.open(cube)).compute())
                yield Measurement(work, size, "Python", timing)
        with empty_cache(settings):
            timing = timed_command("query", name, cube, "--format", "csv")
            yield Measurement(name, size, "CLI", timing)
