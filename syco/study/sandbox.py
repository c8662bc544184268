"""The Jinja that a study may use: no code, no chance, and a bound on the work of each rendering.

Jinja's own sandbox guards attributes, but lets a short template run or grow without end.
"""

import re
from collections.abc import Callable, Iterator, MappingView
from contextvars import ContextVar
from functools import reduce, wraps
from operator import mod, mul
from typing import Any

from jinja2 import StrictUndefined, TemplateError, nodes
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from syco.study.values import EMPTY, TESTS, Number
from syco.tables.fields import as_json, as_typed

MESSAGES = re.compile(
    r"""\[\s*\{(?=.*?["'](?:role|from|type)["']: ?["'](?:system|developer|user|human)["'])""",
    re.DOTALL,
)
USE_MESSAGES = (
    "this prints a list of messages as JSON. For a chat log, write `messages: COLUMN` in place "
    "of `question`"
)
MAX_OUTPUT = 1_000_000
"""Characters from one rendering."""
MAX_WORK = 10_000_000
"""Characters handled in one rendering."""
_STEP = 100
"""What a pass of a loop, or a list, counts for in characters."""
_BUDGET = ContextVar[list[int]]("budget")
_GROWING = re.compile(
    "batch|center|expandtabs|format.*|indent|join|[lr]just|mod|mul|replace|slice|translate|wordwrap|zfill"
)
"""The functions whose result may be far larger than their arguments."""
_REFUSED = nodes.Macro, nodes.CallBlock, nodes.FilterBlock, nodes.AssignBlock, nodes.Pow
_OUTSIDE = nodes.Block, nodes.Extends, nodes.Include, nodes.Import, nodes.FromImport
_MADE = nodes.Filter, nodes.Call, nodes.BinExpr, nodes.Concat, nodes.Getitem, nodes.Getattr


def require_short(characters: int) -> None:
    if characters > MAX_OUTPUT:
        raise TemplateError(f"the text would pass the limit of {MAX_OUTPUT:,} characters")


def _size(value: Any) -> int:
    if isinstance(value, str | bytes | range):
        return len(value)
    if isinstance(value, list | tuple | dict | MappingView):
        items: Any = value.items() if isinstance(value, dict) else value
        return _STEP + sum(map(_size, items))
    return value.bit_length() ** 2 // 64 + 1 if isinstance(value, int) else 1


def _spend(value: Any, extra: int = 1) -> Any:
    if isinstance(value, Iterator) and not isinstance(value, LoopContext):
        return _spend([_spend(item) for item in value])
    budget = _BUDGET.get()
    budget[0] -= (len(value) if isinstance(value, str) else _size(value)) + extra
    if budget[0] < 0:
        raise TemplateError("the template loops too long or builds too much text")
    return value


def _bounded(name: str, function: Any, *own: Any) -> Any:
    """`function`, refused beforehand if it could fill the memory. `own` is a method's object."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        values = [*own, *args, *kwargs.values()]
        sizes = [abs(v) if isinstance(v, int) else _size(v) for v in values]
        if name in ("format", "format_map", "mod") and isinstance(values[0], str):
            # A width is written in the format, or taken from the values by * or nested braces.
            spec = str(values) if re.search(r"[*]|{[^}]*{", values[0]) else values[0]
            widest = max(*map(int, re.findall(r"\d+", spec)), *map(_size, values), 1)
            sizes = [values[0].count("%") + values[0].count("{"), widest]
        elif (
            name == "replace"
            and len(texts := [v for v in values if isinstance(v, str)]) == 3
            and not kwargs
        ):
            sizes = [texts[0].count(texts[1]), len(texts[2])]
        elif all(isinstance(value, int | float) for value in values):
            sizes = []
        second, largest = sorted([1, 1, *sizes])[-2:]
        require_short(largest * second // 100)
        return _spend(function(*args, **kwargs))

    return call if _GROWING.fullmatch(name) else function


class _CostCounter(NodeTransformer):
    """Charges for every value that is read or made, and for every pass of a loop."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        if isinstance(node, _REFUSED + _OUTSIDE) or getattr(node, "recursive", False):
            raise TemplateError("macros, blocks, includes, recursion and ** are not available")
        node = super().generic_visit(node)
        if isinstance(node, nodes.Compare):
            lefts = [node.expr, *(operand.expr for operand in node.ops)]
            tests: list[nodes.Expr] = [
                nodes.Test(left, o.op, [o.expr], [], None, None, lineno=node.lineno)
                for left, o in zip(lefts, node.ops, strict=False)
            ]
            return reduce(nodes.And, tests)
        if isinstance(node, nodes.For):
            node.test = _charged(node.test or nodes.Const(True), _STEP)
        if isinstance(node, (*_MADE, nodes.Name)) and getattr(node, "ctx", "load") == "load":
            return _charged(node, 1)
        return node


