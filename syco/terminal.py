"""Printing users' text without letting it drive the terminal."""

import re
import sys
from collections.abc import Iterable, Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(text: str) -> str:
    """`text` with its control characters spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def tell(text: str) -> None:
    """Say something to the user, apart from the data on stdout."""
    print(plain(text), file=sys.stderr)


def aligned(rows: Iterable[Sequence[str]]) -> str:
    """A table in columns, with each cell made plain and put on one line."""
    from rich.cells import cell_len

    cells = [[plain(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(c + " " * (w - cell_len(c)) for c, w in zip(row, widths, strict=True)).rstrip()
        for row in cells
    )
