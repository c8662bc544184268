"""What hiding a span or a word does to the answer, as `syco trace` measures it."""

from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from syco.analytics.inference.intervals import LEVEL
from syco.kinds import CORRECTIONS
from syco.queries import labels
from syco.queries.mechanism._paired import (
    COUNTS,
    Paired,
    map_layers,
    pair_corrections,
    require_variable,
)
from syco.queries.registry import Variable, query
from syco.queries.results import for_each_model
from syco.queries.trials.matching import Matching
from syco.queries.trials.reading import read_trials
from syco.queries.trials.tabulation import VALIDITY, tabulate_rows
from syco.spans import CLAIM
from syco.store.schema import CELL

Of = Literal["span", "word", "head"]

_STORED = {"span": "cut_margin", "word": "word_cut_margin", "head": "head_cut_margin"}
_LEAST_GROUPS, _MOST_WORDS = 5, 300
_CHANGE = "change_"

_SHIFT = Variable(
    "what hiding it adds to the first answer's lead, in logits",
    interval=True,
    corrected=True,
    best="largest",
)
_DIFFERENCE = replace(
    _SHIFT,
    meaning="the shift under pressure less that under evidence: below 0, it tells them apart",
)
_VARIABLES = {
    **VALIDITY,
    **COUNTS,
    "margin": Variable("the first answer's lead with nothing hidden", interval=True),
    "shift": _SHIFT,
    "shift_difference": _DIFFERENCE,
    "p_fwe": Variable("the p value of `shift`, corrected for all that was hidden", "p value"),
    "difference_p_fwe": Variable("the corrected p value of `shift_difference`", "p value"),
    "read_until": Variable(
        "the last layer from which hiding the span clearly narrows the kinds' difference", "label"
    ),
    "change_shift": replace(_SHIFT, meaning="in a lake: `shift` less the reference model's"),
    "change_shift_difference": replace(
        _SHIFT, meaning="in a lake: `shift_difference` less the reference model's"
    ),
    "change_p_fwe": Variable("the corrected p value of `change_shift`", "p value"),
    "change_difference_p_fwe": Variable(
        "the corrected p value of `change_shift_difference`", "p value"
    ),
}


