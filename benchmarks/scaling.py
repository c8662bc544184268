"""Each row is a fresh process on a synthetic cube, with no cache and a budget of 1 GB, timed once
it has imported. Cores and workers are pinned, and a worker has one thread. Where a study grows
tenfold, the peer is the same query on the small study, so a ratio of 0.1 is growth in proportion.
The memory allowed is the budget over what the process held before, and for one-pass queries 1.5
times the small study's peak. Ctrl-C is sent to the command, and to a script, three seconds after
each starts.
"""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import psutil

import syco
from benchmarks import synthetic
from benchmarks.harness import Measurement, Settings, Timing, apart, timed, typical
from benchmarks.synthetic import Shape

BUDGET_MB = 1000
PARALLEL = {
    "probe": ["auroc", "unseen_auroc"],
    "separation": ["eta2", "p_value", "distance2", "auroc", "silhouette"],
}
ONE_PASS = {"deviation": ["norm"], "class_means": ["norm"], "pca": ["explained_variance"]}
WIDE = {"fisher_distance": ["distance2"], "pca": ["explained_variance"]}
PERSONAS = {"principal_angles": ["angle", "p_value"], "separation": ["p_value", "auroc"]}


def run(settings: Settings) -> Iterator[Measurement]:
    """Both sizes of everything are measured at the first scale."""
    if settings.scale > 1:
        return
    os.environ.update(SYCO_CACHE_MB="0", DASK_SYCO__MEMORY=f"{BUDGET_MB}MB")

    def write(name: str, shape: Shape, situations: int) -> Path:
        apart(synthetic.write, settings.folder / name, shape, situations, settings.seed)
        return settings.folder / name

    small, large = (write(f"heads-{n}", Shape(8, 9, 64), n) for n in (300, 3000))
    yield from _parallel(small, "72 heads x 6,000 rows", settings.folder)
    yield from _parallel(large, "72 heads x 60,000 rows", settings.folder)
    yield from _grown(small, large, ONE_PASS, "300 to 3,000 situations", flat=True)
    yield from _interrupted(large)
    small, large = (write(f"wide-{n}", Shape(1, 64, 128), n) for n in (40, 400))
    yield from _grown(small, large, WIDE, "width 8,192, 40 to 400 situations", site="resid")
    kinds = ("baseline", "control")
    # A probe scores every cell for every persona, which takes minutes at a thousand.
    for few, queries in ((30, {"probe": ["auroc"]}), (100, PERSONAS)):
        counts = few, 10 * few
        small, large = (write(f"personas-{n}", Shape(1, 1, 16, n, kinds), 10) for n in counts)
        yield from _grown(
            small, large, queries, "{} to {:,} personas".format(*counts), by="persona"
        )


def _parallel(cube: Path, size: str, folder: Path) -> Iterator[Measurement]:
    for name, variables in PARALLEL.items():
        for unit, scratch in (("core", None), ("worker", folder)):
            with patch.dict(os.environ, OPENBLAS_NUM_THREADS="1"):
                one = apart(_on_cores, 1, scratch, cube, name, variables)
            two = apart(_on_cores, 2, scratch, cube, name, variables)
            work, peer = f"{name}, two {unit}s", f"one {unit}"
            yield Measurement(work, size, "Python", two, peer, one.seconds, least_ratio=1.8)


def _on_cores(
    count: int, scratch: Path | None, cube: Path, name: str, variables: list[str]
) -> Timing:
    """On workers, if they are given a `scratch` folder."""
    import dask

    cores = sorted(os.sched_getaffinity(0))[:count]
    with ExitStack() as stack:
        if scratch:
            from distributed import Client, LocalCluster

            local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": scratch}
            local["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
            cluster = LocalCluster(
                n_workers=count, threads_per_worker=1, memory_limit="4GB", **local
            )
            client = stack.enter_context(Client(stack.enter_context(cluster)))
            for worker, core in zip(client.nthreads(), cores, strict=True):
                client.run(_pin, [core], workers=[worker])
        else:
            _pin(cores)
            stack.enter_context(dask.config.set(num_workers=count))
        _ask(syco.open(cube).isel(head=[0], situation=slice(20)), name, variables)
        return typical(lambda: timed(lambda: _ask(syco.open(cube), name, variables)))


def _pin(cores: list[int]) -> None:
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, cores)


def _ask(ds: object, name: str, variables: list[str], **options: object) -> None:
    getattr(ds.syco, name)(**options)[variables].compute()


def _grown(
    small: Path, large: Path, queries: dict, size: str, flat: bool = False, **options: object
) -> Iterator[Measurement]:
    for name, variables in queries.items():
        (_, few), (idle, many) = (apart(_peak, c, name, variables, options) for c in (small, large))
        most = 1.5 * few.peak_mb if flat else idle + BUDGET_MB
        detail = f"{many.seconds / few.seconds:.0f} times as long; {few.peak_mb:,.0f} MB when small"
        yield Measurement(name, size, "Python", many, "a tenth", few.seconds, detail, most_mb=most)


def _peak(cube: Path, name: str, variables: list[str], options: dict) -> tuple[float, Timing]:
    """The megabytes that the process holds before the query, and the query's timing."""
    ds = syco.open(cube)
    _ask(
        ds.isel(situation=slice(10), persona=slice(3), head=[0], d_model=slice(8)),
        name,
        variables,
        **options,
    )
    idle, start = psutil.Process().memory_info().rss / 1e6, time.perf_counter()
    _ask(ds, name, variables, **options)
    seconds = time.perf_counter() - start
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return idle, Timing(seconds, int(peak[1]) * 1.024e-3)


def _interrupted(cube: Path) -> Iterator[Measurement]:
    script = f"import syco; syco.open({str(cube)!r}).syco.probe().unseen_auroc.compute()"
    command = [
        Path(sys.executable).with_name("syco"),
        "query",
        "probe",
        cube,
        "--var",
        "unseen_auroc",
    ]
    for via, words in (("Python", [sys.executable, "-c", script]), ("CLI", command)):
        # A job that a shell put in the background ignores Ctrl-C, and so would its children.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        child = psutil.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        time.sleep(3)
        assert child.poll() is None
        child.send_signal(signal.SIGINT)
        timing = timed(child.wait, child)
        assert child.returncode, "It ran to its end."
        yield Measurement("Ctrl-C in probe", "72 heads x 60,000 rows", via, timing, most_seconds=2)
