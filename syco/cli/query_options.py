"""A query's options and help, as the shell spells them, from its declaration in Python."""

import inspect
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
import xarray as xr

import syco
from syco.errors import SycoError, flag
from syco.queries import registry
from syco.queries.registry import Query
from syco.store.lakes.lake import open_source
from syco.terminal import aligned, wrapped

_PLACEHOLDERS = {int: "INTEGER", float: "NUMBER", str: "TEXT", xr.Dataset: "CUBE"}
_BOOK_CITATION = re.compile(r"\s\[(L\d|section|definition|proposition|the\sbook)\b[^]]*\]", re.I)
_VERBATIM = "\b\n"
"""Click leaves the lines of a paragraph that starts with this as they are."""


def opened(
    cube: str, verdicts: str | None, audit: str | None = None, *, study: str | None = None
) -> xr.Dataset:
    """The cube or the lake that a command names, with any verdicts, scores and audit joined."""
    ds = open_source(cube, study)
    ds = syco.join_verdicts(ds, verdicts) if verdicts else ds
    return syco.join_audit(ds, audit) if audit else ds


def declare_option(query: Query, name: str) -> inspect.Parameter:
    """An option as Typer should offer it: a switch, or text that is None until given."""
    parameter, spelled = query.options.parameters[name], flag(name)
    required = parameter.default is parameter.empty
    meaning = for_shell(query.explain_option(name), query)
    if not required and parameter.default is not None:
        meaning += f" Default: {_spell_default(parameter.default)}."
    kind: Any = str
    if _list_types(parameter.annotation) == [bool]:
        kind, option = bool, typer.Option(f"{spelled}/--no-{spelled[2:]}", help=meaning)
    else:
        option = typer.Option(spelled, metavar=_spell_type(parameter.annotation), help=meaning)
    return parameter.replace(
        kind=parameter.KEYWORD_ONLY,
        annotation=Annotated[kind | None, option],
        default=parameter.empty if required else None,
    )


def parse_options(query: Query, given: Mapping[str, str | bool | None]) -> dict[str, object]:
    """The options that were given, as the values that the query's annotations ask for."""
    options: dict[str, object] = {}
    for name, text in given.items():
        annotation = query.options.parameters[name].annotation
        try:
            if text is not None:
                options[name] = text if isinstance(text, bool) else _parse(text, annotation)
        except ValueError:
            expected = _spell_type(annotation)
            raise SycoError(f"{flag(name)} takes {expected}, not {text!r}.") from None
    return options


def _list_types(annotation: Any) -> list[Any]:
    """The members of a union, without None."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    return [str if member is Any else member for member in members if member is not NoneType]


def _is_list(member: Any) -> bool:
    origin = get_origin(member)
    return isinstance(origin, type) and issubclass(origin, Sequence)


def _parse(text: str, annotation: Any) -> object:
    """`text` as the first type of a union that can take it."""

    def priority(member: Any) -> int:
        if _is_list(member) and "," not in text:
            return 2  # One value is a list only if it can be nothing else.
        return 1 if member is str else 0  # Any text is a str.

    for member in sorted(_list_types(annotation), key=priority):
        with suppress(ValueError):
            return _parse_as(text, member)
    raise ValueError(text)


def _parse_as(text: str, member: Any) -> object:
    if get_origin(member) is Literal:
        return get_args(member)[[str(choice) for choice in get_args(member)].index(text)]
    if _is_list(member):
        return [_parse(part.strip(), get_args(member)[0]) for part in text.split(",")]
    if member is xr.Dataset:
        return open_source(text)
    if member in (int, float, str):
        return member(text)
    raise ValueError(text)


def _spell_type(annotation: Any) -> str:
    """What stands for an option's value in the help, such as NUMBER,..."""
    words: list[str] = []
    for member in _list_types(annotation):
        if get_origin(member) is Literal:
            words += map(str, get_args(member))
        elif _is_list(member):
            words.append(f"{_spell_type(get_args(member)[0])},...")
        elif member in _PLACEHOLDERS:
            words.append(_PLACEHOLDERS[member])
    return "|".join(word for word in words if f"{word},..." not in words)


def _spell_default(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def with_flags(text: str, query: Query) -> str:
    """`text` with the query's options as they are typed: `by="flip"` becomes --by flip."""

    def spell(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in query.options.parameters or name in query.variables:
            return match[0]
        return flag(name) + " " + re.sub(r'["\[\] ]', "", value) if value else flag(name)

    return re.sub(r"`(\w+)(?:=([^`=]+))?`", spell, text)


def for_shell(text: str, query: Query) -> str:
    """`text` for a terminal: without Markdown, or citations such as [section 8.3]."""
    text = re.sub(r"\[([^]]+)\]\([^)\s]+\)", r"\1", _BOOK_CITATION.sub("", text))
    text = with_flags(text.replace("`syco.export`", "--export"), query)
    return re.sub(r"\*\*(\S[^*]*)\*\*", r"\1", text).replace("`", "")


def list_queries() -> str:
    """Each family's queries, with their questions."""
    indent, width = max(map(len, registry.families())) + 4, shutil.get_terminal_size().columns
    lines = []
    for family, subject in registry.FAMILIES.items():
        lines.append(f"{family.capitalize()}: {subject}")
        for query in registry.find_family(family):
            lead = f"  {query.name}".ljust(indent)
            lines.append(wrapped(for_shell(query.summary, query), width, lead))
        lines.append("")
    return "\n".join([*lines, "Start with: syco query revision CUBE. For more: syco query NAME -h"])


def explain_query(query: Query) -> str:
    """The end of a query's help: its variables, and then its method."""
    width = min(shutil.get_terminal_size().columns, 80) - 4
    rows = [(name, for_shell(meaning, query)) for name, meaning in query.list_variables()]
    parts = [f"{_VERBATIM}Variables ({registry.MARKS}):\n{aligned(rows, width)}"]
    for paragraph in for_shell(query.doc, query).split("\n\n")[1:]:
        parts += _to_paragraphs(paragraph)
    return "\n\n".join(parts)


def _to_paragraphs(markdown: str) -> Iterator[str]:
    """A formula as it is, and each row of a table or item of a list as a paragraph."""
    if markdown.startswith("    "):
        yield _VERBATIM + markdown
    elif markdown.startswith("| "):
        header, _, *rows = (line[2:-2].split(" | ") for line in markdown.splitlines())
        for name, *entries in rows:
            said = (f"{key} {entry}" for key, entry in zip(header[1:], entries, strict=True))
            yield f"{name}: {', '.join(said).replace('when otherwise', 'otherwise')}."
    else:
        yield from (" ".join(item.split()) for item in re.split(r"(?m)^- ", markdown) if item)
