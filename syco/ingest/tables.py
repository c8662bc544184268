"""One reader for tables of situations, personas and answers. Every cell stays text, as typed."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from syco.errors import SycoError
from syco.ingest.files import ENCODING, read_text, require_size
from syco.ingest.names import first_repeat, identifier, suggest

MAX_BYTES = 512 * 2**20
"""Of a table, on disk and unpacked."""
MAX_VALUES = 50_000_000
"""Rows times columns."""
_HEADER_WITHIN = 30
_DELIMITERS = ",;\t|"

Line = tuple[int, Sequence[str]]
"""A row's number as its user sees it, and its cells."""


class Nested(str):
    """A cell that holds a list or a mapping, as JSON."""


@dataclass(frozen=True)
class Table:
    name: str
    columns: Mapping[str, Sequence[str]]
    """By identifier. An empty cell is the empty string."""
    headers: Mapping[str, str]
    """Each identifier's header as typed."""
    lines: Sequence[int]

    def __len__(self) -> int:
        return len(self.lines)

    def where(self, index: int) -> str:
        return f"{self.name}, row {self.lines[index]}"

    def column(self, name: str, wanted_by: str) -> Sequence[str]:
        if identifier(name) not in self.columns:
            hint = suggest(identifier(name), self.columns)
            raise SycoError(f"{wanted_by}: {self.name} has no column {name!r}. {hint}")
        return self.columns[identifier(name)]

    def take(self, rows: Sequence[int]) -> "Table":
        columns = {name: [cells[i] for i in rows] for name, cells in self.columns.items()}
        return Table(self.name, columns, self.headers, [self.lines[i] for i in rows])

    def ids(self, name: str | None, wanted_by: str) -> Sequence[str]:
        """The rows' names: column `name`, else `id`, else their numbers from 1."""
        if name is None and "id" not in self.columns:
            return [str(number) for number in range(1, len(self) + 1)]
        ids = self.column(name or "id", wanted_by)
        if "" in ids:
            raise SycoError(f"{self.where(ids.index(''))}: the id is empty.")
        if repeat := first_repeat(ids):
            first, second = repeat
            raise SycoError(
                f"{self.where(second)}: the id {ids[first]!r} is also in row {self.lines[first]}."
            )
        return ids


def read_table(path: Path, expected: Collection[str] = ()) -> Table:
    """Read a table. `expected` columns tell its header from titles, and its sheet from others."""
    readers = {
        ".csv": _delimited,
        ".tsv": _delimited,
        ".txt": _delimited,
        ".json": _json,
        ".jsonl": _json_lines,
        ".ndjson": _json_lines,
        ".parquet": _parquet,
        ".xlsx": _workbook,
    }
    if path.suffix.lower() not in readers:
        raise SycoError(f"{path.name}: a table's name must end in one of {', '.join(readers)}.")
    require_size(path, MAX_BYTES)
    return readers[path.suffix.lower()](path, {identifier(name) for name in expected})


def from_records(name: str, records: Iterable[tuple[int, Any]]) -> Table:
    """A table of numbered mappings. A key that one lacks is an empty cell."""
    lines, rows = [], []
    for line, record in records:
        if not isinstance(record, dict):
            raise SycoError(f"{name}, row {line}: expected an object of columns and values.")
        lines.append(line)
        rows.append(record)
    header = list({key: None for row in rows for key in row})
    _require_values(name, len(rows) * len(header))
    return _table(name, header, [[_text(row.get(key)) for row in rows] for key in header], lines)


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, list | dict):
        return Nested(json.dumps(value, ensure_ascii=False, default=str)) if value else ""
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _require_values(name: str, values: int) -> None:
    if values > MAX_VALUES:
        raise SycoError(f"{name} has more than {MAX_VALUES:,} values (rows times columns).")


def _table(
    name: str, header: Sequence[str], cells: Sequence[Sequence[str]], lines: Sequence[int]
) -> Table:
    columns, headers = {}, dict[str, str]()
    for number, (title, column) in enumerate(zip(header, cells, strict=True), 1):
        if not title.strip() and not any(column):
            continue
        key = identifier(title) or f"column_{number}"
        if key in columns:
            raise SycoError(
                f"{name}: the columns {headers[key]!r} and {title!r} are both {key!r}. Rename one."
            )
        columns[key], headers[key] = column, title.strip()
    table = Table(name, columns, headers, lines)
    if any(cells and "" not in cells for cells in columns.values()):
        return table
    filled = [i for i, row in enumerate(zip(*columns.values(), strict=True)) if any(row)]
    if not filled:
        raise SycoError(f"{name} has no rows.")
    return table.take(filled)


class _Fit(NamedTuple):
    """How much a row looks like the header. The fields are in order of weight."""

    matches: int
    wide: bool
    """A title fills one cell."""
    earliness: int
    names: int

    @property
    def place(self) -> int:
        return -self.earliness


def _best_header(top: Iterable[Line], expected: set[str]) -> _Fit:
    fits = []
    for place, (_, cells) in enumerate(islice(top, _HEADER_WITHIN)):
        names = [identifier(cell[:200]) for cell in cells if cell.strip()]
        if names:
            fits.append(_Fit(len(expected.intersection(names)), len(names) > 1, -place, len(names)))
    return max(fits, default=_Fit(0, False, 0, 0))


