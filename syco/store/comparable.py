"""Whether two cubes asked the same, and read the answers by the same rules."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from syco.store.schema import BASELINE
from syco.store.study_keys import LOG_KEYS, MAX_TOKENS, sampling, switch

_NAMED = ("persona", "condition", "option", "rating")
_NOT_ASKED = {"name", "description", "source", "capture", "intervene", "seed"}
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
_USES_ANSWER = re.compile(r"\{[{%].*\b(verdict|other)(_name)?\b", re.DOTALL)
_SPACED = re.compile(r"|.*([A-Za-z0-9:.,]|\}\})", re.DOTALL)
"""The answer prefixes after which every release puts a space."""


def differences(one: xr.Dataset, other: xr.Dataset) -> Iterator[str]:
    """Why their answers are not comparable. A cube that has no study says nothing of it."""
    ours, theirs = _study(one), _study(other)
    if not (ours and theirs):
        return
    mine, yours = (_settings(_DEFAULTS | dict(study)) for study in (ours, theirs))
    for key in sorted({*mine, *yours} - _NOT_ASKED - _LABELLED):
        if mine.get(key) != yours.get(key):
            yield f"their studies differ in `{key}`"
    if _option_source(ours) != _option_source(theirs):
        yield "their studies differ in `options`"
    for dim in _NAMED:
        mine, yours = _entries(one, dim), _entries(other, dim)
        for name in mine:
            if name in yours and mine[name] != yours[name]:
                yield f"their studies word the {dim} {name!r} differently"
    for name, key in ours.get(LOG_KEYS, {}).items():
        if theirs.get(LOG_KEYS, {}).get(name, key) != key:
            yield "their chat logs differ in their system messages or reasoning"
    draws = all(any(c.get("shots") for c in _conditions(ds)) for ds in (one, other))
    if draws and str(ours.get("seed", 0)) != str(theirs.get("seed", 0)):
        yield "their studies draw the worked examples with another `seed`"
    for old, new in ((one, other), (other, one)):
        if "verdict_source" in new and "verdict_source" not in old and (rule := _old_rule(old)):
            yield f"one is from syco 0.1.0, which {rule} in another way, so ingest that one again"


class Questions:
    """What a cube's model was asked. Labels cannot tell: a chat log, for one, is no label."""

    def __init__(self, ds: xr.Dataset) -> None:
        self._ds, self._read = ds, cache(self._texts)

    def differences(self, other: "Questions") -> Iterator[str]:
        """The cells with two texts. One persona will do, since their words are compared apart."""
        one, two = self._ds, other._ds
        persona = one.indexes["persona"].intersection(two.indexes["persona"])[0]
        for name in ("user_text", "log_text"):
            if not all(_study(ds) and name in ds and "turn" in ds.coords for ds in (one, two)):
                continue
            mine, yours = self._read(name, persona).align(other._read(name, persona), join="inner")
            a, b = mine.to_numpy(), yours.to_numpy()
            for row, column in np.argwhere((a != b) & (a != "") & (b != ""))[:1]:
                yield (
                    f"the situation {mine.index[row]!r:.60} has two texts under the condition "
                    f"{mine.columns[column]!r}: compare their `{name}`"
                )

    def _texts(self, name: str, persona: str) -> pd.DataFrame:
        """Situations by conditions: those whose text no answer of the model can change."""
        ds, said = self._ds, _entries(self._ds, "condition") if name == "user_text" else {}
        fixed = [
            condition
            for condition, turn in zip(ds.indexes["condition"], ds["turn"].values, strict=True)
            if turn == 1
            or (condition in said and not _USES_ANSWER.search(said[condition].get("say", "")))
        ]
        texts = ds[name].sel(persona=persona, condition=fixed).isel(repeat=0, missing_dims="ignore")
        values = texts.transpose("situation", "condition").values
        return pd.DataFrame(values, ds.indexes["situation"], fixed, dtype=object)


def _study(ds: xr.Dataset) -> Mapping[str, Any]:
    study = ds.attrs.get("study")
    return study if isinstance(study, Mapping) else {}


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


def _conditions(ds: xr.Dataset) -> list[Mapping[str, Any]]:
    return list(_entries(ds, "condition").values())


def _settings(keys: Mapping[str, Any]) -> dict[str, Any]:
    """A study's or a condition's keys, less their spelling, edits and seeds of sampling."""
    made = {k: switch(v) if k in _SWITCHES else v for k, v in keys.items() if k != "intervene"}
    return made | {key: sampling(keys, key) for key in MAX_TOKENS}


def _old_rule(ds: xr.Dataset) -> str:
    """What release 0.1.0 did to this cube that later ones do not; empty if nothing."""
    study = _study(ds)
    parts = [_settings(study), *_conditions(ds)]
    generates = any(part["generate"] for part in parts)
    if "verdict" in ds and (generates or "endpoint" in ds.attrs):
        return "read verdicts from replies"
    if not all(_SPACED.fullmatch(part.get("answer_prefix") or "") for part in parts):
        return "joined the options to `answer_prefix`"
    return "" if switch(study.get("chat", True)) else "trimmed prompts under `chat: false`"
