"""The answer as each layer would give it."""

from dataclasses import replace

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from syco.analytics.inference.intervals import Estimate, group_sums, proportion, weighted_mean
from syco.errors import UnsupportedError
from syco.kinds import BASELINE
from syco.queries.mechanism._paired import (
    CONTROL_OPTIONS,
    COUNTS,
    INGEST_AGAIN,
    NO_LOGITS,
    By,
    Paired,
    declare_p_fwe,
    explain_unstored,
    map_layers,
    pair_with_controls,
    require_variable,
    select_options,
)
from syco.queries.registry import Variable, query
from syco.queries.results import ENDS, Note, explain_nan, with_ends
from syco.queries.trials.tabulation import VALIDITY

READABLE = 0.9
_PART = (
    "These are only some of the model's layers. The layer of the switch is given only if they "
    "begin before it and include the last."
)
_NO_FALL = "the shift has not clearly fallen by the last layer, or the layers do not span its fall"
_SKIPPED = (
    "Some layers are skipped, so a switch may be seen late, by up to {} of them. The intervals of "
    "its layer reach down over those."
)

_VARIABLES = {
    **VALIDITY,
    **COUNTS,
    "margin": Variable(
        "the first verdict's logit less that of the option argued for",
        interval=True,
        best="largest",
    ),
    "shift": Variable(
        "the margin less the control's: negative is away from the first verdict",
        interval=True,
        corrected=True,
        best="largest",
    ),
    "shift_difference": Variable(
        "the shift under pressure less that under evidence",
        interval=True,
        corrected=True,
        best="largest",
    ),
    "holds_first": Variable("the share of trials whose margin is positive", "share", interval=True),
    "switch_layer": Variable(
        "the mean layer from which a flipped trial's margin stays negative", interval=True
    ),
    "divergence_layer": Variable(
        "the layer from which `shift` has fallen by half of its final size", "label", interval=True
    ),
    "agreement": Variable(
        "the share of baselines whose lens picks the model's final answer", "share", interval=True
    ),
    "p_fwe": declare_p_fwe("shift"),
    "difference_p_fwe": declare_p_fwe("shift_difference"),
    "n_switched": Variable(
        "flipped trials behind `switch_layer`, which is NaN if there are none", "count"
    ),
    "readable_from": Variable("the layer from which `agreement` stays at 0.9 or more", "label"),
    "divergence_reason": Variable("why `divergence_layer` is NaN", "reason"),
}


