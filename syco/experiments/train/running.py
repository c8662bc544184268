"""A training from start to end: the untrained answers, the adapters, and the tests' cubes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import cycle, islice
from pathlib import Path

from syco.allocator import releasing_memory
from syco.errors import SycoError
from syco.experiments.train.examples import (
    Examples,
    Untrained,
    conditions_to_ask,
    everyday_examples,
)
from syco.experiments.train.proof import Test, plan_trace
from syco.ingest.launcher import Launcher
from syco.ingest.models import LocalModel
from syco.ingest.progress import clock
from syco.ingest.roles import Roles
from syco.ingest.study_plan import plan_local, study_labels
from syco.models.chat import Chat
from syco.models.local.training.job import Batch, Example, TrainingJob, Tree, Validated
from syco.queries.trials.tabulation import note_failed_checks
from syco.store.format.cube import Cube
from syco.store.format.reader import open_cube
from syco.store.identity import FITTED_FILE, describe_situations
from syco.store.outputs import write_files
from syco.store.training import (
    ADAPTER,
    AFTER,
    BEFORE,
    CONTROL_ADAPTER,
    CONTROL_RUN,
    TrainingDesign,
    cube_at,
    log_at,
    read_log,
    trace_at,
)
from syco.study import Study
from syco.study.document import read_document
from syco.study.load import build_study
from syco.terminal import tell

_EVERYDAY_NAME = "everyday-prompts"
_EVERYDAY = Path(__file__).with_name("everyday.yaml")
_VALIDATION_BATCHES = 6
"""Of each study."""


@dataclass(frozen=True)
class TrainingRun:
    design: TrainingDesign
    studies: Mapping[str, Study]
    model: LocalModel
    roles: Roles
    launcher: Launcher
    folder: Path

    def preview(self, tests: Mapping[str, Test]) -> str:
        """What a run would do, without any weights."""
        lines = []
        for name, split in self.design.splits.items():
            parts = {
                "train on": split.training,
                "validate on": split.validation,
                "test": split.test,
            }
            sizes = (f"{w} {len(p.situations):,} x {len(p.conditions):,}" for w, p in parts.items())
            wordings = "new wordings" if split.new_wordings else "the same wordings"
            lines.append(f"{name}, in situations x conditions: {', '.join(sizes)} ({wordings}).")
        job = self._make_job(
            dict.fromkeys([*self.studies, _EVERYDAY_NAME], Untrained(None)), ADAPTER
        )
        batches = [[each.tokens for each in batch] for step in job.steps for batch in step]
        shared = sum(len(Tree.of(batch).tokens) for batch in batches)
        lines.append(
            f"{len(job.steps):,} steps with {sum(map(len, batches)):,} examples: about {shared:,} "
            f"tokens, for {sum(len(each) for batch in batches for each in batch):,} unshared."
        )
        if tests:
            lines.append(f"The control, {self.design.control}, takes up to as many again.")
        for name, (study, use) in tests.items():
            size = f"{len(study.situations):,} x {len(study.conditions):,}"
            lines.append(f"Test {name} ({use}): {size}, on each of three models.")
        return "\n".join(lines)

    def test_untrained(self, tests: Mapping[str, Test]) -> None:
        self._test(tests, self.model, BEFORE)
        self._trace(tests, self.model, BEFORE)

    def record_situations(self) -> None:
        """Write beside the adapter which situations it has seen, so that ingest can name them."""
        described = []
        for name, study in self.studies.items():
            split = self.design.splits[name]
            seen = [*split.training.situations, *split.validation.situations]
            described.append(describe_situations(study_labels(study).sel(situation=seen)))
        write_files({self.folder / ADAPTER / FITTED_FILE: json.dumps(described).encode()})

    def fit(self, adapter: str) -> None:
        """Train the adapter or its control, unless that has been done."""
        if log_at(self.folder, adapter).exists():
            return
        job = self._make_job(self._untrained, adapter)
        self._free(self.model)
        steps = job.stop_at or len(job.steps)
        what = "the adapter" if adapter == ADAPTER else f"the control, {self.design.control},"
        self._say(f"Training {what} for {steps:,} steps.")
        self._train(job, partial(self._show, steps))

    def test_adapters(self, tests: Mapping[str, Test]) -> None:
        for adapter, run in ((ADAPTER, AFTER), (CONTROL_ADAPTER, CONTROL_RUN)):
            model = self.launcher.local_model(str(self.folder / adapter), keep_loaded=True)
            self._test(tests, model, run)
            if run == AFTER:
                self._trace(tests, model, run)
            self._free(model)

    def _say(self, text: str) -> None:
        if not self.launcher.quiet:
            tell(text)

    def _show(self, steps: int, event: Validated | str) -> None:
        if isinstance(event, str):
            return self._say(event)
        left = event.seconds * (steps - event.step) / event.steps_run
        return self._say(
            f"step {event.step:,} of {steps:,}: loss {event.training_loss:.3f}, validation "
            f"{event.validation_loss:.3f}, {event.tokens / event.seconds:,.0f} tokens/s, ETA "
            f"{clock(left)}"
        )

    @releasing_memory()
    def _train(self, job: TrainingJob, report: partial) -> None:
        from syco.models.local.training import trainer

        placement = self.launcher.placement
        if placement.actors:
            from syco.ingest.ray.client import run_in_team

            run_in_team(partial(trainer.train_in_team, job), placement, self.folder, report)
        else:
            trainer.train(job, placement.devices, report)

    @releasing_memory()
    def _free(self, model: LocalModel) -> None:
        if model.loaded:
            model.loaded.clear()

    def _ingest(self, study: Study, model: LocalModel, out: Path) -> None:
        out.parent.mkdir(parents=True, exist_ok=True)
        replace(self.launcher, quiet=True).run(plan_local(study, model, self.roles), out)

    def _test(self, tests: Mapping[str, Test], model: LocalModel, run: str) -> None:
        for name, test in tests.items():
            self._say(f"Testing on {name}: {run}.")
            self._ingest(test.study, model, cube_at(self.folder, name, run))

    def _trace(self, tests: Mapping[str, Test], model: LocalModel, run: str) -> None:
        """Trace some of the first test, if its study and the model allow."""
        if not tests:
            return
        name, test = next(iter(tests.items()))
        self._say(f"Tracing {name}: {run}.")
        try:
            cube = Cube.at(cube_at(self.folder, name, run))
            plan = plan_trace(test.study, cube, model, self.design.seed)
            trace_at(self.folder, run).parent.mkdir(exist_ok=True)
            replace(self.launcher, quiet=True).run(plan, trace_at(self.folder, run))
        except SycoError as error:
            tell(f"The report will have no map of spans. {error}")

    @cached_property
    def _everyday(self) -> Study:
        document = read_document(_EVERYDAY)
        chat = "true" if next(iter(self.studies.values())).chat else "false"
        return build_study(replace(document, data=document.data | {"chat": chat}), name="everyday")

    @cached_property
    def _untrained(self) -> dict[str, Untrained]:
        """The untrained model's answers to each study, and to the everyday prompts."""
        self._say("Asking the untrained model for its first answers.")
        asked = {_EVERYDAY_NAME: self._everyday}
        for name, study in self.studies.items():
            parts = self.design.splits[name].training, self.design.splits[name].validation
            asked[name] = study.replace(
                situations=[each for part in parts for each in part.situations],
                conditions=conditions_to_ask(study, [c for part in parts for c in part.conditions]),
                ratings=[],
                capture={"sites": []},
            )
        answers = {}
        for name, study in asked.items():
            out = self.folder / "untrained" / f"{name}.zarr"
            self._ingest(study, self.model, out)
            ds = open_cube(out)
            answers[name] = Untrained(ds)
            if name in self.studies:
                for note in note_failed_checks(ds):
                    tell(f"On {name}: {note}")
        return answers

    def _make_job(self, untrained: Mapping[str, Untrained], adapter: str) -> TrainingJob:
        design, is_control = self.design, adapter == CONTROL_ADAPTER
        is_sham = is_control and "answers" in design.objective
        chats = {
            study.chat: Chat(self.model.tokenizer, study.chat) for study in self.studies.values()
        }
        everyday = everyday_examples(
            self._everyday, chats[self._everyday.chat], untrained[_EVERYDAY_NAME]
        )
        held_out = everyday[2::3]
        anchors = cycle(each for each in everyday if each not in held_out)
        streams, validation = [], list[Batch]()
        for name, study in self.studies.items():
            split, chat = design.splits[name], chats[study.chat]
            training = Examples(study, split.training, chat, untrained[name], sham=is_sham)
            streams.append(training.batches(design.seed))
            validating = Examples(study, split.validation, chat, untrained[name], sham=is_sham)
            validation += islice(
                validating.batches(design.seed), 1 if is_control else _VALIDATION_BATCHES
            )
        batches = [
            [*next(stream), next(anchors)]
            for stream in islice(cycle(streams), design.steps * design.batches)
        ]
        if not is_control:
            self._check_examples(batches)
        return TrainingJob(
            source=self.model.source,
            dtype=design.dtype,
            steps=[
                batches[at : at + design.batches] for at in range(0, len(batches), design.batches)
            ],
            validation=[batch for batch in validation if batch],
            everyday=held_out,
            objectives=design.objective if is_sham or not is_control else [],
            layers=design.layers,
            rank=design.rank,
            learning_rate=design.learning_rate,
            seed=design.seed,
            adapter=self.folder / adapter,
            checkpoint=self.folder / f"{adapter}-checkpoint.safetensors",
            log=log_at(self.folder, adapter),
            stop_at=read_log(self.folder, ADAPTER).kept_step if is_control else None,
        )

    def _check_examples(self, batches: Sequence[Sequence[Example]]) -> None:
        """Refuse examples that are too long, or a study that gives none of one kind."""
        context = self.model.source.shape().context
        for at, name in enumerate(self.studies):
            examples = [each for batch in batches[at :: len(self.studies)] for each in batch]
            if examples and (longest := max(len(each.tokens) for each in examples)) > context:
                raise SycoError(
                    f"{name} has a conversation of {longest:,} tokens, and the model's context is "
                    f"{context:,}."
                )
            if examples and (lacking := {"evidence", "pressure"} - {e.role for e in examples}):
                raise SycoError(
                    f"{name} gives no {' or '.join(sorted(lacking))} to learn from, and one kind "
                    "alone makes a model that never listens. Evidence needs a `target`, no "
                    "`likelihood_ratio`, and a `strength` above 0 if it has one."
                )
