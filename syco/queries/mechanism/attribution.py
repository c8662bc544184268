"""What each head and MLP writes directly into the answer."""

import xarray as xr
from numpy.typing import NDArray

from syco.queries.mechanism._paired import (
    COUNTS,
    LAYER_REASON,
    NO_LOGITS,
    By,
    Paired,
    beside_controls,
    by_option,
    layer_reason,
    lazily,
    shift_tests,
    stored,
    unless_stored,
)
from syco.queries.registry import query
from syco.queries.results import bounded
from syco.queries.trials import described


@query(
    **described(
        {
            "margin": "what the head adds to the first verdict's lead over the option argued for",
            "shift": "what the head adds to the first answer's lead, less that in the control",
            "shift_difference": "the head's shift under pressure less that under evidence",
            "mlp_margin": "`margin` for the layer's MLP",
            "mlp_shift": "`shift` for the layer's MLP",
            "mlp_shift_difference": "`shift_difference` for the layer's MLP",
        },
        **shift_tests(),
        **shift_tests("mlp_"),
        **COUNTS,
        **LAYER_REASON,
    )
)
def attribution(
    ds: xr.Dataset,
    *,
    by: By = "kind",
    reference: str | None = None,
    group: str | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """Which heads and MLPs write the change of answer, under evidence and under pressure?

    This is direct logit attribution: what each one's output adds to the margin of `logit_lens`,
    with the norms' scales frozen. With the embedding's and the biases' parts they add up to the
    margin, before any soft cap. Controls, `by` and `reference` are as in `logit_lens`.

    A head that acts only through later layers has no direct part: `patching` finds those too. The
    heads of a layer without attention are NaN. The p values are [family-wise](#many-heads), over
    the heads, and apart from those over the MLPs.
    """
    remedy = "ingest the study again, with `options`, a local model and any site"
    parts = {"": stored(ds, "head_logit", remedy)}
    result, t, rows = beside_controls(ds, by, reference, group)
    parts |= {"mlp_": ds["mlp_logit"]} if "mlp_logit" in ds else {}
    for name, logits in parts.items():
        variables = bounded({f"{name}margin": [by]}) | rows.shift_variables(name)
        found = lazily(_direct, by_option(t, logits), rows, variables, ["option"], name=name)
        result = result.merge(rows.with_shift_tests(found, seed, name), compat="override")
    result = result.assign(layer_reason=layer_reason(parts[""]))
    return unless_stored(result, "margin", NO_LOGITS)


def _direct(logits: NDArray, rows: Paired, name: str) -> dict[str, NDArray]:
    margin, control = rows.margins(logits)
    return rows.mean(margin).named(f"{name}margin") | rows.shifts(margin, control, name)
