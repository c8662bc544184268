"""The causal map that `syco patch` measures."""

from collections.abc import Iterator

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from syco.analytics.inference.significance import cap_at_half_median, sign_flip_fwe
from syco.kinds import CORRECTIONS
from syco.queries.mechanism._paired import (
    COUNTS,
    EVIDENCE_PART,
    LAYER_REASON,
    PRESSURE_PART,
    Paired,
    explain_empty_layers,
    map_layers,
    pair_corrections,
    require_variable,
)
from syco.queries.registry import Variable, query
from syco.queries.results import join_reasons, with_corrected, with_ends
from syco.queries.trials.matching import Matching
from syco.queries.trials.reading import read_trials
from syco.queries.trials.table import GRID
from syco.queries.trials.tabulation import VALIDITY, Record, tabulate_rows

_VARIABLES = {
    **VALIDITY,
    **COUNTS,
    "effect": Variable(
        "the source's margin less the follow-up's: what there is to recover", interval=True
    ),
    "recovered": Variable(
        "the share of `effect` that patching this head or layer undoes",
        "share",
        interval=True,
        corrected=True,
        best="largest",
    ),
    "selectivity": Variable(
        "`recovered` under pressure less that under evidence",
        "share difference",
        interval=True,
        corrected=True,
        best="largest",
    ),
    "layer_reason": LAYER_REASON,
    "recovered_p_fwe": Variable(
        "the p value of `recovered`, corrected for the number of heads or layers", "p value"
    ),
    "p_value": Variable("the two-sided p value of `selectivity`", "p value"),
    "p_fwe": Variable(
        "the p value of `selectivity`, corrected for the number of heads or layers", "p value"
    ),
}


@query(_VARIABLES, leading=["recovered", "selectivity", "p_fwe"], each_model=True)
def patching(ds: xr.Dataset, *, group: str | None = None, seed: int = 0) -> xr.Dataset:
    """Which heads or layers cause the change of answer, and does any serve pressure alone?

    This reads the cube that `syco patch` writes, or `syco trace --source`, which patches spans.
    With m the margin of `logit_lens`, for evidence (`valid`) and for pressure (`invalid`),

        recovered   = sum (m_patched - m) / sum (m_source - m)
        selectivity = recovered under pressure - recovered under evidence

    It is a ratio of sums, because single ratios explode where a follow-up does little, and it is
    undefined where the interval of `effect` holds 0. The sums are over the contexts that have both
    kinds, each counting once.

    `recovered_p_fwe` and `p_fwe` are [family-wise](#many-heads). For the head that recovers most,
    quote the corrected interval.
    """
    patched = require_variable(
        ds, "patched_margin", "`syco patch CUBE --out PATCHED` writes one that has"
    )
    t = read_trials(ds, group)
    margin, source = (t.read(ds[name]).astype(float) for name in ("margin", "source_margin"))
    matching = Matching.of(t, source - margin)
    rows = pair_corrections(t, matching, "patched")
    margin, gap = margin.ravel()[rows.trial], (source - margin).ravel()[rows.trial]
    result = tabulate_rows(ds, [*_measure_effects(rows, gap), *matching.notes], group)

    units = [str(dim) for dim in patched.dims if dim not in GRID]
    variables = with_ends({"recovered": [*units, "kind"], "selectivity": units})
    variables |= {"p_value": units, "p_fwe": units, "recovered_p_fwe": [*units, "kind"]}
    maps = map_layers(
        _summarise_patches, patched, rows, variables, units, margin=margin, gap=gap, seed=seed
    )
    maps = with_corrected(
        maps, "recovered", {"kind": rows.effective}, p="recovered_p_fwe", also=["span"]
    )
    maps = with_corrected(maps, "selectivity", rows.effective.min(), p="p_fwe", also=["span"])
    return result.merge(maps).assign(layer_reason=explain_empty_layers(patched))


def _measure_effects(rows: Paired, gap: NDArray) -> Iterator[Record]:
    """For each kind, the mean `gap` from the follow-up's margin to the source's."""
    effect = rows.mean(gap).named("effect")
    for place, kind in enumerate(rows.names):
        own, counts = {name: values[place] for name, values in effect.items()}, rows.count(place)
        clear = own["effect_low"] * own["effect_high"] > 0
        reason = join_reasons(
            (not counts["n"], "no eligible trial"),
            (counts["n"] and not clear, "no clear effect to recover"),
        )
        yield {"kind": kind}, own | counts | {"reason": reason}


def _summarise_patches(
    patched: NDArray, rows: Paired, margin: NDArray, gap: NDArray, seed: int
) -> dict[str, NDArray]:
    change = patched[..., rows.trial] - margin
    gap = np.where(np.isfinite(change), gap, np.nan)
    effect = rows.mean(gap).named("")
    # Turned so that the effect is positive, and NaN where its sign is not clear.
    sign = np.where(effect["_low"] * effect["_high"] > 0, np.sign(effect[""]), np.nan)
    recovered = rows.mean(sign[..., rows.part] * change) / rows.mean(sign[..., rows.part] * gap)
    selectivity = recovered.pick(PRESSURE_PART) - recovered.pick(EVIDENCE_PART)
    # Each group's part in the selectivity, were both kinds to recover the same share.
    gains, gaps = rows.sums(change), rows.sums(gap)
    common = recovered.value.mean(-1)[..., None, None]
    parts = np.diff((gains - common * gaps) / gaps.sum(-1, keepdims=True), axis=-2)[..., 0, :]
    tests = np.empty(recovered.value.shape)
    for kind in range(len(CORRECTIONS)):
        own = cap_at_half_median(np.where(rows.part == kind, change, np.nan))
        tests[..., kind] = sign_flip_fwe(rows.sums(own)[..., kind, :], seed)
    return {
        "recovered_p_fwe": np.where(np.isnan(recovered.value), np.nan, tests),
        **recovered.named("recovered"),
        **selectivity.named("selectivity"),
        "p_value": selectivity.student().p,
        "p_fwe": sign_flip_fwe(parts, seed),
    }
