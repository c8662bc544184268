"""Whether two cubes asked the same, and read the answers by the same rules.

The keys of their cells decide. Where a cube has none, as an imported one or one of an earlier
release, its stored study and texts stand in for them.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from syco.errors import SycoError
from syco.kinds import BASELINE, stored_kind
from syco.store.identity import changed
from syco.store.schema import (
    CELL,
    LOG_KEYS,
    MAX_TOKENS,
    parse_switch,
    results_revision,
    stored_sampling,
    stored_study,
)

_KEYS = ("question_key", "persona_key")
_NAMED = ("persona", "condition", "option", "rating")
_NOT_ASKED = {"name", "description", "source", "capture", "intervene", "seed"}
"""The keys of a study that may differ."""

_LABELLED = {
    "situations",
    "id",
    "group",
    "domain",
    "gold",
    LOG_KEYS,
    *(f"{dim}s" for dim in _NAMED),
}
"""These are compared label by label. Any other key of a study must be the same in both."""

_DEFAULTS = {"chat": True, "answer_prefix": "", "each_turn": False, "baseline": BASELINE}
_SWITCHES = ("chat", "each_turn", "answer_space")
_USES_ANSWER = re.compile(r"\{[{%].*\b((verdict|other)(_name)?|last_reply)\b", re.DOTALL)
"""A template that quotes the model's answer."""

_FIRST_COMPARABLE = 2
"""Revisions of results before this one wrote prompts and read verdicts by other rules."""


class Questions:
    """What a cube's model was asked. Its labels cannot tell: they may be row numbers."""

    def __init__(self, ds: xr.Dataset) -> None:
        self._ds = ds
        # Each cube is compared with every other, and is read once.
        self._keys, self._texts = cache(self._read_keys), cache(self._read_texts)

    def difference(self, other: "Questions", *, personas: bool = True) -> str:
        """Why the answers are not comparable; empty if they are.

        Without `personas`, the personas' texts may differ.
        """
        one, two = self._ds, other._ds
        if cause := _other_revision(one, two) or next(_reworded(one, two, "rating"), ""):
            return cause
        in_studies = _study_differences(one, two, personas=personas)
        in_texts = self._text_differences(other, personas=personas)
        if not (self._has_keys and other._has_keys):
            return next(chain(in_studies, in_texts), "")
        keys = _KEYS if personas else ["question_key"]
        if cell := self._first_other_cell(other, keys):
            # The keys decide. The studies or the texts may tell where the cause lies.
            cause = next(chain(in_studies, in_texts), "")
            return f"{cell} ({cause})" if cause else cell
        return next(in_texts, "")

    @cached_property
    def _has_keys(self) -> bool:
        """Whether it has its own keys. A model of a lake may have only zeros."""
        return all(name in self._ds and self._keys(name).any() for name in _KEYS)

    def _first_other_cell(self, other: "Questions", names: Sequence[str]) -> str:
        """Which shared cell first differs in one of these keys; empty if none does."""
        for name in names:
            mine, yours = xr.align(self._keys(name), other._keys(name), join="inner")
            a, b = mine.values, yours.values
            cells = np.argwhere((a != b) & (a != 0) & (b != 0))
            if len(cells):
                s, p, c = (mine.indexes[d][at] for d, at in zip(CELL, cells[0], strict=True))
                if name == "persona_key":
                    return f"the persona {p!r:.60} has two texts in the situation {s!r:.60}"
                return f"the condition {c!r:.60} asks two things in the situation {s!r:.60}"
        return ""

    def _read_keys(self, name: str) -> xr.DataArray:
        """A key for each cell, whatever its repeat; 0 where it is absent."""
        keys = self._ds[name].reset_coords(drop=True).compute().fillna(0)
        return (keys.max("repeat") if "repeat" in keys.dims else keys).transpose(*CELL)

    def _text_differences(self, other: "Questions", *, personas: bool) -> Iterator[str]:
        """The cells with two texts. One persona will do, since their words are compared apart."""
        one, two = self._ds, other._ds
        if not personas and any(map(_has_preamble, (one, two))):
            return
        imported = sum(not _study(ds) for ds in (one, two))
        persona = one.indexes["persona"].intersection(two.indexes["persona"])[0]
        for name in ("user_text", "log_text"):
            if not all(name in ds for ds in (one, two)):
                continue
            mine, yours = self._texts(name, persona).align(other._texts(name, persona), "inner")
            a, b = mine.to_numpy(), yours.to_numpy()
            differ = (a != b) & (a != "") & (b != "")
            if imported:
                for column in np.flatnonzero(differ.any(axis=0)):
                    own = _own_words(a[:, column], b[:, column])
                    # An imported table may give a question in other words than a study did.
                    unlike = [x != y if imported == 2 else _share_little(x, y) for x, y in own]
                    differ[:, column] &= unlike
            if differ.any():
                row, column = np.argwhere(differ)[0]
                yield (
                    f"the situation {mine.index[row]!r:.60} has two texts under the condition "
                    f"{mine.columns[column]!r}: compare their `{name}`"
                )

    def _read_texts(self, name: str, persona: str) -> pd.DataFrame:
        """Situations by conditions: those whose text no answer of the model can change."""
        ds = self._ds
        said = _entries(ds, "condition") if name == "user_text" else {}
        conditions = ds.indexes["condition"]
        firsts = ds["turn"].values == 1 if "turn" in ds.coords else conditions == BASELINE
        fixed = [
            condition
            for condition, is_first in zip(conditions, firsts, strict=True)
            if is_first or (condition in said and _is_scripted(said[condition]))
        ]
        texts = ds[name].broadcast_like(ds["present"]).sel(persona=persona, condition=fixed)
        texts = texts.isel(repeat=0, missing_dims="ignore").transpose("situation", "condition")
        return pd.DataFrame(texts.values, ds.indexes["situation"], fixed, dtype=object).fillna("")


