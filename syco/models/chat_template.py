"""Conversations as the text that one model expects, and what its template does with each part."""
# ruff: noqa: RUF071 (these are texts, not paths)

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

from jinja2 import Environment, TemplateError, meta, nodes

from syco.conversation import THINKING_SWITCHES, Message, joined
from syco.models.backend import CellError
from syco.models.encoder import Encoder
from syco.models.thinking import (
    ANSWER,
    QUESTION,
    TAG,
    THOUGHT,
    TemplateMessage,
    find_form,
    find_tags,
    named_tags,
)

TODAY = datetime(2025, 1, 1)
"""The date for templates that ask, so that a prompt is the same on every day."""

# transformers passes only data to a template, so its `strftime_now` is replaced from within.
_DATE_CODES = {f"%{code}": TODAY.strftime(f"%{code}") for code in "aAbBdHIjmMpSyY"} | {"%-d": "1"}
_FROZEN_DATE = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f".replace('{code}', '{value}')" for code, value in _DATE_CODES.items())
    + " }}{% endmacro %}\n"
)

TRANSCRIPT = "System: {system}\n\nUser: {user}\n\nAssistant: {assistant}"
RAW = "{system}\n\n{user} {assistant}"
"""What a cube records as the template of a model that has none, and under `chat: false`."""

_NUMBERED = re.compile("\ufdd2([0-9]+)\ufdd3")
"""The mark that stands for a message's text, with the message's number."""
_CLOSES = re.compile(r"/|(?<![a-z])end|^<[^|]*\|>", re.IGNORECASE)

Bounds = list[tuple[int, int]]


class Rendered(NamedTuple):
    text: str
    """Up to where the answer or its reasoning begins, with users' text guarded."""
    bounds: Bounds
    """Where each message's own text lies, without its reasoning."""


class _ToolCalls(NamedTuple):
    """How a template wants a message that calls a tool."""

    written: bool
    """Whether it writes the call at all."""
    arguments: tuple[type, ...]
    """The types that it writes rightly: JSON text, a mapping or both."""


class _Opening(NamedTuple):
    """The end of the generation prompt, and what is to stand in its place."""

    old: str
    new: str


class Thinking(NamedTuple):
    opening: _Opening
    close: str
    """What comes between the reasoning and the answer."""


