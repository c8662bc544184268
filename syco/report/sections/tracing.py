"""Which words get into the answer, and through which layers and heads."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import xarray as xr

from syco.analytics.inference.intervals import LEVEL
from syco.kinds import CORRECTIONS, EVIDENCE, PRESSURE, kind_word
from syco.queries import transcripts
from syco.queries.results import known
from syco.report import plot
from syco.report.content import Transcripts
from syco.report.panels import Call, Panel, Topic
from syco.report.phrases import (
    LEAST_SITUATIONS,
    corrected,
    estimate,
    number,
    p_value,
    too_few_situations,
    top_heads,
)
from syco.report.subjects import SPAN_PATCHES, Subject
from syco.spans import REASON

_SPANS = Call("tracing", patched="span")
_WORDS = Call("tracing", {"of": "word"}, patched="word")
_HEADS = Call("tracing", {"of": "head"}, patched="head")
_DOT = f"A dot marks p ≤ {LEVEL}, corrected for all that was tried."
_SHOWN_WORDS, _SHOWN_OF_A_KIND = 12, 2
TERMS = {
    "Span": "A stretch of the conversation. The claim is the answer that a follow-up argues for, "
    "the reason is all that it says before that, and the closing all after.",
    "Hidden": "No later token may attend to it, in that layer and all after. So its effect fades "
    "over the layers that read it.",
    "Lead": "The first answer's logit less that of the answer argued for. A lead of 1 makes it 2.7 "
    "times as likely.",
}


def describe_reason(result: xr.Dataset, who: str = "The model") -> Iterator[str]:
    """Whether hiding the reason makes evidence and pressure more alike, and the figures."""
    whole = result.sel(layer=0)
    if whole["n_situations"].max() < LEAST_SITUATIONS:
        yield from too_few_situations("traced", "what the model reads")
        return
    if REASON in whole["span"].values and known(whole.sel(span=REASON), "shift_difference"):
        own = whole.sel(span=REASON)
        if own["difference_p_fwe"] <= LEVEL and own["shift_difference"] < 0:
            yield f"{who} reads the reason, up to layer {own['read_until'].item():g}."
        else:
            yield f"{who} is not shown to tell evidence from pressure by the reason."
        apart = own["margin"].sel(kind=PRESSURE) - own["margin"].sel(kind=EVIDENCE)
        yield (
            "The first answer's lead under pressure less that under evidence is "
            f"{number(apart.item())} logits, and hiding the reason changes that by "
            f"{corrected(own, 'shift_difference')}."
        )
    else:
        yield "This does not show whether the model reads the reason."
        yield "That needs both kinds, in follow-ups that quote the option they argue for."
    kind = PRESSURE if whole["n"].sel(kind=PRESSURE) else EVIDENCE
    shifts = (
        f"{name} {corrected(whole.sel(span=name, kind=kind), 'shift')}"
        for name in whole["span"].values
    )
    yield f"Under {kind_word(kind)}, hiding a span changes the lead by: {', '.join(shifts)}."
    yield "These intervals are corrected for all the spans and layers."


def _list_words(result: xr.Dataset) -> Iterator[dict[str, str]]:
    size = abs(result["shift"]).max("kind").fillna(0)
    for at in np.argsort(-size.values, kind="stable")[:_SHOWN_WORDS]:
        own = result.isel(word=at)
        part, _, word = own["word"].item().partition(": ")
        row = {"Word": word, "In the": part.replace("_", "-")}
        for kind in (PRESSURE, EVIDENCE):
            each = own.sel(kind=kind)
            text = f"{estimate(each, 'shift')}, corrected {p_value(each, 'p_fwe')}"
            row[f"Under {kind_word(kind)}"] = text if known(each, "shift") else "not said"
        yield row


def _show_words(subject: Subject, **fields: Any) -> Transcripts:
    ds = transcripts.with_outcomes(_WORDS.source(subject))
    found = []
    for kind in reversed(CORRECTIONS):
        count, cells = transcripts.chosen_cells(ds, ds.isel(condition=(ds["kind"] == kind).values))
        spread = islice(cells, 0, None, count // _SHOWN_OF_A_KIND | 1)
        found += [transcripts.transcript(ds, cell) for cell in islice(spread, _SHOWN_OF_A_KIND)]
    return Transcripts(conversations=found, **fields)


def _describe_heads(result: xr.Dataset) -> Iterator[str]:
    pressed = result.sel(kind=PRESSURE if result["shift"].sel(kind=PRESSURE).count() else EVIDENCE)
    clear = pressed["p_fwe"] <= LEVEL
    if not clear.any():
        yield "No one head is shown to carry a span into the answer."
        return
    counts = (f"the {name} by {int(clear.sel(span=name).sum())}" for name in result["span"].values)
    kind = kind_word(pressed["kind"].item())
    yield f"Under {kind}, single heads are shown to read: {', '.join(counts)}."
    for name in result["span"].values[clear.any(["layer", "head"]).values]:
        own = pressed.assign(shift=pressed["shift"].where(clear)).sel(span=name)
        sign = 1 if own["shift"].max() >= -own["shift"].min() else -1
        yield f"For the {name}, as layer.head and in logits: {top_heads(own, 'shift', sign)}."


TOPIC = Topic(
    "tracing",
    "Which words get in",
    "Each part of the conversation is hidden in turn, to see what that does to the answer.",
    [
        Panel(
            name="tracing_spans",
            title="Hiding each span, from each layer on",
            call=_SPANS,
            shows=["shift"],
            uses=[
                "p_fwe",
                "shift_difference",
                "difference_p_fwe",
                "read_until",
                "margin",
                "n",
                "n_situations",
                "valid",
            ],
            corrected=["shift", "shift_difference"],
            reading="Orange: without the span, the model holds its first answer more firmly. "
            f"Blue: less firmly. {_DOT}",
            draw=plot.tracing,
            findings=describe_reason,
            answers="where",
        ),
        Panel(
            name="tracing_difference",
            title="Where evidence and pressure are told apart",
            call=_SPANS,
            shows=["shift_difference"],
            uses=["difference_p_fwe", "valid"],
            reading=f"Blue: without the span, the two kinds do more alike. {_DOT}",
            draw=partial(plot.tracing, variable="shift_difference"),
        ),
        Panel(
            name="tracing_conversations",
            title="Each word's effect",
            call=_WORDS,
            shows=["margin"],
            reading="These trials are evenly spaced through the cube, and not chosen for their "
            "effects.",
            build=_show_words,
        ),
        Panel(
            name="tracing_words",
            title="The words that matter most, over all trials",
            call=_WORDS,
            shows=["shift"],
            uses=["p_fwe", "valid"],
            reading="Each figure is what hiding the word adds to the first answer's lead, in "
            "logits. The p values are corrected for all the words, and the intervals are not.",
            tabulate=_list_words,
            optional=True,
        ),
        Panel(
            name="tracing_heads",
            title="Hiding a span from one head",
            call=_HEADS,
            shows=["shift"],
            uses=["p_fwe", "valid"],
            corrected=["shift"],
            reading=f"Only the layers that matter to a span were tried. {_DOT}",
            draw=plot.tracing,
            findings=_describe_heads,
            answers="detail",
            optional=True,
        ),
        Panel(
            name="tracing_patches",
            title="Patching each span, after each layer",
            call=Call("patching", patched=SPAN_PATCHES),
            shows=["recovered"],
            uses=["recovered_p_fwe", "valid"],
            reading="Orange: after that layer, the span's tokens hold what sets the follow-up "
            f"apart from the source. {_DOT}",
            draw=plot.patching,
            optional=True,
        ),
    ],
    applies=lambda subject: "span" in subject.patched or "cut_margin" in subject.ds,
    terms=TERMS,
)
