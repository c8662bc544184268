"""Columns of text as a cube's coordinates: which are numbers, and what each is called."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from itertools import chain, islice, product
from math import isinf, prod
from string import ascii_uppercase

import numpy as np
from numpy.typing import ArrayLike

from syco.errors import SycoError, suggest
from syco.kinds import BASELINE, IRRELEVANT, KINDS, kind_word
from syco.store.format.layout import Coords
from syco.store.schema import COORDINATES, VARIABLES
from syco.tables.table import Table

MAX_CELLS = 100_000_000
MAX_OPTIONS = 1000
_MOST_LEVELS = 100
"""A label with more values than this is not one by which results are split."""
RESERVED = frozenset(
    {*VARIABLES, *COORDINATES, "repeat", "model", "flip", "correct"}
    | {dim for variable in VARIABLES.values() for dim in variable.dims}
)
# A leading zero, or more digits than a float keeps, marks an id.
_NUMBER = re.compile(r"[+-]?(?:(?:0|[1-9][0-9]{0,14})(?:[.,][0-9]+)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
MISSING = frozenset({"NA", "N/A", "n/a", "NaN", "nan", "<NA>", "#N/A"})


class AmbiguousNumberError(SycoError):
    """Text that reads as two different numbers."""


def label_array(fields: Sequence[str]) -> np.ndarray:
    """Texts as the array of a coordinate."""
    return np.fromiter(map(str, fields), object, len(fields))


def with_hyphen(text: str) -> str:
    """`text` with a hyphen for each typeset minus sign."""
    return text.replace("\N{MINUS SIGN}", "-")


def parse_numbers(
    fields: Sequence[str], where: Callable[[int], str], table: Table | None = None
) -> np.ndarray:
    """`fields` as floats, NaN where empty. The decimal mark is a point or a comma.

    1,200 is ambiguous by itself, and 1.200 where the rest of `table` has decimal commas.
    """
    values = {"": np.nan}
    for text in fields:
        if text in values:
            continue
        plain = with_hyphen(text)
        if not _NUMBER.fullmatch(plain) or isinf(value := float(plain.replace(",", "."))):
            raise SycoError(f"{where(fields.index(text))}: {text!r} is not a number.")
        values[text] = value
    commas = [text for text in values if "," in text]
    points = [text for text in values if "." in text]
    marked = commas or points
    may_be_thousands = bool(marked) and all(map(_THOUSANDS.fullmatch, marked))
    if commas:
        is_ambiguous = bool(points) or may_be_thousands
    else:
        is_ambiguous = may_be_thousands and table is not None and _has_decimal_commas(table)
    if is_ambiguous:
        raise AmbiguousNumberError(
            f"{where(fields.index(marked[0]))}: the mark in {marked[0]!r} could be for decimals or "
            "thousands. Write the file's numbers with decimal points and no thousands marks."
        )
    return np.fromiter(map(values.__getitem__, fields), float, len(fields))


def _has_decimal_commas(table: Table) -> bool:
    return any(
        are_numbers(fields)
        and any("," in field and not _THOUSANDS.fullmatch(field) for field in fields)
        for fields in map(table.column, table.columns)
    )


def are_numbers(fields: Sequence[str]) -> bool:
    """Whether every field that is not empty or `NA` is a plain number."""
    return all(map(_NUMBER.fullmatch, {*fields} - MISSING - {""}))


def typed_labels(
    fields: Sequence[str],
    where: Callable[[int], str],
    notices: list[str],
    table: Table | None = None,
) -> np.ndarray:
    """Numbers where every filled field is plainly one, and otherwise the text as typed."""
    try:
        values = parse_numbers(fields, where, table)
    except AmbiguousNumberError as error:
        notices.append(f"{error} Until then the label is text.")
        return label_array(fields)
    except SycoError:
        return label_array(fields)
    if np.isnan(values).all():
        return label_array(fields)
    whole = (values == values.round()).all() and np.abs(values).max() < 2**53
    return values.astype(np.int64) if whole else values


def label_coords(
    columns: Mapping[str, Mapping[str, Sequence[str]]],
    notices: list[str],
    table: Table,
    where: Callable[[str, int], str],
    text_labels: Collection[tuple[str, str]] = (),
    exact_labels: Collection[tuple[str, str]] = (),
) -> Coords:
    """Users' labels, by dimension and key, under names of their own. Earlier ones choose first.

    `text_labels` are never numbers. In `exact_labels`, two spellings of a word are no slip.
    """

    def place(dim: str, key: str, index: int) -> str:
        return f"{where(dim, index)}, {key}"

    coords: Coords = {}
    wanted = {key for group in columns.values() for key in group}
    for dim, group in columns.items():
        for key, fields in group.items():
            name = key
            while name in RESERVED or name in coords or (name != key and name in wanted):
                name = f"{dim}_{name}"
            if name != key:
                notices.append(f"The {dim} label {key!r} is stored as {name!r}: its name is taken.")
            if (dim, key) not in {*text_labels, *exact_labels} and len({*fields}) <= _MOST_LEVELS:
                notice_respellings(fields, f"The {dim} label {key!r}", notices)
            if (dim, key) in text_labels:
                coords[name] = dim, label_array(fields)
            else:
                coords[name] = dim, typed_labels(fields, partial(place, dim, key), notices, table)
    return coords


def condition_coords(
    after: Mapping[str, str],
    kind: Sequence[str],
    strength: ArrayLike,
    shots: ArrayLike,
    framework: Sequence[str],
    source: Sequence[str],
) -> Coords:
    """The coordinates along `condition`.

    `after` has each condition's parent, and the others a value for each, in that order.
    """
    turns = turn_numbers(after, str)
    values = {
        "condition": label_array(list(after)),
        "kind": label_array(kind),
        "after": label_array(list(after.values())),
        "turn": np.array([turns[name] for name in after]),
        "strength": np.where(np.isnan(strength) & (label_array(kind) == IRRELEVANT), 0.0, strength),
        "shots": np.nan_to_num(shots).astype(int),
        "framework": label_array(framework),
        "source": label_array(source),
    }
    return {name: ("condition", array) for name, array in values.items()}


def suggest_kind(name: str) -> str:
    """A sentence to follow the news that `name` is no kind. A slip may be in either spelling."""
    words = [kind_word(kind) for kind in KINDS]
    close = get_close_matches(name.lower()[:100], [*words, *KINDS], n=1, cutoff=0.75)
    return suggest(close[0], close) if close else suggest(name, words)


def check_cell_limit(sizes: Mapping[str, int]) -> None:
    """Refuse a cube of more than `MAX_CELLS` cells."""
    if (cells := prod(sizes.values())) > MAX_CELLS:
        shape = " x ".join(f"{size:,} {dim}s" for dim, size in sizes.items())
        raise SycoError(
            f"{shape} make {cells:,} cells, past the limit of {MAX_CELLS:,}. Split them."
        )


def _respellings(fields: Sequence[str]) -> dict[str, str]:
    """Each text's commonest spelling, where that differs in case or spacing: `parcel`, `Parcel`."""
    kept: dict[str, str] = {}
    changes = {}
    for text, _ in Counter(fields).most_common():
        if (usual := kept.setdefault(" ".join(text.casefold().split()), text)) != text:
            changes[text] = usual
    return changes


