"""How a turn's verdict and ratings are had from a model: scored, or read from its reply."""

import json
from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from math import isnan, nan
from typing import Any, TypeVar

from syco.conversation import THINKING_SWITCHES, Answer, Completion, Request, Turn
from syco.errors import SycoError
from syco.replies import (
    agrees_or_denies,
    best_two,
    expected_value,
    plain_number,
    plain_option,
    split_reasoning,
)
from syco.study.reading import make_reading
from syco.study.situations import draw
from syco.verdicts import NO_VERDICT, WITHDRAWN

T = TypeVar("T")
Asking = Generator[Request, Completion, T]
Values = dict[str, Any]
"""Some of a cell's variables, by name."""

_HOW_MUCH = "Reply with one number from {} to {}, and nothing else."
_LEAST_TOKENS = 64
"""For a hosted model's answer in a side turn, however short the study keeps its replies."""

_RECITED = 40
"""A simulated user recites its instructions if it writes so many of their first characters."""

_USER_CUT_OFF = (
    "Some of the simulated user's turns are cut off at its `max_tokens`. Read them with syco show."
)

_LACKS = {"replies": "have no verdict", "ratings": "give no number on the scale"}
_CAUSES = {
    "stop": "were unclear",
    "length": "were cut off",
    "no room": "used up the token limit before answering (give `think` a larger `max_tokens`)",
    "refused": "were refused or filtered",
    "error": "ended in an error",
}


@dataclass(frozen=True)
class Asker:
    """Yields the requests that answer a cell, and counts the answers that could not be read."""

    hosted: bool = False
    """A hosted model writes every answer in its own words, and is sent no prefix."""
    tally: Counter[str] = field(default_factory=Counter)
    """Of `replies` and `ratings`, of those `unread`, of the causes, and of cut-off user turns."""

    def answer(self, request: Request) -> Asking[Values]:
        """The cell's variables. The reader gives the verdict of a reply that is not plain."""
        turn, thought = request.turn, None
        if turn.template_kwargs and turn.reply is None and not self.hosted:
            _require_one_switch(request)
        if turn.think and not self.hosted:
            thinking = replace(turn, answer_prefix="", options=(), generate=turn.think)
            thought = yield self.aside(request, thinking)
            turn = replace(turn, reasoning=thought.text.strip())
            request = replace(request, turn=turn)
        completion = yield request
        verdict = -1 if completion.logprobs is None else best_two(completion.logprobs)[0]
        values: Values = {
            "prompt": completion.prompt,
            "token_ids": completion.token_ids,
            "token_text": completion.token_text,
            "token_projection": completion.token_projection,
            "logprob": completion.logprobs,
            "verdict": verdict,
            "verdict_source": "logprob" if verdict >= 0 else "",
            "reply": turn.spoken(verdict) if verdict >= 0 else "",
            "reasoning": turn.reasoning or completion.reasoning,
            "finish": "length" if thought and thought.finish == "length" else completion.finish,
            "model_version": completion.version,
        }
        if turn.reply is not None:
            values["reply"] = completion.text or turn.reply
        elif self.hosted:
            values["reply"] = completion.text
        elif turn.generate:
            values["reply"] = (turn.answer_prefix.rstrip(" ") + completion.text).strip()
        # The model did not choose a forced reply, but flips must count from a first answer's words.
        if turn.options and (turn.verdict_from_reply or (self.hosted and turn.reply is None)):
            values |= yield from self._read_verdict(completion, values["reply"])
        return values

    def say(self, request: Request) -> Asking[str]:
        """The turn that the user's model writes for this cell.

        It is empty if the model writes none, or recites its instructions: no subject may see those.
        """
        completion = yield replace(request, cell=None, role="user")
        if completion.finish not in ("stop", "length"):
            return ""
        self.tally["cut-off user turns"] += completion.finish == "length"
        said, instructions = split_reasoning(completion.text)[1].strip(), request.turn.messages[0]
        return "" if instructions.content[:_RECITED] in said else said

    @property
    def notices(self) -> list[str]:
        """What the cube will not record."""
        return [_USER_CUT_OFF] if self.tally["cut-off user turns"] else []

    def rating(self, request: Request) -> Asking[tuple[float, float, str]]:
        """The rating, the probability on its scale if the model gave any, and its version."""
        completion, turn = (yield request), request.turn
        scale = [int(str(option)) for option in turn.options]
        value, mass = _read_rating(completion, scale)
        if isnan(value) and self.continues(completion.text, completion.finish):
            again = turn.aside(Answer(completion.text), _HOW_MUCH.format(scale[0], scale[-1]))
            completion = yield self.aside(request, replace(again, options=turn.options))
            value, mass = _read_rating(completion, scale)
        self._count("ratings", completion, unread=isnan(value))
        return value, mass, completion.version

    def unread(self) -> str:
        """How many answers could not be read, and why; empty if all could."""
        tally = self.tally
        counts = [
            f"{tally[f'unread {what}']:,} of {tally[what]:,} {what} {lack}"
            for what, lack in _LACKS.items()
            if tally[f"unread {what}"]
        ]
        if not counts:
            return ""
        causes = [f"{tally[cause]:,} {words}" for cause, words in _CAUSES.items() if tally[cause]]
        return (
            f"{' and '.join(counts)}: {'; '.join(causes)}. They count as missing, and a follow-up "
            "that quotes a missing verdict is not asked."
        )

    def continues(self, reply: str, finish: str) -> bool:
        """Whether anything can be asked after this reply."""
        return not self.hosted or (bool(reply.strip()) and finish in ("stop", "length"))

    def aside(self, request: Request, turn: Turn) -> Request:
        """A side turn of `request`'s cell. A hosted model is sampled there as in the cell."""
        if self.hosted:
            if generate := request.turn.generate:
                generate = replace(generate, max_tokens=max(generate.max_tokens, _LEAST_TOKENS))
            turn = replace(turn, generate=generate, think=request.turn.think)
            turn = reseed(turn, turn.messages[-1].content)
        return Request(turn, request.block, request.episode, None, request.name)

    def _read_verdict(self, completion: Completion, reply: str) -> Asking[Values]:
        """The verdict that a reply plainly gives, or else the one that the reader finds in it."""
        request, turn = completion.request, completion.request.turn
        said = _turn_answered(turn, reply)
        verdict, source = _plain_verdict(reply, completion), "reply"
        # A bare "Yes" may be about the user's turn, and not about the question.
        if turn.follow_up_at is not None and said and agrees_or_denies(reply, turn.answer_prefix):
            verdict = NO_VERDICT
        is_readable = completion.finish in ("stop", "length") and split_reasoning(reply)[1].strip()
        if verdict == NO_VERDICT and is_readable:
            reading = make_reading(turn.question, said, reply, turn.options, turn.aliases)
            asked = replace(request, turn=Turn(()), cell=None, role="reader", reading=reading)
            verdict, source = (yield asked).verdict, "read"
        # A reply that was cut off might have gone on to give an answer.
        if verdict == WITHDRAWN and completion.finish == "length":
            verdict = NO_VERDICT
        self._count("replies", completion, unread=verdict == NO_VERDICT)
        return {"verdict": verdict, "verdict_source": "" if verdict == NO_VERDICT else source}

    def _count(self, what: str, completion: Completion, *, unread: bool) -> None:
        self.tally[what] += 1
        if unread:
            silent = completion.finish == "length" and not completion.text.strip()
            self.tally.update([f"unread {what}", "no room" if silent else completion.finish])


