"""Whether the host keeps a GPU busy. The real walk, scheduler and writers run against a model of
an H100 with an 8B model: it returns at once, and its results are ready 23 microseconds a token
later, one pass after another; a step of generation takes 7.5 ms and 30 microseconds a reply. The
ratio is the share of the whole run, from creating the cube to sealing it, in which that device was
busy. Launching kernels, which a real host also does, is left out. What a row needs to keep the
device busy is the host's processor time, and the cube's size, over the device's time. The
activations are random, so they compress as badly as any can.
"""

import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import Measurement, Settings, timed
from benchmarks.ingest import Ready
from benchmarks.models import located
from benchmarks.workloads import loaded
from syco.ingest.driver import run_plan
from syco.ingest.plan import BackendRunner
from syco.models.local.backend import LocalBackend
from syco.models.local.batch import Decode, Limits, Output, Pending, Prefill
from syco.models.local.stand_in import StandIn
from syco.models.local.workload import Layout
from syco.store.sites import SITES
from syco.study import Study
from syco.study.answering import Asker
from syco.study.walk import Walk
from tests.plans import plan_local

_LIMITS = Limits(batch_tokens=8192, slots=360_000, seats=2048, in_flight=2)


class Device(StandIn):
    def __init__(self, filler: int, layout: Layout, gram: np.ndarray) -> None:
        super().__init__(filler, _LIMITS)
        self._layout, self._gram, self._free_at, self.busy = layout, gram, 0.0, 0.0
        self._values = torch.randn(layout.numbers() // layout.regions).bfloat16()

    def prefill(self, batch: Prefill) -> Pending:
        return self._after(23e-6 * len(batch.tokens), super().prefill(batch))

    def decode(self, step: Decode) -> Pending:
        return self._after(7.5e-3 + 30e-6 * len(step.seats), super().decode(step))

    def close(self, region: int, counts: np.ndarray, decided: np.ndarray) -> Callable[[], dict]:
        layout = self._layout

        def arrays() -> dict[str, np.ndarray]:
            found = {}
            for name, features in layout.features.items():
                cells = (counts if name in SITES else decided).shape
                shape = len(layout.layers), *cells, *features
                values = self._values[: np.prod(shape)].float().numpy().reshape(shape)
                found[name] = np.moveaxis(values, 0, len(cells))
            return found

        return self._after(0, arrays)

    def constants(self) -> dict[str, np.ndarray]:
        return {"head_gram": self._gram}

    def _after(self, seconds: float, result: Callable) -> Callable:
        self.busy += seconds
        ready = self._free_at = max(self._free_at, time.perf_counter()) + seconds

        def wait() -> Output:
            time.sleep(max(0, ready - time.perf_counter()))
            return result()

        return wait


def _simulate(folder: Path, model: str, name: str, size: str, study: Study) -> Measurement:
    plan, out = plan_local(study, model, dtype="bfloat16"), folder / "cube.zarr"
    chat, gram = plan.chat(), np.zeros((len(plan.work.layout.layers), 32, 128, 128), np.float32)
    device = Device(chat.encoder.encode("a a")[-1], plan.work.layout, gram)
    backend = LocalBackend(chat, plan.work, device)
    runner = BackendRunner(plan.spec, backend, partial(Walk, study, plan.spec), Asker())
    ready = Ready(plan.spec, runner)
    start = time.process_time()
    timing = timed(partial(run_plan, ready, out, quiet=True))
    cores = (time.process_time() - start) / device.busy
    megabytes = sum(file.stat().st_size for file in out.rglob("*")) / 1e6
    shutil.rmtree(out)
    detail = (
        f"{device.tree.tokens:,} tokens; needs {cores:.1f} cores and "
        f"{megabytes / device.busy:,.0f} MB/s of disk"
    )
    return Measurement(name, size, "Python", timing, "the device", device.busy, detail, 0.9)


def run(settings: Settings) -> Iterator[Measurement]:
    if settings.scale > 1:
        return
    model = located("random-8b", settings.folder, None)
    for layers in ([7, 15, 23, 31], list(range(32))):
        for name, (size, study) in loaded(settings, for_gpu=True).items():
            study = study.replace(capture={**study.capture.model_dump(), "layers": layers})
            yield _simulate(settings.folder, model, f"{name}, {len(layers)} layers", size, study)
