"""A geometric query and its hand-written peer, timed on one stored cube."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import xarray as xr
from joblib import Parallel, cpu_count, delayed
from joblib.externals.loky import get_reusable_executor

import syco
from benchmarks.harness import (
    Measurement,
    Settings,
    Timing,
    empty_cache,
    timed,
    timed_command,
    typical,
)

SCRIPT = "NumPy script"


class Query:
    def __init__(
        self, settings: Settings, cube: Path, name: str, variables: list[str], **options: object
    ) -> None:
        self.settings, self.cube, self.name = settings, cube, name
        self.variables, self.options = variables, options
        with empty_cache(settings):
            few = syco.open(cube).isel(layer=[0], head=[0], d_head=slice(64))
            self._ask(few)  # The peers have imported too.
        self.cold, self.warm = self._cold_and_warm(
            lambda: timed(lambda: self._ask(syco.open(cube)))
        )

    def _cold_and_warm(self, measure: Callable[[], Timing]) -> tuple[Timing, Timing]:
        warm = []

        def cold() -> Timing:
            with empty_cache(self.settings):
                timing = measure()
                warm.append(measure())
            return timing

        return typical(cold), warm[-1]

    def _ask(self, ds: xr.Dataset) -> None:
        options = {k: ds if v == self.cube else v for k, v in self.options.items()}
        self.result = getattr(ds.syco, self.name)(**options)[self.variables].compute()

    def rows(
        self,
        work: str,
        peer: str = "",
        seconds: float | None = None,
        script: float | None = None,
        **more: object,
    ) -> Iterator[Measurement]:
        """Cold and warm, through Python and the command line. `script` is the peer's time from a
        cold start."""
        n = syco.open(self.cube).sizes
        cells = n["situation"] * n["persona"] * n["condition"]
        size = f"{n['layer'] * n['head']} heads x {cells:,} rows"
        if n["head"] == 1:
            size = f"{n['layer']} layers of {n['d_head']:,} x {cells:,} rows"
        cold = Measurement(work, size, "Python", self.cold, peer, seconds, **more)
        warm = Measurement(f"{work}, warm", size, "Python", self.warm, most_seconds=0.2)
        first, second = self._cold_and_warm(self._command)
        yield from (cold, Measurement(work, size, "CLI", first))
        if script is not None:
            yield replace(
                cold,
                work=f"{work}, cold start",
                via="CLI",
                timing=first,
                peer_seconds=script,
                detail="",
            )
        yield from (warm, replace(warm, via="CLI", timing=second, most_seconds=1.5))

    def _command(self) -> Timing:
        flags = [word for name, value in self.options.items() for word in (f"--{name}", value)]
        scores = [name for name in self.variables if "d_head" not in self.result[name].dims]
        return timed_command("query", self.name, self.cube, "--var", ",".join(scores), *flags)


def by_layer(cube: Path, function: Callable, *arguments: object) -> tuple[list, float]:
    """`function` of each layer, on all cores, and its time once the processes are warm."""
    layers, results = syco.open(cube).sizes["layer"], []
    with Parallel(n_jobs=cpu_count()) as pool:
        warm_up = delayed(on_layer)(cube, 0, function, *arguments, heads=1, width=64)
        pool([warm_up] * 4 * cpu_count())
        jobs = [delayed(on_layer)(cube, layer, function, *arguments) for layer in range(layers)]
        seconds = typical(lambda: timed(lambda: results.append(pool(jobs)))).seconds
    # Idle workers would count towards later peaks of memory, and hold up the exit.
    get_reusable_executor(reuse=True).shutdown()
    return results[0], seconds


def cold_start() -> float:
    """What a script takes to import, before it forks its workers."""
    script = "import xarray, zarr, sklearn.linear_model"
    start = partial(subprocess.run, [sys.executable, "-c", script], check=True)
    return typical(lambda: timed(start)).seconds


def on_layer(
    cube: Path,
    layer: int,
    function: Callable,
    *arguments: object,
    heads: int | None = None,
    width: int | None = None,
) -> object:
    """`function` gets (situation, persona, condition, head, feature)."""
    ds = xr.open_zarr(cube, chunks=None, consolidated=False)
    return function(
        ds["head_out"].isel(position=0, layer=layer, head=slice(heads), d_head=slice(width)).values,
        *arguments,
    )