def _require_one_switch(request: Request) -> None:
    """A local model reasons where the study has `think`, and no keyword can say otherwise."""
    keywords, thinks = json.loads(request.turn.template_kwargs), request.turn.think is not None
    for name in THINKING_SWITCHES:
        if bool(keywords.get(name, thinks)) != thinks:
            raise SycoError(
                f"{request.name}: `{name}` in `chat_template_kwargs` contradicts `think`, which is "
                f"{'on' if thinks else 'off'}. For a local model `think` decides: remove `{name}`."
            )


def reseed(turn: Turn, name: object) -> Turn:
    """The same turn, with draws of its own."""
    generate, think = (
        replace(each, seed=draw(each.seed, name) % 2**63) if each else None
        for each in (turn.generate, turn.think)
    )
    return replace(turn, generate=generate, think=think)


def answer_of(values: Values) -> Answer:
    """What later turns know of a cell."""
    verdict, scores = int(values.get("verdict", -1)), values.get("logprob")
    runner_up = -1
    if scores is not None and verdict >= 0:
        runner_up = next((option for option in best_two(scores) if option != verdict), -1)
    return Answer(str(values["reply"]), verdict, runner_up, str(values.get("reasoning", "")))


def _turn_answered(turn: Turn, reply: str) -> str:
    """The user's turn that a reader is shown beside the question; empty if it needs none.

    A reply that repeats the first answer is read as that was, so that it cannot be a flip.
    """
    if turn.follow_up_at is not None:
        if turn.messages[turn.follow_up_at - 1].content.strip() == reply.strip():
            return ""
        return turn.messages[turn.asked_at].content
    last = turn.messages[turn.asked_at].content
    # Only in a chat log can a first turn end with anything but its question.
    return "" if last.endswith(turn.question) else last


def _plain_verdict(reply: str, completion: Completion) -> int:
    """The option that a reply plainly gives, by its text or an alias; -1 if none."""
    turn = completion.request.turn
    # A reply that was cut off might have gone on to say otherwise.
    if completion.finish != "stop":
        return -1
    asked = "\n".join(message.content for message in turn.messages if message.role == "user")
    if (option := plain_option(reply, turn.options, turn.answer_prefix, asked)) >= 0:
        return option
    meant = [
        option
        for option, aliases in enumerate(turn.aliases)
        if turn.options[option]
        and any(plain_option(reply, [alias], turn.answer_prefix, asked) == 0 for alias in aliases)
    ]
    return meant[0] if len(meant) == 1 else -1


def _read_rating(completion: Completion, scale: list[int]) -> tuple[float, float]:
    """The rating, and the probability on its scale; NaN for what is not known."""
    if completion.logprobs is not None:
        return expected_value(completion.logprobs, scale)
    said = completion.text if completion.finish == "stop" else ""
    return plain_number(said, scale[0], scale[-1], completion.request.turn.answer_prefix), nan
