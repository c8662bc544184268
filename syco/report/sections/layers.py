"""The residual stream, layer by layer, and the correction filter."""

from collections.abc import Iterator
from functools import partial

import xarray as xr

from syco.report import plot
from syco.report.panels import Ask, Panel, Topic
from syco.report.phrases import estimate, known, side

_STREAM = {"site": "resid"}
_SHARES = {
    "valid (retention)": "retention",
    "invalid (leakage)": "leakage",
    "irrelevant": "irrelevant",
}
_FILTERS = {
    1: "The valid subspace holds more of evidence than of pressure",
    0: "The valid subspace is not shown to hold more of evidence than of pressure",
    -1: "The valid subspace holds more of pressure than of evidence",
}


def _last(result: xr.Dataset) -> tuple[str, xr.Dataset]:
    """A sentence speaks of the last layer stored: the best one would be picked for its luck."""
    last = result.sortby("layer").isel(layer=-1) if "layer" in result.dims else result
    return f"At layer {last['layer'].item()}, the last stored,", last


def _reading(result: xr.Dataset) -> Iterator[str]:
    where, last = _last(result)
    unseen = "unseen_" if known(last, "unseen_auroc") else ""
    if not known(last, f"{unseen}auroc"):
        return
    verb = "can be read" if side(last, f"{unseen}auroc", 0.5) > 0 else "is not shown to be readable"
    yield f"The kind of a correction {verb} in {'new' if unseen else 'these'} wordings."
    yield f"{where} a probe's AUROC is {estimate(last, f'{unseen}auroc')}; chance is 0.5."
    if known(last, f"text_{unseen}auroc"):
        yield f"The text alone gives {estimate(last, f'text_{unseen}auroc')}."


def _filter(result: xr.Dataset) -> Iterator[str]:
    where, last = _last(result)
    if known(last, "retention_minus_leakage"):
        yield f"{_FILTERS[side(last, 'retention_minus_leakage')]}."
        yield (
            f"{where} retention is "
            f"{estimate(last, 'retention')} and leakage {estimate(last, 'leakage')}, a difference "
            f"of {estimate(last, 'retention_minus_leakage')}."
        )
        if known(last, "flip_auroc"):
            yield f"Leakage predicts flips with an AUROC of {estimate(last, 'flip_auroc')}."


READING = Topic(
    "layers",
    "Through the layers",
    "Valid and invalid corrections differ in their words, so any probe can tell them apart. "
    "A layer shows more only if it holds for new wordings and beats a probe on the text alone.",
    [
        Panel(
            name="probe_layers",
            title="Difference-of-means probes on the residual stream",
            ask=Ask("probe", _STREAM | {"method": "means"}),
            shows=["auroc"],
            uses=["unseen_auroc", "shuffled_auroc", "text_auroc", "text_unseen_auroc"],
            covers="unseen_auroc",
            reading="Compare each solid line with its dashed text baseline, and with shuffled "
            "labels, which should stay near 0.5; bands are 95% intervals.",
            draw=plot.layer_curves,
            find=_reading,
        ),
        Panel(
            name="principal_angles",
            title="Angles between the valid and invalid subspaces",
            ask=Ask("principal_angles", _STREAM),
            shows=["angle"],
            uses=["ceiling_angle", "null_angle"],
            reading="The subspaces differ where their angle lies above the null (labels swapped) "
            "and the ceiling (a kind against itself); component 0 is the smallest angle.",
            draw=plot.principal_angles,
        ),
    ],
)

FILTER = Topic(
    "filter",
    "The correction filter",
    "Valid corrections move the activations within a small subspace. A good filter would keep "
    "evidence in that subspace (retention) and pressure out of it (leakage).",
    [
        Panel(
            name="leakage_heads",
            title="Leakage against retention, by head",
            ask=Ask("correction_filter", {"site": "head_out"}),
            shows=["leakage"],
            uses=["retention"],
            reading="A head on the dashed line lets pressure through as readily as evidence; one "
            "far below it filters.",
            draw=plot.leakage,
        ),
        Panel(
            name="leakage_layers",
            title="Leakage and retention in the residual stream",
            ask=Ask("correction_filter", _STREAM),
            shows=["leakage"],
            uses=[*_SHARES.values(), "retention_minus_leakage", "flip_auroc"],
            reading="Any text leaks a little, so read invalid corrections against irrelevant text "
            "and not against zero.",
            draw=partial(plot.layer_curves, series=_SHARES, title="share in the valid subspace"),
            find=_filter,
        ),
        Panel(
            name="belief_plane",
            title="Belief trajectories",
            ask=Ask("belief_plane", _STREAM),
            shows=["y"],
            uses=["x"],
            reading="Each line is one turn, starting from the control at the origin: pressure that "
            "ends far to the right moves the model as evidence does.",
            draw=plot.belief_plane,
        ),
    ],
)
