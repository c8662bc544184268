"""A summary as text for a terminal, as Markdown, or as LaTeX."""

import re
from collections.abc import Iterator

from syco.cli.query_summary import SIDEWAYS, Summary, TextTable
from syco.terminal import aligned, fitted_columns, plain, wrapped

_LATEX = {char: f"\\{char}" for char in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r'\texttt{"}',
    "`": r"\textasciigrave{}",
    "[": "{[}",
    "*": "{*}",
    "\N{MINUS SIGN}": "$-$",
    "∞": r"$\infty$",
}
_PAGE = 66
"""The characters, of half an em each, that fit across the text of LaTeX's default page."""


def _footnotes(summary: Summary) -> Iterator[tuple[str, str]]:
    yield from ((mark, reason) for reason, mark in summary.reasons.items())
    yield from ((name, text) for name, text in summary.meanings.items())


def as_text(summary: Summary, width: int | None) -> str:
    parts = [wrapped(summary.question, width)]
    for table in summary.tables:
        caption = [wrapped(table.caption, width)] if table.caption else []
        rows, labels = _turned(table, width)
        parts.append("\n".join([*caption, aligned(rows, width, labels)]))
    parts.append(aligned(_footnotes(summary), width))
    closing = (
        "Brackets hold 95% intervals. "
        * any(" [" in entry for table in summary.tables for row in table.rows for entry in row)
        + "--all adds the other variables and rows." * summary.abridged
    )
    return "\n\n".join(filter(None, [*parts, wrapped(closing, width)])) + "\n"


def _turned(table: TextTable, width: int | None) -> tuple[list[list[str]], int]:
    """The rows and the number of labels: upright if that fits, or if there are many rows."""
    fits = max(map(len, aligned(table.rows).splitlines())) <= (width or 80)
    if len(table.rows) > 2 and (fits or len(table.rows) > SIDEWAYS + 1):
        return table.rows, table.labels
    return [list(column) for column in zip(*table.rows, strict=True)], 1


def _line(text: str) -> str:
    return plain(" ".join(text.split()))


def as_markdown(summary: Summary, width: int | None) -> str:
    def safe(text: str) -> str:
        # An underscore inside a word, and brackets with no address after them, are not markup.
        return re.sub(
            r"[\\`*|<>&~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]", r"\\\g<0>", _line(text)
        )

    parts = []
    for table in summary.tables:
        header, *rows = ([safe(entry) for entry in row] for row in table.rows)
        lines = (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
        parts += [safe(table.caption), "\n".join(lines)]
    parts.append("\n".join(f"- {safe(key)}: {safe(text)}" for key, text in _footnotes(summary)))
    return "\n\n".join(filter(None, parts)) + "\n"


def as_latex(summary: Summary, width: int | None) -> str:
    """Tables for the package booktabs, fitted to a page. The variables' meanings are comments."""
    parts = []
    for table in summary.tables:
        rows, labels = _turned(table, _PAGE)
        parts += [_paragraph(_tex(table.caption))] * bool(table.caption)
        parts += [_tabular(rows, columns) for columns in fitted_columns(rows, _PAGE, labels)]
    parts += [_paragraph(_tex(f"{mark} {reason}")) for reason, mark in summary.reasons.items()]
    parts.append("\n".join(f"% {name}: {_line(text)}" for name, text in summary.meanings.items()))
    return "\n\n".join(parts) + "\n"


def _tex(text: str) -> str:
    # TeX would join -- into a dash, and '' or ,, into a quotation mark.
    return re.sub(r"([-',])(?=\1)", r"\1{}", _line(text).translate(str.maketrans(_LATEX)))


def _paragraph(content: str) -> str:
    return f"\\noindent\n{content}\\par\\medskip"


def _tabular(rows: list[list[str]], columns: dict[int, int]) -> str:
    header, *body = (" & ".join(_tex(row[at]) for at in columns) + r" \\" for row in rows)
    alignment = "".join(
        "l" if all(len(row[at]) <= width for row in rows) else f"p{{{width / 2:g}em}}"
        for at, width in columns.items()
    )
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *body]
    return _paragraph("\n".join([*lines, r"\bottomrule", r"\end{tabular}"]))
