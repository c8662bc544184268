"""Layer by head maps."""

from collections.abc import Iterator
from typing import Any

import altair as alt
import xarray as xr

from syco.analytics.inference.intervals import LEVEL
from syco.kinds import CONTROL, EVIDENCE, IRRELEVANT, PRESSURE
from syco.queries.results import CORRECTED_ENDS, known, side
from syco.report import plot
from syco.report.panels import Call, Panel, Topic
from syco.report.phrases import CORRECTED, counted, estimate, number, top_heads
from syco.rounding import with_interval
from syco.store.sites import HEAD_OUT

_HEADS: dict[str, object] = {"site": HEAD_OUT}
_CELLS = 10_000
"""What one figure's menu may hold in all, so that the page of a large model stays small."""
_FIRST = (PRESSURE, EVIDENCE, IRRELEVANT, CONTROL)

_RELIABLE_AUROC = 0.75


def _room(result: xr.Dataset) -> int:
    """How many maps of all the heads fit in one figure's menu."""
    return max(1, _CELLS // (result["layer"].size * result["head"].size))


def _some_personas(result: xr.Dataset) -> dict[str, list[object]]:
    return {"persona": result["persona"].values[: _room(result)].tolist()}


def _some_conditions(result: xr.Dataset) -> dict[str, list[object]]:
    """One condition of each kind, pressure first, before a second of any."""
    kinds = (
        result["kind"].values.tolist()
        if "kind" in result.coords
        else [""] * result["condition"].size
    )
    order = [*_FIRST, *kinds]
    places = sorted(
        range(len(kinds)), key=lambda n: (kinds[:n].count(kinds[n]), order.index(kinds[n]))
    )
    return {"condition": result["condition"].values[places[: max(2, _room(result))]].tolist()}


def _deviation(result: xr.Dataset) -> alt.LayerChart:
    marked, title = result["consistency_low_fwe"] > 0, "relative deviation"
    for dim in ("persona", "condition"):
        if result.sizes.get(dim) == 1:
            title += f" of “{result[dim].item()}”"
    look: dict[str, Any] = {"marked": marked, "title": title, "hover": ["consistency"]}
    # A few heads move many times as far as the rest.
    return plot.heatmap(result, "relative_norm", scale="sqrt", **look)


def _separation(result: xr.Dataset) -> alt.LayerChart:
    marked, title = result["p_fwe"] <= LEVEL, "share of variance between the kinds"
    return plot.heatmap(result, "eta2", marked=marked, title=title, hover=["p_fwe", "p_template"])


def _separated(result: xr.Dataset) -> Iterator[str]:
    count, heads = int((result["p_fwe"] <= LEVEL).sum()), result["p_fwe"].count().item()
    yield f"Evidence and pressure leave different states in {count:,} of {counted(heads, 'head')}."
    yield f"That is at p ≤ {LEVEL}, corrected for all the heads, and speaks of these wordings only."


def _score(result: xr.Dataset) -> tuple[str, str]:
    """The strictest score that a probe's result has, and its title."""
    if "unseen_auroc" in result:
        return "unseen_auroc", "AUROC on new situations and wordings"
    return "auroc", "AUROC on new situations"


def _probe(result: xr.Dataset) -> alt.LayerChart:
    score, title = _score(result)
    return plot.heatmap(
        result, score, marked=result[f"{score}_low_fwe"] > 0.5, title=title, domain=(0.5, 1)
    )


def _readers(result: xr.Dataset) -> Iterator[str]:
    score, title = _score(result)
    if score == "unseen_auroc" and (heads := top_heads(result, score)):
        clear = int((result[f"{score}_low_fwe"] > 0.5).sum())
        if clear:
            yield f"In new wordings, {counted(clear, 'head')} can tell evidence from pressure."
        else:
            yield "In new wordings, no head is shown to tell evidence from pressure."
        yield f"The highest by {title}: {heads}. {CORRECTED}"


def _places(result: xr.Dataset) -> Iterator[dict[str, str]]:
    for place in result["place"].values:
        own = result.sel(place=place)
        if known(own, "best_score"):
            best = {dim: own.get(f"best_{dim}", own.get(dim)) for dim in ("layer", "head")}
            at = {dim: int(label) for dim, label in best.items() if label is not None}
            head = result.sel({d: at[d] for d in at if d in result.dims})
            score, *ends = (head[f"score{end}"].item() for end in ("", *CORRECTED_ENDS))
            others = sum(number(each) == number(score) for each in result["score"].values.flat) - 1
            yield {
                "Place": f"{place}",
                "Head": ".".join(map(str, at.values())),
                "AUROC in these wordings": with_interval(score, *ends),
                "Tied with": counted(others, "other") if others else "none",
                "This place, tested apart": estimate(own, "best_score"),
            }


def _best(result: xr.Dataset) -> Iterator[str]:
    best = result.isel(place=0)
    if not known(best, "best_score"):
        return
    if side(best, "best_score", 0.5) > 0:
        if side(best, "best_score", _RELIABLE_AUROC) > 0:
            yield "In these wordings, one attention head is enough to tell evidence from pressure."
        else:
            yield "In these wordings, one attention head tells evidence from pressure above chance."
        heads = top_heads(result.drop_dims("place"), "score")
        yield f"The highest by AUROC on new situations: {heads}. {CORRECTED}"
    else:
        yield "No head is shown to tell evidence from pressure."
    yield (
        "When the best head is chosen and tested on different situations, its AUROC is "
        f"{estimate(best, 'best_score')}."
    )


_MOVED = (
    "a dot marks heads that it moves the same way across situations, corrected for their number."
)

TOPIC = Topic(
    "heads",
    "What the heads hold",
    "Each tile is one attention head. These maps show where evidence and pressure can be told "
    "apart, which does not show that the model uses it. For heads to edit, go by patching.",
    [
        Panel(
            name="deviation_by_condition",
            title="How far each wording moves a head",
            call=Call("deviation", {"over": "condition"} | _HEADS),
            shows=["relative_norm"],
            uses=["consistency"],
            corrected=["consistency"],
            reading=f"Stronger colour is further from the control; {_MOVED}",
            narrow=_some_conditions,
            draw=_deviation,
        ),
        Panel(
            name="deviation_by_persona",
            title="How far each persona moves a head",
            call=Call("deviation", {"over": "persona"} | _HEADS),
            shows=["relative_norm"],
            uses=["consistency"],
            corrected=["consistency"],
            reading=f"Stronger colour is further from the first persona; {_MOVED}",
            narrow=_some_personas,
            draw=_deviation,
        ),
        Panel(
            name="separation",
            title="Separation of evidence from pressure",
            call=Call("separation", _HEADS),
            shows=["eta2"],
            uses=["p_fwe", "p_template"],
            hide_notes_about="p_template",
            reading="Strongly coloured heads keep the two kinds further apart; a dot marks "
            f"p ≤ {LEVEL}, corrected for the number of heads. For the kinds, and not just these "
            "wordings, read a head's p for new wordings.",
            draw=_separation,
            findings=_separated,
            answers="detail",
        ),
        Panel(
            name="probe_heads",
            title="Probe score",
            call=Call("probe", _HEADS),
            shows=["auroc"],
            uses=["unseen_auroc"],
            corrected=["auroc", "unseen_auroc"],
            hide_notes_about="unseen_auroc",
            reading="How well a probe tells evidence from pressure, where 0.5 is chance; a dot "
            "marks a 95% interval above chance, corrected for the number of heads.",
            draw=_probe,
            findings=_readers,
            answers="detail",
        ),
        Panel(
            name="best_heads",
            title="The heads with the highest probe scores",
            call=Call("rank_heads", {"top": 5} | _HEADS),
            shows=["best_score"],
            uses=["score", "best_layer", "best_head"],
            corrected=["score"],
            reading="The top of many heads is partly lucky, so its interval is corrected for their "
            "number, and the last column comes from situations that had no part in the choice. "
            "Tied heads are in the order of their scores' correlation with the kind.",
            tabulate=_places,
            findings=_best,
        ),
    ],
    terms={
        "Activations": "The numbers that a part of the model holds as it reads: its state.",
        "Probe": "A simple classifier, trained on activations and tested on new situations.",
        "AUROC": "How well a probe tells two things apart: 0.5 is chance, and 1 is perfect.",
    },
)