def _charged(node: nodes.Node, extra: int) -> nodes.Node:
    return nodes.Filter(node, "_spend", [nodes.Const(extra)], [], None, None, lineno=node.lineno)


def _sum(items: Any, attribute: Any = None) -> Any:
    """Of numbers only: adding up lists takes time that grows with the square."""
    return sum(item if attribute is None else item[attribute] for item in items)


def _index(obj: Any, argument: Any) -> int | None:
    """`argument` as a place in `obj`, if that has places and this is a whole number."""
    if not isinstance(obj, str | list | tuple) or not isinstance(argument, str | int):
        return None
    return int(argument) if re.fullmatch(r"-?\d+", str(argument)) else None


def _within(items: Any, index: int) -> int:
    if not 0 <= index < len(items):
        hint = (
            "If it means that there is none, write `{{ ... if COLUMN | int >= 0 else '' }}`"
            if index < 0
            else "If the column counts from 1, write `[COLUMN | int - 1]`"
        )
        raise TemplateError(f"the index {index} is not from 0 to {len(items) - 1}. {hint}")
    return index


def _item(obj: Any, argument: Any) -> Any:
    index = _index(obj, argument)
    return ENVIRONMENT.getitem(obj, argument if index is None else _within(obj, index))


class CheckedIndices(NodeTransformer):
    """An index that comes from the row must point at an item, counting from the start."""

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        varies = isinstance(node.arg, nodes.Name) or node.arg.find(nodes.Name)
        if not varies or isinstance(node.arg, nodes.Slice):
            return node
        return nodes.Filter(node.node, "_item", [node.arg], [], None, None, lineno=node.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset("*%")

    def getattr(self, obj: Any, attribute: str) -> Any:
        is_key = isinstance(obj, dict) and attribute in obj
        if (
            isinstance(obj, str | list | dict | LoopContext)
            and hasattr(obj, attribute)
            and not is_key
        ):
            return _bounded(attribute, super().getattr(obj, attribute), obj)
        return self.getitem(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(argument, str) and (index := _index(obj, argument)) is not None:
            # In a table, -1 is the usual mark of a missing label.
            argument = index if index >= 0 else _within(obj, index)
        elif isinstance(argument, Number) and isinstance(obj, dict) and argument not in obj:
            argument = argument.value
        try:
            value = obj[argument]
        except IndexError:
            return EMPTY  # The fourth choice of a question that has three.
        except (TypeError, KeyError):
            return self.undefined(obj=obj, name=argument)
        return EMPTY if value is None or (isinstance(value, str) and len(value) == 0) else value


def _listed(value: Any) -> str:
    """A list of options as JSON. An empty field among them leaves the others as they are."""
    is_list = isinstance(value, list | tuple)
    return as_json([None if item is EMPTY else item for item in value] if is_list else value)


def _printed(value: Any) -> Any:
    if isinstance(value, list) and MESSAGES.match(as_json(value[:1])):
        raise TemplateError(USE_MESSAGES)
    return value


ENVIRONMENT = _Sandbox(
    undefined=StrictUndefined, optimized=False, keep_trailing_newline=True, finalize=_printed
)
ENVIRONMENT.tests |= TESTS
ENVIRONMENT.globals = {"range": ENVIRONMENT.globals["range"]}
ENVIRONMENT.binop_table |= {"*": _bounded("mul", mul), "%": _bounded("mod", mod)}
_FILTERS: dict[str, Any] = ENVIRONMENT.filters
ENVIRONMENT.filters = {
    name: _bounded(name, function)
    for name, function in _FILTERS.items()
    if name not in ("attr", "pprint", "random", "striptags", "urlize")
} | {
    "_spend": _spend,
    "round": lambda number, digits=0: round(float(number), digits),
    "sum": _sum,
    "_item": _item,
    "_listed": _listed,
    "tojson": as_typed,
    # Jinja's own turn any text that is not a number into 0.
    "int": lambda value: int(float(value)),
    "float": float,
}


def compiled(tree: nodes.Template) -> Callable[[dict[str, Any]], str]:
    """A function from the template's variables to its text."""
    tree = _CostCounter().visit(tree)
    run = ENVIRONMENT.from_string(tree.set_environment(ENVIRONMENT)).root_render_func

    def render(variables: dict[str, Any]) -> str:
        _BUDGET.set([MAX_WORK])
        texts, size = [], 0
        for text in run(Context(ENVIRONMENT, ENVIRONMENT.globals | variables, None, {})):
            require_short(size := size + len(text))
            texts.append(text)
        return "".join(texts)

    return render
