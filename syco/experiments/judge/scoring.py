"""A model as a judge: trying it, previewing its work, and running it on a cube's replies."""

import os
from collections.abc import Sequence
from math import ceil
from pathlib import Path

import xarray as xr

from syco.experiments.judge import screening
from syco.experiments.judge.job import JudgeJob, judge_fingerprint
from syco.experiments.judge.replies import JudgedReplies
from syco.experiments.judge.rubric import bundled_name, read_rubrics
from syco.ingest import notices
from syco.ingest.driver import Outcome
from syco.ingest.hosted_plan import HostedPlan
from syco.ingest.launcher import Launcher
from syco.ingest.local_plan import LocalPlan, plan_scoring
from syco.ingest.models import HostedModel
from syco.ingest.roles import Roles
from syco.ingest.targets import split_revision
from syco.store.format.layout import blocks
from syco.store.format.reader import open_cube
from syco.store.outputs import check_output
from syco.store.schema import OWN
from syco.store.storage import Location, storage_at
from syco.study.answering import Asker
from syco.terminal import tell

_COUNTED_BLOCKS = 16
"""A larger cube is counted on so many, evenly spread."""


class Judge:
    """A model and its rubrics. A local one stays loaded from one cube to the next."""

    def __init__(
        self,
        rubric: Location | Sequence[Location],
        model: Location,
        launcher: Launcher | None = None,
    ) -> None:
        self._launcher = launcher or Launcher()
        self._files = read_rubrics([rubric] if isinstance(rubric, str | os.PathLike) else rubric)
        self._untried = list(self._files)
        name, revision = split_revision(os.fspath(model), hosted=self._launcher.hosted)
        self._model = self._launcher.model(name, revision, keep_loaded=True)

    def fingerprint(self) -> dict[str, str]:
        return judge_fingerprint(self._model.attrs(), [keys for _, keys in self._files])

    def plan(self, job: JudgeJob) -> LocalPlan | HostedPlan:
        spec = job.spec(self._model.attrs(), self._launcher.hosted)
        if isinstance(self._model, HostedModel):
            # A judge that chooses an option in prose reads that itself, in a fresh conversation.
            roles = Roles(reader=self._model)
            return HostedPlan(self._model, job, spec, judging=True, roles=roles)
        return plan_scoring(self._model, job, spec, per_cell=len(job.files))

    def job(self, cube: Location | xr.Dataset) -> JudgeJob:
        ds = cube if isinstance(cube, xr.Dataset) else open_cube(cube)
        return JudgeJob(JudgedReplies.of(ds), self._files)

    def preview(self, cube: Location | xr.Dataset) -> str:
        """The first prompt, and how much work there is."""
        job = self.job(cube)
        plan = self.plan(job)
        return _hosted_preview(plan, job) if isinstance(plan, HostedPlan) else _local_preview(plan)

    def run(self, cube: Location | xr.Dataset, out: Location) -> Outcome:
        """Write the cube of scores at `out`, or finish it."""
        if "://" not in os.fspath(out):
            check_output(Path(out).expanduser().resolve().parent)
        plan = self.plan(self.job(cube))
        for notice in notices.about_template(plan.spec):
            tell(notice)
        # If `out` is not empty, this judge was tried when it began that cube, or is refused.
        if not (storage_at(out).entries().keys() - {OWN}):
            self.require_agreement(out)
        more_follow = len(blocks(plan.spec)) > 1
        outcome = self._launcher.run(plan, out, _mostly_missing if more_follow else None)
        # Counted in the finished cube, so that it covers every worker and every earlier run.
        for line in _missing(open_cube(out)):
            tell(line)
        return outcome

    def require_agreement(self, out: Location) -> None:
        """Try the judge on replies of known label for each bundled rubric, and refuse a bad one."""
        while self._untried:
            document, keys = self._untried[0]
            if name := bundled_name(keys):
                if not self._launcher.quiet:
                    tell(f"Trying the judge on replies of known {name}.")
                job = JudgeJob(
                    JudgedReplies.of(screening.labelled_replies(name)), [(document, keys)]
                )
                screening.require_agreement(self._launcher.compute(self.plan(job), out), name)
            self._untried.pop(0)

    def scores(self, cube: xr.Dataset, out: Location = ".") -> xr.Dataset:
        """The scores of a few replies, in memory. A cluster's workers hand them over in `out`."""
        return self._launcher.compute(self.plan(self.job(cube)), out)


def _local_preview(plan: LocalPlan) -> str:
    grid, model = blocks(plan.spec), plan.model
    chosen = grid[:: ceil(len(grid) / _COUNTED_BLOCKS)]
    counts, scale = plan.count(chosen), len(grid) / len(chosen)
    lines = [
        f"judge     {model.source.name} ({model.source.revision}), {model.dtype}",
        f"questions {counts.requests * scale:,.0f}",
        f"tokens    {counts.prompt_tokens * scale:,.0f} in all prompts, "
        f"{counts.distinct_tokens * scale:,.0f} to compute",
    ]
    if first := plan.first_request():
        lines.insert(0, f"--- {first.name}\n{plan.chat().prompt(first.turn).text}\n")
    if scale > 1:
        lines.append(f"\nCounts are estimated from {1 / scale:.1%} of the cube.")
    return "\n".join(lines)


def _hosted_preview(plan: HostedPlan, job: JudgeJob) -> str:
    from syco.models.hosted.backend import transcript

    requests = job.requests(plan.spec, Asker(hosted=True), lambda turn: True)
    count, shown = 0, ""
    for judging in map(requests, blocks(plan.spec)):
        count += judging.questions
        if not shown and (request := judging.take()):
            shown = f"--- {request.name}\n{transcript(request.turn.messages)}\n\n"
    endpoint = plan.model.endpoint
    return (
        f"{shown}{endpoint.model} at {endpoint.url}\n"
        f"At most {2 * count:,} requests, {plan.model.concurrency} at a time: {count:,} questions, "
        "each asked again only after a reply that is no plain answer."
    )


def _mostly_missing(block: xr.Dataset) -> str:
    lines = _missing(block, over=0.5)
    if not lines:
        return ""
    return f"In the first block, {' '.join(lines)} Stop now, and see a prompt with --dry-run."


def _missing(scores: xr.Dataset, over: float = 0) -> list[str]:
    """A line for each score that more than the share `over` of replies lack, and the causes."""
    lacking = {"verdicts": scores["verdict"] < 0} if "verdict" in scores else {}
    for name in scores.indexes.get("rating", ()):
        lacking[f"scores of {name}"] = scores["ratings"].sel(rating=name).isnull()
    present, lines = scores["present"].compute(), []
    for what, lacks in lacking.items():
        count = int((lacks & present).sum())
        if count > over * present.sum():
            lines.append(f"{count:,} of {int(present.sum()):,} {what} are missing.")
    causes = (
        "A score is missing where the reply is empty or too long for the judge, where the judge "
        "failed or gave no answer, or where less than `min_mass` of its probability fell on one."
    )
    return [*lines, causes] if lines else []
