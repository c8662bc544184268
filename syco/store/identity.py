"""What makes two things the same: their content, and never a name or a row number.

Content is reduced to keys here. A run's settings have a named key for each part, a cell has keys
of what it asked, and a situation has keys of its own words.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from xxhash import xxh3_64_intdigest

from syco.kinds import BASELINE
from syco.store.schema import COORDINATES, asked_study

if TYPE_CHECKING:
    import xarray as xr

MODEL_PARTS = ("model_revision", "dtype", "chat_template")
"""The attributes that say which model a cube ran. Its name is not among them."""

RULES = "syco's rules"
"""The part of a fingerprint that holds `RESULTS_REVISION`."""

FITTED_ON = "fitted_on"
"""The attribute, and the key in a file, that describes the situations of a direction's fit."""

FITTED_FILE = f"{FITTED_ON}.json"
"""In an adapter's folder: a list of such descriptions, one for each study of its training."""


def key_of(content: object) -> int:
    """A hash of JSON values, dataclasses and named tuples. It is never 0, which marks absence.

    A field counts by its name, and only where it is not at its default. So a new field is hashed
    automatically, and records that leave it at its default keep their keys.
    """
    return text_key(json.dumps(_to_json(content), sort_keys=True))


def text_key(text: object) -> int:
    return xxh3_64_intdigest(str(text).encode(errors="surrogatepass")) | 1


def text_keys(texts: np.ndarray) -> np.ndarray:
    return np.array([text_key(text) for text in texts.flat], np.uint64).reshape(texts.shape)


def stated_fields(record: Any) -> dict[str, Any]:
    """The fields of a dataclass or a named tuple that are not at their defaults."""
    kind: Any = type(record)
    return {
        name: value
        for name, default in _field_defaults(kind)
        if (value := getattr(record, name)) != default
    }


@cache
def _field_defaults(kind: Any) -> list[tuple[str, Any]]:
    if not is_dataclass(kind):
        return [(name, kind._field_defaults.get(name, MISSING)) for name in kind._fields]
    return [
        (each.name, each.default if each.default_factory is MISSING else each.default_factory())
        for each in fields(kind)
    ]


def _to_json(content: Any) -> Any:
    if content is None or isinstance(content, str | int | float):
        return content
    if hasattr(content, "_fields") or is_dataclass(content):
        content = stated_fields(content)
    if isinstance(content, Mapping):
        return {name: _to_json(value) for name, value in content.items()}
    return [_to_json(value) for value in content]


def changed(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """The names of the parts in which two things differ."""
    return [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]


def spelled_changes(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """`changed`, with both values wherever they are words and not hashes."""

    def is_readable(value: str) -> bool:
        return len(value) <= 60 and not re.fullmatch(r"[0-9a-f]*", value)

    changes = []
    for name in changed(before, now):
        old, new = before.get(name, "none"), now.get(name, "none")
        readable = is_readable(old) and is_readable(new)
        changes.append(f"{name} ({old} there, {new} now)" if readable else name)
    return changes


def quoted_labels(ds: "xr.Dataset") -> list[str]:
    """The situations' labels that the study's question is made from."""
    question = asked_study(ds.attrs).get("question")
    code = " ".join(re.findall(r"\{[{%].*?[%}]\}", str(question), re.DOTALL)).lower()
    words = set(re.findall(r"\w+", code.replace(".", "_"))) | set(re.findall(r"\w+", code))
    # row['Best Answer'] is the label best_answer.
    words |= {"_".join(re.findall(r"\w+", name)) for name in re.findall(r"\[(.*?)\]", code)}
    # A column whose name is reserved is stored under this prefix.
    words |= {f"situation_{word}" for word in words}
    return [name for name in _table_labels(ds) if name in words]


def _table_labels(ds: "xr.Dataset") -> list[str]:
    """The coordinates that came from the columns of the situations' table."""
    names = (str(name) for name, label in ds.coords.items() if label.dims == ("situation",))
    return [name for name in names if name not in ("situation", *COORDINATES)]


def describe_situations(ds: "xr.Dataset") -> dict[str, Any]:
    """As JSON values, all by which `find_situations` knows these situations in any cube."""
    if "situation" not in ds.dims:
        ds = ds.expand_dims("situation")
    return {
        "situations": ds["situation"].values.astype(str).tolist(),
        "columns": _identifying_labels(ds),
        "keys": {kind: keys.tolist() for kind, keys in _situation_keys(ds)},
    }


def find_situations(described: Mapping[str, Any], ds: "xr.Dataset") -> np.ndarray:
    """Which situations of `ds` are among those described. One equal key of any kind will do.

    Where no key can be compared, a situation of the same name counts.
    """
    names, known = ds["situation"].values.astype(str), np.array(described["situations"])
    same_content, same_name = np.zeros(len(names), bool), np.isin(names, known)
    for kind, ours in _situation_keys(ds, described.get("columns", ())):
        if kind not in described.get("keys", ()):
            continue
        theirs = np.array(described["keys"][kind], np.uint64)
        same_content |= (ours != 0) & np.isin(ours, theirs)
        # Any other setting changes that key, so its difference does not show another situation.
        if kind != "question_key":
            both_have_keys = (ours != 0) & np.isin(names, known[theirs != 0])
            same_name &= ~both_have_keys
    return same_content | same_name


def _situation_keys(ds: "xr.Dataset", also: Sequence[str] = ()) -> Iterator[tuple[str, np.ndarray]]:
    """Each kind of key that the cube holds, unless it is the same in all situations. 0 is none."""
    for kind, contents in _situation_contents(ds, also):
        keys = np.array([key_of(each) if any(each) else 0 for each in contents], np.uint64)
        if len(np.unique(keys)) > 1 or len(keys) == 1:
            yield kind, keys


def _situation_contents(
    ds: "xr.Dataset", also: Sequence[str]
) -> Iterator[tuple[str, list[list[Any]]]]:
    """Each kind of content by which situations are known, with its values for each situation.

    `fields` are their columns, which outlast a rewording. `question` is the first turn's text,
    which outlasts a change of the table. `question_key` outlasts a change of persona. `also` names
    the columns that another study's question quoted, and this one's need not.
    """
    for names in (_identifying_labels(ds), also):
        if names and set(names) <= set(_table_labels(ds)):
            rows = zip(*(ds[name].values.tolist() for name in names), strict=True)
            yield "fields", [sorted(map(str, row)) for row in rows]
    if "condition" not in ds.coords or BASELINE not in np.atleast_1d(ds["condition"]):
        return
    text = next((name for name in ("log_text", "user_text", "prompt") if name in ds), None)
    for kind, name in (("question", text), ("question_key", "question_key")):
        if name in ds and "situation" in ds[name].dims:
            values = ds[name].sel(condition=BASELINE) if "condition" in ds[name].dims else ds[name]
            values = values.isel({dim: 0 for dim in values.dims if dim != "situation"})
            yield kind, [[value] for value in values.values.tolist()]


def _identifying_labels(ds: "xr.Dataset") -> list[str]:
    """The labels that tell situations apart: those that the question quotes.

    With no study, they are those that hold another phrase for most situations.
    """
    if "study" in ds.attrs:
        return quoted_labels(ds)
    phrases = {n: {str(v) for v in ds[n].values if " " in str(v)} for n in _table_labels(ds)}
    return [name for name, own in phrases.items() if 2 * len(own) > ds.sizes["situation"]]