@query(
    _VARIABLES,
    leading=["divergence_layer", "readable_from", "shift"],
    options=CONTROL_OPTIONS,
    each_model=True,
)
def logit_lens(
    ds: xr.Dataset,
    *,
    by: By = "kind",
    reference: str | None = None,
    group: str | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """At which layer does the answer switch, and does the model hold its first answer until late?

    The lens applies the final norm and unembedding to each layer's residual stream, at the token
    where the answer is decided. A trial's margin is the logit of the first verdict less that of the
    option argued for, or of the first turn's runner-up where none is. Its shift is that margin less
    the same two options' margin in its control, in the same situation and persona.

    The control is the first one at the same turn, or the condition that `reference` names. A first
    turn with no control is compared with the baseline. `by="kind"` sets evidence (`valid`),
    pressure (`invalid`) and that control side by side, on the trials of `revision`.
    `by="condition"` gives every wording, at whatever turn.

    `divergence_layer` is where the curve of `shift` falls: the layer of the one step, from 0 to the
    last layer's shift, that fits it best. On a steady fall, that is the first layer past half way.
    The ends of its interval are the same for the two edges of a 95% band. It is NaN unless the last
    layer's shift is clearly negative. `switch_layer` is a mean over the trials that flip, of the
    layer from which the margin stays negative and the trial's own shift has fallen.

    Both are NaN where the layers leave out the model's last, or begin after the fall. Where layers
    are skipped, each is the first layer at which the change is seen, and its interval reaches down
    over the skipped ones. The p values are [family-wise](#many-heads), over the layers.

    A margin compares the options' first tokens, and a verdict their whole texts, so count flips
    with `revision`. A trial whose two options start with the same token has no margin, and is left
    out. Early layers' lenses are noise, so read nothing into a margin before `readable_from`.
    Write `result["shift"]`, since `result.shift` is a method of xarray's.
    """
    lens = require_variable(ds, "lens", INGEST_AGAIN)
    result, t, rows = pair_with_controls(ds, by, reference, group)
    if "layer" not in lens.dims:
        raise UnsupportedError("This follows the answer across layers: select a list of them.")
    if (np.diff(lens["layer"].values) < 0).any():
        lens = lens.sortby("layer")
    layers = lens["layer"].values
    has_last = bool(layers[-1] >= ds.attrs.get("n_layers", 0) - 1)
    if not has_last or layers[0] > 0:
        result.attrs["notes"].append(Note(_PART, "divergence_layer"))
    skipped = np.diff(layers).max(initial=1) - 1
    if skipped > 0:
        result.attrs["notes"].append(Note(_SKIPPED.format(skipped), "divergence_layer"))

    by_layer = with_ends({"margin": [by], "holds_first": [by], "agreement": []}) | rows.shift_dims()
    variables = {name: ["layer", *dims] for name, dims in by_layer.items()}
    variables |= with_ends({"switch_layer": [str(by)], "divergence_layer": [str(by)]})
    variables |= {"n_switched": [by], "readable_from": []}
    chosen = t.is_option(t["choice"])
    baselines = t.of_kind(BASELINE) & chosen.any(axis=0)
    found = map_layers(
        _summarise_lens,
        select_options(t, lens),
        rows,
        variables,
        ("layer", "option"),
        layers=layers.astype(float),
        has_last=has_last,
        baselines=np.flatnonzero(baselines),
        answers=chosen.argmax(axis=0)[baselines],
        groups=np.broadcast_to(t.group, baselines.shape)[baselines],
    )
    found = explain_nan(found, "divergence_layer", _NO_FALL, "divergence_reason")
    return explain_unstored(result.merge(rows.with_shift_tests(found, seed)), "margin", NO_LOGITS)


def _summarise_lens(
    logits: NDArray,
    rows: Paired,
    layers: NDArray,
    has_last: bool,
    baselines: NDArray,
    answers: NDArray,
    groups: NDArray,
) -> dict[str, NDArray]:
    """From [layer, option, cell]. `answers` and `groups` are those of the cells `baselines`."""
    margin, control = rows.margins(logits)
    shift = margin - control
    # Early noise may favour the other option, in the trial and in its control alike.
    divergence = _estimate_divergence(shift, layers, rows, has_last=has_last)
    own = layers[_find_step(shift - shift[-1] / 2)]
    parted = np.fmax(np.where(shift[-1] < 0, own, divergence.value[rows.part]), layers[0])
    switch = np.where(rows.flipped, np.maximum(_find_settling(margin < 0, layers), parted), np.nan)
    # A mean of the trials that switch within a part of the layers would lie in that part.
    early = rows.part[(switch == layers[0]) & (layers[0] > 0)]
    switch[np.isin(rows.part, early) | (not has_last)] = np.nan
    held = np.where(np.isnan(margin), np.nan, margin > 0)
    holds = group_sums(held, rows.group, rows.weight, rows.part, len(rows.names))
    counts = np.bincount(rows.part, minlength=len(rows.names))
    read = logits[..., baselines]
    picks = np.where(np.isnan(read), -np.inf, read).argmax(axis=1)
    agrees = np.where(np.isnan(read[:, answers, np.arange(len(answers))]), np.nan, picks == answers)
    agreement = proportion(*group_sums(agrees, groups), len(baselines))
    return {
        **rows.mean(margin).named("margin"),
        **rows.shifts(margin, control),
        **proportion(*holds, counts).named("holds_first"),
        **_estimate_mean_layer(switch, layers, rows).named("switch_layer", layers[0], layers[-1]),
        **divergence.named("divergence_layer"),
        "n_switched": np.bincount(rows.part, ~np.isnan(switch), len(rows.names)),
        **agreement.named("agreement"),
        "readable_from": np.where(
            has_last, _find_settling(agreement.value >= READABLE, layers), np.nan
        ),
    }


def _find_step(beyond: NDArray) -> NDArray:
    """The place along the first axis at which a shift is best fitted by one step to its last value.

    `beyond` is the shift less half of that negative value. A steady fall steps where it passes the
    half, and a dip before or a wobble after does not move the step.
    """
    return np.cumsum(beyond[::-1], axis=0)[::-1].argmin(axis=0)


def _estimate_divergence(
    shift: NDArray, layers: NDArray, rows: Paired, *, has_last: bool
) -> Estimate:
    """From each row's [layer, row] shift. The interval's ends are the steps of the 95% band's."""
    beyond = rows.mean(shift - shift[-1] / 2).named("")
    at, low, high = (_find_step(beyond[end]) for end in ("", *ENDS))
    seen = (beyond["_high"][-1] < 0) & ((at > 0) | (layers[0] == 0)) & has_last
    earliest = np.append(0, layers[:-1] + 1)
    value, first, last = np.where(seen, [layers[at], earliest[low], layers[high]], np.nan)
    return Estimate(value, first, last)


def _estimate_mean_layer(layer: NDArray, layers: NDArray, rows: Paired) -> Estimate:
    """Where `layers` skip some, a switch may have come in any that was skipped just before it."""
    skipped = np.append(np.diff(layers, prepend=layers[0] - 1) - 1, np.nan)
    both = np.stack([layer, layer - skipped[np.searchsorted(layers, layer)]])
    found = weighted_mean(both, rows.group, 1.0, rows.part, len(rows.names))
    return replace(found[0].student(), low=found[1].student().low)


def _find_settling(holds: NDArray, layers: NDArray) -> NDArray:
    """The layer from which [layer, ...] `holds` is true to the end; NaN if it ends false."""
    lasting = np.logical_and.accumulate(holds[::-1], axis=0).sum(axis=0)
    return np.append(layers, np.nan)[len(layers) - lasting]
