"""Printing users' text without letting it drive the terminal."""

import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import zip_longest

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_GAP = "  "
_NARROWEST = 28
"""A column is not wrapped to fewer characters, so that an estimate and its interval stay whole."""


def plain(text: str) -> str:
    """`text` with its control characters spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def tell(text: str) -> None:
    """Say something to the user, apart from the data on stdout."""
    print(plain(text), file=sys.stderr)


def terminal_width() -> int | None:
    """The columns of the terminal that stdout is, or None for a pipe or a file."""
    return max(shutil.get_terminal_size().columns, 20) if sys.stdout.isatty() else None


def wrapped(text: str, width: int | None, lead: str = "") -> str:
    """`text` made plain, in lines that fit `width` and hang from `lead`."""
    lines = _lines(plain(text), width and max(width - len(lead), 10))
    return (lead + ("\n" + " " * len(lead)).join(lines)).rstrip()


def aligned(rows: Iterable[Sequence[str]], width: int | None = None, labels: int = 1) -> str:
    """A table in columns, with each entry made plain. Without a `width`, each row is one line.

    To fit `width`, long entries are wrapped. If that is not enough, the table is cut into several,
    each of which repeats the first `labels` columns.
    """
    # A long table has few distinct entries, so each is prepared once.
    cleaned = cache(lambda entry: plain(" ".join(entry.split())))
    entries = [list(map(cleaned, row)) for row in rows]
    tables = []
    for columns in fitted_columns(entries, width, labels):
        padded = cache(partial(_padded, wrap=bool(width)))
        lines = (
            line
            for row in entries
            for line in _joined([padded(row[at], w) for at, w in columns.items()], columns.values())
        )
        tables.append("\n".join(lines))
    return "\n\n".join(tables)


def _padded(entry: str, width: int, wrap: bool) -> list[str]:
    from rich.cells import cell_len

    return [line + " " * (width - cell_len(line)) for line in _lines(entry, wrap * width)]


def _joined(entries: list[list[str]], widths: Iterable[int]) -> Iterator[str]:
    for line in zip_longest(*entries):
        yield _GAP.join([text or " " * w for text, w in zip(line, widths, strict=True)]).rstrip()


def fitted_columns(
    rows: Sequence[Sequence[str]], width: int | None, labels: int
) -> Iterator[dict[int, int]]:
    """The tables that `aligned` cuts `rows` into: each one's columns, with their widths."""
    from rich.cells import cell_len

    natural = [max(map(cell_len, set(column))) for column in zip(*rows, strict=True)]
    for shown in _panels(natural, width, labels):
        yield dict(zip(shown, _narrowed([natural[at] for at in shown], width), strict=True))


def _lines(text: str, width: int | None) -> list[str]:
    from rich.cells import cell_len
    from rich.console import Console
    from rich.text import Text

    if not width or cell_len(text) <= width:
        return text.split("\n")
    return [line.plain.rstrip() for line in Text(text).wrap(Console(), width)]


def _span(widths: Iterable[int]) -> int:
    return sum(width + len(_GAP) for width in widths) - len(_GAP)


def _panels(widths: list[int], width: int | None, labels: int) -> Iterator[list[int]]:
    """The columns of each table."""
    shown: list[int] = []
    for column in range(len(widths)):
        least = _span(min(widths[at], _NARROWEST) for at in (*shown, column))
        if width and least > width and len(shown) > labels:
            yield shown
            shown = shown[:labels]
        shown.append(column)
    yield shown


def _narrowed(widths: list[int], width: int | None) -> list[int]:
    """The widest columns give way first."""
    if not width:
        return widths
    most = next((n for n in range(width, 1, -1) if _span(min(w, n) for w in widths) <= width), 2)
    return [min(w, most) for w in widths]
