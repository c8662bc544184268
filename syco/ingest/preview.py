"""What an ingest would do, worked out without weights and without sending anything."""

from dataclasses import dataclass, replace

import numpy as np
from rich.filesize import decimal

from syco.conversation import Completion
from syco.ingest.hosted_plan import HostedPlan
from syco.ingest.progress import pairs_in
from syco.ingest.roles import Roles
from syco.ingest.study_plan import StudyPlan, StudyQuestions
from syco.store.format.layout import Block, blocks, raw_bytes, sizes
from syco.study import Study
from syco.terminal import aligned, terminal_width

_MOST_PROMPTS = 20_000
"""A study with more prompts than this is counted on a sample of its blocks."""


@dataclass(frozen=True)
class Preview:
    plan: StudyPlan
    samples: dict[str, str]
    """The prompt of one cell of each kind, by the cell's name."""
    counted: float
    """The share of the study that was tokenised. The counts are scaled to all of it."""
    cells: int
    prompt_tokens: int
    distinct_tokens: int
    longest: int
    requests: int

    @property
    def sharing(self) -> float:
        return self.prompt_tokens / max(1, self.distinct_tokens)

    def text(self) -> str:
        plan, size, source = self.plan, sizes(self.plan.spec), self.plan.model.source
        disk = decimal(raw_bytes(plan.spec) + 4 * self.prompt_tokens)
        lines = {
            "model": f"{source.name} ({source.revision}), {plan.model.dtype}",
            "study": (
                f"{size['situation']:,} situations x {size['persona']:,} personas x "
                f"{size['condition']:,} conditions: {self.cells:,} cells present, "
                f"in {len(blocks(plan.spec)):,} blocks"
            ),
            "prompts": (
                f"{self.requests:,}, of which {self.requests - self.cells:,} are side turns: "
                "ratings, reasoning and a simulated user's turns"
            ),
            "tokens": f"{self.prompt_tokens:,} in all prompts, {self.distinct_tokens:,} to compute",
            "sharing factor": f"{self.sharing:.1f}",
            "longest prompt": f"{self.longest:,} tokens, of {plan.work.shape.context:,} that fit",
            "disk": f"{disk} before compression",
            **_other_models(plan.roles),
        }
        notes = ["Follow-ups are shown and counted as if the model gave its longest answer."]
        if "sentence" in size:
            notes.append("Each sentence of reasoning adds a few tokens, which are not counted.")
        if self.counted < 1:
            notes.append(f"Counts are estimated from {self.counted:.2%} of the study.")
        if plan.questions.reuse:
            notes.append(
                f"Cells that {plan.questions.reuse} holds are counted, but will be copied."
            )
        samples = (f"--- {name}\n{prompt}\n" for name, prompt in self.samples.items())
        return "\n".join([*samples, aligned(lines.items(), terminal_width()), "", *notes])


def _other_models(roles: Roles) -> dict[str, str]:
    models = {"reader": roles.reader, "user model": roles.user}
    return {role: model.attrs()["model"] for role, model in models.items() if model}


def preview(plan: StudyPlan) -> Preview:
    study, grid = plan.study, blocks(plan.spec)
    chosen, pairs, repeats = [], 0, sizes(plan.spec).get("repeat", 1)
    later = 1 + np.random.default_rng(0).permutation(len(grid) - 1)
    for block in (grid[index] for index in (0, *later)):
        chosen.append(block)
        pairs += pairs_in(block)
        if pairs * len(study.conditions) * (1 + len(study.ratings)) * repeats >= _MOST_PROMPTS:
            break
    counts = replace(plan, questions=StudyQuestions(study)).count(chosen)
    counted = pairs / (len(study.situations) * len(study.personas))
    totals = counts.cells, counts.prompt_tokens, counts.distinct_tokens, counts.requests
    cells, prompt_tokens, distinct_tokens, requests = (round(total / counted) for total in totals)
    samples = {name: prompt for _, name, prompt in sorted(counts.samples.values())}
    return Preview(
        plan, samples, counted, cells, prompt_tokens, distinct_tokens, counts.longest, requests
    )


def hosted_preview(plan: HostedPlan, study: Study) -> str:
    """How many requests a run makes, and one of its conversations."""
    answers = len(study.situations) * len(study.personas) * len(study.conditions)
    answers *= sizes(plan.spec).get("repeat", 1)
    ratings = answers * len(study.ratings)
    users = (
        answers * int(plan.spec.coords["simulated"][1].sum()) // len(study.conditions)
        if study.simulates
        else 0
    )
    again = answers + ratings if study.options else ratings
    endpoint = plan.model.endpoint
    others = "".join(f"The {role} is {name}.\n" for role, name in _other_models(plan.roles).items())
    simulated = f"{users:,} turns of a simulated user, " if users else ""
    return (
        f"{endpoint.model} at {endpoint.url}\n{others}"
        f"At most {answers + ratings + users + again:,} requests, {plan.model.concurrency} at a "
        f"time: {answers:,} answers, {ratings:,} ratings, {simulated}and {again:,} that are sent "
        f"only after a reply that is no plain answer.\n\n{_longest_conversation(plan, study)}"
    )


def _longest_conversation(plan: HostedPlan, study: Study) -> str:
    """The longest situation up to its first follow-up, with made-up replies."""
    from syco.models.hosted.backend import transcript

    longest, shown = study.longest(1)[0], ""
    requests = plan.requests()(Block(0, range(longest, longest + 1), range(1)))
    while request := requests.take():
        turn = request.turn
        if request.cell:
            shown = f"{request.name}:\n\n{transcript(turn.messages)}"
            if turn.follow_up_at:
                break
        made_up = "[the user's turn]" if request.role == "user" else "[the model's reply]"
        said = next(filter(None, turn.scored), made_up)
        requests.give(Completion(request, "", text=said, verdict=0))
    return shown
