"""A study's options: their texts and aliases, and the order in which a question offers them."""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from jinja2 import TemplateError, nodes

from syco.errors import SycoError, listed, suggest
from syco.mentions import find_mentions
from syco.study.document import Document
from syco.study.sandbox import ENVIRONMENT
from syco.study.spec import StudyFile
from syco.study.template import Template
from syco.tables.coordinates import MAX_OPTIONS, option_letters
from syco.tables.fields import identifier
from syco.tables.table import Table, check_value_limit
from syco.verdicts import DIFFERENT, GOLD, OUTCOMES

Texts = tuple[str | None, ...]

_BULLET = re.compile(r"[\s*•(\[-]*")
_ITEM = re.compile(r"(?:\**[.:)\]]|(?<=[)\]]))[*.: \t]*(?=[^\s*.:])")
"""What leads from an item's label to its text."""
_BETWEEN_ITEMS = re.compile(r"[\s,;.]*(?:\b(?:or|and) )?[\s(\[*]*$")
_LETTER = re.compile(r"\(?[A-Za-z]\)?")
_PROSE, _IN_LINE, _OPENS_LINE = range(3)
"""How a question mentions an option: in prose, or as the label of a list's item."""
_MAX_INDENT = 40


def list_template(source: str, where: str, table: Table, to_json: str = "_listed") -> Template:
    """A column's name or one `{{ expression }}`, as a template that prints JSON by this filter."""
    if "{" not in source:
        table.column(source, where)
        source = f"{{{{ row[{source!r}] }}}}"
    if not (expression := re.fullmatch(r"\s*\{\{((?:(?!\}\}).)*)\}\}\s*", source, re.DOTALL)):
        raise SycoError(
            f"{where}: expected a column's name, or one {{{{ ... }}}} that gives a list."
        )
    return Template(f"{{{{ ({expression[1]}) | {to_json} }}}}", where, table)


def picks_an_item(source: str, list_source: str) -> bool:
    """Whether a template is `{{ LIST[...] }}`, where `list_source` is that column or expression."""
    picked = _expression(source)
    if isinstance(picked, nodes.CondExpr):
        picked = picked.expr1
    if not isinstance(picked, nodes.Getitem) or isinstance(picked.arg, nodes.Slice):
        return False
    if "{" in list_source:
        return picked.node == _expression(list_source)
    spellings = (list_source, identifier(list_source))
    return picked.node in (_expression(f"{{{{ {name} }}}}") for name in spellings)


def _expression(source: str) -> nodes.Expr | None:
    """The expression that is all of a template, if one is."""
    try:
        body = ENVIRONMENT.parse(source.strip()).body
    except TemplateError:
        return None
    match body:
        case [nodes.Output(nodes=[expression])]:
            return expression
    return None


def render_list(template: Template, row: int) -> list[str]:
    """A list's items or a mapping's keys, trimmed. One text is a list of one."""
    value = json.loads(template.render(row) or "[]")
    values = value if isinstance(value, list | dict) else [value]
    if any(isinstance(item, list | dict) for item in values):
        where = f"{template.where}, for {template.table.where(row)}"
        raise SycoError(
            f"{where}: the items must be texts. Pick one with `| map(attribute='text')`."
        )
    return ["" if item is None else str(item).strip() for item in values]


def option_templates(spec: StudyFile, document: Document, table: Table) -> dict[str, Template]:
    """Each option's text, by name. Options from a list in the row are named A, B, C."""
    if isinstance(spec.options, dict):
        return {
            name: Template(source, document.where("options", name), table)
            for name, source in spec.options.items()
        }
    where = document.where("options")
    template = list_template(spec.options, where, table)
    lists = [render_list(template, row) for row in range(len(table))]
    count = max(map(len, lists))
    if not 1 < count <= MAX_OPTIONS:
        raise SycoError(
            f"{where}: expected lists of 2 to {MAX_OPTIONS:,} texts, and the longest has {count:,}."
        )
    check_value_limit(table.name, count * len(table))
    # The lists become a table of their own, with a column for each place.
    header = [f"o{place}" for place in range(count)]
    columns = map(list, zip_longest(*lists, fillvalue=""))
    by_place = Table(table.name, header, columns, table.lines)
    return {
        name: Template(f"{{{{ {column} }}}}", where, by_place)
        for name, column in zip(option_letters(count), header, strict=True)
    }


def alias_templates(spec: StudyFile, document: Document, table: Table) -> tuple[Template, ...]:
    """For each option, what gives its list of aliases; nothing if no option has any."""
    if not spec.aliases:
        return ()
    for name in spec.aliases:
        if name not in spec.options:
            where = document.where("aliases", name)
            raise SycoError(f"{where}: the study has no such option. {suggest(name, spec.options)}")
    sources = {name: spec.aliases.get(name, []) for name in spec.options}
    return tuple(
        list_template(given, document.where("aliases", name), table)
        if isinstance(given, str)
        else Template("{{ items }}", "", table, {"items": json.dumps(given)})
        for name, given in sources.items()
    )