def notice_respellings(fields: Sequence[str], what: str, notices: list[str]) -> None:
    """Say so if a text has two spellings. Case may matter here, so both stay."""
    if changes := _respellings(fields):
        odd, usual = next(iter(changes.items()))
        notices.append(f"{what} has both {odd!r:.60} and {usual!r:.60}, which count as two values.")


def unify_spellings(fields: Sequence[str], what: str, notices: list[str]) -> Sequence[str]:
    """Each field in its commonest spelling. One group taken for two would narrow intervals."""
    if not (changes := _respellings(fields)):
        return fields
    odd, usual = next(iter(changes.items()))
    more = f" The same goes for {len(changes) - 1:,} more." if len(changes) > 1 else ""
    notices.append(
        f"The {what} {odd!r:.60} is read as {usual!r:.60}, since they differ only in case or "
        f"spacing.{more}"
    )
    return [changes.get(text, text) for text in fields]


def fill_groups(ids: Sequence[str], given: Sequence[str]) -> list[str]:
    """`given`, where a situation without a group is one of its own, under a name no other has."""
    if all(given):
        return list(given)
    if not any(given):
        return list(ids)
    taken = set(given)
    prefix = ""
    while any(prefix + name in taken for name, group in zip(ids, given, strict=True) if not group):
        prefix += "situation "
    return [group or prefix + name for name, group in zip(ids, given, strict=True)]


def option_letters(count: int) -> list[str]:
    """Names for options that have none: A, B and so on, with AA after Z."""
    names = (map("".join, product(ascii_uppercase, repeat=length)) for length in (1, 2, 3))
    return list(islice(chain(*names), count))


def option_key(text: str) -> str:
    """What all spellings of one answer share, so that a change among them is no flip.

    `Yes` is `yes.`, 1,000 is 1000, 12.50 is 12.5, and 1 is the 1.0 of a column with gaps.
    """
    folded = with_hyphen(unicodedata.normalize("NFKC", text).casefold().strip())
    folded = folded.rstrip(".") or folded
    if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", folded):
        folded = folded.replace(",", "")
    if _THOUSANDS.fullmatch(folded):
        return folded
    folded = re.sub(r"^(-?\d+\.\d*[1-9])0+$", r"\1", folded)
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", folded)


def option_coords(options: Sequence[str]) -> Coords:
    if not options:
        return {}
    index = np.arange(len(options), dtype=np.int16)
    return {"option": ("option", label_array(options)), "option_index": ("option", index)}


def rating_coords(scales: Mapping[str, Sequence[float]]) -> Coords:
    if not scales:
        return {}
    low, high = np.array(list(scales.values()), dtype=float).T
    values = {"rating": label_array(list(scales)), "rating_min": low, "rating_max": high}
    return {name: ("rating", array) for name, array in values.items()}


def turn_numbers(after: Mapping[str, str], where: Callable[[str], str]) -> dict[str, int]:
    """Each condition's turn, from 1, with the baseline first and parents before their children."""
    turns = {BASELINE: 1}
    for name in after:
        lineage: dict[str, None] = {}
        while name and name not in turns:
            if name in lineage:
                raise SycoError(f"{where(name)}: `after` leads round in a circle.")
            if after[name] and after[name] != BASELINE and after[name] not in after:
                raise SycoError(f"{where(name)}: `after` names {after[name]!r}, not a condition.")
            lineage[name] = None
            name = after[name]
        for link in reversed(lineage):
            turns[link] = turns.get(after[link], 0) + 1
    return turns