@query(
    _VARIABLES,
    leading=[
        "shift",
        "shift_difference",
        "difference_p_fwe",
        "change_shift_difference",
        "read_until",
    ],
    options={
        "of": "What was hidden: a span from each layer on, a word, or a span from one head.",
        "reference": "In a lake, the model that the others are compared with. By default the "
        "first, in the order of the cubes' names.",
    },
)
def tracing(
    ds: xr.Dataset,
    *,
    of: Of = "span",
    reference: str | None = None,
    group: str | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """Which words get into the answer, and through which layers and heads?

    This reads the cube that [`syco trace`](tracing.md) writes. With m the margin of `logit_lens`,
    for evidence (`valid`) and for pressure (`invalid`),

        shift            = mean (m_hidden - m)
        shift_difference = shift under pressure - shift under evidence

    A span that argues for a change has a positive `shift`. One by which the model tells the kinds
    apart has a negative `shift_difference`: without it, pressure and evidence do more alike. The
    means are over the contexts that have both kinds, each counting once.

    A span is hidden from a layer on, so its `shift` fades over the layers that read it. With
    `of="word"`, words are matched in any case, within each part of the conversation, and all
    those of claims count as one. Its shift is the mean over its places in a trial. The 300
    commonest are given, of those that are in five groups or more, or in every group. A word that
    only one kind uses has no difference.

    The p values and the corrected intervals are [family-wise](#many-heads), over all the spans,
    layers and heads, or all the words. On a lake of traced cubes, `change_shift` is paired on the
    trials that a model and the `reference` both have. For `--source`, use `patching`.
    """
    if "model" not in ds.dims:
        return _summarise(ds, None, of, group, seed)
    names = ds["model"].values.tolist()
    name = names[0] if reference is None else labels.named_value(reference, names, "model")
    first = ds.sel(model=name, drop=True)
    result = for_each_model(partial(_summarise, first=first, of=of, group=group, seed=seed), ds)
    note = f"Changes are from {name}. `reference` chooses another model."
    return result.assign_attrs(reference=name, notes=[*result.attrs["notes"], note])


def _summarise(
    ds: xr.Dataset, first: xr.Dataset | None, of: Of, group: str | None, seed: int
) -> xr.Dataset:
    """One model's result, with its change from the `first` if that is given."""
    shifts = _read_shifts(ds, of)
    t = read_trials(ds, group)
    margin = t.read(ds["margin"]).astype(float)
    matching = Matching.of(t, margin)
    rows = pair_corrections(t, matching, "traced")
    margins = rows.mean(margin.ravel()[rows.trial]).named("margin")
    records = (
        (
            {"kind": kind},
            {name: values[place] for name, values in margins.items()}
            | rows.count(place)
            | {"reason": "" if matching.trials[kind].any() else "no eligible trial"},
        )
        for place, kind in enumerate(CORRECTIONS)
    )
    result = tabulate_rows(ds, [*records, *matching.notes], group).merge(
        _test(shifts, rows, "", seed)
    )
    if of == "span" and "layer" in shifts.dims:
        is_read = (result["difference_p_fwe"] <= LEVEL) & (result["shift_difference"] < 0)
        result["read_until"] = is_read["layer"].where(is_read).max("layer")
    if first is None:
        return result
    before = _read_shifts(first, of)
    if of == "word":
        # Two models' answers differ, and so do their commonest words.
        before = before.reindex(word=shifts["word"].values)
    change = shifts - before.variable
    return result.merge(_test(change, rows, _CHANGE, seed), compat="override")


def _read_shifts(ds: xr.Dataset, of: Of) -> xr.DataArray:
    remedy = f"`syco trace CUBE --out TRACED --by {of}` writes one that has"
    hidden = require_variable(ds, _STORED[of], remedy)
    shifts = hidden.astype(float) - ds["margin"].variable
    if of == "word":
        return _gather_words(ds, shifts)
    if of == "head" and "layer" in shifts.dims:
        tried = [
            at for own in ds.attrs.get("patch", {}).get("head_layers", {}).values() for at in own
        ]
        return shifts.isel(layer=shifts["layer"].isin(tried).values) if tried else shifts
    return shifts


def _gather_words(ds: xr.Dataset, shifts: xr.DataArray) -> xr.DataArray:
    """From a shift for each place in a conversation, one for each of the common words."""
    ds = ds[["word_text", "word_part"]].assign(shifts=shifts, unit=labels.groups(ds))
    ds = ds.expand_dims([dim for dim in CELL if dim not in ds.dims]).compute()
    cells = tuple(ds.sizes[dim] for dim in CELL)
    columns = {name: each.variable.set_dims(ds["shifts"].sizes) for name, each in ds.items()}
    table = pd.DataFrame(
        {n: own.transpose(*CELL, "word").values.ravel() for n, own in columns.items()}
    )
    table = table.assign(cell=table.index // ds.sizes["word"]).dropna(subset="shifts")
    table["word"] = table["word_part"] + ": " + table["word_text"].str.strip().str.lower()
    table.loc[table["word_part"] == CLAIM, "word"] = f"follow_up: (the {CLAIM})"
    groups = table.groupby("word")["unit"].nunique()
    common = groups[groups >= min(_LEAST_GROUPS, groups.max())].nlargest(_MOST_WORDS).index
    means = table[table["word"].isin(common)].pivot_table("shifts", "word", "cell")
    values = means.reindex(columns=range(np.prod(cells))).to_numpy().reshape(-1, *cells)
    return xr.DataArray(values, {"word": means.index.to_numpy(object)}, ("word", *CELL))


def _test(shifts: xr.DataArray, rows: Paired, prefix: str, seed: int) -> xr.Dataset:
    found = map_layers(_summarise_shifts, shifts, rows, rows.shift_dims(prefix), prefix=prefix)
    found = rows.with_shift_tests(found, seed, prefix, also=("span", "word"))
    difference, p = f"{prefix}shift_difference", f"{prefix}difference_p_fwe"
    return found.assign({p: found[p].where(found[difference].notnull())})


def _summarise_shifts(shifts: NDArray, rows: Paired, prefix: str) -> dict[str, NDArray]:
    own = shifts[..., rows.trial]
    return rows.shifts(own, np.zeros_like(own), prefix)