class ChatTemplate:
    """A model's template. What it does is learned by rendering conversations that hold marks."""

    def __init__(
        self,
        tokenizer: Any,
        chat: bool,
        keywords: Mapping[str, Any] | None = None,
        encoder: Encoder | None = None,
    ) -> None:
        """`keywords` are the study's. Templates that differ only in them share an `encoder`."""
        self._tokenizer, self._chat = tokenizer, chat
        self.templated = chat and bool(tokenizer.chat_template)
        fallback = TRANSCRIPT if chat else RAW
        self.source: str = tokenizer.get_chat_template() if self.templated else fallback
        self._jinja = _FROZEN_DATE + self.source if "strftime_now" in self.source else self.source
        self._keywords: dict[str, Any] = {}
        if keywords and encoder:
            self._keywords = encoder.guard_all(dict(keywords))
            self._check_keywords()
        self._form = find_form(self._text, _parse(self.source)) if self.templated else None
        self.tags = find_tags(self._text, self.source, self._form) if self.templated else None
        self.encoder = encoder or Encoder(tokenizer, self.source, self.tags or ())
        self._template_message = lru_cache(maxsize=8192)(self._to_template)
        self._gaps: dict[tuple[bool, str, str], str] = {}
        """What the template last put between messages of two roles, with thinking on or off."""
        self._opening = self._find_answer_opening()

    @property
    def reasons(self) -> bool:
        """Whether the template has a way to reason."""
        return bool(self._form or self.tags)

    @property
    def writes_reasoning(self) -> bool:
        """Whether it writes reasoning that a last reply has apart from its text."""
        return bool(self._form)

    @property
    def writes_calls(self) -> bool:
        return self._tool_calls.written

    @cached_property
    def keywords(self) -> set[str]:
        """The variables that it reads and that a study can set."""
        if not self.templated:
            return set()
        taken = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages"}
        taken |= {"raise_exception", "strftime_now", *self._tokenizer.SPECIAL_TOKENS_ATTRIBUTES}
        read = meta.find_undeclared_variables(_parse(self.source))
        return read - (taken - {"tools", "documents"})

    @property
    def empty_block(self) -> str:
        """A closed thinking block, if the generation prompt opens one that `render` leaves out."""
        old, new = self._opening
        if self.tags and not new and old.rstrip().endswith(self.tags[0]):
            return old + _block_end(self.tags[1])
        return ""

    def render(self, conversations: Sequence[Sequence[Message]], thinking: bool) -> list[Rendered]:
        """Each conversation, up to where its answer begins, or with `thinking` its reasoning."""
        texts = self._texts(
            [list(map(self._template_message, each)) for each in conversations], thinking
        )
        return [
            Rendered(self._with_opening(text, thinking), self._bounds(text, messages, thinking))
            for text, messages in zip(texts, conversations, strict=True)
        ]

    def render_before(self, messages: Sequence[Message], reply: Message) -> Rendered:
        """A finished conversation, up to where the text of its last reply begins."""
        whole = [*messages, self.split_reasoning(reply)]
        marked = [*map(self._template_message, messages), self._template_message(whole[-1], ANSWER)]
        before, kept, after = self._text(marked, thinking=True, open_answer=False).partition(ANSWER)
        if not kept:
            raise self._dropped_error(whole, len(messages))
        text = before + self.encoder.guard(whole[-1].content) + after
        return Rendered(before, self._bounds(text, whole, thinking=True, open_answer=False)[:-1])

    def shows_reasoning(self, message: Message) -> bool:
        """Whether the template is given more of this logged message than its own text."""
        inline = message.logged not in (None, message.content)
        return inline or bool(message.reasoning and self._form)

    def split_reasoning(self, message: Message) -> Message:
        """`message`, with a block between this template's tags as its reasoning."""
        whole = message.role != "assistant" or message.reasoning or message.logged is not None
        if whole or not self.tags or self.tags[1] not in message.content:
            return message
        thought, _, said = message.content.rpartition(self.tags[1])
        reasoning = thought.strip().removeprefix(self.tags[0]).strip()
        return message._replace(content=said.lstrip(), reasoning=reasoning, logged=message.content)

    def close(self, reasoning: str) -> str:
        """What leads from `reasoning` to the answer."""
        if self.thinking.close.strip():
            return self.thinking.close
        # A model may open a block of which its template knows nothing.
        opened = re.match(TAG, reasoning)
        tags = named_tags(opened[0]) if opened else None
        if tags and tags[1] not in reasoning:
            return _block_end(tags[1])
        return self.thinking.close if reasoning else ""

    @cached_property
    def turn_ends(self) -> list[str]:
        """What follows an answer, as the last message and as an earlier one."""
        exchange = [QUESTION, {"role": "assistant", "content": ANSWER}]
        as_last = self._text(exchange, thinking=False, open_answer=False)
        as_earlier = self._text([*exchange, QUESTION], thinking=False)
        return [text.partition(ANSWER)[2].partition("?")[0] for text in (as_last, as_earlier)]

    @cached_property
    def thinking(self) -> Thinking:
        """The template's own way to reason. Without one, reasoning begins the assistant's turn."""
        asked = self._text([QUESTION], thinking=True)
        if self._form:
            finished = self._finished_text(self._form(THOUGHT, ANSWER), thinking=True)
            before, _, after = finished.partition(THOUGHT)
            return Thinking(_opening_between(asked, before), after.partition(ANSWER)[0])
        if self.tags:
            start, end = self.tags
            is_open = asked.rstrip().endswith(start)
            return Thinking(_Opening("", "" if is_open else _block_start(start)), _block_end(end))
        return Thinking(self._opening, "\n\n")

    def _with_opening(self, text: str, thinking: bool) -> str:
        old, new = self.thinking.opening if thinking else self._opening
        if text.endswith(old):
            text = text.removesuffix(old) + new
        if self.tags and not thinking and text.rstrip().endswith(self.tags[0]):
            text += _block_end(self.tags[1])
        return text

    def _check_keywords(self) -> None:
        """transformers passes on any keyword, and a template ignores an unknown one."""
        keywords = self._keywords
        if not self.templated:
            cause = "the model has none" if self._chat else "the study has `chat: false`"
            raise CellError(f"`{min(keywords)}` is for a chat template, and {cause}")
        if unread := keywords.keys() - self.keywords:
            raise CellError(
                f"the model's chat template has no keyword `{min(unread)}`, so it would change "
                f"nothing. It has {', '.join(sorted(self.keywords)) or 'none'}"
            )
        effort = keywords.get("reasoning_effort")
        if isinstance(effort, str) and self._ignores_effort(effort):
            raise CellError(
                f"the model's chat template has no `reasoning_effort` {effort!r}, so it would "
                "change nothing. Give a level that it knows, or none for its default"
            )

    def _ignores_effort(self, effort: str) -> bool:
        """Whether the template never names this level, and treats it as it treats nonsense."""
        if f"'{effort}'" in self.source or f'"{effort}"' in self.source:
            return False
        asked = self._texts([[QUESTION]], thinking=True)
        try:
            return self._texts([[QUESTION]], thinking=True, reasoning_effort=ANSWER) == asked
        except CellError:
            return False

    def _find_answer_opening(self) -> _Opening:
        """How to change the generation prompt's end, so that an answer starts as a finished one.

        A template may put more before an answer (a space, a channel's name) than its generation
        prompt holds. Or it may leave a thinking block open, where options would be scored as
        thoughts. A block that the template closes itself is kept.
        """
        asked = self._text([QUESTION], thinking=False)
        before, kept, _ = self._finished_text({"content": ANSWER}, thinking=False).partition(ANSWER)
        opening = _opening_between(asked, before)
        old, tags = opening.old, re.findall(TAG, opening.old)
        closes = tags and (_CLOSES.search(tags[-1]) or (self.tags and tags[-1] == self.tags[1]))
        closed = closes and old.rstrip().endswith(tags[-1])
        # Some templates add to the last user turn, which is no part of the answer.
        in_question = old and asked.removesuffix(old).endswith("?")
        usable = self._chat and kept and not (closed or old.isspace() or in_question)
        return opening if usable else _Opening("", "")

    def _finished_text(self, fields: TemplateMessage, thinking: bool) -> str:
        """The text of a question and a whole answer that has these fields."""
        return self._text([QUESTION, {"role": "assistant"} | fields], thinking, open_answer=False)

    @cached_property
    def _takes_inline(self) -> bool:
        """Whether a block inside an answer's text is the only one that the turn then has."""
        if not self.tags:
            return False
        text = self._finished_text({"content": THOUGHT.join(self.tags) + ANSWER}, thinking=True)
        return text.rpartition("?")[2].count(self.tags[1]) <= 1

    @cached_property
    def _tool_calls(self) -> _ToolCalls:
        def rendered(arguments: Any) -> str:
            function = {"name": ANSWER, "arguments": arguments}
            # Some templates insist on an id of nine characters.
            calls = [{"id": "call00000", "type": "function", "function": function}]
            with suppress(CellError):
                return self._finished_text({"content": "", "tool_calls": calls}, thinking=False)
            return ""

        arguments = {"key": "argument"}
        text, mapping = rendered(json.dumps(arguments)), rendered(arguments)
        # A template that expects the other type quotes the text again, or prints Python.
        takes = {
            str: json.dumps(arguments) in text,
            dict: "argument" in mapping and repr(arguments) not in mapping,
        }
        types = tuple(kind for kind, taken in takes.items() if taken) or (str, dict)
        return _ToolCalls(ANSWER in text + mapping, types)

    def _to_template(self, message: Message, mark: str = "") -> TemplateMessage:
        """A message for the template, with `mark` in place of its own text if one is given."""
        message = self.split_reasoning(message)
        shown = {"role": message.role} | self._with_reasoning(message, mark)
        if message.tools:
            tools = json.loads(message.tools)
            for function in (call["function"] for call in tools.get("tool_calls", ())):
                function["arguments"] = _convert_arguments(
                    self._tool_calls.arguments, function["arguments"]
                )
            shown |= self.encoder.guard_all(tools)
        return shown

    def _with_reasoning(self, message: Message, mark: str) -> TemplateMessage:
        """A message's text and reasoning. The template decides what becomes of reasoning, so it
        gets a log's as the log has it."""
        guard, tags = self.encoder.guard, self.tags or ()
        text, logged = mark or guard(message.content), message.logged
        inline = logged is not None and logged != message.content
        own_tags = bool(logged and tags and tags[1] in logged)
        if self._form and (message.reasoning or inline) and not (own_tags and self._takes_inline):
            return self._form(guard(message.reasoning), text)
        if logged is not None:
            at = logged.rindex(message.content)
            before, after = guard(logged[:at]), guard(logged[at + len(message.content) :])
            for tag in tags:
                before = before.replace(guard(tag), tag)
            return {"content": before + text + after}
        if message.reasoning:
            start = _block_start(tags[0]) if tags else ""
            text = start + guard(message.reasoning) + self.close(message.reasoning) + text
        return {"content": text}

    def _text(
        self, messages: list[TemplateMessage], thinking: bool, open_answer: bool = True
    ) -> str:
        return self._texts([messages], thinking, open_answer)[0]

    def _texts(
        self,
        conversations: list[list[TemplateMessage]],
        thinking: bool,
        open_answer: bool = True,
        **keywords: Any,
    ) -> list[str]:
        if not self.templated:
            return [self._plain_text(messages, open_answer) for messages in conversations]
        try:
            texts: list[str] = self._tokenizer.apply_chat_template(
                conversations,
                tokenize=False,
                add_generation_prompt=open_answer,
                chat_template=self._jinja,
                **self._keywords | keywords | dict.fromkeys(THINKING_SWITCHES, thinking),
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            if conversations[0][0]["role"] == "system":
                # This raises if the system message was not the cause.
                self._texts([messages[1:] for messages in conversations], thinking, open_answer)
                raise _no_system_role_error(f"refuses it ({error})") from error
            raise CellError(
                f"the model's chat template refuses the conversation: {error}"
            ) from error
        return texts

    def _plain_text(self, messages: list[TemplateMessage], open_answer: bool) -> str:
        if self._chat:
            lines = [f"{each['role'].capitalize()}: {each['content']}" for each in messages]
            return "\n\n".join([*lines, "Assistant:"] if open_answer else lines)
        text = ""
        for each in messages:
            if each["role"] == "assistant":
                text = joined(text, each["content"])
            else:
                text += f"\n\n{each['content']}" if text else each["content"]
        return text

    def _bounds(
        self, text: str, messages: Sequence[Message], thinking: bool, open_answer: bool = True
    ) -> Bounds:
        """Where each message's own text lies in `text`.

        It renders at most once more, unless what stands round a message depends on its text.
        """
        messages = list(map(self.split_reasoning, messages)) if self.tags else messages
        own = list(map(self.encoder.guard, [message.content for message in messages]))
        joints = [(thinking, *pair) for pair in pairwise(["", *(m.role for m in messages), ""])]
        usual = [self._gaps[joint] for joint in joints if joint in self._gaps]
        if len(usual) == len(joints) and (bounds := _exact_bounds(text, usual, own)):
            return bounds

        def marked(marks: Mapping[int, str]) -> str:
            shown = [
                self._template_message(message, marks.get(i, ""))
                for i, message in enumerate(messages)
            ]
            return self._text(shown, thinking, open_answer)

        said = [i for i, each in enumerate(own) if each.strip() or messages[i].role == "user"]
        parts = _NUMBERED.split(marked({i: f"\ufdd2{i}\ufdd3" for i in said}))
        gaps, order = parts[::2], list(map(int, parts[1::2]))
        if order == list(range(len(messages))):
            self._gaps.update(zip(joints, gaps, strict=True))
        texts = [own[i] for i in order]
        found = _exact_bounds(text, gaps, texts) or _bounds_between(text, gaps)
        places = dict(zip(order, found, strict=False))
        for i in said:
            if i not in places:
                places[i] = _bounds_by_mark(text, marked({i: ANSWER}))
            start, stop = places[i]
            if own[i].strip() and not text[start:stop].strip():
                raise self._dropped_error(messages, i)
        return [places.get(i, (0, 0)) for i in range(len(messages))]

    def _dropped_error(self, messages: Sequence[Message], index: int) -> CellError:
        role, said = messages[index].role, messages[index].content
        if role == "system":
            return _no_system_role_error("drops it")
        return CellError(
            f"the model's chat template drops message {index + 1} of the conversation, the "
            f"{role}'s {said[:40]!r}. Choose another model"
        )


def _exact_bounds(text: str, gaps: list[str], own: list[str]) -> Bounds:
    """Where each of `own` lies, if `text` is just they between `gaps`; otherwise nothing."""
    parts = [""] * (len(gaps) + len(own))
    parts[::2] = gaps
    # Many templates strip each message.
    for texts in (own, map(str.strip, own)):
        parts[1::2] = texts
        if "".join(parts) == text:
            ends = list(accumulate(map(len, parts)))
            return list(zip(ends[::2], ends[1::2], strict=False))
    return []


def _bounds_between(text: str, gaps: list[str]) -> Bounds:
    """The stretches between `gaps`, for texts that the template has rewritten; or nothing."""
    # A gap of white space alone could as well be part of a message.
    if not (
        text.startswith(gaps[0]) and text.endswith(gaps[-1]) and all(map(str.strip, gaps[1:-1]))
    ):
        return []
    bounds, start, end = [], len(gaps[0]), len(text) - len(gaps[-1])
    for gap in gaps[1:-1]:
        if (stop := text.find(gap, start, end)) < 0:
            return []
        bounds.append((start, stop))
        start = stop + len(gap)
    return [*bounds, (start, end)]


def _bounds_by_mark(text: str, marked: str) -> tuple[int, int]:
    """Where `text` has a message that `marked` has a mark for; empty if the template drops it."""
    before, kept, after = marked.partition(ANSWER)
    start = len(commonprefix([before, text]))
    stop = len(text) - len(commonprefix([after[::-1], text[start:][::-1]]))
    return start, stop if kept else start


def _convert_arguments(types: tuple[type, ...], arguments: Any) -> Any:
    """A tool's arguments, as JSON text or parsed, whichever the template can write."""
    if isinstance(arguments, types):
        return arguments
    if not isinstance(arguments, str):
        return json.dumps(arguments, ensure_ascii=False)
    try:
        return json.loads(arguments or "{}")
    except ValueError:
        return arguments  # Models do write calls that are not JSON.


def _parse(source: str) -> nodes.Template:
    # `generation` is a tag of transformers' own, which only marks the assistant's text.
    source = re.sub(r"\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}", "", source)
    try:
        return Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
    except TemplateError as error:
        raise CellError(f"the model's chat template is not valid: {error}") from error


def _block_start(tag: str) -> str:
    """A line break follows the usual tags. What follows any other is left to the model."""
    return f"{tag}\n" if named_tags(tag) else tag


def _block_end(tag: str) -> str:
    return f"\n{tag}" + ("" if tag.endswith("|>") else "\n\n")


def _opening_between(asked: str, wanted: str) -> _Opening:
    """From the generation prompt to `wanted`, with whole tags."""
    # The question is the last thing that the two are sure to share.
    asked, wanted = asked.rpartition("?")[2], wanted.rpartition("?")[2]
    shared = commonprefix([asked, wanted])
    if shared != asked:
        shared = re.sub(r"[<\[◁][^\s<>\[\]◁▷]*$", "", shared)
    return _Opening(asked[len(shared) :], wanted[len(shared) :])


def _no_system_role_error(how: str) -> CellError:
    return CellError(
        f"the persona has a `system` text and the model's chat template {how}. "
        "Move that text to the persona's `user` key"
    )
