"""`syco train`, for Python."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from syco.allocator import releasing_memory
from syco.conversation import RESULTS_REVISION
from syco.errors import SycoError, check_known, check_range
from syco.experiments import splits
from syco.experiments.folder import OutputFolder
from syco.experiments.train.examples import OF_EACH_KIND
from syco.experiments.train.parts import check_trainable, split_study
from syco.experiments.train.proof import name_studies, plan_tests
from syco.experiments.train.running import TrainingRun
from syco.ingest.hardware import RoleOptions, RunOptions
from syco.ingest.launcher import Launcher, check_keywords
from syco.ingest.placement import training_dtype
from syco.ingest.targets import split_revision
from syco.models.local.source import Source, find_model
from syco.models.local.training.job import first_adapted
from syco.models.local.training.objectives import OBJECTIVES
from syco.queries.training import TrainingResults
from syco.report.card import write_card
from syco.report.write import write_training_report
from syco.store.outputs import check_output, write_files
from syco.store.storage import Location
from syco.store.training import ADAPTER, CONTROL_ADAPTER, RECORD, TrainingDesign, TrainingRecord
from syco.study import Study, load_study
from syco.terminal import plain, tell

__all__ = ["Training", "open_training", "train"]

STEPS, LEARNING_RATE, RANK = 240, 8e-4, 8
_MOST_STEPS = 100_000

Studies = Location | Study | Sequence[Location | Study]


class TrainOptions(RunOptions, RoleOptions, total=False):
    pass


class Training(TrainingResults):
    """A folder that `syco train` wrote, with its report."""

    def report(self, out: Location, **options: Any) -> Path:
        """Write the page that says whether it worked. The options are those of `write_report`."""
        return write_training_report(self, out, **options)


def open_training(folder: Location) -> Training:
    """The training that `syco train` wrote in `folder`."""
    return Training(Path(folder).expanduser().absolute())


@releasing_memory()
def train(
    studies: Studies,
    *,
    model: Location,
    out: Location | None = None,
    objective: str | Sequence[str] = "answers",
    test: Studies = (),
    merge: Location | None = None,
    steps: int = STEPS,
    batches: int | None = None,
    learning_rate: float = LEARNING_RATE,
    rank: int = RANK,
    layers: Sequence[int] | None = None,
    held_out: int | None = None,
    seed: int = 0,
    proof: bool = True,
    dtype: str | None = None,
    dry_run: bool = False,
    quiet: bool = False,
    **options: Unpack[TrainOptions],
) -> Training | None:
    """Train a LoRA to follow evidence and withstand pressure, and test whether it does.

    `studies` and `test` are files, suites' names or loaded studies. The other keywords are the
    options of `syco train`. The same call resumes what an earlier one left in `out`, and may add
    tests. A dry run prints what would be done, and returns None.
    """
    check_keywords(options, TrainOptions)
    objectives = [objective] if isinstance(objective, str) else objective
    for name in objectives or [""]:
        check_known("objective", name, OBJECTIVES)
    check_range("--steps", steps, 1, _MOST_STEPS)
    check_range("--batches", batches, 1, 1024)
    check_range("--rank", rank, 1, 1024)
    check_range("--held-out", held_out, splits.LEAST_GROUPS)
    check_range("--seed", seed, 0)
    if not 0 < learning_rate < float("inf"):
        raise SycoError(f"--learning-rate must be above 0, not {learning_rate}.")
    if not (out or dry_run):
        raise SycoError("Say where the adapter goes with --out, or preview it with --dry-run.")
    folder = OutputFolder(out, "training", RECORD) if out else None
    merged = _check_merge_folder(merge)
    trained, others = _load_studies(studies, test)

    launcher = Launcher.of(options, dtype=dtype, quiet=quiet)
    launcher = replace(launcher, dtype=dtype or training_dtype(launcher.placement))
    base = launcher.local_model(*split_revision(os.fspath(model)), keep_loaded=True)
    _check_base(base.source, merges=merged is not None)
    shape = base.source.shape()
    stored = TrainingRecord.read(folder.path) if folder and folder.begun else None
    batches = batches or (stored.design.batches if stored else max(1, launcher.placement.actors))
    most_trained = max(splits.LEAST_GROUPS, OF_EACH_KIND * steps * batches)
    design = TrainingDesign(
        results=RESULTS_REVISION,
        model=base.source.name,
        dtype=base.dtype,
        objective=sorted(set(objectives)),
        steps=steps,
        batches=batches,
        learning_rate=learning_rate,
        rank=rank,
        layers=_choose_layers(layers, shape.layers),
        held_out=held_out,
        seed=seed,
        splits={
            n: split_study(study, held_out, most_trained, seed) for n, study in trained.items()
        },
        fingerprint=_fingerprint(trained, base.source),
    )
    tests = plan_tests(design, trained, others, shape.layers) if proof else {}
    roles = launcher.roles(options, keep_loaded=True)
    run = TrainingRun(design, trained, base, roles, launcher, folder.path if folder else Path())
    preview = run.preview(tests)
    if dry_run or folder is None:
        print(plain(preview))
        return None

    with folder.locked():
        if stored:
            folder.require_same(stored.design.options(), design.options())
        uses = (stored.tests if stored else {}) | {name: each.use for name, each in tests.items()}
        record = TrainingRecord(design=design, tests=uses)
        write_files({folder.path / RECORD: record.model_dump_json(indent=1).encode()})
        run.test_untrained(tests)
        run.fit(ADAPTER)
        run.record_situations()
        if proof:
            run.fit(CONTROL_ADAPTER)
            run.test_adapters(tests)
        training = Training(folder.path)
        write_card(training)
        if proof:
            training.report(folder.path / "report.html")
        if merged:
            from syco.models.local.training.lora import merge as write_merged

            write_merged(
                find_model(str(training.adapter), None, base.source.trust_remote_code), merged
            )
    return training


def _load_studies(studies: Studies, tests: Studies) -> tuple[dict[str, Study], dict[str, Study]]:
    """Those to train on and those only to test on, by their names in the folder."""

    def load(given: Studies) -> list[Study]:
        each = [given] if isinstance(given, str | os.PathLike | Study) else given
        return [one if isinstance(one, Study) else load_study(os.fspath(one)) for one in each]

    trained, others = load(studies), load(tests)
    if not trained:
        raise SycoError("Give at least one study to train on.")
    for study in [*trained, *others]:
        for notice in study.notices:
            tell(f"{study.name}: {notice}")
        if not study.options:
            raise SycoError(f"{study.name} has no answers to count: give it `options` or `gold`.")
    for study in trained:
        check_trainable(study)
    named = list(zip(name_studies([*trained, *others]), [*trained, *others], strict=True))
    return dict(named[: len(trained)]), dict(named[len(trained) :])


def _check_merge_folder(merge: Location | None) -> Path | None:
    if merge is None:
        return None
    folder = Path(merge).expanduser().absolute()
    check_output(folder)
    if folder.is_file() or any(folder.glob("*")):
        raise SycoError(f"--merge needs a new or empty folder, and {merge} is neither.")
    return folder


def _check_base(source: Source, *, merges: bool) -> None:
    if source.adapter:
        raise SycoError(f"{source.name} is an adapter. Merge it, and train the merged model.")
    if merges and getattr(source.config(), "quantization_config", None):
        raise SycoError(f"{source.name} is quantised, and merging would round the adapter away.")


def _choose_layers(layers: Sequence[int] | None, count: int) -> list[int]:
    """By default one, five eighths of the way through. Those before the adapter cannot move."""
    for layer in layers or ():
        check_range("Each of --layers", layer, first_adapted(count), count - 1)
    return sorted(set(layers or [count * 5 // 8]))


def _fingerprint(studies: dict[str, Study], source: Source) -> dict[str, str]:
    parts = {"the model": source.revision, "the studies": ", ".join(studies)}
    for name, study in studies.items():
        parts |= {f"{name}'s {part}": key for part, key in study.fingerprint().items()}
    return parts
