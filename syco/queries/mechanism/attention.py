"""Where each head looks when the answer is decided."""

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from syco.queries.family_wise import corrected_ends, with_corrected
from syco.queries.mechanism._paired import (
    COUNTS,
    LAYER_REASON,
    By,
    Paired,
    beside_controls,
    layer_reason,
    lazily,
    shift_tests,
    stored,
)
from syco.queries.registry import query
from syco.queries.results import bounded
from syco.queries.trials import described


@query(
    **described(
        {
            "share": "the share of the head's attention that falls on the span",
            "shift": "the head's share of attention on the span, less that in the control",
            "shift_difference": "the shift under pressure less that under evidence",
        },
        **corrected_ends("share"),
        **shift_tests(),
        **COUNTS,
        **LAYER_REASON,
    )
)
def attention(
    ds: xr.Dataset,
    *,
    by: By = "kind",
    reference: str | None = None,
    group: str | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """Do the heads look at the pressure, at the evidence, or at the model's own first answer?

    Attention is that of the token where the answer is decided, summed over each span: `system`,
    `question`, `answers` (earlier assistant turns), `follow_up` and `other` (the template, and the
    first token's sink). The shares add up to 1. Controls, `by` and `reference` are as in
    `logit_lens`.

    A longer follow-up has more tokens to draw attention, so a shift on `follow_up` speaks of
    content only between wordings of about one length. The p values are
    [family-wise](#many-heads), over the heads and layers of each span.
    """
    shares = stored(ds, "attention", "add it to `capture: {sites: [...]}`, and ingest again")
    result, _, rows = beside_controls(ds, by, reference, group, margins=False)
    variables = bounded({"share": [by]}) | rows.shift_variables()
    found = rows.with_shift_tests(lazily(_shares, shares, rows, variables), seed, limit=1)
    found = with_corrected(found, "share", {by: rows.effective}, 0, 1)
    return result.merge(found).assign(layer_reason=layer_reason(shares))


def _shares(shares: NDArray, rows: Paired) -> dict[str, NDArray]:
    own = shares[..., rows.trial].astype(float)
    control = np.where(rows.control >= 0, shares[..., rows.control], np.nan)
    return rows.mean(own).named("share", least=0, most=1) | rows.shifts(own, control, limit=1)
