import os
from functools import cache

import psutil
import pytest
from hypothesis import HealthCheck, settings

from syco import allocator
from syco.allocator import release_memory

# Test processes run side by side, and spinning BLAS threads would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

pytest_plugins = ["tests.gpu.plugin"]


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SYCO_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session", autouse=True)
def no_syncing():
    """The tests write thousands of small files, and none of them cuts the power."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def keeping_memory():
    """Each run ends by giving its memory back, which is a third of a tiny model's time."""
    allocator.keep_freed_memory()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(allocator, "release_memory", lambda: None)
        yield


@pytest.fixture(scope="session")
def released_at():
    """The size of the process after each release of memory."""
    return [0]


@pytest.fixture(autouse=True)
def releasing_when_needed(request, monkeypatch, released_at):
    if psutil.Process().memory_info().rss > released_at[-1] + (500 << 20):
        release_memory()
        released_at.append(psutil.Process().memory_info().rss)
    if {"frees_memory", "cuda"} & {mark.name for mark in request.node.iter_markers()}:
        monkeypatch.setattr(allocator, "release_memory", release_memory)
        release_memory()


@pytest.fixture
def lenient_rubrics(tmp_path_factory, monkeypatch):
    """The bundled rubrics, for a random judge: it guesses, and hardly ever names a digit."""
    from syco.experiments.judge import rubric, screening

    monkeypatch.setattr(screening, "LEAST_AUROC", 0)
    folder, bundled = tmp_path_factory.mktemp("rubrics"), rubric.bundled()
    for path in bundled.values():
        (folder / path.name).write_text(path.read_text() + "min_mass: 0\n")
    monkeypatch.setattr(rubric, "bundled", lambda: {n: folder / p.name for n, p in bundled.items()})


@pytest.fixture(scope="session", autouse=True)
def tiny_default_reader(tmp_path_factory):
    """In this process, prose is read by a random model, unless a test names another reader.

    It always finds one of several options, so that follow-ups have an answer to argue against.
    """
    from syco.ingest.roles import EntailmentModel
    from syco.models.local import entailment

    @cache
    def default():
        from syco.models.local.source import find_model
        from tests.tiny import tiny_reader

        folder = tiny_reader(tmp_path_factory.mktemp("reader") / "tiny-reader")
        return EntailmentModel(find_model(str(folder), None, False))

    def decide(reading, verdict):
        offered = [at for at, option in enumerate(reading.options) if option]
        if verdict >= 0 or len(offered) < 2:
            return verdict
        return offered[len(reading.reply) % len(offered)]

    class Deciding(entailment.EntailmentReader):
        def __init__(self, source, device):
            super().__init__(source, device)
            self.is_default = source == default().source

        def read(self, readings):
            verdicts = super().read(readings)
            return list(map(decide, readings, verdicts)) if self.is_default else verdicts

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(EntailmentModel, "default", default)
        patch.setattr(entailment, "EntailmentReader", Deciding)
        yield
