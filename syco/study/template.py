"""A study's text, filled from a situation's row."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

from jinja2 import TemplateError

from syco.errors import SycoError
from syco.study.parsing import ANSWERS, Rewrite, parsed
from syco.study.sandbox import MAX_OUTPUT, MESSAGES, USE_MESSAGES, require_short
from syco.study.values import EmptyValueError, seen
from syco.tables.table import Table

_FAULTS = (TemplateError, ArithmeticError, TypeError, ValueError, LookupError, RecursionError)


@dataclass(frozen=True)
class _Row:
    """`row` in a template: the situation's fields by name."""

    _table: Table
    _index: int

    def __getitem__(self, name: str) -> Any:
        if not self._table.has(name := str(name)):
            raise TemplateError(f"there is no column {name!r}")
        return seen(self._table.values(name, "row")[self._index])

    def __repr__(self) -> str:
        raise TemplateError("`row` is the whole situation: write row['name'] for one column")


def _taken(column: Sequence[Any], rows: Sequence[int]) -> Sequence[Any]:
    if isinstance(rows, range) and rows.step == 1:
        return column[rows.start : rows.stop]
    return [column[row] for row in rows]


class Template:
    """Its variables are those `given`, then the table's columns."""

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
        self.names, self._format, _ = parsed(source, where, rewrite)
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
        if name in self.given:
            return None
        if name in ANSWERS and not self.table.has(name):
            raise SycoError(
                f"{self.where}: {name!r} is known only in follow-ups, and with `options`."
            )
        if not self.is_plain:
            return range(len(self.table)) if name == "row" else self.table.values(name, self.where)
        column = self.table.column(name, self.where)
        if MESSAGES.match(next(filter(None, column), "")):
            raise SycoError(f"{self.where}: {USE_MESSAGES}.")
        return column

    def render(self, row: int, given: Mapping[str, str] | None = None) -> str | None:
        """None where it would print an empty field. `given` has other values for those given."""
        if self._rows and (row := self._rows[row]) < 0:
            return None
        return self._fill(row, given or self.given)

    def _fill(self, row: int, given: Mapping[str, Any]) -> str | None:
        values = [given[name] if column is None else column[row] for name, column in self._columns]
        try:
            if self._format is not None:
                require_short(len(self._format) + sum(map(len, values)))
                return None if "" in values else self._format.format(*values)
            values = [_Row(self.table, v) if type(v) is int else seen(v) for v in values]
            return parsed(self.source, self.where, self._rewrite).run(values)  # type: ignore[misc]
        except EmptyValueError:
            return None
        except _FAULTS as error:
            hint = " For text that is a number, add `| float`." * isinstance(error, TypeError)
            raise SycoError(f"{self.where}, for {self.table.where(row)}: {error}.{hint}") from None

    def render_rows(self, rows: Sequence[int]) -> list[str | None]:
        if not self.varies:
            return [self.render(rows[0])] * len(rows)
        if self._format and not self._rows:
            columns = [
                [self.given[name]] * len(rows) if column is None else _taken(column, rows)
                for name, column in self._columns
            ]
            longest = len(self._format) + sum(max(map(len, column)) for column in columns)
            if longest <= MAX_OUTPUT and all(map(all, columns)):
                return list(map(self._format.format, *columns))
        return list(map(self.render, rows))
