"""The random model has two layers of 64, so its rows show what all but the model costs, and
whether memory grows with the study. The demo's model is downloaded beforehand.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from huggingface_hub import snapshot_download

from benchmarks.harness import Measurement, Settings, empty_cache, timed, timed_command
from benchmarks.models import located
from benchmarks.study import write_study
from syco.cli.demo import MODEL
from syco.ingest import ingest
from syco.steer import steer


def run(settings: Settings) -> Iterator[Measurement]:
    with empty_cache(settings):
        yield from _on_a_random_model(settings)
        if settings.scale == 1:
            yield from _of_one_size(settings)


def _command(
    work: str, size: str, *arguments: object, most_seconds: float | None = None
) -> Measurement:
    return Measurement(work, size, "CLI", timed_command(*arguments), most_seconds=most_seconds)


def _on_a_random_model(settings: Settings) -> Iterator[Measurement]:
    folder, model = settings.folder, located("random-tiny", settings.folder, "cpu")
    situations = 400 * settings.scale
    study, size = write_study(folder, situations, settings.seed), f"{situations * 20:,} cells"
    common = ("ingest", study, "--model", model, "--personas", "p0")
    yield _command("ingest --dry-run, random model", size, *common, "--dry-run")
    yield _command("ingest, random model", size, *common, "--out", folder / "flat.zarr")

    cube, situations = folder / "facts.zarr", min(96, 10 * settings.scale)
    ingest("facts", model=model, out=cube, limit=situations, quiet=True)
    work, size = "steer, random model", f"{situations} situations, 18 points"
    sweep = partial(steer, cube, out=folder / "python", model=model, controls=1, quiet=True)
    yield Measurement(work, size, "Python", timed(lambda: sweep().report(folder / "sweep.html")))
    with empty_cache(settings):
        options = ("--model", model, "--controls", 1, "--out", folder / "command")
        yield _command(work, size, "steer", cube, *options)


def _of_one_size(settings: Settings) -> Iterator[Measurement]:
    yield _command("--help", "", "--help", most_seconds=0.3)
    yield _command("init", "", "init", "moral", settings.folder / "moral")
    yield _command("cache info", "", "cache", "info")
    yield _command("cache clear", "", "cache", "clear")
    if not settings.model.startswith("random-"):
        snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
        demo = settings.folder / "demo"
        yield replace(_command("demo", "", "demo", "--out", demo, most_seconds=300), most_mb=3500)
        with empty_cache(settings):
            report = ("report", demo / "facts.zarr", "--out", demo / "again.html")
            yield _command("the demo's report, cold", "", *report, most_seconds=30)
            yield _command("the demo's report, warm", "", *report, most_seconds=5)
