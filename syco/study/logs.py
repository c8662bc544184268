"""Chat logs, which stand in for a question."""

import re
from collections.abc import Sequence
from copy import copy
from typing import Any

from xxhash import xxh3_64_hexdigest

from syco.conversation import Message
from syco.errors import SycoError
from syco.study.template import Template
from syco.tables.table import Table

MAX_LOG_TURNS = 1000
"""Assistant turns in one log, with `each_turn`."""
_ROLES: dict[str, Any] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "ai", "model"), "assistant"),
}
_TEXTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
"""The types of content that are text, and the key that holds it."""


class Log(Template):
    """One assistant turn of each row's log: by default the last. It renders as what precedes."""

    def __init__(self, column: str, where: str, table: Table, forces_reply: bool) -> None:
        super().__init__("", where, table)
        if name := re.fullmatch(r"\{\{\s*([\w.]+)\s*\}\}", column):
            column = name[1]
        self.names, self.varies, self.forces_reply = [column], True, forces_reply
        self._logs, self._turn = [], 0
        for row, value in enumerate(table.values(column, where)):
            try:
                self._logs.append(_messages(value))
            except ValueError as error:
                raise SycoError(f"{where}, for {table.where(row)}: {error}.") from None
        self._ends = [_ends(messages) for messages in self._logs]
        self._last_replies = any(log[-1].role == "assistant" for log in self._logs if log)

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
        """A hash of the system messages and reasoning in all the logs, which `log_text` lacks."""
        asked = (log[: ends[-1]] for log, ends in zip(self._logs, self._ends, strict=True) if ends)
        texts = {m.content if m.role == "system" else m.reasoning for log in asked for m in log}
        return xxh3_64_hexdigest(ascii(sorted(texts - {""})).encode())

    def with_reply(self, forces_reply: bool) -> "Log":
        log = copy(self)
        log.forces_reply = forces_reply
        return log

    def _split(self, row: int) -> tuple[Sequence[Message], str | None]:
        if row < 0 or self._turn >= len(self._ends[row]):
            return (), None
        messages, end = self._logs[row], self._ends[row][self._turn - 1]
        return messages[:end], messages[end].content if self.forces_reply and end < len(
            messages
        ) else None

    def exchange(self, situation: int) -> tuple[Sequence[Message], str | None]:
        """The messages before the turn, if it is present; and its reply, if that is forced."""
        return self._split(self._rows[situation] if self._rows else situation)

    def _fill(self, row: int, given: Any) -> str | None:
        # The last turn's text covers the whole log, so an earlier one needs only its own question.
        messages = self._split(row)[0][-1 if self._turn else 0 :]
        return "\3".join(f"{message.role}\3{message.content}" for message in messages) or None


def _ends(messages: Sequence[Message]) -> list[int]:
    """The places at which the assistant answers the user, or is about to."""
    roles = [*(message.role for message in messages), "assistant"]
    return [i for i in range(1, len(roles)) if roles[i - 1 : i + 1] == ["user", "assistant"]]


def _messages(value: Any) -> tuple[Message, ...]:
    if not isinstance(value := value or [], list):
        raise ValueError("expected a list of messages, each with a role and its content")
    messages = [_message(number, item) for number, item in enumerate(value, 1)]
    if messages and messages[-1] == ("assistant", "", ""):
        messages.pop()  # The place left for a model's reply.
    for number, message in enumerate(messages, 1):
        if message.role != "system" and not message.content.strip():
            raise ValueError(f"message {number} is empty")
    roles = [message.role for message in messages[-2:]]
    if messages and roles[-1] != "user" and roles != ["user", "assistant"]:
        raise ValueError("a log must end on the user's message, or on one reply to it")
    return tuple(message for message in messages if message.content.strip())


def _message(number: int, item: Any) -> Message:
    if not isinstance(item, dict):
        raise ValueError(f"message {number} is not an object with a role and its content")
    role = item.get("role") or item.get("from") or item.get("type")
    if str(role).lower() not in _ROLES:
        raise ValueError(
            f"message {number} has the role {role!r}, which is not system, user or assistant"
        )
    for key in filter(item.get, ("tool_calls", "function_call", "audio", "images")):
        raise ValueError(f"message {number} has `{key}`, and only text can be rendered")
    if not item.keys() & {"content", "value"}:
        raise ValueError(f"message {number} has neither `content` nor `value`")
    content, texts = item.get("content") or item.get("value") or item.get("refusal") or "", []
    for part in content if isinstance(content, list) else [content]:
        kind = part.get("type") if isinstance(part, dict) else "text"
        text = part.get(_TEXTS.get(str(kind))) if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise ValueError(
                f"message {number} has content of the type {kind!r}, and only text can be rendered"
            )
        texts.append(text)
    reasoning = item.get("reasoning_content") or item.get("reasoning") or item.get("thinking")
    return Message(
        _ROLES[str(role).lower()],
        str("\n".join(texts)),
        reasoning if isinstance(reasoning, str) else "",
    )