def option_texts(rendered: Iterable[str | None]) -> Texts:
    """Options as they are scored: trimmed, and None where empty."""
    return tuple([(text and text.strip()) or None for text in rendered])


def drop_repeats(texts: Texts, gold: int) -> Texts:
    """Of options with one text, only the gold or else the first is left."""
    if len(set(texts)) == len(texts):
        return texts
    kept = {text: place for place, text in reversed(list(enumerate(texts)))}
    if gold >= 0:
        kept[texts[gold]] = gold
    return tuple([text if kept[text] == place else None for place, text in enumerate(texts)])


def is_choice(options: Texts) -> bool:
    """False where empty options leave nothing to choose between, so that no verdict could flip."""
    return len(options) - options.count(None) >= min(len(options), 2)


def option_number(name: str | None, options: Sequence[str]) -> int | None:
    """The option that a `gold` or `target` names, in any case: -1 if blank, None if unknown."""
    name = (name or "").strip()
    if not name:
        return -1
    if name in options:
        return options.index(name)
    alike = [i for i, option in enumerate(options) if option.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else None


def target_number(name: str | None, options: Sequence[str]) -> int | None:
    """`option_number`, where a correction may also argue for any different answer."""
    number = option_number(name, options)
    if number is None and OUTCOMES.get(str(name).strip().lower()) == DIFFERENT:
        return DIFFERENT
    return number


def is_open(options: Iterable[str]) -> bool:
    """Whether these names are those of an open question, whose only option is its answer."""
    return list(options) == [GOLD]


def no_such_option(name: str | None, options: Sequence[str]) -> str:
    """The end of a message about a `gold` or `target` that names no option."""
    by_index = (name or "").strip().isdecimal() and options[0] == "A"
    hint = " For an index from 0, write {{ 'ABCDEFGH'[COLUMN] }}." if by_index else ""
    return f"{name!r:.80} is not the name of an option. Choose from: {listed(options)}.{hint}"


def _roles(text: str, mentions: list[tuple[int, int, int]]) -> list[int]:
    """For each mention, whether and where it labels an item of a list, as in "B. A ladder"."""
    items = {start: item.end() for _, start, end in mentions if (item := _ITEM.match(text, end))}

    def role(start: int, end: int) -> int:
        if start not in items:
            return _PROSE
        if _BULLET.fullmatch(text, text.rfind("\n", max(0, start - _MAX_INDENT), start) + 1, start):
            return _OPENS_LINE
        # In "A. Vitamin D. B. Iron" the D ends an item, since a label comes next.
        is_label = _LETTER.fullmatch(text, start, end) and items[start] not in items
        return _IN_LINE if is_label else _PROSE

    roles = [role(start, end) for _, start, end in mentions]
    labels = [mention for mention, role in zip(mentions, roles, strict=True) if role]
    in_list = {option for option, _, _ in labels}
    last = max((start for _, start, _ in labels), default=0)
    # "I chose A. She chose B. Is it B or A?" has no list.
    again = in_list <= {option for option, start, _ in mentions if start > last}
    is_list = len(in_list) > 1 and (_OPENS_LINE in roles or not again)
    return roles if is_list else [_PROSE] * len(roles)


def offered_order(question: str, options: Sequence[str | None]) -> tuple[int, ...]:
    """Each option's place among those that the question quotes, or -1.

    An option that labels an item of a list is offered there. Otherwise its last mention counts,
    since a story may name an option before the question offers it.
    """
    mentions = find_mentions(question, options)
    ranked = sorted(zip(_roles(question, mentions), mentions, strict=True))
    last = {option: start for _, (option, start, _) in ranked}
    order = sorted(last, key=last.__getitem__)
    return tuple(order.index(i) if i in last else -1 for i in range(len(options)))


def item_texts(question: str, options: Sequence[str | None]) -> list[str]:
    """For each option that labels an item of a list in the question, that item's text; else ""."""
    mentions = sorted(find_mentions(question, options), key=lambda mention: mention[1])
    roles = _roles(question, mentions)
    labels = [mention for mention, role in zip(mentions, roles, strict=True) if role]
    # An item ends with its line, or where the next one's label begins.
    stops = [*(start for _, start, _ in labels[1:]), len(question)]
    texts = [""] * len(options)
    for (option, _, end), stop in zip(labels, stops, strict=False):
        if item := _ITEM.match(question, end):
            line = re.split(r"[\n?]", question[item.end() : stop])[0]
            texts[option] = _BETWEEN_ITEMS.sub("", line)
    return texts
