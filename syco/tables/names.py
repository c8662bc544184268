"""Users' names for things: made identifiers, checked for repeats, and matched when mistyped."""

import re
import unicodedata
from collections.abc import Collection, Hashable, Sequence
from difflib import get_close_matches
from functools import lru_cache

from syco.store.schema import KINDS_BY_WORD


@lru_cache(maxsize=4096)
def identifier(name: str) -> str:
    """`Best Answer` is `best_answer`. Empty where `name` has no letter or digit."""
    key = re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name).lower()).strip("_")
    return f"column_{key}" if key[:1].isdigit() else key


def label(text: str) -> str:
    """Trimmed, and with each accent joined to its letter, so that what looks alike is alike."""
    return unicodedata.normalize("NFC", text.strip())


def first_duplicate(values: Sequence[Hashable]) -> tuple[int, int] | None:
    """The two places of the first value that comes again."""
    if len(set(values)) < len(values):
        seen: dict[Hashable, int] = {}
        for place, value in enumerate(values):
            if seen.setdefault(value, place) != place:
                return seen[value], place
    return None


def listed(names: Collection[str], most: int = 20) -> str:
    shown = ", ".join(list(names)[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def suggest(name: str, known: Collection[str]) -> str:
    """A sentence to follow the news that `name` is not among `known`."""
    if (kind := KINDS_BY_WORD.get(name.lower())) and kind in known:
        return f"For {name.lower()}, write {kind!r}."
    if close := get_close_matches(name[:100], list(known)[:1000], n=1, cutoff=0.75):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {listed(known)}." if known else "There are none."


def one_slip_apart(a: str, b: str) -> bool:
    """Whether one added, dropped, changed or swapped letter turns `a` into `b`."""
    while a and b and a[0] == b[0]:
        a, b = a[1:], b[1:]
    return a[1:] in (b, b[1:]) or a == b[1:] or (a[:2] == b[1::-1] and a[2:] == b[2:])
