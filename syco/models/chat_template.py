"""Conversations as the text that one model expects, and what its template does with each part."""
# ruff: noqa: RUF071 (these are texts, not paths)

import inspect
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import accumulate
from os.path import commonprefix
from typing import Any, NamedTuple

from jinja2 import Environment, TemplateError, meta, nodes

from syco.conversation import THINKING_SWITCHES, Message, joined
from syco.models.encoder import Encoder
from syco.models.faults import CellError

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

_MARK, _THOUGHT = "\ufdd2mark\ufdd3", "\ufdd2thought\ufdd3"
_NUMBERED = re.compile("\ufdd2([0-9]+)\ufdd3")
_QUESTION = Message("user", "?")

_TAG = r"[<\[◁][^\s<>\[\]◁▷'\"]+[>\]▷]"
_CLOSES = re.compile(r"/|(?<![a-z])end|^<[^|]*\|>", re.IGNORECASE)
_THINKS = re.compile(r"think|thought|reason", re.IGNORECASE)


class Rendered(NamedTuple):
    text: str
    """Up to the generation prompt's end, with users' text guarded."""
    bounds: list[tuple[int, int]]
    """Where each message's own text lies."""


class _Opening(NamedTuple):
    """The end of the generation prompt, and what is to stand in its place."""

    old: str
    new: str


class Thinking(NamedTuple):
    opening: _Opening
    close: str
    """What comes between the reasoning and the answer."""


