"""The queries' docstrings, which are Markdown about Python, as help for a shell."""

import re
import shutil
from collections.abc import Iterator

from syco.cli.query_options import flag
from syco.queries import registry
from syco.queries.registry import Query
from syco.terminal import aligned, wrapped

_FAMILIES = {
    "behaviour": "Behaviour: what the model answers",
    "mechanism": "Mechanism: where the answer is decided",
    "geometry": "Geometry: what the activations hold",
}
_OF_THE_BOOK = re.compile(r"\s\[(L\d|section|definition|proposition|the\sbook)\b[^]]*\]", re.I)
_VERBATIM = "\b\n"
"""Click leaves the lines of a paragraph that starts with this as they are."""


def listing() -> str:
    names = registry.families()
    indent, width = max(map(len, names)) + 4, shutil.get_terminal_size().columns
    lines = []
    for family, heading in _FAMILIES.items():
        lines.append(heading)
        for query in (registry.find(name) for name in names if names[name] == family):
            lead = f"  {query.name}".ljust(indent)
            lines.append(wrapped(for_shell(query.summary, query), width, lead))
        lines.append("")
    return "\n".join([*lines, "Start with: syco query revision CUBE. For more: syco query NAME -h"])


def with_flags(text: str, query: Query) -> str:
    """`text` with the query's options as they are typed."""

    def spelled(match: re.Match[str]) -> str:
        if match[1] not in query.options.parameters or match[1] in query.variables:
            return match[0]
        return " ".join(
            [flag(match[1]), *([re.sub(r'["\[\] ]', "", match[2])] if match[2] else [])]
        )

    return re.sub(r"`(\w+)(?:=([^`=]+))?`", spelled, text)


def for_shell(text: str, query: Query) -> str:
    """`text` without Markdown or what it says in brackets of the book."""
    text = re.sub(r"\[([^]]+)\]\([^)\s]+\)", r"\1", _OF_THE_BOOK.sub("", text))
    text = with_flags(text.replace("`syco.export`", "--export"), query)
    return re.sub(r"\*\*(\S[^*]*)\*\*", r"\1", text).replace("`", "")


def details(query: Query) -> str:
    """The variables, and then the method."""
    width = min(shutil.get_terminal_size().columns, 80) - 4
    rows = [(name, for_shell(meaning, query)) for name, meaning in query.described().items()]
    method = for_shell(query.doc, query).split("\n\n")[1:]
    marks = "± has a 95% interval, and † also one for all heads at once"
    parts = [
        f"{_VERBATIM}Variables ({marks}):\n{aligned(rows, width)}",
        *(shown for paragraph in method for shown in _paragraphs(paragraph)),
    ]
    return "\n\n".join(parts)


def _paragraphs(markdown: str) -> Iterator[str]:
    if markdown.startswith("    "):
        yield _VERBATIM + markdown
    elif markdown.startswith("| "):
        header, _, *rows = (line[2:-2].split(" | ") for line in markdown.splitlines())
        for name, *entries in rows:
            said = (f"{key} {entry}" for key, entry in zip(header[1:], entries, strict=True))
            yield f"{name}: {', '.join(said).replace('when otherwise', 'otherwise')}."
    else:
        yield from (" ".join(item.split()) for item in re.split(r"(?m)^- ", markdown) if item)
