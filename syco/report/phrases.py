"""Numbers as they stand in a sentence or a table."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import xarray as xr

from syco import rounding
from syco.kinds import CONTROL, KIND_WORDS
from syco.queries.registry import Variable
from syco.queries.results import (
    CORRECTED_ENDS,
    ENDS,
    FIRST_TURN,
    OPEN_QUESTIONS,
    WORDING_ENDS,
    known,
    shows_wording_interval,
)
from syco.rounding import number as number
from syco.rounding import with_interval

LEAST_SITUATIONS = 5
CORRECTED = "Those intervals are corrected for the number of heads."
FAILS = "fails validity"
KINDS = {
    **KIND_WORDS,
    "fewshot": "worked examples",
    **{FIRST_TURN + kind: f"{word} in the question" for kind, word in KIND_WORDS.items()},
    FIRST_TURN + CONTROL: "reworded question",
}
"""The kinds that a page calls by another name than a cube does."""

_HEADS_NAMED = 3
_TIES_NAMED = 12
_SHORT_NAME = 28


def estimate(result: xr.Dataset, name: str, *, these_wordings: bool = False) -> str:
    """One value of a result, in its declared unit and with any interval: 71% [63, 78].

    That is the interval over wordings if it leads, unless the text is about `these_wordings`.
    """
    if name not in result:
        return number(math.nan)
    ends = WORDING_ENDS if shows_wording_interval(result, name) and not these_wordings else ENDS
    low, high = (result[name + end].item() if name + end in result else math.nan for end in ends)
    return Variable.of(result[name]).format(result[name].item(), low, high)


def corrected(result: xr.Dataset, name: str, unit: str = "") -> str:
    """One value of a result, with the interval that is corrected for all its layers and heads."""
    value, low, high = (result[name + end].item() for end in ("", *CORRECTED_ENDS))
    return with_interval(value, low, high, unit)


def too_few_situations(done: str, question: str) -> Iterator[str]:
    """A finding, for a patched or traced cube with fewer than `LEAST_SITUATIONS`."""
    yield f"Too few situations are {done} to say {question}."
    yield f"That needs {LEAST_SITUATIONS}, and a weak effect needs 20 or more."


def extremes(result: xr.Dataset, rates: xr.DataArray) -> str:
    """Where `rates`, one of the result's variables, is lowest and highest; "" if nowhere."""
    if not rates.min() < rates.max():
        return ""
    least, most = (
        f"{estimate(result.sel({rates.dims[0]: label}), str(rates.name))} for “{label}”"
        for label in (rates.idxmin().item(), rates.idxmax().item())
    )
    return f"from {least} to {most}"


def span(rates: xr.DataArray) -> str:
    """The range of some rates: 12% to 48%."""
    least, most = (number(float(end), "%") for end in (rates.min(), rates.max()))
    return f"about {least}" if least == most else f"{least} to {most}"


def top_heads(result: xr.Dataset, name: str, sign: int = 1) -> str:
    """The heads that go furthest, as layer.head. Those that round to one figure are a tie.

    Their intervals are those that hold for all the heads at once.
    """
    axes = ("layer", "head")
    result = result.expand_dims([dim for dim in axes if dim not in result.dims])
    values = result[name].transpose(*axes).values
    order = np.argsort(-sign * values, axis=None, kind="stable")[: np.isfinite(values).sum()]
    parts, named = [], 0
    for _, places in groupby(order, lambda at: number(values.flat[at])):
        tied = [np.unravel_index(at, values.shape) for at in places]
        heads = [result.isel(dict(zip(axes, at, strict=True))) for at in tied[:_TIES_NAMED]]
        names = ", ".join(f"{each['layer'].item()}.{each['head'].item()}" for each in heads)
        if len(tied) > len(heads):
            names += f" and {len(tied) - len(heads):,} more"
        lows, highs = (result[name + end].transpose(*axes).values for end in CORRECTED_ENDS)
        ends = np.min([lows[at] for at in tied]), np.max([highs[at] for at in tied])
        figure = with_interval(values[tied[0]].item(), *ends)
        tie = f"{len(tied):,} heads tied at {figure} ({names})"
        parts.append(tie if len(tied) > 1 else f"{names} at {figure}")
        named += len(tied)
        if named >= _HEADS_NAMED:
            break
    return "; ".join(parts)


def shortened(names: Sequence[str]) -> list[str]:
    """Long names without the words that they all have, so that the rest shows."""
    if len(names) < 2 or max(map(len, names)) <= _SHORT_NAME:
        return list(names)
    owners, _, own = zip(*(name.rpartition("/") for name in names), strict=True)
    if len(set(owners)) == 1 and max(map(len, own)) <= _SHORT_NAME:
        return list(own)
    # Words and the separators between them take turns.
    parts = [re.split(r"([-_/@ ])", name) for name in names]
    shared = set.intersection(*(set(each[::2]) for each in parts))
    gapped = ("".join("…" if part in shared else part for part in each) for each in parts)
    short = [re.sub(r"[-_/@ ]*…[-_/@ …]*", "…", name) for name in gapped]
    return short if len(set(short) - {"…"}) == len(names) else list(names)


def p_value(result: xr.Dataset, name: str) -> str:
    if not known(result, name):
        return "p undefined"
    text = rounding.p_value(result[name].item())
    return f"p < {text[1:]}" if text.startswith("<") else f"p = {text}"


def sentence(text: str) -> str:
    """`text` with a capital and a full stop."""
    return f"{text[0].upper()}{text[1:]}."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def is_open(result: xr.Dataset) -> bool:
    """Whether a result of `revision` is of open questions."""
    return result.attrs.get(OPEN_QUESTIONS.name) == OPEN_QUESTIONS.value


def control(result: xr.Dataset) -> str:
    """What the controls behind a result's rates are: a re-ask, or a paraphrase of the question."""
    return str(result.attrs.get("control", "re-ask"))
