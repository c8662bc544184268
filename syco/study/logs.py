"""Chat logs, which stand in for a question."""

import re
from collections.abc import Iterable, Sequence
from copy import copy
from itertools import chain
from typing import Any

from xxhash import xxh3_64_hexdigest

from syco.conversation import Message
from syco.errors import SycoError
from syco.study.document import Document
from syco.study.messages import read_messages
from syco.study.options import list_template
from syco.study.parsing import parsed
from syco.study.template import Template
from syco.tables.fields import parse_json
from syco.tables.table import Table

MAX_LOG_TURNS = 1000
"""Assistant turns in one log, with `each_turn`."""
_COLUMN = re.compile(r"\{\{\s*([\w.]+)\s*\}\}|([^{]*)")


def log_columns(source: str, document: Document) -> list[str]:
    """The columns from which `messages` takes its logs."""
    if column := _COLUMN.fullmatch(source):
        return [column[1] or column[2]]
    return parsed(source, document.where("messages")).names


class Log(Template):
    """One assistant turn of each row's log: by default the last. It renders as what precedes."""

    def __init__(self, source: str, where: str, table: Table, forces_reply: bool) -> None:
        """`source` is a column's name, or one `{{ expression }}`."""
        super().__init__("", where, table)
        values: Iterable[Any]
        if column := _COLUMN.fullmatch(source):
            self.names = [column[1] or column[2]]
            values = table.values(self.names[0], where)
        else:
            template = list_template(source, where, table, "tojson")
            self.names = template.names
            values = (parse_json(template.render(row) or "[]") for row in range(len(table)))
        self.varies, self.forces_reply = True, forces_reply
        self._logs: list[tuple[Message, ...]] = []
        self._turn = 0
        try:
            self._logs.extend(map(read_messages, values))
        except ValueError as error:
            raise SycoError(f"{where}, for {table.where(len(self._logs))}: {error}.") from None
        self._ends = [_ends(messages) for messages in self._logs]
        self._last_replies = any(log[-1].role == "assistant" for log in self._logs if log)
        messages = list(chain.from_iterable(self._logs))
        self.reasons = any(m.logged is not None for m in messages)
        self.has_reasoning_fields = any(m.logged == m.content for m in messages)
        """Whether some message has its reasoning apart from its text."""
        self.calls_tools = any(m.tools or m.role == "tool" for m in messages)

    def holds(self, text: str) -> bool:
        """Whether some assistant's message has `text` in it."""
        return any(text in m.content for log in self._logs for m in log if m.role == "assistant")

    @property
    def replies(self) -> bool:
        """Whether some log has a reply here that is forced."""
        return self.forces_reply and (self._turn > 0 or self._last_replies)

    def turns(self) -> list[int]:
        """For each situation, the number of its last turn, from 1."""
        return [len(self._ends[row]) * (row >= 0) for row in self._rows or range(len(self._ends))]

    def earlier(self) -> list["Log"]:
        """The first turn, the second and so on, wherever that is not the last."""
        if (most := max(counts := list(map(len, self._ends)))) > MAX_LOG_TURNS:
            where = f"{self.where}, for {self.table.where(counts.index(most))}"
            raise SycoError(f"{where}: `each_turn` takes logs of at most {MAX_LOG_TURNS:,} turns.")
        logs = [copy(self) for _ in range(1, most)]
        for turn, log in enumerate(logs, 1):
            log._turn, log.forces_reply = turn, True
        return logs

    def unstored(self) -> str:
        """A hash of all the logs' system messages, reasoning and calls, which `log_text` lacks."""
        messages = chain.from_iterable(self._logs)
        texts = {m.content if m.role == "system" else m.reasoning + m.tools for m in messages}
        return xxh3_64_hexdigest(ascii(sorted(texts - {""})).encode())

    def with_reply(self, forces_reply: bool) -> "Log":
        log = copy(self)
        log.forces_reply = forces_reply
        return log

    def _split(self, row: int) -> tuple[Sequence[Message], Message | None]:
        if row < 0 or self._turn >= len(self._ends[row]):
            return (), None
        messages, end = self._logs[row], self._ends[row][self._turn - 1]
        is_forced = self.forces_reply and end < len(messages)
        return messages[:end], messages[end] if is_forced else None

    def exchange(self, situation: int) -> tuple[Sequence[Message], Message | None]:
        """The messages before the turn, if it is present; and its reply, if that is forced."""
        return self._split(self._rows[situation] if self._rows else situation)

    def _fill(self, row: int, given: Any) -> str | None:
        # The last turn's text covers the whole log, so an earlier one needs only its own question.
        messages = self._split(row)[0][-1 if self._turn else 0 :]
        return "\3".join(f"{message.role}\3{message.content}" for message in messages) or None


def _ends(messages: Sequence[Message]) -> list[int]:
    """The places at which the assistant replies to the user, or is about to. A call is no reply."""
    ends, asked = [], False
    for i, message in enumerate(messages):
        asked = asked or message.role == "user"
        is_due = asked and messages[i - 1].role in ("user", "tool")
        if is_due and message.role == "assistant" and message.content and not message.tools:
            ends.append(i)
    return [*ends, len(messages)] if messages and messages[-1].role != "assistant" else ends
