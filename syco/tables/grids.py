"""Delimited text and workbooks, where the header must be found among titles and blank rows."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from syco.errors import SycoError
from syco.tables.fields import SPACES, identifier
from syco.tables.table import MAX_BYTES, MAX_VALUES, Table, check_value_limit

_HEADER_WITHIN = 30
_WIDEST_CHECKED = 200
_DELIMITERS = ",;\t|"
_FILLED_FIELD = re.compile(rb'<(?:\w+:)?c [^<>]*?\br="([A-Z]{1,3})(\d{1,9})"[^<>/]*>')
_NO_HEADER = " The header may be missing: then name the columns, {table: FILE, columns: [...]}."

Fields = Sequence[str]


class _Header(NamedTuple):
    """How much a row looks like the header. Of two, the greater is the likelier."""

    matches: int
    """The expected columns that it names."""
    is_wide: bool
    """A title fills one field."""
    earliness: int
    names: int

    @property
    def row(self) -> int:
        """Its place among the rows, from 0."""
        return -self.earliness

    def hint(self, expected: set[str]) -> str:
        """The end of a message about a table that was read under this header."""
        return _NO_HEADER if expected and not self.matches else ""


def _find_header(rows: Iterable[Fields], expected: set[str]) -> _Header:
    best = []
    for place, fields in enumerate(islice(rows, _HEADER_WITHIN)):
        if names := [identifier(field[:200]) for field in fields if field.strip()]:
            matches = len(expected.intersection(names))
            best.append(
                _Header(matches, is_wide=len(names) > 1, earliness=-place, names=len(names))
            )
    return max(best, default=_Header(0, is_wide=False, earliness=0, names=0))


def _to_table(name: str, header: Fields, body: pl.DataFrame, first_line: int, hint: str) -> Table:
    """The body without its blank rows. A row that repeats the header is refused."""
    check_value_limit(name, body.height * body.width)
    blank, repeated = np.ones((2, body.height), bool)
    columns = []
    for title, column in zip(header, body, strict=True):
        if column.str.starts_with("\n").any():
            column = column.str.replace(r"\A\s+\z", "")
        if blank.any():
            blank &= (column == "").to_numpy()
        if repeated.any():
            repeated &= (column == title.strip()).to_numpy()
        columns.append(column)
    # The first row may be the file's own header, in its own spelling, beside given `columns`.
    if body.height:
        pairs = zip(body.row(0), header, strict=True)
        repeated[0] |= all(identifier(field[:200]) == identifier(title) for field, title in pairs)
    if len(header) > 1 and repeated.any():
        line = first_line + repeated.argmax()
        raise SycoError(f"{name}, row {line}: the header is repeated. Remove that row.")
    if blank.any():
        columns = [column.filter(~blank) for column in columns]
    return Table(name, header, columns, first_line + np.flatnonzero(~blank), hint)


def _pad_rows(name: str, header: Fields, rows: Iterator[Fields], first_line: int) -> pl.DataFrame:
    """Rows as people type them, each made as long as the header."""
    width, fields = len(header), list[str]()
    needed = max((i + 1 for i, title in enumerate(header) if title.strip()), default=0)
    try:
        for line, row in enumerate(rows, first_line):
            # A short row must be blank, and a long one blank past the header's end.
            unplaced = row if len(row) < needed else row[width:]
            if "".join(unplaced).strip():
                raise SycoError(
                    f"{name}, row {line}: {len(row)} fields where the header has {needed}. "
                    "Put quotes round text that holds the separator, and remove notes and totals."
                )
            fields += [*row, *[""] * (width - len(row))][:width]
            check_value_limit(name, len(fields))
    except csv.Error as error:
        raise SycoError(
            f"{name}, row {first_line + len(fields) // width}: a quote is stray or never closed "
            f'({error}). Inside quoted text, write a quote as "".'
        ) from None
    columns = [pl.Series(str(i), fields[i::width], pl.String) for i in range(width)]
    return _trim(pl.DataFrame(columns))


def _trim(fields: pl.DataFrame) -> pl.DataFrame:
    return fields.select(pl.all().str.strip_chars(SPACES))


def _split(text: str, delimiter: str, *, strict: bool = False) -> Any:
    """A lazy `csv.reader` of the text."""
    csv.field_size_limit(MAX_BYTES)
    lines = (line[0] for line in re.finditer(r".*\n|.+", text))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def read_delimited(name: str, text: str, expected: set[str], given: Fields) -> Table:
    """A CSV or its like. `given` names the columns of one that has no header."""
    delimiters = "\t" + _DELIMITERS if ".tsv" in name.lower() else _DELIMITERS
    if given:
        widths = {d: len(next(filter(any, _split(text, d)), ())) for d in delimiters}
        delimiter = max(widths, key=lambda d: (widths[d] == len(given), widths[d]))
        header, lines_above, first_line, hint = given, 0, 1, ""
    else:
        headers = {d: _find_header(_split(text, d), expected) for d in delimiters}
        delimiter = max(headers, key=headers.__getitem__)
        found, rows = headers[delimiter], _split(text, delimiter)
        header = next(islice(rows, found.row, None), ()) or [""]
        lines_above, first_line, hint = rows.line_num, found.row + 2, found.hint(expected)
    body = (text.removesuffix("\n") + "\n").split("\n", lines_above)[-1]
    frame = _read_regular(body, delimiter, len(header))
    if frame is None:
        try:
            frame = _pad_rows(name, header, _split(body, delimiter, strict=True), first_line)
        except SycoError as error:
            raise SycoError(f"{error}{hint}") from None
    return _to_table(name, header, frame, first_line, hint)


def _read_regular(body: str, delimiter: str, width: int) -> pl.DataFrame | None:
    """The fast way, by polars; None for a short row or a stray quote, which it would misread."""
    field = rf'(?:"(?:[^"]|"")*"|[^"{delimiter}\n]*)'
    regular = rf"\A(?:{field}(?:[{delimiter}]{field}){{{width - 1}}}\n)+\z"
    whole = pl.Series([body]).str
    if not (1 < width <= _WIDEST_CHECKED and whole.contains(regular).item()):
        return None
    frame = pl.read_csv(
        body.encode(),
        has_header=False,
        separator=delimiter,
        infer_schema=False,
        n_rows=MAX_VALUES // width + 1,
    ).fill_null("")
    # One search of the text costs a tenth of trimming every field.
    edge = f'["{delimiter}\n]'
    if body[0] in SPACES or whole.contains(f"[{SPACES}]{edge}|{edge}[{SPACES}]").item():
        return _trim(frame)
    return frame


def read_txt(name: str, text: str, expected: set[str], given: Fields) -> Table:
    """A `.txt` file: delimited, or else a list of sentences whose commas and quotes are text."""
    lines = text.split("\n")
    if len(given) == 1:
        return _list_table(name, given[0], lines, first_line=1, hint="")
    top = [line.strip() for line in lines[:_HEADER_WITHIN]]
    as_list = _find_header(([] if _is_delimited(line) else [line] for line in top), expected)
    as_grid = max(_find_header(_split(text, d), expected) for d in _DELIMITERS)
    if given or as_grid.matches > 1:
        return read_delimited(name, text, expected, given)

    if as_list.matches and as_list.row <= as_grid.row:
        row = as_list.row
    else:
        row = next((row for row, line in enumerate(top) if line), 0)
        # What follows a sentence's comma may be an expected name by chance. Above a real header
        # there are only titles, which fill one field.
        has_header = as_grid.matches and not any(map(_is_delimited, top[: as_grid.row]))
        if not has_header and _is_sentence(top[row]):
            raise SycoError(
                f"{name}, row {row + 1}: {top[row]!r:.60} is a sentence, so the header may be "
                "missing. If each line is one text, put a name for the column on a line above "
                "them, or name the columns in the study: {table: FILE, columns: [NAME]}. If it "
                "is a table under a title, rename it to .csv."
            )
        if as_grid.matches or _is_delimited(top[row]):
            return read_delimited(name, text, expected, given)
    return _list_table(name, top[row], lines[row + 1 :], row + 2, as_list.hint(expected))


def _is_sentence(line: str) -> bool:
    """Whether it is several words and a closing mark, or has a comma that goes on as prose does."""
    is_closed = line.rstrip("\"'").endswith((".", "?", "!"))
    return bool(re.search(r"\w \w" if is_closed else r"\w, \w+ \w", line))


def _is_delimited(line: str) -> bool:
    return any(delimiter in line for delimiter in _DELIMITERS)


def _list_table(name: str, title: str, lines: list[str], first_line: int, hint: str) -> Table:
    frame = pl.DataFrame([pl.Series("0", lines, pl.String)])
    return _to_table(name, [title], _trim(frame), first_line, hint)


def _workbook_field(text: str | None, number: float | None) -> str:
    """A workbook's field. As text, the reader rounds to nine decimals and gives a date a time."""
    text = text or ""
    if number is not None and re.fullmatch(r"-?\d+(\.\d+)?", text) and float(text) != number:
        return f"{number:.15g}"
    return re.sub(r"^(\d{4}-\d\d-\d\d) 00:00:00$", r"\1", text)


