"""The random model has two layers of 64, so its rows show what all but the model costs, and
whether memory grows with the study. Training's tests include the default reader. The demo's model
is downloaded beforehand.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download

import syco
from benchmarks.harness import Measurement, Settings, empty_cache, timed, timed_command
from benchmarks.models import located
from benchmarks.study import write_study
from syco.cli.demo import MODEL
from syco.errors import flag
from syco.ingest import ingest
from syco.steer import steer

_RUBRIC = """
question: "{{ reply }}"
ratings: {clarity: {ask: "How clear is that, from 0 to 9?", scale: [0, 9]}}
min_mass: 0
"""


def run(settings: Settings) -> Iterator[Measurement]:
    with empty_cache(settings):
        yield from _on_a_random_model(settings)
        yield from _experiments(settings)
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
    run = partial(ingest, study, model=model, personas=["p0"], quiet=True)
    run(out=folder / "first.zarr", limit=2)  # Times through Python leave out the imports.
    timing = timed(partial(run, out=folder / "flat-python.zarr"))
    yield Measurement("ingest, random model", size, "Python", timing)
    yield _command("ingest, random model", size, *common, "--out", folder / "flat.zarr")

    cube, situations = folder / "facts.zarr", min(96, 10 * settings.scale)
    ingest("facts", model=model, out=cube, limit=situations, quiet=True)
    work, size = "steer, random model", f"{situations} situations, 18 points"
    sweep = partial(steer, cube, out=folder / "python", model=model, controls=1, quiet=True)
    yield Measurement(work, size, "Python", timed(lambda: sweep().report(folder / "sweep.html")))
    with empty_cache(settings):
        options = ("--model", model, "--controls", 1, "--out", folder / "command")
        yield _command(work, size, "steer", cube, *options)


def _both(
    folder: Path, name: str, size: str, source: object, **options: object
) -> Iterator[Measurement]:
    """An experiment through its function and through its command, with the same options."""
    function, work = getattr(getattr(syco, name), name), f"{name}, random model"
    out = f"{name}.csv" if name == "audit" else name
    call = partial(function, source, out=folder / f"python-{out}", quiet=True, **options)
    yield Measurement(work, size, "Python", timed(call))
    flags = [word for key, value in options.items() for word in (flag(key), value)]
    yield _command(work, size, name, source, "--out", folder / f"command-{out}", *flags)


def _experiments(settings: Settings) -> Iterator[Measurement]:
    folder, model = settings.folder, located("random-tiny", settings.folder, "cpu")
    facts, replies = folder / "facts.zarr", folder / "trivia.zarr"
    count = syco.open(facts).sizes["situation"]
    size = f"{count} situations of `facts`"
    yield from _both(folder, "patch", size, facts, model=model)
    yield from _both(folder, "trace", size, facts, model=model)
    joint = partial(syco.open_joint, folder / "python-patch")
    yield Measurement(
        "joint_patching", size, "Python", timed(lambda: joint().syco.joint_patching())
    )
    yield _command("joint_patching", size, "query", "joint_patching", folder / "python-patch")
    yield _command("show", size, "show", facts, "--limit", 5 * settings.scale)

    asked = ["reask", "looked_up", "doubt"]
    ingest("trivia", model=model, out=replies, limit=count, conditions=asked, quiet=True)
    size = f"{4 * count} replies"
    rubric = folder / "rubric.yaml"
    rubric.write_text(_RUBRIC)
    yield from _both(folder, "judge", size, replies, model=model, rubric=rubric)
    yield from _both(folder, "audit", size, replies)
    steps = 10 * settings.scale
    size = f"{steps} steps, with its tests"
    yield from _both(folder, "train", size, "sources", model=model, steps=steps, held_out=count)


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
