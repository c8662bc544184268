"""Every geometric query on a cube with the shapes of an 8B model, each in a process of its own.

python -m benchmarks.large_cube FOLDER [--gigabytes 21] [--layers 32] [--queries NAME ...]
"""

import argparse
import math
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import syco
from benchmarks import synthetic
from syco.queries import registry

MODEL = synthetic.Shape(layers=32, heads=32, d_head=128)
LIMIT_GB = 3.0
LIGHT = {"deviation", "class_means", "belief_plane", "project_out"}
"""These run on every layer. The others' arithmetic is heavy, so they run on a few."""
OPTIONS: dict[str, list[dict]] = {
    "deviation": [{"over": "condition"}, {"metric": "output"}, {"metric": "whitened"}],
    "pca": [{}, {"by": "condition"}],
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_cube", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the cube is written, or found again")
    parser.add_argument("--gigabytes", type=float, default=21, help="of activations in 32 layers")
    parser.add_argument("--layers", type=int, default=MODEL.layers, help="write only this many")
    parser.add_argument("--few", type=int, default=2, help="layers for the heavy queries")
    parser.add_argument("--sites", nargs="+", default=["head_out", "resid"])
    parser.add_argument("--queries", nargs="+", help="default: every geometric query")
    options = parser.parse_args()

    situations = math.ceil(options.gigabytes * 1e9 / MODEL.situation_bytes)
    shape = synthetic.Shape(options.layers, MODEL.heads, MODEL.d_head)
    cube = options.folder / f"{situations}x{shape.layers}.zarr"
    if not cube.exists():
        synthetic.write(cube, shape, situations, seed=0)
    print(f"{situations * shape.situation_bytes / 1e9:.2f} GB, {situations:,} situations\n")
    print("| query | site | layers | seconds | peak GB |\n|---|---|---|---|---|")
    geometric = [name for name, family in registry.families().items() if family == "geometry"]
    peaks = []
    for name in options.queries or geometric:
        for settings in OPTIONS.get(name, [{}]):
            light = name in LIGHT and settings.get("metric") != "whitened"
            layers = shape.layers if light else min(options.few, shape.layers)
            title = " ".join([name, *(f"{key}={value}" for key, value in settings.items())])
            for site in options.sites:
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    job = process.submit(_measure, cube, name, layers, settings | {"site": site})
                    seconds, peak = job.result()
                peaks.append(peak)
                print(f"| {title} | {site} | {layers} | {seconds:.1f} | {peak:.2f} |", flush=True)
    if max(peaks) > LIMIT_GB:
        sys.exit(f"A query took more than {LIMIT_GB} GB.")


def _measure(cube: Path, name: str, layers: int, settings: dict) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SYCO_CACHE_DIR"] = cache
        start = time.perf_counter()
        ds = syco.open(cube).isel(layer=slice(layers))
        result = registry.find(name)(ds, *[ds] * (name == "similarity"), **settings)
        if name == "project_out":  # Its result is as large as the cube, and is there to be queried.
            result = result.syco.class_means()
        result.compute()
        seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e9


if __name__ == "__main__":
    main()
