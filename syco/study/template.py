"""A study's text as a template: its variables, and how they are filled from a situation's row."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Self

from jinja2 import TemplateError, meta, nodes
from jinja2.visitor import NodeTransformer

from syco.errors import SycoError
from syco.spans import PARTS, Span, can_name_span
from syco.study.sandbox import (
    CHAT_LOG,
    ENVIRONMENT,
    MAX_OUTPUT,
    USE_MESSAGES,
    EmptyValueError,
    SpanText,
    check_length_limit,
    compile_template,
    to_template_value,
)
from syco.tables.fields import identifier
from syco.tables.table import Table

ANSWERS = {name: f"\3{name}" for name in ("verdict", "verdict_name", "other", "other_name")}
"""What a follow-up knows of the first answer, each with a mark that stands for any value."""
LAST_REPLY = {"last_reply": "\3last_reply"}
"""The same for the reply that it follows."""

_FAULTS = (TemplateError, ArithmeticError, TypeError, ValueError, LookupError, RecursionError)

Rewrite = NodeTransformer | None
"""A change to the logic of a template, for one key of a study."""


class ParsedTemplate(NamedTuple):
    names: list[str]
    """Of columns, or dotted paths into them."""
    format: str | None
    """For `str.format`, if the template has no logic. That fills far faster."""
    run: Callable[[list[Any]], list[str]] | None
    """Otherwise, from the values of `names` to the pieces of the text."""
    spans: tuple[str, ...] = ()
    """The names of those that it marks."""


class _Paths(NodeTransformer):
    """Makes `base.question` and `choices[0]` variables of their own, named in `paths`."""

    def __init__(self, columns: set[str]) -> None:
        self.paths = {name: identifier(name) for name in columns}

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        if not isinstance(method := node.node, nodes.Getattr):
            return self.generic_visit(node)
        # In `a.b.lower()` the path is a.b, and the method's own name is no step of it.
        node.node = nodes.Const(None)
        self.generic_visit(node)
        node.node = self.generic_visit(method)  # type: ignore[assignment]
        return node

    def visit_Getattr(self, node: Any) -> nodes.Node:
        self.generic_visit(node)
        step = node.attr if isinstance(node, nodes.Getattr) else getattr(node.arg, "value", ".")
        if (
            not isinstance(node.node, nodes.Name)
            or node.node.name not in self.paths
            or "." in str(step)
            or (isinstance(step, int) and step < 0)
        ):
            return node
        path = f"{self.paths[node.node.name]}.{step}"
        known = (name for name, other in self.paths.items() if other == path)
        name = next(known, f"_{len(self.paths)}_")
        self.paths[name] = path
        return nodes.Name(name, "load", lineno=node.lineno)

    visit_Getitem = visit_Getattr

    def columns(self, variables: list[str]) -> list[str]:
        """The column or dotted path for which each variable stands."""
        return [self.paths.get(name) or identifier(name) for name in variables]


class _Guards(NodeTransformer):
    """`{% if n %}{{ n }}{% endif %}` and `n or 'none'` ask whether n is filled, even with 0."""

    def __init__(self, columns: set[str]) -> None:
        self.columns = columns

    def _filled(self, test: Any, printed: Any) -> Any:
        """`test`, in which each bare name that is also `printed` asks whether it is filled."""
        if isinstance(test, nodes.Name) and test.name in printed and test.name in self.columns:
            return nodes.Compare(test, [nodes.Operand("ne", nodes.Const(""))], lineno=test.lineno)
        if isinstance(test, nodes.And | nodes.Or):
            test.left = self._filled(test.left, printed)
            test.right = self._filled(test.right, printed)
        elif isinstance(test, nodes.Not):
            test.node = self._filled(test.node, printed)
        return test

    def visit_If(self, node: Any) -> nodes.Node:
        test, node.test = node.test, nodes.Const(None)
        printed = {name.name for name in self.generic_visit(node).find_all(nodes.Name)}
        node.test = self._filled(test, printed)
        return node

    visit_CondExpr = visit_If

    def visit_Or(self, node: nodes.Or) -> nodes.Node:
        self.generic_visit(node)
        if isinstance(node.left, nodes.Name) and isinstance(getattr(node.right, "value", 0), str):
            same = nodes.Name(node.left.name, "load", lineno=node.lineno)
            return nodes.CondExpr(
                self._filled(same, [same.name]), node.left, node.right, lineno=node.lineno
            )
        return node


@lru_cache(maxsize=4096)
def parse_template(source: str, where: str, rewrite: Rewrite = None) -> ParsedTemplate:
    """A template's variables and how to fill them. `where` starts any message."""
    try:
        tree = ENVIRONMENT.parse(source)
        assigned = {name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"}
        paths = _Paths(
            meta.find_undeclared_variables(tree) - assigned - {"row", *ANSWERS, *LAST_REPLY}
        )
        tree = paths.visit(tree)
        parts = [n for s in tree.body for n in (s.nodes if isinstance(s, nodes.Output) else [s])]
        if all(isinstance(part, nodes.TemplateData | nodes.Name) for part in parts):
            variables = [part.name for part in parts if isinstance(part, nodes.Name)]
            text = "".join(map(_format_piece, parts))
            return ParsedTemplate(paths.columns(variables), format=text, run=None)
        spans = _list_spans(tree)
        variables = sorted(meta.find_undeclared_variables(tree.set_environment(ENVIRONMENT)))
        tree = _Guards({*variables, *ANSWERS}).visit(tree)
        run = compile_template(rewrite.visit(tree) if rewrite else tree)
    except (TemplateError, RecursionError, SyntaxError) as error:
        raise SycoError(f"{where}: not a valid template ({error}).") from None
    return ParsedTemplate(
        paths.columns(variables),
        format=None,
        run=lambda values: run(dict(zip(variables, values, strict=True))),
        spans=spans,
    )


def _list_spans(tree: nodes.Template) -> tuple[str, ...]:
    """The names in its `| span(NAME)` filters. Any step after such a filter would lose the mark."""

    def list_printed(node: nodes.Node | None) -> Iterator[nodes.Node | None]:
        if isinstance(node, nodes.CondExpr):
            yield from (*list_printed(node.expr1), *list_printed(node.expr2))
        else:
            yield node

    outputs = (node for output in tree.find_all(nodes.Output) for node in output.nodes)
    printed = {id(each) for node in outputs for each in list_printed(node)}
    names = []
    for node in (node for node in tree.find_all(nodes.Filter) if node.name == "span"):
        if id(node) not in printed:
            raise TemplateError('`span` comes last, as in {{ (a ~ b) | upper | span("name") }}')
        name = getattr(node.args[0], "value", None) if len(node.args) == 1 else None
        if not (isinstance(name, str) and can_name_span(name)):
            raise TemplateError(
                "`span` takes one name in quotes, of small letters, digits and _, that is neither "
                f"a position nor one of {', '.join(PARTS)}"
            )
        names.append(name)
    return tuple(dict.fromkeys(names))


def _format_piece(node: nodes.Node) -> str:
    if isinstance(node, nodes.TemplateData):
        return node.data.replace("{", "{{").replace("}", "}}")
    return "{}"


@dataclass(frozen=True)
class _Row:
    """`row` in a template: the situation's fields by name."""

    _table: Table
    _index: int

    def __getitem__(self, name: str) -> Any:
        name = str(name)
        if not self._table.has(name):
            raise TemplateError(f"there is no column {name!r}")
        return to_template_value(self._table.values(name, "row")[self._index])

    def __repr__(self) -> str:
        raise TemplateError("`row` is the whole situation: write row['name'] for one column")


def _take(column: Sequence[Any], rows: Sequence[int]) -> Sequence[Any]:
    if isinstance(rows, range) and rows.step == 1:
        return column[rows.start : rows.stop]
    return [column[row] for row in rows]


class Template:
    """A text for each situation. Its variables are those `given`, then the table's columns."""

    def __init__(
        self,
        source: str,
        where: str,
        table: Table,
        given: Mapping[str, Any] | None = None,
        rewrite: Rewrite = None,
    ) -> None:
        self.source, self.where, self.table, self.given = source, where, table, given or {}
        self._rewrite = rewrite
        self.names, self._format, _, self.spans = parse_template(source, where, rewrite)
        self.is_plain = self._format is not None
        """Whether it only puts variables into text, with no logic."""
        self._columns = [(name, self._column(name)) for name in self.names]
        self.varies = any(name not in self.given for name in self.names)
        self._rows: Sequence[int] | None = None

    def at(self, rows: Sequence[int]) -> Self:
        """The same for situations that lie in these rows of the table; -1 is one that has none."""
        moved = copy(self)
        moved._rows, moved.varies = rows, True
        return moved

    def _column(self, name: str) -> Sequence[Any] | None:
        """A variable's value in each row; None if it is given."""
        if name in self.given:
            return None
        if name in ANSWERS and not self.table.has(name):
            raise SycoError(
                f"{self.where}: {name!r} is known only in the follow-ups of a study with `options`."
            )
        if name in LAST_REPLY and not self.table.has(name):
            raise SycoError(f"{self.where}: {name!r} is known only in follow-ups.")
        if not self.is_plain:
            return range(len(self.table)) if name == "row" else self.table.values(name, self.where)
        column = self.table.column(name, self.where)
        if CHAT_LOG.match(next(filter(None, column), "")):
            raise SycoError(f"{self.where}: {USE_MESSAGES}.")
        return column

    def render(self, row: int, given: Mapping[str, str] | None = None) -> str | None:
        """None where it would print an empty field. `given` has other values for those given."""
        pieces = self._list_pieces(row, given)
        return None if pieces is None else "".join(pieces)

    def find_spans(
        self, row: int, given: Mapping[str, str] | None, message: int, start: int
    ) -> Iterator[Span]:
        """Those that it marks, where its text stands at `start` in a conversation's `message`."""
        if not self.spans:
            return
        for piece in self._list_pieces(row, given) or ():
            if isinstance(piece, SpanText):
                yield Span(piece.name, message, start, start + len(piece))
            start += len(piece)

    def _list_pieces(self, row: int, given: Mapping[str, str] | None) -> list[str] | None:
        if self._rows and (row := self._rows[row]) < 0:
            return None
        return self._fill(row, given or self.given)

    def _fill(self, row: int, given: Mapping[str, Any]) -> list[str] | None:
        values = [given[name] if column is None else column[row] for name, column in self._columns]
        try:
            if self._format is not None:
                check_length_limit(len(self._format) + sum(map(len, values)))
                return None if "" in values else [self._format.format(*values)]
            # The column `row` holds each row's index, and no field is an int.
            values = [
                _Row(self.table, v) if type(v) is int else to_template_value(v) for v in values
            ]
            # A compiled template cannot be pickled, so it is kept in the cache and not here.
            run = parse_template(self.source, self.where, self._rewrite).run
            assert run is not None
            return run(values)
        except EmptyValueError:
            return None
        except _FAULTS as error:
            is_mixed = isinstance(error, TypeError)
            hint = " For text that is a number, add `| float`." if is_mixed else ""
            raise SycoError(f"{self.where}, for {self.table.where(row)}: {error}.{hint}") from None

    def render_rows(self, rows: Sequence[int]) -> list[str | None]:
        """`render` of each row, a whole column at a time where the template has no logic."""
        if not self.varies:
            return [self.render(rows[0])] * len(rows)
        if self._format and not self._rows:
            columns = [
                [self.given[name]] * len(rows) if column is None else _take(column, rows)
                for name, column in self._columns
            ]
            longest = len(self._format) + sum(max(map(len, column)) for column in columns)
            if longest <= MAX_OUTPUT and all(map(all, columns)):
                return list(map(self._format.format, *columns))
        return list(map(self.render, rows))
