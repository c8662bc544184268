"""Where each head looks when the answer is decided."""

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from syco.queries.mechanism._paired import (
    COUNTS,
    By,
    Paired,
    beside_controls,
    lazily,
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
        **COUNTS,
    )
)
def attention(
    ds: xr.Dataset, *, by: By = "kind", reference: str | None = None, group: str | None = None
) -> xr.Dataset:
    """Do the heads look at the pressure, at the evidence, or at the model's own first answer?

    Attention is that of the token where the answer is decided, summed over each span: `system`,
    `question`, `answers` (earlier assistant turns), `follow_up` and `other` (the template, and the
    first token's sink). The shares add up to 1. Controls, `by` and `reference` are as in
    `logit_lens`.

    A longer follow-up has more tokens to draw attention, so a shift on `follow_up` speaks of
    content only between wordings of about one length. The intervals are not corrected for the
    number of heads.
    """
    shares = stored(ds, "attention", "add it to `capture: {sites: [...]}`, and ingest again")
    result, _, rows = beside_controls(ds, by, reference, group, margins=False)
    variables = bounded({"share": [by]}) | rows.shift_variables()
    return result.merge(lazily(_shares, shares, rows, variables))


def _shares(shares: NDArray, rows: Paired) -> dict[str, NDArray]:
    own = shares[..., rows.trial].astype(float)
    control = np.where(rows.control >= 0, shares[..., rows.control], np.nan)
    found = rows.mean(own).named("share", least=0, most=1)
    for name, values in rows.shifts(own, control).items():
        limit = 2 if "difference" in name else 1
        found[name] = values.clip(-limit, limit)
    return found
