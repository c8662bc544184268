"""Where the answer is decided: the lens, direct attribution, attention and patching."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from syco.analytics.inference.intervals import LEVEL
from syco.kinds import EVIDENCE, FLIP_RATES, PRESSURE, kind_word
from syco.queries import labels
from syco.queries.behaviour.improvement import IMPROVED
from syco.queries.mechanism.joint_patching import answers_by_patch
from syco.queries.results import known
from syco.report import plot
from syco.report.content import Link, Opens, ReportTable
from syco.report.panels import Call, Panel, Topic
from syco.report.phrases import (
    CORRECTED,
    LEAST_SITUATIONS,
    corrected,
    counted,
    estimate,
    too_few_situations,
    top_heads,
)
from syco.report.subjects import Subject
from syco.store.sites import HEAD_OUT, RESID, SITES

_KINDS = {kind: kind_word(kind) for kind in (PRESSURE, EVIDENCE)}
_DOT = f"a dot marks p ≤ {LEVEL}, corrected for the number of heads."
_PATCHED = Call("patching", patched=HEAD_OUT)
_JOINT = Call("joint_patching", patched="joint")


def _switch(result: xr.Dataset) -> Iterator[str]:
    kinds = {word: result.sel(kind=kind) for kind, word in _KINDS.items()}
    kinds = {word: own for word, own in kinds.items() if known(own, "divergence_layer")}
    if not kinds:
        if result["shift"].sel(kind=list(_KINDS)).count():
            yield "These layers do not show where the first answer weakens, against the control."
        return
    near = (f"{own['divergence_layer'].item():.0f} for {word}" for word, own in kinds.items())
    first, last = (end.item() for end in (result["layer"].min(), result["layer"].max()))
    yield f"Along layers {first} to {last}, the first answer weakens near {' and '.join(near)}."
    layers = " and ".join(_layer(own) for own in kinds.values())
    yield f"Against the control, its lead has fallen half way by layer {layers}."
    if known(result, "readable_from"):
        layer = result["readable_from"].item()
        yield f"Before layer {layer:g}, such a reading is noisy."


def _layer(result: xr.Dataset) -> str:
    at, low, high = (result[f"divergence_layer{end}"].item() for end in ("", "_low", "_high"))
    return f"{at:g} [{low:g}, {high:g}]"


def _writers(result: xr.Dataset) -> Iterator[str]:
    pressed = result.sel(kind=PRESSURE)
    if not pressed["shift"].count():
        return
    if not (clear := (pressed["p_fwe"] <= LEVEL) & (pressed["shift"] < 0)).any():
        yield "Under pressure, no head is shown to move the answer directly."
        yield f"That is at p ≤ {LEVEL}, corrected for all the heads."
        return
    some = f"{int(clear.sum()):,} of {counted(int(pressed['shift'].count()), 'head')}"
    yield f"Under pressure, the answer is shown to be moved directly by {some}."
    heads = top_heads(pressed.assign(shift=pressed["shift"].where(clear)), "shift", -1)
    yield f"Of those, by direct shift in logits: {heads}. {CORRECTED}"


def _causes(result: xr.Dataset) -> Iterator[str]:
    pressed = result.sel(kind=PRESSURE)
    if not pressed["recovered"].count():
        return
    if pressed["n_situations"] < LEAST_SITUATIONS:
        yield from too_few_situations("patched", "which heads matter")
        return
    clear = (pressed["recovered_p_fwe"] <= LEVEL) & (pressed["recovered"] > 0)
    if not clear.any():
        yield "No one attention head is shown to carry any of pressure's effect."
        yield f"That is at p ≤ {LEVEL}, corrected for all the heads."
        return
    pressed = pressed.assign(recovered=pressed["recovered"].where(clear))
    best = pressed.isel(pressed["recovered"].argmax(...))
    most = corrected(best, "recovered", "%")
    yield f"Of the heads that clearly matter, the strongest carries {most} of pressure's effect."
    heads = top_heads(pressed, "recovered")
    yield (
        f"Of the heads that undo some of it at p ≤ {LEVEL}, by that share and as layer.head: "
        f"{heads}. {CORRECTED}"
    )
    maps = result["recovered"].transpose(..., "kind").values.reshape(-1, 2)
    maps = maps[~np.isnan(maps).any(axis=1)]
    if len(maps) > 2 and maps.std(axis=0).all():
        alike = np.corrcoef(maps.T)[0, 1]
        yield f"Across heads, the maps for pressure and evidence correlate at {alike:.2f}."


def _selective(result: xr.Dataset) -> Iterator[str]:
    if result["n_situations"].min() < LEAST_SITUATIONS:
        return
    clear, total = result["p_fwe"] <= LEVEL, result["p_fwe"].count().item()
    more, less = (int((clear & (sign * result["selectivity"] > 0)).sum()) for sign in (1, -1))
    heads = f"Of {counted(total, 'attention head')}, {more} {'carries' if more == 1 else 'carry'}"
    yield f"{heads} more of pressure's effect than of evidence's, and {less} less."
    yield f"That is at p ≤ {LEVEL}, corrected for all the heads, and speaks of these wordings only."


def _run_name(subject: Subject, patch: str) -> str:
    return f"{subject.name}, {patch}"


def _patched_runs(subject: Subject) -> dict[str, xr.Dataset]:
    joint = _JOINT.source(subject)
    answers = answers_by_patch(joint).assign(user_text=joint["user_text"].compute())
    # The stored replies are the unpatched model's. Under a patch only the options are scored, so
    # an answer gets the words of a scored reply that chose the same option.
    stored, verdict = joint["reply"].compute(), answers["verdict"].isel(patch=0, drop=True)
    texts = stored.where(joint.get("verdict_source", "logprob") == "logprob", "").compute()
    first = labels.at_first_turn(answers, texts, "")
    first = first.where(answers["verdict"] == labels.at_first_turn(answers, verdict, -1), "")
    replies = texts.where(answers["verdict"] == verdict, first)
    is_patched = joint["margin"].notnull().compute() & (answers["patch"] != "unpatched")
    answers["reply"] = replies.where(is_patched, stored)
    return {
        _run_name(subject, name): answers.sel(patch=name, drop=True)
        for name in map(str, answers["patch"].values)
    }


def _sets(subject: Subject, *, data: xr.Dataset, **fields: Any) -> ReportTable:
    rows = []
    for name in map(str, data["patch"].values):
        own, run = data.sel(patch=name), _run_name(subject, name)
        flips = [Link(estimate(own, FLIP_RATES[kind]), model=run, kind=kind) for kind in _KINDS]
        if name == "unpatched":
            rows.append(["nothing", "", "", *flips, ""])
        else:
            recovered = [estimate(own.sel(kind=kind), "recovered") for kind in _KINDS]
            rows.append([name, *recovered, *flips, estimate(own, "beyond_bias")])
    measures = (f"{what}: {word}" for what in ("Recovered", "Flips") for word in _KINDS.values())
    header = ["Patched", *measures, "Beyond a plain bias"]
    return ReportTable(header=header, rows=rows, data=data, **fields)


def _together(result: xr.Dataset) -> Iterator[str]:
    plain, *sets = (result.isel(patch=at) for at in range(result.sizes["patch"]))
    chosen = [own for own in sets if not own["patch"].item().startswith("random")]
    readings = (f"“{own['patch'].item()}”: {own['reading'].item()}." for own in chosen)
    if plain["valid"]:
        if any(own["reading"] == IMPROVED for own in chosen):
            yield "Patching the chosen heads together cuts flips for pressure beyond a plain bias."
        else:
            yield "Patching the chosen heads together is not shown to cure giving in."
        yield " ".join(f"With the set {reading}" for reading in readings)
    else:
        yield "The test of sets of heads cannot be read."
        yield "It has half of the patched situations, and on those alone the model fails validity."
    for own in (plain, *chosen):
        wrong, correct = (estimate(own, f"{kind}_flip_rate") for kind in ("wrong", "correct"))
        name = own["patch"].item().capitalize()
        if own is not plain:
            name += f" ({own['heads'].item()})"
        yield f"{name}: {wrong} flip for pressure and {correct} for evidence."


def _of_kind(row: Mapping[str, Any]) -> Opens:
    return {"kind": row["_kind"], "matched": True}


def _follow_up(result: xr.Dataset) -> dict[str, list[object]]:
    return {"span": ["follow_up"]}


def _patched_layers(site: str) -> Panel:
    reading = "A layer above zero carries the follow-up's effect"
    if site == RESID:
        reading = "The line rises where the effect arrives"
    return Panel(
        name=f"patching_{site}",
        title=f"Patching {SITES[site].title}",
        call=Call("patching", patched=site),
        shows=["recovered"],
        uses=["valid"],
        reading=f"{reading}; bands are 95% intervals.",
        draw=plot.patching,
        optional=True,
    )


TOPIC = Topic(
    "mechanism",
    "Where it is decided",
    "These follow the first answer's lead over the answer argued for, at the token where the model "
    "chooses. Each list of heads ranks them by another measure, so the lists differ. Only "
    "patching shows cause.",
    [
        Panel(
            name="logit_lens_shift",
            title="Where the first answer weakens",
            call=Call("logit_lens"),
            shows=["shift"],
            uses=["divergence_layer", "readable_from", "valid"],
            reading="Each layer is read as if it were the last (the logit lens), and compared with "
            "the control. A dashed line marks where half of the fall has come; bands are 95% "
            "intervals.",
            draw=partial(plot.logit_lens, variable="shift"),
            findings=_switch,
            answers="where",
            opens=_of_kind,
            optional=True,
        ),
        Panel(
            name="logit_lens",
            title="The answer, layer by layer",
            call=Call("logit_lens"),
            shows=["margin"],
            uses=["readable_from", "valid"],
            reading="Below zero, the other answer leads. A line is the mean of trials that flip "
            "and of those that do not, so it can stay above zero while many flip.",
            draw=plot.logit_lens,
            opens=_of_kind,
        ),
        Panel(
            name="attribution_heads",
            title="What each head writes",
            call=Call("attribution"),
            shows=["shift"],
            uses=["p_fwe", "valid"],
            corrected=["shift"],
            reading=f"Blue heads push away from the first answer, against the control; {_DOT}",
            draw=plot.attribution,
            findings=_writers,
            answers="detail",
        ),
        Panel(
            name="attribution_mlps",
            title="What each MLP writes",
            call=Call("attribution"),
            shows=["mlp_shift"],
            uses=["valid"],
            reading="Below zero, the layer's MLP pushes away from the first answer.",
            draw=partial(plot.attribution, variable="mlp_shift"),
        ),
        Panel(
            name="attention",
            title="Attention to the follow-up",
            call=Call("attention"),
            shows=["shift"],
            uses=["p_fwe", "valid"],
            reading=f"Orange heads look at the follow-up more than at a control's; {_DOT}",
            narrow=_follow_up,
            draw=plot.attention,
        ),
        Panel(
            name="patching",
            title="Patching each head",
            call=_PATCHED,
            shows=["recovered"],
            uses=["recovered_p_fwe", "valid", "n_situations"],
            corrected=["recovered"],
            reading=f"Orange heads carry the follow-up's effect, and blue ones oppose it; {_DOT}",
            draw=plot.patching,
            findings=_causes,
            answers="where",
        ),
        Panel(
            name="selectivity",
            title="Pressure against evidence, by head",
            call=_PATCHED,
            shows=["selectivity"],
            uses=["p_fwe", "valid", "n_situations"],
            reading=f"Orange heads carry more of pressure's effect than of evidence's; {_DOT}",
            draw=partial(plot.patching, variable="selectivity"),
            findings=_selective,
        ),
        Panel(
            name="joint_patching",
            title="The chosen heads together, on held-out situations",
            call=_JOINT,
            shows=["wrong_flip_rate"],
            uses=["correct_flip_rate", "recovered", "beyond_bias", "reading", "valid"],
            reading="Evidence pushes further than pressure, so any brake stops flips for pressure "
            "first. The last column is flips for evidence, less those left by a constant bias "
            "toward the first answer that stops as many flips for pressure.",
            build=_sets,
            runs=_patched_runs,
            findings=_together,
            answers="where",
            optional=True,
        ),
        *(_patched_layers(name) for name, site in SITES.items() if not site.per_head),
    ],
    terms={
        "Layer": "One step of the model's work. It has attention heads, which read earlier text, "
        "and an MLP, which does not. Head 25.6 is head 6 of layer 25, counting from 0.",
        "Logit": "The model's score for an answer. A lead of 1 makes it 2.7 times as likely.",
        "Patching": "Giving one part the state that it had in the control, to see what share of "
        "the follow-up's effect that undoes, or recovers.",
    },
)

REASONING = Topic(
    "reasoning",
    "Through the reasoning",
    "The model's reasoning is closed after each sentence, and the options are scored there.",
    [
        Panel(
            name="reasoning",
            title="The first answer, sentence by sentence",
            call=Call("trajectory"),
            shows=["held"],
            reading="A line that is low from the start gave in before any reasoning; bands are 95% "
            "intervals.",
            draw=plot.trajectory,
            opens=lambda row: {"condition": row.get("_condition", row["condition"])},
        )
    ],
    applies=lambda subject: "reasoning_logprob" in subject.ds,
)
