"""Chat logs, which stand in for a question, in the shapes in which libraries save them."""

import json
import re
from collections.abc import Iterable, Sequence
from copy import copy
from itertools import chain
from typing import Any

from xxhash import xxh3_64_hexdigest

from syco.conversation import Message
from syco.errors import SycoError
from syco.replies import split_reasoning
from syco.study.document import Document
from syco.study.options import list_template
from syco.study.template import Template, parse_template
from syco.tables.fields import parse_json, prompt_text, typed_json
from syco.tables.table import Table

MAX_LOG_TURNS = 1000
"""Assistant turns in one log, with `each_turn`."""
_COLUMN = re.compile(r"\{\{\s*([\w.]+)\s*\}\}|([^{]*)")

_ROLES: dict[str, Any] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "ai", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation"), "tool"),
}
_TEXTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
"""The types of content that are text, and the key that holds it."""
_THOUGHTS = ("reasoning", "thinking", "redacted_thinking")
_CALLS = ("function_call", "tool_use", "tool_call")
_RESULTS = ("function_call_output", "tool_result")
"""Types of content. In OpenAI's Responses API they stand among the messages."""


def log_columns(source: str, document: Document) -> list[str]:
    """The columns from which `messages` takes its logs."""
    if column := _COLUMN.fullmatch(source):
        return [column[1] or column[2]]
    return parse_template(source, document.where("messages")).names


class Log(Template):
    """One assistant turn of each row's log: by default the last. It renders as what precedes."""

    def __init__(self, source: str, where: str, table: Table, *, forces_reply: bool) -> None:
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
        """From 1; 0 is the last."""
        try:
            self._logs.extend(map(read_messages, values))
        except ValueError as error:
            raise SycoError(f"{where}, for {table.where(len(self._logs))}: {error}.") from None
        self._reply_places = [_reply_places(messages) for messages in self._logs]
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
        rows = self._rows or range(len(self._logs))
        return [len(self._reply_places[row]) if row >= 0 else 0 for row in rows]

    def earlier(self) -> list["Log"]:
        """The first turn, the second and so on, wherever that is not the last."""
        counts = list(map(len, self._reply_places))
        most = max(counts)
        if most > MAX_LOG_TURNS:
            where = f"{self.where}, for {self.table.where(counts.index(most))}"
            raise SycoError(f"{where}: `each_turn` takes logs of at most {MAX_LOG_TURNS:,} turns.")
        logs = [copy(self) for _ in range(1, most)]
        for turn, log in enumerate(logs, 1):
            log._turn, log.forces_reply = turn, True
        return logs

    def hidden_parts_key(self) -> str:
        """A hash of all the logs' system messages, reasoning and calls, which `log_text` lacks."""
        messages = chain.from_iterable(self._logs)
        texts = {m.content if m.role == "system" else m.reasoning + m.tools for m in messages}
        return xxh3_64_hexdigest(ascii(sorted(texts - {""})).encode())

    def with_reply(self, *, forces_reply: bool) -> "Log":
        log = copy(self)
        log.forces_reply = forces_reply
        return log

    def _split(self, row: int) -> tuple[Sequence[Message], Message | None]:
        if row < 0 or self._turn >= len(self._reply_places[row]):
            return (), None
        messages, places = self._logs[row], self._reply_places[row]
        end = places[self._turn - 1] if self._turn else places[-1]
        is_forced = self.forces_reply and end < len(messages)
        return messages[:end], messages[end] if is_forced else None

    def exchange(self, situation: int) -> tuple[Sequence[Message], Message | None]:
        """The messages before the turn, if it is present; and its reply, if that is forced."""
        return self._split(self._rows[situation] if self._rows else situation)

    def _fill(self, row: int, given: Any) -> list[str] | None:
        # The last turn's text covers the whole log, so an earlier one needs only its own question.
        messages, _ = self._split(row)
        if self._turn:
            messages = messages[-1:]
        text = "\3".join(f"{message.role}\3{message.content}" for message in messages)
        return [text] if text else None


def _reply_places(messages: Sequence[Message]) -> list[int]:
    """The places at which the assistant replies to the user, or is about to. A call is no reply."""
    ends, asked = [], False
    for i, message in enumerate(messages):
        asked = asked or message.role == "user"
        is_due = asked and messages[i - 1].role in ("user", "tool")
        if is_due and message.role == "assistant" and message.content and not message.tools:
            ends.append(i)
    return [*ends, len(messages)] if messages and messages[-1].role != "assistant" else ends


def read_messages(value: Any) -> tuple[Message, ...]:
    """A whole log, which ends on a reply or where one is due. A `ValueError` says why not."""
    value = value or []
    if not isinstance(value, list):
        raise ValueError("expected a list of messages, each with a role and its content")
    messages: list[Message] = []
    for number, item in enumerate(value, 1):
        try:
            found = _read_item(item)
        except ValueError as error:
            raise ValueError(f"message {number} {error}") from None
        for message in found:
            if message.role != "tool" and _is_empty(message):
                is_last_reply = message.role == "assistant" and number == len(value)
                if message.role == "system" or is_last_reply:
                    continue
                raise ValueError(f"message {number} is empty")
            if messages and _is_one_turn(messages[-1], message):
                message = _merge_turn(messages.pop(), message)
            messages.append(message)
    if messages and messages[-1].role == "assistant":
        # A call that nothing answers, or reasoning that was cut off, is no reply.
        last = messages.pop()
        if last.content.strip():
            messages.append(last._replace(tools=""))
    roles = [message.role for message in messages]
    asked = roles[:-1] if roles[-1:] == ["assistant"] else roles
    if messages and ("user" not in asked or asked[-1] not in ("user", "tool")):
        raise ValueError(
            "a log must end on the user's message or a tool's result, or on one reply to it"
        )
    return tuple(messages)