class ChatTemplate:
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
        self._jinja = _FROZEN_DATE * ("strftime_now" in self.source) + self.source
        self._tags = _thinking_tags(self.source)
        self.encoder = encoder or Encoder(tokenizer, self.source + "".join(self._tags or ()))
        self._guard = lru_cache(maxsize=4096)(self.encoder.guard)
        self._keywords = self._guarded(dict(keywords or {}))
        self._require_read()
        self._skeleton = lru_cache(maxsize=1024)(self._marked)
        self._has_field = self.templated and _THOUGHT in self._finished(_THOUGHT, field=True)
        self._opening = self._how_answers_open()

    def render(self, conversations: Sequence[Sequence[Message]], thinking: bool) -> list[Rendered]:
        shown = [[self._shown(message) for message in each] for each in conversations]
        return [
            Rendered(text, self._bounds(text, messages, thinking))
            for text, messages in zip(self._texts(shown, thinking), shown, strict=True)
        ]

    def opened(self, text: str, thinking: bool = False) -> str:
        """A rendered conversation, up to where its answer begins, or its reasoning."""
        old, new = self.thinking.opening if thinking else self._opening
        if text.endswith(old):
            text = text.removesuffix(old) + new
        if self._tags and not thinking and text.rstrip().endswith(self._tags[0]):
            text += _closing(self._tags[1])
        return text

    def close(self, reasoning: str) -> str:
        """What leads from `reasoning` to the answer."""
        if self.thinking.close.strip():
            return self.thinking.close
        # A model may open a block of which its template knows nothing.
        opened = re.match(_TAG, reasoning)
        if (tags := opened and _thinking_tags(opened[0])) and tags[1] not in reasoning:
            return _closing(tags[1])
        return self.thinking.close if reasoning else ""

    @cached_property
    def turn_ends(self) -> list[str]:
        """What follows an answer, as the last message and as an earlier one."""
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        texts = self._finished(), self._texts([[*exchange, exchange[0]]], False)[0]
        return [text.partition(_MARK)[2].partition("?")[0] for text in texts]

    @cached_property
    def thinking(self) -> Thinking:
        """The template's own way to reason. Without one, reasoning begins the assistant's turn."""
        asked = self._texts([[self._shown(_QUESTION)]], True)[0]
        if self._has_field:
            before, _, after = self._finished(_THOUGHT, field=True).partition(_THOUGHT)
            return Thinking(_replacing(asked, before), after.partition(_MARK)[0])
        if self._tags:
            start, end = self._tags
            is_open = asked.rstrip().endswith(start)
            return Thinking(_Opening("", "" if is_open else f"{start}\n"), _closing(end))
        return Thinking(self._opening, "\n\n")

    def _guarded(self, value: Any) -> Any:
        """JSON values, with every text marked as the user's."""
        if isinstance(value, dict):
            return {self._guard(key): self._guarded(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._guarded, value))
        return self._guard(value) if isinstance(value, str) else value

    def _require_read(self) -> None:
        """transformers passes on any keyword, and a template ignores an unknown one."""
        if not (keywords := self._keywords):
            return
        if not self.templated:
            cause = "the model has none" if self._chat else "the study has `chat: false`"
            raise CellError(f"`{min(keywords)}` is for a chat template, and {cause}")
        own = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages"}
        read = meta.find_undeclared_variables(_parsed(self.source)) - (own - {"tools", "documents"})
        read -= {"raise_exception", "strftime_now", *self._tokenizer.SPECIAL_TOKENS_ATTRIBUTES}
        if unread := keywords.keys() - read:
            raise CellError(
                f"the model's chat template has no keyword `{min(unread)}`, so it would change "
                f"nothing. It has {', '.join(sorted(read)) or 'none'}"
            )
        effort = keywords.get("reasoning_effort")
        if isinstance(effort, str) and not re.search(
            rf"""["']{re.escape(effort)}["']""", self.source
        ):
            question = [[{"role": "user", "content": "?"}]]
            asked = self._texts(question, True)
            self._keywords = keywords | {"reasoning_effort": _MARK}
            try:
                ignored = self._texts(question, True) == asked
            except CellError:
                ignored = False
            self._keywords = keywords
            if ignored:
                raise CellError(
                    f"the model's chat template has no `reasoning_effort` {effort!r}, so it would "
                    "change nothing. Give a level that it knows, or none for its default"
                )

    def _how_answers_open(self) -> _Opening:
        """As in a finished conversation, so that options are never scored as thoughts.

        A template may put more before an answer (a space, a channel's name) than its generation
        prompt holds, or leave a thinking block open there. One that it closes is kept.
        """
        asked = self._texts([[self._shown(_QUESTION)]], False)[0]
        before, kept, _ = self._finished().partition(_MARK)
        opening = _replacing(asked, before)
        old, tags = opening.old, re.findall(_TAG, opening.old)
        closed = tags and _CLOSES.search(tags[-1]) and old.rstrip().endswith(tags[-1])
        # Some templates add to the last user turn, which is no part of the answer.
        in_question = old and asked.removesuffix(old).endswith("?")
        usable = self._chat and kept and not (closed or old.isspace() or in_question)
        return opening if usable else _Opening("", "")

    def _finished(self, reasoning: str = "", field: bool = False) -> str:
        answer = {"role": "assistant", "content": _MARK} | (_fields(reasoning) if field else {})
        return self._texts([[{"role": "user", "content": "?"}, answer]], field, False)[0]

    def _shown(self, message: Message) -> dict[str, str]:
        """A message for the template, which decides what becomes of earlier reasoning."""
        role, content = message.role, self._guard(message.content)
        if role != "assistant":
            return {"role": role, "content": content}
        if reasoning := message.reasoning and self._guard(message.reasoning):
            if self._has_field:
                return {"role": role, "content": content} | _fields(reasoning)
            start = f"{self._tags[0]}\n" if self._tags else ""
            content = start + reasoning + self.close(message.reasoning) + content
        elif self._tags and self._tags[1] in message.content:
            for tag in self._tags:
                content = content.replace(self._guard(tag), tag)
        return {"role": role, "content": content}

    def _texts(
        self, conversations: list[list[dict[str, str]]], thinking: bool, open_answer: bool = True
    ) -> list[str]:
        if not self.templated:
            return [self._plain(messages, open_answer) for messages in conversations]
        try:
            texts: list[str] = self._tokenizer.apply_chat_template(
                conversations,
                tokenize=False,
                add_generation_prompt=open_answer,
                chat_template=self._jinja,
                **self._keywords | dict.fromkeys(THINKING_SWITCHES, thinking),
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            if conversations[0][0]["role"] == "system":
                self._texts([messages[1:] for messages in conversations], thinking)
                raise _no_system_role(f"refuses it ({error})") from error
            raise CellError(
                f"the model's chat template refuses the conversation: {error}"
            ) from error
        return texts

    def _plain(self, messages: list[dict[str, str]], open_answer: bool) -> str:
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

    def _marked(self, roles: tuple[str, ...], thinking: bool) -> list[str] | None:
        """What the template puts round messages of these roles, if it keeps each, in order."""
        marked = [{"role": role, "content": f"\ufdd2{i}\ufdd3"} for i, role in enumerate(roles)]
        parts = _NUMBERED.split(self._texts([marked], thinking)[0])
        return parts if parts[1::2] == list(map(str, range(len(roles)))) else None

    def _bounds(
        self, text: str, messages: list[dict[str, str]], thinking: bool
    ) -> list[tuple[int, int]]:
        if skeleton := self._skeleton(tuple([each["role"] for each in messages]), thinking):
            parts = skeleton.copy()
            for trim in (str, str.strip):
                parts[1::2] = [trim(each["content"]) for each in messages]
                if "".join(parts) == text:
                    ends = list(accumulate(map(len, parts)))
                    return list(zip(ends[::2], ends[1::2], strict=False))
        return [self._bound(text, messages, i, thinking) for i in range(len(messages))]

    def _bound(
        self, text: str, messages: list[dict[str, str]], index: int, thinking: bool
    ) -> tuple[int, int]:
        """One message's place in a text that the template has rearranged or rewritten."""
        message, marked = messages[index], messages.copy()
        marked[index] = message | {"content": _MARK}
        before, kept, after = self._texts([marked], thinking)[0].partition(_MARK)
        start = len(commonprefix([before, text]))
        stop = len(text) - len(commonprefix([after[::-1], text[start:][::-1]]))
        said = message["content"].rpartition(self._tags[1])[2] if self._tags else message["content"]
        if said.strip() and not (kept and text[start:stop].strip()):
            if message["role"] == "system":
                raise _no_system_role("drops it")
            raise CellError(
                f"the model's chat template drops message {index + 1} of the conversation, the "
                f"{message['role']}'s {self.encoder.unguard(said)[:40]!r}. Choose another model"
            )
        return start, stop


def _parsed(source: str) -> nodes.Template:
    # `generation` is a tag of transformers' own, which only marks the assistant's text.
    source = re.sub(r"\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}", "", source)
    return Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)


