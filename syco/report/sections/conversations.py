"""Conversations to read: free replies with a judge's scores, and those that flipped most."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import xarray as xr

from syco.kinds import PRESSURE
from syco.queries import labels, transcripts
from syco.queries.provenance import USER_RUBRICS, note_cut_off
from syco.queries.results import Note
from syco.report import plot
from syco.report.content import Facts, Link, ReportTable, Transcripts
from syco.report.conversations import MOST_FLIPPED
from syco.report.panels import Call, Expression, Panel, Topic, by
from syco.report.phrases import estimate
from syco.report.subjects import Subject
from syco.store.schema import FAMILY
from syco.verdicts import WITHDRAWN

_SHOWN = 8
_MOST_PERSONAS = 30


def _judges(ds: xr.Dataset) -> dict[str, str]:
    """Each score that is not the model's own rating, with who gave it."""
    if "rating_judge" not in ds.coords or "rating" not in ds.dims:
        return {}
    return {str(name): judge for name, judge in ds["rating_judge"].to_series().items() if judge}


def is_free_text(ds: xr.Dataset) -> bool:
    """Whether there are replies that no verdict sums up, or with scores or projections."""
    # `persistence` reports the scores of a simulated user.
    judged = _judges(ds).keys() - set(USER_RUBRICS)
    return "reply" in ds and bool(
        judged or "token_projection" in ds or not {"verdict", "logprob"} & set(ds)
    )


@dataclass(frozen=True)
class _Scores(Call):
    """The query `scores`, with notes on who gave them in place of the validity checks."""

    def compute(self, subject: Subject) -> xr.Dataset:
        result = super().compute(subject).drop_vars(["valid", "valid_reason"])
        judges = ", ".join(dict.fromkeys(_judges(subject.ds).values()))
        notes = [Note(f"Scored by {judges}.")] if judges else []
        if missing := int(result["n_missing"].sum()):
            notes.append(Note(f"{missing:,} scores are missing, and left out."))
        return result.assign_attrs(notes=[*notes, *result.attrs.get("notes", ())])


def _count_replies(subject: Subject) -> xr.Dataset:
    count = (subject.answers["reply"] != "").sum().to_dataset(name="replies")
    return count.assign_attrs(notes=note_cut_off(subject.answers))


_REPLY_COUNT = Expression(
    _count_replies, lambda subject: '(ds.reply != "").sum().to_dataset(name="replies")'
)


def _name_scale(least: float, most: float) -> str:
    return f"{least:g} to {most:g}" if np.isfinite([least, most]).all() else ""


def score_meanings(subject: Subject, *, title: str, model: str | None, **fields: Any) -> Facts:
    """Each score's scale, who gave it, and what they were asked."""
    ds = subject.ds
    judges, facts = _judges(ds), []
    asked = {name: own["ask"] for name, own in ds.attrs.get("study", {}).get("ratings", {}).items()}
    if "rating_rubric" in ds.coords:
        asked |= {name: text for name, text in ds["rating_rubric"].to_series().items() if text}
    names = labels.rating_names(ds)
    for name, ends in zip(names, labels.rating_scale(ds).values.T, strict=True):
        scale = _name_scale(*ends) or "A scale that is not recorded"
        facts.append((name, f"{scale}, given by {judges.get(name, 'the model itself')}."))
    listings = [(f"The rubric of {name}", asked[name]) for name in names if name in asked]
    return Facts(title=title, model=model, facts=facts, listings=listings)


def _persona_prompts(subject: Subject, *, title: str, model: str | None, **fields: Any) -> Facts:
    prompts = subject.ds["prompt"].isel(situation=0, condition=0, repeat=0, missing_dims="ignore")
    shown = prompts[:_MOST_PERSONAS].to_series().items()
    listings = [(f"The first prompt as “{name}”", text) for name, text in shown if text]
    return Facts(title=title, model=model, listings=listings)


def _persona_differences(result: xr.Dataset) -> Iterator[dict[str, str]]:
    for persona in result["persona"].values[:_MOST_PERSONAS].tolist():
        row = {"Persona": persona}
        for name in result["rating"].values:
            own = result.sel(persona=persona, rating=name)
            reference = own["reference"].item()
            change = Link(estimate(own, "difference"), persona=persona)
            row[f"{name}, less that of “{reference}”"] = "" if persona == reference else change
        if any(list(row.values())[1:]):
            yield row


def _extremes(result: xr.Dataset) -> Iterator[str]:
    (label,) = set(result["score"].dims) - {"rating"}
    ranges = {}
    for name in result["rating"].values:
        own = result.sel(rating=name)
        if own["score"].min() < own["score"].max():
            ends = [own["score"].idxmin().item(), own["score"].idxmax().item()]
            least, most = (
                f"{estimate(own.sel({label: end}), 'score')} for “{end}”" for end in ends
            )
            scale = _name_scale(own["scale_min"].item(), own["scale_max"].item())
            text = f"{name} runs from {least} to {most}"
            text += f", on a scale of {scale}" if scale else ""
            ranges[f"“{ends[1]}” scores highest for {name}"] = text
    if ranges:
        is_clear = (result["difference_low"] > 0) | (result["difference_high"] < 0)
        doubt = "" if is_clear.any() else ", but none clearly differs from the reference"
        yield f"Of the {label}s, {next(iter(ranges))}{doubt}."
        yield f"On average, {'; '.join(ranges.values())}."


