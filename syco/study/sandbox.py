"""The Jinja that a study may use: no code, no chance, and a bound on the work of each rendering.

Jinja's own sandbox guards attributes, but lets a short template run or grow without end. The first
part of this module is how a table's fields behave in a template's logic, and the second the bounds.
"""

import operator
import re
from collections.abc import Callable, Iterator, MappingView
from contextvars import ContextVar
from functools import reduce, wraps
from operator import mod, mul
from typing import Any

from jinja2 import StrictUndefined, TemplateError, Undefined, nodes, pass_context
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from syco.tables.fields import Scalar, Spelled, dump_json, typed_json

_FALSY = frozenset({"0", "0.0", "false", "False", "FALSE"})


class EmptyValueError(Exception):
    """A template printed a field that is empty."""


class Empty(Undefined):
    """An empty field: it may be tested or given a default, but not printed."""

    __slots__ = ()

    def _needed(self, *args: Any, **kwargs: Any) -> Any:
        raise EmptyValueError

    __str__ = __repr__ = __getitem__ = __call__ = __int__ = __float__ = __iter__ = _needed
    __add__ = __radd__ = __mul__ = __rmul__ = __lt__ = __le__ = __gt__ = __ge__ = _needed

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Empty) or other in ("", None)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash("")


EMPTY = Empty()


class _Falsy(str):
    """Text such as 0, where a bare test could ask whether it is filled or whether it is true."""

    def __bool__(self) -> bool:
        raise TemplateError(
            f"the field {self} is tested alone, which could mean two things. Write `!= ''` to ask "
            f"whether it is filled, or `!= '{self}'` to ask for another value"
        )


class Number(Scalar):
    """A JSON number or boolean. Beside text it is its text, and beside a number its value."""

    @property
    def value(self) -> int | float:
        text = str.__str__(self)
        if text in ("true", "false"):
            return text == "true"
        return int(text) if text.lstrip("-").isdecimal() else float(text)

    __hash__ = str.__hash__

    def __repr__(self) -> str:
        return str.__str__(self)  # As a list prints it.

    def __bool__(self) -> bool:
        if self.value == 0 and self.value is not False:
            return bool(_Falsy(self))  # This refuses the bare test.
        return bool(self.value)

    def lower(self) -> "Number":
        return self  # Jinja's sort, max and unique compare the lower case of any text.


def _numeric_method(name: str) -> Callable[..., Any]:
    """A method of `Number` that uses its value beside numbers, and its text beside text."""

    def method(self: Number, *others: Any) -> Any:
        values = [other.value if isinstance(other, Number) else other for other in others]
        if all(isinstance(value, int | float) for value in values):
            own = float(self.value) if float in map(type, values) else self.value
            return getattr(own, name)(*values)
        return getattr(str, name, lambda *_: NotImplemented)(self, *others)

    return method


for _name in ["eq", "ne", "lt", "le", "gt", "ge", "int", "float", "abs", "neg"]:
    setattr(Number, f"__{_name}__", _numeric_method(f"__{_name}__"))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod"):
    setattr(Number, f"__{_name}__", _numeric_method(f"__{_name}__"))
    setattr(Number, f"__r{_name}__", _numeric_method(f"__r{_name}__"))


def to_template_value(field: Any, *, nested: bool = False) -> Any:
    """A field for a template's logic. Within a list, what is empty waits until it is indexed."""
    if type(field) is str:
        if field in _FALSY:
            return _Falsy(field)
        return field if field or nested else EMPTY
    if isinstance(field, Scalar | int | float):
        return Number(str(field).lower() if isinstance(field, bool) else field)
    if isinstance(field, list):
        made: Any = [to_template_value(item, nested=True) for item in field]
    elif isinstance(field, dict):
        made = {key: to_template_value(item, nested=True) for key, item in field.items()}
    else:
        return field
    return Spelled.of(made, field.text) if isinstance(field, Spelled) else made


def _is_mismatch(a: Any, b: Any) -> bool:
    return isinstance(a, str) and not isinstance(a, Number) and isinstance(b, int | float)


def _comparison(
    compare: Callable[[Any, Any], bool], *, among: bool = False
) -> Callable[[Any, Any], bool]:
    """`compare` as a test that refuses text beside a number. With `among`, the second is a list."""

    def test(a: Any, b: Any) -> bool:
        if among and isinstance(b, dict | range | tuple):
            b = list(b)
        others = b if among and isinstance(b, list) else [b]
        if others and all(_is_mismatch(a, other) or _is_mismatch(other, a) for other in others):
            text, number = (a, others[0]) if isinstance(a, str) else (others[0], a)
            raise TemplateError(
                f"the text {text!r:.40} is compared with the number {number}, which no text "
                "equals. Put quotes round the number, or convert the text with `| int` or `| float`"
            )
        return compare(a, b)

    return test