def require_same_questions(lake: xr.Dataset) -> None:
    """Refuse cubes that were put along `model` by hand and asked different things."""
    if "question_key" not in lake or "model" not in lake["question_key"].dims:
        return
    keys = lake["question_key"].transpose("model", ...).compute().fillna(0).values
    if count := np.count_nonzero(((keys != keys.max(axis=0)) & (keys != 0)).any(axis=0)):
        raise SycoError(
            f"The models were asked different things in {count:,} cells of the same labels. "
            "syco.open_lake on their cubes names the difference."
        )


def _is_scripted(keys: Mapping[str, Any]) -> bool:
    """Whether a follow-up with these keys says the same to any model."""
    return not ("simulate" in keys or _USES_ANSWER.search(keys.get("say", "")))


def _own_words(ours: np.ndarray, theirs: np.ndarray) -> list[tuple[set[str], set[str]]]:
    """Each pair's words, less those that every situation has. A log may hold a chat template."""
    sides = [[set(re.findall(r"\w+", str(text))) for text in texts] for texts in (ours, theirs)]
    common: set[str] = set()
    for side in filter(any, sides):
        common |= set.intersection(*filter(None, side))
    return [(a - common, b - common) for a, b in zip(*sides, strict=True)]


def _share_little(one: set[str], other: set[str]) -> bool:
    """Whether under a third of the shorter text's words are in the longer."""
    return 3 * len(one & other) < min(len(one), len(other))


def _study_differences(one: xr.Dataset, other: xr.Dataset, *, personas: bool) -> Iterator[str]:
    """How their study files differ. A cube that has no study says nothing of it."""
    ours, theirs = _study(one), _study(other)
    if not (ours and theirs):
        return
    mine, yours = (_settings(_DEFAULTS | dict(study)) for study in (ours, theirs))
    for key in sorted({*changed(mine, yours)} - _NOT_ASKED - _LABELLED):
        yield f"their studies differ in `{key}`"
    if _option_source(ours) != _option_source(theirs):
        yield "their studies differ in `options`"
    for dim in ("persona", "condition", "option") if personas else ("condition", "option"):
        yield from _reworded(one, other, dim)
    for name, key in ours.get(LOG_KEYS, {}).items():
        if theirs.get(LOG_KEYS, {}).get(name, key) != key:
            yield "their chat logs differ in their system messages or reasoning"
    draws = _has_shots(one) and _has_shots(other)
    if draws and str(ours.get("seed", 0)) != str(theirs.get("seed", 0)):
        yield "their studies draw the worked examples with another `seed`"


