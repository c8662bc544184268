"""The cube is synthetic, with the heads of SmolLM2-135M and bfloat16 values, and syco's result
cache starts empty unless a row says warm. The scripts read it with xarray, a layer to a process
on all cores, and must give syco's numbers. One-pass queries stand beside a bare read of the same
chunks from the page cache. At ten times the rows there are fewer layers.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import xarray as xr
from joblib import Parallel, cpu_count, delayed
from joblib.externals.loky import get_reusable_executor

import syco
from benchmarks import geometry_peers, synthetic
from benchmarks.harness import Measurement, Settings, Timing, timed, timed_command

SCRIPTED = {
    "deviation": ["norm", "relative_norm", "consistency", "vector"],
    "separation": ["eta2", "p_value", "distance2", "auroc", "silhouette"],
    "principal_angles": ["angle", "ceiling_angle"],
}
ONE_PASS = {"deviation": ["norm"], "class_means": ["mean"]}
OTHERS = {
    "fisher_distance": ["distance"],
    "pca": ["explained_variance"],
    "belief_plane": ["x", "y"],
}
_SAMPLED = {"p_value": 0.1, "silhouette": 0.03}
"""The two sides draw their own permutations and samples."""


def run(settings: Settings) -> Iterator[Measurement]:
    shape = synthetic.Shape(layers=12 if settings.scale == 1 else 6, heads=9, d_head=64)
    cube, situations = settings.folder / "geometry.zarr", 400 * settings.scale
    synthetic.write(cube, shape, situations, settings.seed)
    rows = situations * shape.personas * len(synthetic.KINDS)
    size = f"{shape.layers * shape.heads} heads x {rows:,} rows x {shape.d_head}"

    for name, variables in (SCRIPTED | OTHERS).items():
        with _empty_cache(settings):
            result, cold = _ask(cube, name, variables)
            warm = _ask(cube, name, variables)[1]
        if name in SCRIPTED:
            seconds = _script(cube, getattr(geometry_peers, name), result)
            yield Measurement(name, size, "Python", cold, "NumPy and SciPy script", seconds)
        else:
            yield Measurement(name, size, "Python", cold)
        yield Measurement(f"{name}, warm", size, "Python", warm)
        scores = ",".join(variable for variable in variables if variable != "vector")
        with _empty_cache(settings):
            for work in (name, f"{name}, warm")[: 1 + (name in SCRIPTED)]:
                command = timed_command("query", name, cube, "--var", scores)
                yield Measurement(work, size, "CLI", command, detail="includes start-up")

    data = syco.open(cube)["head_out"].data
    read = timed(lambda: data.map_blocks(_corner, chunks=(1,) * data.ndim).compute())
    for name, variables in ONE_PASS.items():
        with _empty_cache(settings):
            timing = _ask(cube, name, variables)[1]
        rate = f"{data.nbytes / timing.seconds / 1e9:.2f} GB/s"
        detail = f"{rate}, {read.seconds / timing.seconds:.0%} of the read rate"
        yield Measurement(
            f"{name}, one pass", size, "Python", timing, "bare read", read.seconds, detail
        )


def _empty_cache(settings: Settings) -> AbstractContextManager:
    return patch.dict(os.environ, SYCO_CACHE_DIR=tempfile.mkdtemp(dir=settings.folder))


def _corner(block: np.ndarray) -> np.ndarray:
    return block[(slice(1),) * block.ndim].copy()


def _ask(cube: Path, name: str, variables: list[str]) -> tuple[xr.Dataset, Timing]:
    results = []

    def ask(ds: xr.Dataset) -> None:
        results.append(getattr(ds.syco, name)()[variables].compute())

    ask(syco.open(cube).isel(layer=[0], head=[0]))  # imports, which the scripts have done too
    timing = timed(lambda: ask(syco.open(cube)))
    return results[-1], timing


def _script(cube: Path, function: Callable, ours: xr.Dataset) -> float:
    """The time of `function` on every layer, once its processes are running."""
    layers: list[dict] = []
    with Parallel(n_jobs=cpu_count()) as pool:
        pool(delayed(_on_layer)(cube, 0, np.shape) for _ in range(2 * cpu_count()))
        jobs = (delayed(_on_layer)(cube, layer, function) for layer in range(ours.sizes["layer"]))
        seconds = timed(lambda: layers.extend(pool(jobs))).seconds
    # Idle workers would count towards later peaks of memory, and hold up the exit.
    get_reusable_executor(reuse=True).shutdown()
    for name, values in ours.items():
        theirs = np.array([layer[name] for layer in layers])
        np.testing.assert_allclose(values[0], theirs, 1e-4, _SAMPLED.get(str(name), 1e-4))
    return seconds


def _on_layer(cube: Path, layer: int, function: Callable) -> object:
    ds = xr.open_zarr(cube, chunks=None, consolidated=False)
    return function(ds["head_out"].isel(position=0, layer=layer).values)