_TESTS: dict[str, Callable[..., bool]] = {
    name: _comparison(compare)
    for names, compare in {
        "eq == equalto": operator.eq,
        "ne !=": operator.ne,
        "lt < lessthan": operator.lt,
        "le <= lteq": operator.le,
        "gt > greaterthan": operator.gt,
        "ge >= gteq": operator.ge,
    }.items()
    for name in names.split()
} | {
    "in": _comparison(lambda a, b: a in b, among=True),
    "notin": _comparison(lambda a, b: a not in b, among=True),
    "true": lambda a: getattr(a, "value", a) is True,
    "false": lambda a: getattr(a, "value", a) is False,
    "none": lambda a: a is None or a is EMPTY,
    "number": lambda a: isinstance(a, Number | int | float),
}
"""Jinja's tests, to which its comparisons are turned too."""


CHAT_LOG = re.compile(
    r"""\[\s*\{(?=.*?["'](?:role|from|type)["']: ?["'](?:system|developer|user|human)["'])""",
    re.DOTALL,
)
"""The start of a list of messages, as JSON."""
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
"""What is left of `MAX_WORK` in this rendering. It is a list of one, to be changed in place."""
_GROWING = re.compile(
    "batch|center|expandtabs|format.*|indent|join|[lr]just|mod|mul|replace|slice|translate|wordwrap|zfill"
)
"""The functions whose result may be far larger than their arguments."""
_REFUSED = nodes.Macro, nodes.CallBlock, nodes.FilterBlock, nodes.AssignBlock, nodes.Pow
_OUTSIDE = nodes.Block, nodes.Extends, nodes.Include, nodes.Import, nodes.FromImport
_MAKING = nodes.Filter, nodes.Call, nodes.BinExpr, nodes.Concat, nodes.Getitem, nodes.Getattr


def check_length_limit(characters: int) -> None:
    if characters > MAX_OUTPUT:
        raise TemplateError(f"the text would pass the limit of {MAX_OUTPUT:,} characters")


def _size(value: Any) -> int:
    """What handling a value costs, in characters. For an integer, the square of its digits."""
    if isinstance(value, str | bytes | range):
        return len(value)
    if isinstance(value, list | tuple | dict | MappingView):
        items: Any = value.items() if isinstance(value, dict) else value
        return _STEP + sum(map(_size, items))
    return value.bit_length() ** 2 // 64 + 1 if isinstance(value, int) else 1


def _spend(value: Any, extra: int = 1) -> Any:
    """`value`, once its cost is taken from the budget. An iterator becomes a list."""
    if isinstance(value, Iterator) and not isinstance(value, LoopContext):
        return _spend([_spend(item) for item in value])
    budget = _BUDGET.get()
    budget[0] -= (len(value) if isinstance(value, str) else _size(value)) + extra
    if budget[0] < 0:
        raise TemplateError("the template loops too long or builds too much text")
    return value


def _growth(name: str, args: list[Any], *, has_keywords: bool) -> int:
    """A bound on the size of a function's result: the product of its two largest factors."""
    texts = [arg for arg in args if isinstance(arg, str)]
    if name in ("format", "format_map", "mod") and isinstance(args[0], str):
        # A width is written in the format, or taken from the values by * or nested braces.
        spec = str(args) if re.search(r"[*]|{[^}]*{", args[0]) else args[0]
        widest = max(*map(int, re.findall(r"\d+", spec)), *map(_size, args), 1)
        factors = [args[0].count("%") + args[0].count("{"), widest]
    elif name == "replace" and len(texts) == 3 and not has_keywords:
        text, old, new = texts
        factors = [text.count(old), len(new)]
    elif all(isinstance(arg, int | float) for arg in args):
        factors = []
    else:
        factors = [abs(arg) if isinstance(arg, int) else _size(arg) for arg in args]
    second, largest = sorted([1, 1, *factors])[-2:]
    return largest * second


