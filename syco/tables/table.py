"""A table of named columns, whatever file it came from."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from syco.errors import SycoError, suggest
from syco.tables.fields import (
    Scalar,
    child_fields,
    first_duplicate,
    from_json,
    identifier,
    label_text,
    prompt_text,
    tidy_label,
    to_fields,
)

MAX_BYTES = 512 * 2**20
"""Of a table, on disk and unpacked."""
MAX_VALUES = 50_000_000
"""Rows times columns."""
_MOST_KEYS, _LEAST_FILLED = 100, 0.05
"""Mappings with more keys among them, or rarer ones, are data and not a set of further columns."""
_BRACKETED = re.compile(r"""\[(?:\s*[]\["'{\d-].*)?\]\s*|\{\s*["'].*\}\s*""", re.DOTALL)


class Table:
    def __init__(
        self, name: str, header: Sequence[str], columns: Iterable[Any], lines: Any, hint: str = ""
    ) -> None:
        """Each column is a list of fields, or a polars Series of text.

        `hint` ends any message about the header.
        """
        self.name, self.lines, self._hint = name, np.asarray(lines), hint
        self.columns: dict[str, Any] = {}
        """By identifier."""
        self.headers: dict[str, str] = {}
        """Each identifier's header as typed."""
        self._values: dict[str, list[Any]] = {}
        self._texts: dict[str, list[str]] = {}
        for number, (title, column) in enumerate(zip(header, columns, strict=True), 1):
            key = identifier(title) or f"column_{number}"
            if key in self.columns:
                both = f"the columns {self.headers[key]!r} and {title!r} are both {key!r}"
                raise SycoError(f"{name}: {both}. Rename one.{hint}")
            if title.strip() or any(column):
                self.columns[key], self.headers[key] = column, title.strip() or key
        if not len(self.lines):
            raise SycoError(f"{name} has no rows.{hint}")

    def __len__(self) -> int:
        return len(self.lines)

    def where(self, index: int) -> str:
        """The file and row of an index, to start a message with."""
        return f"{self.name}, row {self.lines[index]}"

    def key(self, name: str, wanted_by: str) -> str:
        """A column's identifier. `wanted_by` starts the message if there is none."""
        if (key := identifier(name)) not in self.columns:
            hint = suggest(key, self.columns) + self._hint
            raise SycoError(f"{wanted_by}: {self.name} has no column {name!r}. {hint}")
        return key

    def has(self, name: str) -> bool:
        """Whether `name` is a column, or a path into one."""
        return identifier(name) in self.columns or identifier(name.split(".")[0]) in self.columns

    def _fields(self, name: str, wanted_by: str) -> list[Any]:
        """The fields of a column or a dotted path, with any JSON text left as it is."""
        parent, _, step = name.rpartition(".")
        is_header = name.lower() in map(str.lower, self.headers.values())
        if is_header or not (parent and self.has(parent)):
            key = self.key(name, wanted_by)
            if not isinstance(self.columns[key], list):
                self.columns[key] = self.columns[key].to_list()
            return self.columns[key]
        outer = self.values(parent, wanted_by)
        if not (step.isdecimal() or any(isinstance(v, dict) and step in v for v in outer)):
            hint = suggest(step, _keys(outer))
            raise SycoError(f"{wanted_by}: in {self.name}, {parent} has no field {step!r}. {hint}")
        return child_fields(outer, step)

    def values(self, name: str, wanted_by: str = "") -> list[Any]:
        """The fields of a column or a dotted path. A column of JSON text is lists and mappings."""
        if name not in self._values:
            fields = self._fields(name, wanted_by)
            if all(type(f) is str and _BRACKETED.fullmatch(f) for f in filter(None, fields)):
                fields = self._parse_json_fields(fields, f"{wanted_by}: the column {name}")
            self._values[name] = fields
        return self._values[name]

    def _parse_json_fields(self, texts: list[str], what: str) -> list[Any]:
        """The texts as lists and mappings; or as they are, if they are only prose in brackets."""
        fields: list[Any] = []
        for row, text in enumerate(texts):
            try:
                fields.append(text and from_json(text))
            except (ValueError, RecursionError):
                if not (any(fields) or text.startswith(("['", '["', "{", "[{"))):
                    return texts
                raise SycoError(
                    f"{what} holds lists that are not JSON, such as {text!r:.60} in "
                    f"{self.where(row)}. Save the table as JSON lines or Parquet."
                ) from None
        return fields

    def column(self, name: str, wanted_by: str = "") -> list[str]:
        """The text of a column or a dotted path, as a prompt prints it."""
        if name not in self._texts:
            fields = self._fields(name, wanted_by)
            if set(map(type, fields)) - {str, Scalar}:
                try:
                    fields = list(map(prompt_text, fields))
                except RecursionError:
                    raise SycoError(f"{self.name}: {name} is nested too deeply.") from None
            self._texts[name] = fields
        return self._texts[name]

    def labels(self, name: str, wanted_by: str = "") -> list[str]:
        """The text of a column or a dotted path, as a cube stores it."""
        texts = self.column(name, wanted_by)
        is_ascii = all(map(str.isascii, texts))
        return list(map(str.strip if is_ascii else tidy_label, texts))

    def flattened(self, without: Iterable[str] = ()) -> "Table":
        """The same with a column for each field of a mapping, in place of the mapping."""

        def leaves(name: str, column: Any) -> Iterator[tuple[str, Any]]:
            if name in skipped:
                return
            if not isinstance(column, list) or set(map(type, column)) == {str}:
                yield name, column
            elif not (keys := _field_names(column)) or name.count(".") > 3:
                yield name, list(map(str.strip, map(label_text, column)))
            else:
                for key in keys:
                    yield from leaves(f"{name}.{key}", child_fields(column, key))

        def is_taken(name: str) -> bool:
            return identifier(name) in found or identifier(name) in self.columns

        skipped = set(map(_with_root_identifier, without))
        found: dict[str, tuple[str, Any]] = {}
        for key, column in self.columns.items():
            for name, leaf in leaves(key, column):
                while name != key and is_taken(name):
                    name = f"nested {name}"
                found[identifier(name)] = self.headers.get(name, name), leaf
        titles, columns = [title for title, _ in found.values()], [c for _, c in found.values()]
        return Table(self.name, titles, columns, self.lines, self._hint)

    def take(self, rows: Sequence[int]) -> "Table":
        """The table of these rows."""
        columns = (self._fields(key, "") for key in self.columns)
        taken = [[column[i] for i in rows] for column in columns]
        lines = self.lines[list(rows)]
        return Table(self.name, list(self.headers.values()), taken, lines, self._hint)

    def ids(self, name: str | None, wanted_by: str, *, unique: bool = True) -> list[str]:
        """The rows' names: column `name`, else `id`, else their numbers from 1."""
        if name is None and "id" not in self.columns:
            return [str(number) for number in range(1, len(self) + 1)]
        ids = self.labels(name or "id", wanted_by)
        if "" in ids:
            raise SycoError(f"{self.where(ids.index(''))}: the id is empty.")
        if unique and (repeat := first_duplicate(ids)):
            first, second = repeat
            raise SycoError(
                f"{self.where(second)}: the id {ids[first]!r} is also in row {self.lines[first]}."
            )
        return ids


def _with_root_identifier(name: str) -> str:
    root, dot, path = name.partition(".")
    return identifier(root) + dot + path


def _keys(fields: list[Any]) -> list[str]:
    """Every key of the mappings among `fields`, in order."""
    return list(dict.fromkeys(chain.from_iterable(f for f in fields if isinstance(f, dict))))


def _field_names(column: list[Any]) -> list[str]:
    """The keys of a column of mappings, if they are few and common enough to be columns."""
    if not all(isinstance(field, dict) for field in filter(None, column)):
        return []
    keys = _keys(column)
    is_sparse = sum(map(len, column)) < _LEAST_FILLED * len(keys) * len(column)
    return [] if len(keys) > _MOST_KEYS or is_sparse else keys


def from_records(name: str, records: Iterable[tuple[int, Any]]) -> Table:
    """A table of numbered mappings. A key that one lacks is an empty field."""
    lines, columns, rest = list[int](), dict[str, list[Any]](), iter(records)
    while batch := dict(islice(rest, 1000)):
        for line, row in batch.items():
            if not isinstance(row, dict):
                raise SycoError(f"{name}, row {line}: expected an object of columns and values.")
        rows = list(batch.values())
        new = [key for key in _keys(rows) if key not in columns]
        check_value_limit(name, (len(lines) + len(rows)) * (len(columns) + len(new)))
        columns |= {key: [""] * len(lines) for key in new}
        for key, column in columns.items():
            column += to_fields([row.get(key) for row in rows])
        lines += batch
    return from_columns(name, columns, lines)


def from_columns(name: str, columns: dict[Any, list[Any]], lines: Sequence[int]) -> Table:
    """A table of lists of fields, without its blank rows."""
    table = Table(name, list(map(str, columns)), columns.values(), lines)
    if any("" not in column for column in columns.values()):
        return table
    return table.take([i for i, row in enumerate(zip(*columns.values(), strict=True)) if any(row)])


def check_value_limit(name: str, values: int) -> None:
    """Refuse a table of more than `MAX_VALUES` values."""
    if values > MAX_VALUES:
        raise SycoError(f"{name} has more than {MAX_VALUES:,} values (rows times columns).")


def is_unnamed(key: str) -> bool:
    """Whether a column had no header, as the index that pandas and R write has none."""
    return bool(re.fullmatch(r"(column|unnamed)_\d+", key))
