"""JSON and Parquet, which name their own columns."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice, starmap
from typing import Any

import polars as pl

from syco.errors import SycoError, listed, suggest
from syco.tables.fields import (
    RepeatedKeyError,
    child_of,
    dump_json,
    identifier,
    parse_json,
    scalar,
    to_field,
)
from syco.tables.table import MAX_BYTES, Table, check_value_limit, from_columns, from_records

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_ALL = "*"
"""As `list`: the file's own map, from names to lists of rows."""


def _parse(name: str, text: str, line: int = 0) -> Any:
    """The value that `text` spells. `line` is its number in a file of JSON lines, or else 0."""
    try:
        parsed = parse_json(text)
        if "\\u" in text and _SURROGATE.search(text):
            dump_json(parsed).encode()  # This fails on half of a pair.
        return parsed
    except json.JSONDecodeError as error:
        where = f"{name}, line {line or error.lineno}, column {error.colno}"
        raise SycoError(f"{where}: not valid JSON ({error.msg}).") from error
    except RepeatedKeyError as error:
        cause = str(error)
    except UnicodeEncodeError:
        cause = "a \\u escape is half of a character"
    except RecursionError:
        cause = "the JSON is nested too deeply"
    raise SycoError(f"{name}, row {line}: {cause}." if line else f"{name}: {cause}.")


def json_values(name: str, text: str, *, by_line: bool = False) -> Iterator[tuple[int, Any]]:
    """Each line's value with its number; or, if the text is one value, that with the number 0."""
    if not by_line:
        try:
            return iter([(0, _parse(name, text))])
        except SycoError as error:
            if not _has_more_lines(text, error.__cause__):
                raise
    lines = enumerate(text.split("\n"), 1)
    return ((n, _parse(name, line, n)) for n, line in lines if line and not line.isspace())


def _has_more_lines(text: str, error: BaseException | None) -> bool:
    """Whether parsing failed only since more follows a whole value on the first line."""
    if not isinstance(error, json.JSONDecodeError) or error.msg != "Extra data":
        return False
    return "\n" not in text[: error.pos].strip()


def read_json(
    name: str,
    values: Iterator[tuple[int, Any]],
    expected: set[str],
    key: str | None,
    header: Sequence[str],
) -> Table:
    """`key` says which list holds the rows, and `header` names the items of rows that are lists."""
    first, column = list(islice(values, 1)), "value"
    rows: Iterator[tuple[int, Any]] = chain(first, values)
    is_one_value = bool(first) and first[0][0] == 0
    if is_one_value or (first and key):
        if next(values, None):
            raise SycoError(f"{name} has a row on each line, so there is no `list` to choose.")
        key, found = _find_rows(name, first[0][1], expected, key)
        rows = enumerate(found, 1)
        if identifier(key) in expected:
            column = key

    def record(line: int, row: Any) -> tuple[int, Any]:
        if header and not (isinstance(row, list) and len(row) == len(header)):
            raise SycoError(f"{name}, row {line}: `columns` needs a list of {len(header)} values.")
        if header:
            return line, dict(zip(header, row, strict=True))
        return line, {column: row} if type(row) in (str, list) else row

    return from_records(name, starmap(record, rows))


def _follow_path(name: str, root: Any, path: str) -> Any:
    """What lies at a dotted path. A key may have dots itself: the longest that fits is taken."""
    steps = [] if path == _ALL else path.split(".")
    while steps:
        for count in range(len(steps), 0, -1):
            if isinstance(inner := child_of(root, ".".join(steps[:count])), list | dict):
                root, steps = inner, steps[count:]
                break
        else:
            keys = root.items() if isinstance(root, dict) else ()
            known = [key for key, value in keys if isinstance(value, list | dict)]
            raise SycoError(f"{name} has no list {path!r}. {suggest(steps[0], known)}")
    return root


def _find_rows(name: str, root: Any, expected: set[str], key: str | None) -> tuple[str, list[Any]]:
    """The rows of a file that is one value, and the name of their list."""
    if key:
        root = _follow_path(name, root, key)
    if isinstance(root, list):
        return key or "", root
    if not isinstance(root, dict):
        raise SycoError(f"{name} must hold a list, with an object for each row.")
    lists = [k for k, value in root.items() if isinstance(value, list)]
    tables = [k for k in lists if root[k] and isinstance(root[k][0], dict)]
    inner_keys = {identifier(inner) for k in tables for inner in root[k][0]}

    # The study's columns are the object's own keys.
    named = [k for k in root if identifier(k) in expected - inner_keys - {"id", "name", "value"}]
    if named and not inner_keys & expected:
        if len(named) == 1 and named[0] in lists and named[0] not in tables:
            return named[0], root[named[0]]
        if any(isinstance(root[k], str) or k in tables for k in named):
            return "", [root]  # JSON lines, with a single line.
        raise SycoError(f"{name} must hold a list with an object for each row, not one of columns.")

    only_lists = len(lists) == len(root)
    if only_lists and "value" in expected - inner_keys and (key or len(lists) > 1):
        # Each list is one value, as where names map to conversations.
        return "", [{"name": k, "value": value} for k, value in root.items()]
    filled_are_tables = all(k in tables for k in lists if root[k])
    if only_lists and key and tables and filled_are_tables:
        # Unless `list` names this map, its lists might be a training set and a test set.
        label = "key" if "name" in inner_keys else "name"
        return "", [{label: k} | r if isinstance(r, dict) else r for k in tables for r in root[k]]

    candidates = tables or lists
    if len(candidates) > 1:
        path = candidates[0] if key in (None, "", _ALL) else f"{key}.{candidates[0]}"
        together = f", or take them all with `list: '{_ALL}'`" if only_lists and not key else ""
        raise SycoError(
            f"{name} has several lists ({listed(candidates)}). "
            f"Name one: {{table: {name}, list: {path}}}{together}."
        )
    if candidates:
        return candidates[0], root[candidates[0]]

    # A map from names to rows, or to texts.
    entries = ((k, v if isinstance(v, dict) else {"value": v}) for k, v in root.items())
    return "", [{"key" if "name" in entry else "name": k} | entry for k, entry in entries]


def read_parquet(name: str, data: bytes) -> Table:
    try:
        scan = pl.scan_parquet(data)
        height, schema = scan.select(pl.len()).collect().item(), scan.collect_schema()
        check_value_limit(name, height * len(schema))
        frame = scan.collect()
    except pl.exceptions.PolarsError as error:
        raise SycoError(f"{name} is not a readable Parquet file ({error}).") from None
    if frame.estimated_size() > MAX_BYTES:
        raise SycoError(f"{name} unpacks to more than {MAX_BYTES // 2**20} MB.")
    columns = {}
    for series in frame.fill_nan(None):
        if series.dtype.is_float():
            texts = series.cast(pl.String)
            # A column of whole numbers turns to floats as soon as pandas meets an empty field.
            if (series == series.round()).all():
                texts = texts.str.strip_suffix(".0")
            columns[series.name] = [scalar(text) if text else "" for text in texts.to_list()]
        else:
            columns[series.name] = list(map(to_field, series.to_list()))
    return from_columns(name, columns, range(1, height + 1))