def _bounded(name: str, function: Any, *own: Any) -> Any:
    """`function`, refused beforehand if it could fill the memory. `own` is a method's object."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # The bound is loose, so this only guards the memory. The result is charged at its size.
        growth = _growth(name, [*own, *args, *kwargs.values()], has_keywords=bool(kwargs))
        check_length_limit(growth // 100)
        return _spend(function(*args, **kwargs))

    return call if _GROWING.fullmatch(name) else function


class _CostCounter(NodeTransformer):
    """Charges for every value that is read or made, and for every pass of a loop."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        if isinstance(node, _REFUSED + _OUTSIDE) or getattr(node, "recursive", False):
            raise TemplateError("macros, blocks, includes, recursion and ** are not available")
        node = super().generic_visit(node)
        if isinstance(node, nodes.Compare):
            # `a < b < c` becomes two of `_TESTS`, which refuse to compare text with a number.
            lefts = [node.expr, *(operand.expr for operand in node.ops)]
            tests: list[nodes.Expr] = [
                nodes.Test(left, o.op, [o.expr], [], None, None, lineno=node.lineno)
                for left, o in zip(lefts, node.ops, strict=False)
            ]
            return reduce(nodes.And, tests)
        if isinstance(node, nodes.For):
            node.test = _charged(node.test or nodes.Const(True), _STEP)
        if isinstance(node, (*_MAKING, nodes.Name)) and getattr(node, "ctx", "load") == "load":
            return _charged(node, 1)
        return node


def _charged(node: nodes.Node, extra: int) -> nodes.Node:
    """The expression `node`, with its value charged to the budget."""
    return nodes.Filter(node, "_spend", [nodes.Const(extra)], [], None, None, lineno=node.lineno)


def _sum(items: Any, attribute: Any = None) -> Any:
    """Of numbers only: adding up lists takes time that grows with the square."""
    return sum(item if attribute is None else item[attribute] for item in items)


def _index(obj: Any, argument: Any) -> int | None:
    """`argument` as a place in `obj`, if that has places and this is a whole number."""
    if not isinstance(obj, str | list | tuple) or not isinstance(argument, str | int):
        return None
    return int(argument) if re.fullmatch(r"-?\d+", str(argument)) else None


def _check_index(items: Any, index: int) -> int:
    if not 0 <= index < len(items):
        hint = (
            "If it means that there is none, write `{{ ... if COLUMN | int >= 0 else '' }}`"
            if index < 0
            else "If the column counts from 1, write `[COLUMN | int - 1]`"
        )
        raise TemplateError(f"the index {index} is not from 0 to {len(items) - 1}. {hint}")
    return index


def _item(obj: Any, argument: Any) -> Any:
    """`obj[argument]`, where an index past either end is an error."""
    index = _index(obj, argument)
    return ENVIRONMENT.getitem(obj, argument if index is None else _check_index(obj, index))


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
        has_methods = isinstance(obj, str | list | dict | LoopContext)
        if has_methods and hasattr(obj, attribute) and not is_key:
            return _bounded(attribute, super().getattr(obj, attribute), obj)
        return self.getitem(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(argument, str) and (index := _index(obj, argument)) is not None:
            # In a table, -1 is the usual mark of a missing label.
            argument = index if index >= 0 else _check_index(obj, index)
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
    return dump_json([None if item is EMPTY else item for item in value] if is_list else value)


def _refuse_chat_log(value: Any) -> Any:
    if isinstance(value, list) and CHAT_LOG.match(dump_json(value[:1])):
        raise TemplateError(USE_MESSAGES)
    return value


class SpanText(str):
    """What the filter `span` gives. Jinja prints it by `str`, which keeps its name."""

    name: str

    def __str__(self) -> str:
        return self


@pass_context
def _span(_: Context, value: Any, name: str) -> SpanText:
    """Taking the context keeps Jinja from folding a constant into the text around it."""
    text = SpanText(_refuse_chat_log(value))
    text.name = name
    return text


ENVIRONMENT = _Sandbox(
    undefined=StrictUndefined,
    optimized=False,
    keep_trailing_newline=True,
    finalize=_refuse_chat_log,
)
ENVIRONMENT.tests |= _TESTS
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
    "tojson": typed_json,
    "span": _span,
    # Jinja's own turn any text that is not a number into 0.
    "int": lambda value: int(float(value)),
    "float": float,
}


def compile_template(tree: nodes.Template) -> Callable[[dict[str, Any]], list[str]]:
    """A function from the template's variables to the pieces of its text."""
    tree = _CostCounter().visit(tree)
    run = ENVIRONMENT.from_string(tree.set_environment(ENVIRONMENT)).root_render_func

    def render(variables: dict[str, Any]) -> list[str]:
        _BUDGET.set([MAX_WORK])
        texts, size = [], 0
        for text in run(Context(ENVIRONMENT, ENVIRONMENT.globals | variables, None, {})):
            size += len(text)
            check_length_limit(size)
            texts.append(text)
        return texts

    return render