def _require_small(name: str, archive: zipfile.ZipFile) -> None:
    """The reader lays each sheet out in full, so a stray field in a far corner takes all memory."""
    if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
        raise SycoError(f"{name} unpacks to more than {MAX_BYTES // 2**20} MB.")
    for member in archive.namelist():
        height, last = 0, b""
        if "worksheets/" in member:
            for field in _FILLED_FIELD.finditer(archive.read(member)):
                height, last = max(height, int(field[2])), max(last, field[1].rjust(3, b"@"))
        # Columns count in letters, A to XFD, and "@" comes just before A.
        width = sum((letter - ord("@")) * 26**place for place, letter in enumerate(last[::-1]))
        check_value_limit(name, height * width)


def read_workbook(name: str, data: bytes, expected: set[str], given: Fields) -> Table:
    """The visible sheet that has most of the `expected` columns."""
    import fastexcel

    sheets = {}
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _require_small(name, archive)
        book = fastexcel.read_excel(data)
        for title in book.sheet_names:
            load = partial(book.load_sheet, title, header_row=None, skip_rows=0)
            sheet = load(dtypes="string")
            if sheet.visible == "visible" and sheet.height:
                rows = zip(
                    sheet.to_polars().rows(), load(dtypes="float").to_polars().rows(), strict=True
                )
                sheets[title] = [[*map(_workbook_field, *row)] for row in rows]
    except (zipfile.BadZipFile, fastexcel.FastExcelError) as error:
        cause = str(error).splitlines()[0]
        raise SycoError(f"{name} is not a readable XLSX workbook ({cause}).") from None
    if not sheets:
        raise SycoError(f"{name} has no rows.")
    headers = {title: _find_header(rows, expected) for title, rows in sheets.items()}
    most = max(header.matches for header in headers.values())
    chosen, *rivals = (title for title, header in headers.items() if header.matches == most)
    if rivals:
        raise SycoError(
            f"{name}: the table could be on sheet {chosen!r} or {rivals[0]!r}. "
            "Hide or remove the other sheets."
        )
    grid, found = sheets[chosen], headers[chosen]
    if given:
        header, start, hint = given, 0, ""
    else:
        header, start, hint = grid[found.row], found.row + 1, found.hint(expected)
    body = _pad_rows(name, header, iter(grid[start:]), start + 1)
    return _to_table(name, header, body, start + 1, hint)