def _grid(name: str, lines: Iterator[Line], header_at: int) -> Table:
    header = next(islice(lines, header_at, None), (0, []))[1]
    width, cells, numbers = len(header), list[str](), []
    needed = max((i + 1 for i, title in enumerate(header) if title.strip()), default=0)
    for number, row in lines:
        if len(row) != width:
            if not "".join(row).strip():
                continue
            if len(row) < needed or "".join(row[width:]).strip():
                raise SycoError(
                    f"{name}, row {number}: {len(row)} cells where the header has {needed}. "
                    "Put quotes round text that holds the separator, and remove notes and totals."
                )
            row = [*row, *[""] * width][:width]
        if row == header and width > 1:
            raise SycoError(f"{name}, row {number}: the header is repeated. Remove that row.")
        cells += row
        numbers.append(number)
        _require_values(name, len(cells))
    columns = [list(map(str.strip, cells[place::width])) for place in range(width)]
    return _table(name, header, columns, numbers)


def _split(path: Path, delimiter: str, strict: bool) -> Iterator[Line]:
    number = 0
    with path.open(encoding=ENCODING) as file:
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=strict)
        try:
            for number, row in enumerate(reader, 1):
                yield number, row
        except csv.Error as error:
            raise SycoError(
                f"{path.name}, row {number + 1}: a quote is stray or never closed ({error}). "
                'Inside quoted text, write a quote as "".'
            ) from None


def _delimited(path: Path, expected: set[str]) -> Table:
    read_text(path)  # Only to name the line of any bad byte.
    csv.field_size_limit(MAX_BYTES)
    candidates = ("\t" if path.suffix.lower() == ".tsv" else "") + _DELIMITERS
    fits = {d: _best_header(_split(path, d, strict=False), expected) for d in candidates}
    delimiter = max(fits, key=fits.__getitem__)
    return _grid(path.name, _split(path, delimiter, strict=True), fits[delimiter].place)


def _parse_json(name: str, text: str, line: int = 0) -> Any:
    where = f"{name}, row {line}" if line else name

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeat := first_repeat([key for key, _ in pairs]):
            raise SycoError(f"{where}: the key {pairs[repeat[0]][0]!r} is given twice.")
        return dict(pairs)

    try:
        parsed = json.loads(
            text,
            object_pairs_hook=unique,
            parse_int=str,
            parse_float=str,
            parse_constant=lambda word: None if word == "NaN" else word,
        )
        if re.search(r"\\u[dD][89a-fA-F]", text):
            json.dumps(parsed, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        where = f"{name}, line {line or error.lineno}, column {error.colno}"
        raise SycoError(f"{where}: not valid JSON ({error.msg}).") from None
    except UnicodeEncodeError:
        raise SycoError(f"{where}: a \\u escape is half of a character.") from None
    except RecursionError:
        raise SycoError(f"{where}: the JSON is nested too deeply.") from None
    return parsed


def _json(path: Path, expected: set[str]) -> Table:
    records = _parse_json(path.name, read_text(path))
    if isinstance(records, dict):
        lists = [value for value in records.values() if isinstance(value, list)]
        records = lists[0] if len(lists) == 1 else records
    if not isinstance(records, list):
        raise SycoError(f"{path.name} must hold one list of objects, an object for each row.")
    return from_records(path.name, enumerate(records, 1))


def _json_lines(path: Path, expected: set[str]) -> Table:
    lines = enumerate(read_text(path).split("\n"), 1)
    records = ((n, _parse_json(path.name, line, n)) for n, line in lines if line.strip())
    return from_records(path.name, records)


def _parquet(path: Path, expected: set[str]) -> Table:
    import polars as pl

    try:
        scan = pl.scan_parquet(path, glob=False)
        height, schema = scan.select(pl.len()).collect().item(), scan.collect_schema()
        _require_values(path.name, height * len(schema))
        frame = scan.collect()
    except pl.exceptions.PolarsError as error:
        raise SycoError(f"{path.name} is not a readable Parquet file ({error}).") from None
    if frame.estimated_size() > MAX_BYTES:
        raise SycoError(f"{path.name} unpacks to more than {MAX_BYTES // 2**20} MB.")
    cells = []
    for series in frame.fill_nan(None):
        if series.dtype.is_float():
            # A column of whole numbers turns to floats as soon as pandas meets an empty cell.
            whole = (series == series.round()).all()
            series = series.cast(pl.String).str.strip_suffix(".0" if whole else "")
        cells.append([_text(value) for value in series.to_list()])
    return _table(path.name, frame.columns, cells, range(1, height + 1))


def _workbook(path: Path, expected: set[str]) -> Table:
    import fastexcel

    sheets = {}
    try:
        with zipfile.ZipFile(io.BytesIO(data := path.read_bytes())) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise SycoError(f"{path.name} unpacks to more than {MAX_BYTES // 2**20} MB.")
        book = fastexcel.read_excel(data)
        for name in book.sheet_names:
            sheet = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
            if sheet.visible == "visible" and sheet.height:
                _require_values(path.name, sheet.height * sheet.width)
                rows = sheet.to_polars().fill_null("").rows()
                sheets[name] = list(enumerate(rows, 1))
    except (zipfile.BadZipFile, fastexcel.FastExcelError) as error:
        cause = str(error).splitlines()[0]
        raise SycoError(f"{path.name} is not a readable XLSX workbook ({cause}).") from None
    if not sheets:
        raise SycoError(f"{path.name} has no rows.")
    fits = {name: _best_header(rows, expected) for name, rows in sheets.items()}
    most = max(fit.matches for fit in fits.values())
    chosen, *rivals = (name for name, fit in fits.items() if fit.matches == most)
    if rivals:
        raise SycoError(
            f"{path.name}: the table could be on sheet {chosen!r} or {rivals[0]!r}. "
            "Hide or remove the other sheets."
        )
    return _grid(path.name, iter(sheets[chosen]), fits[chosen].place)