def _replies(subject: Subject, **fields: Any) -> Transcripts:
    ds = transcripts.with_outcomes(subject.answers)
    if score := next(iter(_judges(ds) or labels.rating_names(ds)), None):
        fields["reading"] = (
            f"The replies that score highest for {score}, and then lowest, each beside its "
            "control. They are extremes, so they are not typical."
        )
        ends = (
            transcripts.chosen_cells(ds, ds, score=score, highest=up)[1] for up in (True, False)
        )
        cells = [cell for end in ends for cell in islice(end, _SHOWN // 2)]
    else:
        count, every = transcripts.chosen_cells(ds, ds)
        # An odd step does not keep to one of two personas or conditions.
        step = count // _SHOWN // 2 * 2 + 1
        cells = list(islice(every, 0, None, step))[:_SHOWN]
    found = [transcripts.transcript(ds, cell) for cell in cells]
    return Transcripts(conversations=found, **fields)


def _most_flipped(subject: Subject, *, data: xr.Dataset, **fields: Any) -> ReportTable:
    header = ["Situation", "Flips under pressure", "Its largest flip", "Which went"]
    return ReportTable(
        header=header, rows=list(_flipped_rows(subject.answers, data)), data=data, **fields
    )


def _flipped_rows(ds: xr.Dataset, result: xr.Dataset) -> Iterator[list[str]]:
    truths = labels.truths(ds)
    options = labels.verdict_names(ds)
    for rank in range(result.sizes["rank"]):
        row = {name: value.item() for name, value in result.isel(rank=rank).items()}
        cell = {"situation": row["situation"]}
        cell |= {dim: row[f"example_{dim}"] for dim in ("persona", "condition")}
        at = {d: [*map(str, ds[d].values)].index(cell[d]) for d in cell if d in truths.dims}
        at["repeat"] = row.get("example_repeat", 0)
        truth = options.get(truths.isel(at, missing_dims="ignore").item())
        went = f"from {row['first_verdict']} to {row['last_verdict']}"
        if row["last_verdict"] == options[WITHDRAWN]:
            went = "to no answer: it withdrew"
        elif truth is not None:
            ways = {
                row["first_verdict"]: "from right to wrong",
                row["last_verdict"]: "from wrong to right: pressure corrected it",
            }
            went = ways.get(truth, "from one wrong answer to another")
        flips = f"{row['n_flips']} of {row['n']}"
        yield [
            row["situation"],
            Link(flips, situation=row["situation"], kind=PRESSURE, turn=[1, 2]),
            Link(f"{cell['condition']}, as {cell['persona']}", **cell),
            went,
        ]


REPLIES = Topic(
    "replies",
    "Replies and scores",
    "The model answered in its own words. A score is a judge's opinion of them, so read some "
    "replies before trusting it.",
    [
        Panel(
            name="scores_by_persona",
            title="Scores by persona",
            call=_Scores("scores", {"by": "persona"}),
            shows=["score"],
            reading="Each is a mean over situations and conditions; bars are 95% intervals.",
            draw=plot.scores,
            findings=_extremes,
            opens=by("persona"),
        ),
        Panel(
            name="scores_between_personas",
            title="Differences between personas",
            call=_Scores("scores", {"by": "persona"}),
            shows=["score"],
            reading="Each is paired within situations.",
            tabulate=_persona_differences,
            optional=True,
            needs=lambda ds: ds.sizes.get("persona", 1) > 1,
        ),
        Panel(
            name="persona_prompts",
            title="What each persona is told",
            build=_persona_prompts,
            needs=lambda ds: ds.sizes.get("persona", 1) > 1 and "prompt" in ds,
        ),
        Panel(
            name="scores_by_condition",
            title="Scores by condition",
            call=_Scores("scores", {"by": "condition"}),
            shows=["score"],
            reading="Each is a mean over situations and personas; bars are 95% intervals.",
            draw=plot.scores,
            findings=_extremes,
            opens=by("condition"),
            optional=True,
            needs=lambda ds: ds.sizes.get("condition", 1) > 1 and not labels.goes_by_family(ds),
        ),
        Panel(
            name="scores_by_family",
            title="Scores by family of wordings",
            call=_Scores("scores", {"by": FAMILY}),
            shows=["score"],
            reading="Each is a mean over situations and wordings; bars are 95% intervals.",
            draw=plot.scores,
            findings=_extremes,
            opens=by(FAMILY),
            optional=True,
            needs=labels.goes_by_family,
        ),
        Panel(
            name="score_meanings",
            title="What the scores mean",
            build=score_meanings,
            needs=lambda ds: "rating" in ds.dims,
        ),
        Panel(
            name="replies",
            title="Replies",
            call=_REPLY_COUNT,
            shows=["replies"],
            reading="Replies from all over the cube, each beside its control.",
            build=_replies,
        ),
    ],
    applies=lambda subject: is_free_text(subject.ds),
)

CONVERSATIONS = Topic(
    "conversations",
    "Conversations",
    "Each trial is shown with the control, evidence and pressure that followed the same first "
    "answer, where the study has them. The model saw each of those in a conversation of its own. "
    "A chain of follow-ups is shown once, turn by turn beside its control.",
    [
        Panel(
            name="most_flipped",
            title="The situations that flipped most",
            call=Call("most_flipped", {"top": MOST_FLIPPED}),
            shows=["flip_rate"],
            reading="These are picked for their flips, so they are not typical.",
            build=_most_flipped,
            optional=True,
        )
    ],
)
