"""A table's fields as a template's logic sees them, and how they compare."""

import operator
from collections.abc import Callable
from typing import Any

from jinja2 import TemplateError, Undefined

from syco.tables.fields import Scalar, Spelled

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
        if str.__str__(self) in ("true", "false"):
            return str.__str__(self) == "true"
        return (int if self.lstrip("-").isdecimal() else float)(str.__str__(self))

    __hash__ = str.__hash__

    def __repr__(self) -> str:
        return str.__str__(self)  # As a list prints it.

    def __bool__(self) -> bool:
        return bool(self.value if self.value or self.value is False else _Falsy(self))

    def lower(self) -> "Number":
        return self  # Jinja's sort, max and unique compare the lower case of any text.


def _by_value(name: str) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        values = [other.value if isinstance(other, Number) else other for other in others]
        if all(isinstance(value, int | float) for value in values):
            own = float(self.value) if float in map(type, values) else self.value
            return getattr(own, name)(*values)
        return getattr(str, name, lambda *_: NotImplemented)(self, *others)

    return method


for _name in ["eq", "ne", "lt", "le", "gt", "ge", "int", "float", "abs", "neg"]:
    setattr(Number, f"__{_name}__", _by_value(f"__{_name}__"))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod"):
    setattr(Number, f"__{_name}__", _by_value(f"__{_name}__"))
    setattr(Number, f"__r{_name}__", _by_value(f"__r{_name}__"))


def seen(field: Any, inner: bool = False) -> Any:
    """A field for a template's logic. Within a list, what is empty waits until it is indexed."""
    if type(field) is str:
        return _Falsy(field) if field in _FALSY else field if field or inner else EMPTY
    if isinstance(field, Scalar | int | float):
        return Number(str(field).lower() if isinstance(field, bool) else field)
    if isinstance(field, list):
        made: Any = [seen(item, True) for item in field]
    elif isinstance(field, dict):
        made = {key: seen(item, True) for key, item in field.items()}
    else:
        return field
    return Spelled.of(made, field.text) if isinstance(field, Spelled) else made


def _is_mismatch(a: Any, b: Any) -> bool:
    return isinstance(a, str) and not isinstance(a, Number) and isinstance(b, int | float)


def _comparison(
    compare: Callable[[Any, Any], bool], among: bool = False
) -> Callable[[Any, Any], bool]:
    def test(a: Any, b: Any) -> bool:
        b = list(b) if among and isinstance(b, dict | range | tuple) else b
        others = b if among and isinstance(b, list) else [b]
        if others and all(_is_mismatch(a, other) or _is_mismatch(other, a) for other in others):
            text, number = (a, others[0]) if isinstance(a, str) else (others[0], a)
            raise TemplateError(
                f"the text {text!r:.40} is compared with the number {number}, which no text "
                "equals. Put quotes round the number, or convert the text with `| int` or `| float`"
            )
        return compare(a, b)

    return test


TESTS: dict[str, Callable[..., bool]] = {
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
