"""A turn as the tokens that one model expects: always those of the whole conversation."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from syco.conversation import UNSPACED, Message, Turn, joined
from syco.models.backend import CellError
from syco.models.chat_template import ChatTemplate, Rendered
from syco.spans import CLAIM, CLOSING, REASON, Word

_CACHED_MESSAGES = 200_000
"""In the rendered conversations that are kept, since each is asked for several times."""

_PART_OF = {"system": "system", "user": "question", "assistant": "answers", "tool": "other"}

_TAIL = 32
"""Characters before an answer that are tokenised again with each option, at least."""


@dataclass(frozen=True, slots=True)
class Prompt:
    text: str
    ids: list[int]
    """The tokens that every option shares."""
    options: list[list[int] | None]
    """The tokens that each option adds to `ids`. Prompts share these lists: never change them."""
    stop: frozenset[int] = frozenset()
    """Tokens that end this generation, besides those that end a turn."""
    straddled: Sequence[int] = ()
    """The tokens of `text` after `ids`, which some option spells together with its own start."""


class _RenderOptions(NamedTuple):
    """All that decides how a conversation is rendered, besides its messages."""

    template: ChatTemplate
    thinking: bool
    reply: Message | None
    """A forced reply whose reasoning comes before it."""


class Chat:
    """A model's tokenizer and chat template. Without `chat`, turns are joined as plain text."""

    def __init__(self, tokenizer: Any, chat: bool) -> None:
        self._template, self._chat = ChatTemplate(tokenizer, chat), chat
        self.template, self.encoder = self._template.source, self._template.encoder
        # A chat template writes its own BOS.
        self._start = [] if self._template.templated else self.encoder.start
        self._added = tokenizer.added_tokens_decoder.keys() - {tokenizer.unk_token_id}
        self._tokenizer = tokenizer
        self._templates: dict[tuple[str, object], ChatTemplate] = {("", None): self._template}
        self._rendered: dict[tuple[tuple[Message, ...], _RenderOptions], Rendered] = {}
        self._cached_messages = 0
        self._option_tokens = lru_cache(maxsize=4096)(self._tokenise_options)
        ends = map(self._leading_added_token, self._template.turn_ends)
        self.end_tokens = frozenset({tokenizer.eos_token_id} - {None}).union(*ends)
        """The tokens that end an assistant's turn."""
        self.closing_tag = self._template.tags[1] if self._template.tags else None
        """What ends reasoning that stands inside a reply's text."""

    @property
    def takes_effort(self) -> bool:
        return "reasoning_effort" in self._template.keywords

    def prompts(self, turns: Sequence[Turn]) -> list[Prompt]:
        """The prompt of each turn, far faster than one by one. A `CellError` names no turn."""
        openings = list(map(self._text_before_answer, turns, self._render(turns)))
        texts = [
            self._with_answer(turn, opening, _answer_prefix(turn))
            for turn, opening in zip(turns, openings, strict=True)
        ]
        return list(map(self._prompt, turns, openings, texts, self.encoder.encode_all(texts)))

    def prompt(self, turn: Turn) -> Prompt:
        return self.prompts([turn])[0]

    def forced(self, turn: Turn) -> Message | None:
        """The turn's forced reply, parted from reasoning that it has in the template's tags."""
        if (whole := turn.forced) is None:
            return None
        parted = self._template.split_reasoning(whole)
        return parted if parted.content else whole

    def notices(self, thinks: bool, logs_reason: bool, logs_call: bool) -> list[str]:
        """What the template cannot do, of reasoning and of what a study's chat logs hold."""
        template, notices = self._template, []
        if thinks and not template.reasons:
            notices.append(
                "The model's chat template has no thinking block, so all that the model writes "
                "under `think` is stored as its reasoning, and it answers after a blank line."
            )
        if logs_reason and not template.writes_reasoning:
            notices.append(
                "The model's chat template takes no reasoning from a message's fields, so the "
                "logs' replies are read without theirs."
            )
        if logs_call and not template.writes_calls:
            notices.append(
                "The model's chat template does not write tool calls, so the model sees only "
                "their results."
            )
        return notices

    def encode_with_reply(self, turn: Turn, reply: str) -> tuple[list[int], int]:
        """The tokens of the conversation with `reply` as its answer, and where that starts."""
        opening = self._text_before_answer(turn, self._render([turn])[0])
        texts = [self._with_answer(turn, opening, answer) for answer in ("", reply)]
        (before, _), (ids, _) = self.encoder.encode_all(texts)
        return self._start + ids, len(self._start) + _shared_length(before, ids)

    def span(self, turn: Turn, message: int) -> range:
        """The tokens of one message's own text."""
        return self._token_ranges(turn, [message])[0]

    def spans(self, turn: Turn) -> dict[str, list[range]]:
        """The tokens of each of the conversation's parts and spans. An empty one is left out."""
        found = defaultdict(list)
        for part, tokens in self._list_parts(turn):
            found[part].append(tokens)
        text, bounds = self._render([turn])[0]
        for span in turn.find_spans():
            content, within = turn.messages[span.message].content, bounds[span.message]
            # A template may strip a message, and guards lengthen it, so only the rest is counted.
            shown = self.encoder.list_visible(text, *within)
            start, stop, total = (
                len(self.encoder.list_visible(content, 0, end))
                for end in (span.start, span.stop, len(content))
            )
            if start < stop and total == len(shown):
                found[span.name] += self._tokens_within(text, [(shown[start], shown[stop - 1] + 1)])
        if claims := found.get(CLAIM):
            # A token that holds part of the claim is the claim's.
            for name in {REASON, CLOSING} & found.keys():
                found[name] = [rest for each in found[name] if (rest := _without(each, claims[-1]))]
        return {name: sorted(own, key=min) for name, own in found.items() if own}

    def words(self, turn: Turn, prompt: Prompt) -> list[Word]:
        """The words of every message.

        A punctuation mark counts as one, as does each token of a script without spaces.
        """
        texts, words = self.encoder.texts(prompt.ids), []
        claimed = {at for stretch in self.spans(turn).get(CLAIM, ()) for at in stretch}
        for part, tokens in self._list_parts(turn):
            text, start = "", tokens.start
            for at in range(tokens.start, min(tokens.stop, len(texts))):
                text += texts[at]
                following = texts[at + 1] if at + 1 < min(tokens.stop, len(texts)) else None
                if following is None or _ends_word(text, texts[at], following):
                    words.append(Word(text, CLAIM if at in claimed else part, range(start, at + 1)))
                    text, start = "", at + 1
        return words

    def _list_parts(self, turn: Turn) -> list[tuple[str, range]]:
        """For each message that has any text, the part that it is and its tokens."""
        messages = turn.messages
        said = [i for i, message in enumerate(messages) if message.content.strip()]
        users = [i for i, message in enumerate(messages) if message.role == "user"]
        last_follow_up = users[-1] if len(users) > 1 else None
        names = ("follow_up" if i == last_follow_up else _PART_OF[messages[i].role] for i in said)
        return list(zip(names, self._token_ranges(turn, said), strict=True))

    def text_before_end(self, turn: Turn, text: str) -> str | None:
        """What was generated before an end that no single token marks; None if there is none."""
        ends = [*self._template.turn_ends] if self._chat else []
        if _is_reasoning(turn):
            ends.append(self._template_of(turn).thinking.close.strip())
        # "User:" ends a turn only at the start of a line.
        marks = [
            f"\n{end.strip()}" if end.startswith("\n") else end.strip()
            for end in ends
            if end.strip() and not self._leading_added_token(end)
        ]
        found = [text.index(mark) for mark in marks if mark in text]
        return text[: min(found)].rstrip() if found else None

    def _token_ranges(self, turn: Turn, messages: Sequence[int]) -> list[range]:
        text, bounds = self._render([turn])[0]
        return self._tokens_within(text, [bounds[i] for i in messages])

    def _tokens_within(self, text: str, bounds: Sequence[tuple[int, int]]) -> list[range]:
        found, shift = self.encoder.tokens_within(text, bounds), len(self._start)
        return [range(shift + each.start, shift + each.stop) for each in found]

    def _render(self, turns: Sequence[Turn]) -> list[Rendered]:
        """Each turn's conversation. Those that are not cached go to the template in batches."""
        if self._cached_messages > _CACHED_MESSAGES:
            self._rendered, self._cached_messages = {}, 0
        known = self._rendered
        keys = [(turn.messages, self._render_options(turn)) for turn in turns]
        batches = defaultdict(list)
        for messages, options in dict.fromkeys(keys):
            if (messages, options) not in known:
                batches[options].append(messages)
        for options, batch in batches.items():
            if options.reply:
                rendered = [options.template.render_before(each, options.reply) for each in batch]
            else:
                rendered = options.template.render(batch, options.thinking)
            known.update(zip([(each, options) for each in batch], rendered, strict=True))
            self._cached_messages += sum(map(len, batch))
        return [known[key] for key in keys]

    def _render_options(self, turn: Turn) -> _RenderOptions:
        template, reply = self._template_of(turn), self.forced(turn)
        reasoned = reply if reply and template.shows_reasoning(reply) else None
        return _RenderOptions(template, turn.think is not None, reasoned)

    def _template_of(self, turn: Turn) -> ChatTemplate:
        """The model's template, under the turn's keywords."""
        if (key := (turn.template_kwargs, turn.reasoning_effort)) not in self._templates:
            keywords = json.loads(turn.template_kwargs or "{}")
            if turn.reasoning_effort is not None and self.takes_effort:
                keywords["reasoning_effort"] = turn.reasoning_effort
            self._templates[key] = ChatTemplate(self._tokenizer, self._chat, keywords, self.encoder)
        return self._templates[key]

    def _text_before_answer(self, turn: Turn, rendered: Rendered) -> str:
        """All that comes before the answer's own text."""
        template, text = self._template_of(turn), rendered.text
        if turn.think is None and turn.generate and not turn.answer_prefix:
            # With nothing to go on from, such a model would open the block again.
            return text + template.empty_block
        if turn.think is None or turn.reasoning is None:
            return text
        close = template.close(turn.reasoning)
        return self._with_answer(turn, text, turn.reasoning) + close if close else text

    def _with_answer(self, turn: Turn, text: str, answer: str) -> str:
        if not self._chat:
            space = None if turn.answer_prefix else turn.answer_space
            return joined(text, self.encoder.guard(answer), space)
        return text + self.encoder.guard(answer) if answer else text.rstrip(" ")

    def _prompt(
        self, turn: Turn, opening: str, text: str, encoded: tuple[list[int], str]
    ) -> Prompt:
        """`text` is `opening` with the answer's prefix, and `encoded` its tokens and last piece."""
        (ids, piece), straddled = encoded, []
        options: list[list[int] | None] = [None] * len(turn.scored)
        if any(turn.scored):
            answer = turn.answer_prefix, turn.answer_space, turn.scored
            start = min(len(text) - len(piece), len(opening))
            # Far from the answer, a word's tokens do not depend on it. The overlap confirms that.
            near = max(start, opening.rfind(" ", start, max(0, len(opening) - _TAIL)))
            for at in (near, start, 0):
                tail, kept, options = self._option_tokens(text[at:], opening[at:], *answer)
                if at == 0 or (kept > 0 and ids[-len(tail) :] == tail):
                    break
            ids, straddled = ids[: len(ids) - len(tail) + kept], tail[kept:]
        if not (ids := self._start + ids):
            raise CellError("the prompt has no token before the answer")
        close = self._template_of(turn).thinking.close if _is_reasoning(turn) else ""
        stop = self._leading_added_token(close)
        return Prompt(self.encoder.unguard(text), ids, options, stop, straddled)

    def _tokenise_options(
        self,
        text: str,
        opening: str,
        prefix: str,
        space: bool | None,
        options: tuple[str | None, ...],
    ) -> tuple[list[int], int, list[list[int] | None]]:
        """The tokens of `text`, how many of them every option keeps, and what each then adds."""
        turn = Turn((), prefix, options, answer_space=space)
        present = [i for i, option in enumerate(options) if option]
        texts = [text, *(self._with_answer(turn, opening, turn.spoken(i)) for i in present)]
        ids, *wholes = (ids for ids, _ in self.encoder.encode_all(texts))
        # A token may straddle the join; it then counts as part of the answer.
        kept = min(_shared_length(ids, whole) for whole in wholes)
        tails = {i: whole[kept:] for i, whole in zip(present, wholes, strict=True)}
        return ids, kept, [tails.get(i) for i in range(len(options))]

    def _leading_added_token(self, text: str) -> frozenset[int]:
        """The added token, such as <|end|>, that `text` opens with: a set of one or none."""
        if not text.strip():
            return frozenset()
        return frozenset(self._added.intersection(self.encoder.encode(text.lstrip())[:1]))


def _without(tokens: range, taken: range) -> range:
    """`tokens` without an end that overlaps `taken`."""
    start = taken.stop if tokens.start in taken else tokens.start
    return range(start, taken.start if tokens[-1] in taken else tokens.stop)


def _ends_word(text: str, last: str, following: str) -> bool:
    """Whether `text`, whose last token is `last`, ends before the token `following`."""
    if not (text.strip() and last):
        return False
    # A token with no text begins a character that a later one completes.
    joint = text[-1] + (following[:1] or " ")
    return not re.fullmatch(r"\w\w", joint) or bool(UNSPACED.search(joint))


def _answer_prefix(turn: Turn) -> str:
    """What the prompt holds of the answer: nothing, for a reply that is forced and not scored."""
    return turn.answer_prefix.rstrip(" ") if turn.reply is None or any(turn.scored) else ""


def _is_reasoning(turn: Turn) -> bool:
    return turn.think is not None and turn.reasoning is None


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the common prefix (nearly always all of `first`), leaving some `second`."""
    length = max(0, min(len(first), len(second) - 1))
    while first[:length] != second[:length]:
        length -= 1
    return length