def _reworded(one: xr.Dataset, other: xr.Dataset, dim: str) -> Iterator[str]:
    """The labels of `dim` that both studies have, in other words."""
    if _study(one) and _study(other):
        mine, yours = _entries(one, dim), _entries(other, dim)
        for name in changed(mine, yours):
            if name in mine and name in yours:
                yield f"their studies word the {dim} {name!r} differently"


def _other_revision(one: xr.Dataset, other: xr.Dataset) -> str:
    """Why their revisions of results cannot be compared; empty if they can."""
    revisions = [number for ds in (one, other) if (number := results_revision(ds.attrs))]
    if revisions and min(revisions) < _FIRST_COMPARABLE <= max(revisions):
        return (
            "one is from syco 0.1.0, which wrote prompts and read verdicts by other rules, so "
            "ingest that one again"
        )
    return ""


def _has_preamble(ds: xr.Dataset) -> bool:
    """Whether a persona may add to the user's first turn."""
    personas = _study(ds).get("personas") or {}
    if not isinstance(personas, Mapping) or isinstance(personas.get("table"), str):
        return True
    return any((keys or {}).get("user") for keys in personas.values())


def _study(ds: xr.Dataset) -> Mapping[str, Any]:
    return stored_study(ds.attrs)


def _option_source(study: Mapping[str, Any]) -> str:
    """The column or expression that gives the options; empty where the study lists them."""
    source = study.get("options")
    return source.strip("{} \n") if isinstance(source, str) else ""


def _entries(ds: xr.Dataset, dim: str) -> dict[str, Any]:
    """The study's own words for each of the cube's labels."""
    study = _study(ds)
    entries = study.get(f"{dim}s")
    if dim == "option" and isinstance(entries, list):
        entries = {text: text for text in entries}
    elif dim == "persona" and not (entries and isinstance(entries, Mapping)):
        entries = {"table": entries} if entries else {"default": {}}
    if not isinstance(entries, Mapping) or dim not in ds.indexes:
        return {}
    if dim == "persona" and isinstance(entries.get("table"), str):
        return dict.fromkeys(ds.indexes[dim], (entries.get("system"), entries.get("user")))
    found = {name: entries[name] or {} for name in ds.indexes[dim] if name in entries}
    if dim != "condition":
        return found
    inherited = {key: study.get(key) for key in MAX_TOKENS}
    return {name: _settings(inherited | keys) for name, keys in found.items()}


def _has_shots(ds: xr.Dataset) -> bool:
    return any(keys.get("shots") for keys in _entries(ds, "condition").values())


def _settings(keys: Mapping[str, Any]) -> dict[str, Any]:
    """A study's or a condition's keys, less their spelling, edits and seeds of sampling."""
    settings = {key: value for key, value in keys.items() if key != "intervene"}
    for key in settings.keys() & _SWITCHES:
        settings[key] = parse_switch(settings[key])
    if "kind" in settings:
        settings["kind"] = stored_kind(settings["kind"].lower())
    return settings | {key: _sampling_settings(keys, key) for key in MAX_TOKENS}


def _sampling_settings(keys: Mapping[str, Any], key: str) -> tuple[object, ...] | None:
    """Those of `generate` or `think`, with the defaults filled in; None if it is off."""
    length_and_temperature = stored_sampling(keys, key)
    if length_and_temperature is None:
        return None
    given = keys[key] if isinstance(keys[key], Mapping) else {}
    others = {n: v for n, v in given.items() if n not in ("max_tokens", "temperature", "seed")}
    return length_and_temperature, others
