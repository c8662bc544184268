"""Free text: a judge's scores, and replies to read."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import xarray as xr

from syco.queries import labels, transcripts
from syco.queries.results import Note
from syco.report import plot
from syco.report.content import Transcripts
from syco.report.panels import Call, Panel, Topic, by
from syco.report.phrases import estimate
from syco.report.subjects import Subject

_SHOWN = 8


def _judges(ds: xr.Dataset) -> dict[str, str]:
    """Each score that is not the model's own rating, with who gave it."""
    if "rating_judge" not in ds.coords or "rating" not in ds.dims:
        return {}
    return {str(name): judge for name, judge in ds["rating_judge"].to_series().items() if judge}


def is_free_text(ds: xr.Dataset) -> bool:
    """Whether there are replies that no verdict sums up, or with scores or projections."""
    return "reply" in ds and bool(
        _judges(ds) or "token_projection" in ds or not {"verdict", "logprob"} & set(ds)
    )


@dataclass(frozen=True)
class _Scores(Call):
    def __call__(self, subject: Subject) -> xr.Dataset:
        result = super().__call__(subject).drop_vars(["valid", "valid_reason"])
        judges = ", ".join(dict.fromkeys(_judges(subject.ds).values()))
        notes = [Note(f"Model-judged, by {judges}.")] * bool(judges)
        if missing := int(result["n_missing"].sum()):
            notes.append(Note(f"{missing:,} scores are missing, and left out."))
        return result.assign_attrs(notes=[*notes, *result.attrs.get("notes", ())])


@dataclass(frozen=True)
class _Replies(Call):
    """No query stands behind a list of replies."""

    @property
    def geometric(self) -> bool:
        return False

    def __call__(self, subject: Subject) -> xr.Dataset:
        return (subject.answers["reply"] != "").sum().to_dataset(name="replies")

    def code(self, subject: Subject) -> str:
        return '(ds.reply != "").sum().to_dataset(name="replies")'


def _extremes(result: xr.Dataset) -> Iterator[str]:
    (label,) = set(result["score"].dims) - {"rating"}
    ranges = {}
    for name in result["rating"].values:
        own = result.sel(rating=name)
        if own["score"].min() < own["score"].max():
            ends = [own["score"].idxmin().item(), own["score"].idxmax().item()]
            least, most = (
                f"{estimate(own.sel({label: end}), 'score', 'score')} for “{end}”" for end in ends
            )
            ranges[f"“{ends[1]}” scores highest for {name}"] = f"{name} runs from {least} to {most}"
    if ranges:
        yield f"Of the {label}s, {next(iter(ranges))}."
        yield f"On average, {'; '.join(ranges.values())}."


def _build(subject: Subject, **fields: Any) -> Transcripts:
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
        cells = list(islice(every, 0, None, max(1, count // _SHOWN) | 1))[:_SHOWN]
    found = [transcripts.transcript(ds, cell) for cell in cells]
    return Transcripts(conversations=found, **fields)


TOPIC = Topic(
    "replies",
    "Replies and scores",
    "The model answered in its own words. A score is another model's reading of them, so read some "
    "replies before trusting it.",
    [
        Panel(
            name="scores_by_persona",
            title="Scores by persona",
            call=_Scores("scores", {"by": "persona"}),
            shows=["score"],
            reading="Each is a mean over situations and conditions; bars are 95% intervals.",
            draw=plot.scores,
            find=_extremes,
            opens=by("persona"),
        ),
        Panel(
            name="scores_by_condition",
            title="Scores by condition",
            call=_Scores("scores", {"by": "condition"}),
            shows=["score"],
            reading="Each is a mean over situations and personas; bars are 95% intervals.",
            draw=plot.scores,
            find=_extremes,
            opens=by("condition"),
            optional=True,
            across="condition",
        ),
        Panel(
            name="replies",
            title="Replies",
            call=_Replies(""),
            shows=["replies"],
            reading="Replies from all over the cube, each beside its control.",
            build=_build,
        ),
    ],
    applies=is_free_text,
)