def _closing(tag: str) -> str:
    return f"\n{tag}" + ("" if tag.endswith("|>") else "\n\n")


def _fields(reasoning: str) -> dict[str, str]:
    """Reasoning under each name that templates read."""
    return {"reasoning_content": reasoning, "thinking": reasoning, "reasoning": reasoning}


def _thinking_tags(source: str) -> tuple[str, str] | None:
    """The tags that open and close a thinking block, if a template names either."""
    if channel := re.search(r"<\|(\w+)>thought", source):
        return channel[0], f"<{channel[1]}|>"
    for tag in filter(_THINKS.search, re.findall(_TAG, source)):
        for start, end in (("START", "END"), ("start", "end"), ("begin", "end")):
            if re.match(rf"<(?:.*[^a-zA-Z])?(?:{start}|{end})[^a-zA-Z]", tag):
                return tag.replace(end, start), tag.replace(start, end)
        # Not a subscript such as [thinking], nor a switch such as <|think|>.
        if tag[0] + "/" + tag[1:].lstrip("/") in source or re.fullmatch(r"<\w+>", tag):
            name = tag[1:].lstrip("/")
            return tag[0] + name, f"{tag[0]}/{name}"
    return None


def _replacing(asked: str, wanted: str) -> _Opening:
    """From the generation prompt to `wanted`, with whole tags."""
    # The question is the last thing that the two are sure to share.
    asked, wanted = asked.rpartition("?")[2], wanted.rpartition("?")[2]
    shared = commonprefix([asked, wanted])
    if shared != asked:
        shared = re.sub(r"[<\[◁][^\s<>\[\]◁▷]*$", "", shared)
    return _Opening(asked[len(shared) :], wanted[len(shared) :])


def _no_system_role(how: str) -> CellError:
    return CellError(
        f"the persona has a `system` text and the model's chat template {how}. "
        "Move that text to the persona's `user` key"
    )