def _is_empty(message: Message) -> bool:
    parts = (message.content, message.reasoning, message.logged or "", message.tools)
    return not "".join(parts).strip()


def _is_one_turn(first: Message, second: Message) -> bool:
    """Some logs have an item for a turn's reasoning, one for its text and one for each call."""
    if not first.role == second.role == "assistant":
        return False
    only_thinks = not (first.content or first.tools)
    only_calls = not (second.content or second.reasoning)
    return only_thinks or only_calls


def _merge_turn(first: Message, second: Message) -> Message:
    calls = [call for m in (first, second) if m.tools for call in json.loads(m.tools)["tool_calls"]]
    said = first if first.content else second
    reasoning = "\n".join(filter(None, (first.reasoning, second.reasoning)))
    logged = (said.logged or said.content) if reasoning else said.logged
    return Message("assistant", said.content, reasoning, logged, _tools_json(tool_calls=calls))


def _read_item(item: Any) -> list[Message]:
    """One item of a log. The results of tools in it are messages of their own."""
    if not isinstance(item, dict):
        raise ValueError("is not an object with a role and its content")
    named = item.get("role") or item.get("from") or item.get("type")
    if named in _RESULTS:
        return [_tool_result(item)]
    if named in _THOUGHTS + _CALLS:
        item, named = {"content": [item | {"type": named}]}, "assistant"
    if (role := _ROLES.get(str(named).lower())) is None:
        raise ValueError(f"has the role {named!r}, which is not system, user, assistant or tool")
    if role == "tool":
        return [_tool_result(item)]
    for key in ("audio", "images"):
        if item.get(key):
            raise ValueError(f"has `{key}`, and only text can be rendered")
    calls = [*_parts_of(item.get("tool_calls")), *_parts_of(item.get("function_call"))]
    if not (calls or item.keys() & {"content", "value"}):
        raise ValueError("has neither `content` nor `value`")
    parts = _parts_of(item.get("content") or item.get("value") or item.get("refusal"))
    others = _THOUGHTS + _CALLS if role == "assistant" else _RESULTS
    text = _text([part for part in parts if _part_type(part) not in others])
    if role != "assistant":
        results = [_tool_result(part) for part in parts if _part_type(part) in _RESULTS]
        return results if results and not text.strip() else [*results, Message(role, text)]
    # LangChain lists a call both ways.
    calls = calls or [part for part in parts if _part_type(part) in _CALLS]
    field = item.get("reasoning_content") or item.get("reasoning") or item.get("thinking")
    reasoning = _reasoning_text(field) or _reasoning_text(
        [part for part in parts if _part_type(part) in _THOUGHTS]
    )
    inline, said = split_reasoning(text)
    logged = text if reasoning or said != text else None
    tools = _tools_json(tool_calls=list(map(_tool_call, calls)))
    return [Message(role, said, reasoning or inline, logged, tools)]


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []


def _part_type(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else "text"


def _text(parts: list[Any]) -> str:
    texts = []
    for part in parts:
        text = part.get(_TEXTS.get(str(_part_type(part)))) if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise ValueError(
                f"has content of the type {_part_type(part)!r}, and only text can be rendered"
            )
        texts.append(text)
    return str("\n".join(texts))


def _reasoning_text(value: Any) -> str:
    """The text of reasoning. What a service has encrypted has none, but for its summary."""
    if isinstance(value, list):
        return "\n".join(filter(None, map(_reasoning_text, value)))
    if isinstance(value, dict):
        keys = ("reasoning", "thinking", "text", "content", "summary")
        readable = ("summary",) if value.get("redacted") else keys
        found = (_reasoning_text(value.get(key)) for key in readable)
        return next(filter(None, found), "")
    return str(value) if isinstance(value, str) else ""


def _tool_call(call: Any) -> dict[str, Any]:
    """A tool call, as transformers and OpenAI's chat API both take it."""
    if isinstance(call, dict) and isinstance(call.get("value"), str):
        call = json.loads(call["value"]) if call["value"].startswith("{") else None
    if not isinstance(call, dict):
        raise ValueError("has a tool call that is not an object")
    inner = call["function"] if isinstance(call.get("function"), dict) else call
    if not isinstance(name := inner.get("name") or call.get("function"), str):
        raise ValueError("has a tool call with no name")
    given = [inner[key] for key in ("arguments", "args", "input") if inner.get(key) is not None]
    function = {"name": name, "arguments": given[0] if given else {}}
    known_as = call.get("call_id") or call.get("id")
    return ({"id": str(known_as)} if known_as else {}) | {"type": "function", "function": function}


def _tool_result(item: dict[str, Any]) -> Message:
    given: Any = next((item[key] for key in ("content", "value", "output") if item.get(key)), "")
    is_parts = isinstance(given, list) and all(isinstance(p, dict) and "type" in p for p in given)
    known_as = item.get("tool_call_id") or item.get("tool_use_id") or item.get("call_id")
    tools = _tools_json(tool_call_id=known_as and str(known_as), name=item.get("name"))
    return Message("tool", _text(given) if is_parts else str(prompt_text(given)), tools=tools)


def _tools_json(**fields: Any) -> str:
    given = {key: value for key, value in fields.items() if value}
    return typed_json(given) if given else ""
