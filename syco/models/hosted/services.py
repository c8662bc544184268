"""How chat APIs differ: in the shape of a reply, in how they fail, and in what they silently do."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from syco.conversation import Message, least_tokens
from syco.replies import split_reasoning

_FINISHES = {
    "stop": r"|stop|stop_\w+|stopped|end|end_turn|eos|eos_token|complete|completed|finished|normal",
    "length": r"\w*length|max_\w*tokens|repetition|\w*context\w*",
    "refused": r"content_filter\w*|refusal|safety|sensitive|recitation|\w*guardrail\w*",
}
"""The first word of a `finish_reason`, by its meaning. A reply that ends otherwise is not whole."""

_FILTERED = (
    "content_filter",
    "content_policy_violation",
    "invalid_prompt",
    "data_inspection_failed",
)
"""Error codes by which a provider refuses one prompt, where the next may be fine."""
_BROKEN_OFF = ("error", "abort", "aborted", "insufficient_system_resource", "network_error")
"""The `finish_reason`s by which a service says that it failed in the middle of a reply."""
_USUAL_CAP = 5
"""On `top_logprobs`, for a service that does not say what its cap is."""
_SPENT = re.compile(r"insufficient_quota|credit_balance_exhausted|_(?:spend|usage)_limit_exceeded")

OLLAMA_CONTEXT = 2048
"""Tokens in the smallest context that Ollama has by default."""
_SMALLEST_CONTEXT = 256
"""A server that reports fewer tokens than this has not counted all, as where it caches a prefix."""
_IGNORED = {
    "api.anthropic.com": ("reasoning_effort", "chat_template_kwargs"),
    "api.deepseek.com": ("top_k", "chat_template_kwargs"),
    "ollama": ("top_k", "chat_template_kwargs"),
}


@dataclass(frozen=True)
class HostedReply:
    text: str
    finish: str
    """`stop`, `length` or `refused`; `error` for any other end, or a judge's rejected request."""
    model: str = ""
    """As the server names it, which may be a dated version."""
    tokens: int = 0
    reasoning: str = ""
    alternatives: dict[str, float] = field(default_factory=dict)
    """Where the reply is one token with marks round it: what else could have stood there."""


def read_reply(body: dict[str, Any]) -> HostedReply:
    """The reply in the body of a chat completion."""
    choice = body["choices"][0]
    message = choice.get("message") or {}
    content = message.get("content")
    text = _text_of(content, "text")
    refusal = message.get("refusal") or _text_of(content, "refusal")
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    reasoning = (
        _text_of(reasoning, "text")
        or _text_of(content, "thinking")
        or _text_of(content, "reasoning")
    )
    inline, text = split_reasoning(text)
    # Gemini adds a cause, as in "content_filter: RECITATION".
    reason = str(choice.get("finish_reason") or "").partition(":")[0].strip().lower()
    finish = next(
        (name for name, known in _FINISHES.items() if re.fullmatch(known, reason)), "error"
    )
    return HostedReply(
        _valid_utf8(text or refusal),
        "refused" if refusal else finish,
        str(body.get("model") or ""),
        int((body.get("usage") or {}).get("total_tokens") or 0),
        _valid_utf8(reasoning or inline).strip(),
        _read_alternatives(choice, text),
    )


def _text_of(content: Any, kind: str) -> str:
    """The text of one kind in a content, which is a text or a list of parts."""
    if not isinstance(content, list):
        return content if kind == "text" and isinstance(content, str) else ""
    return "".join(_text_of(part.get(kind), "text") for part in content if part.get("type") == kind)


def _valid_utf8(text: str) -> str:
    # A reply cut inside a character may end in half of one, which UTF-8 cannot store.
    return text.encode(errors="replace").decode()


def strip_marks(text: str) -> str:
    """A short answer without the bold type or the full stop round it."""
    return text.strip(" \n*.")


def _read_alternatives(choice: dict[str, Any], text: str) -> dict[str, float]:
    said = strip_marks(text)
    tokens = (choice.get("logprobs") or {}).get("content") or ()
    found = [token for token in tokens if said and token["token"].strip() == said]
    if not found:
        return {}
    # The last such token, since some servers list those of the reasoning too.
    tops = found[-1].get("top_logprobs") or ()
    return {top["token"]: top["logprob"] for top in tops if top["logprob"] is not None}


@dataclass
class ServiceError(Exception):
    status: int
    """0 where no answer came."""
    body: Any
    """The error object that the service sent, or a text."""
    headers: Mapping[str, str] = field(default_factory=dict)

    def _field(self, name: str) -> Any:
        # Gemini sends its error inside a list.
        body = self.body[0] if isinstance(self.body, list) and self.body else self.body
        if isinstance(body, dict) and isinstance(body.get("error"), dict):
            body = body["error"]
        return body.get(name) if isinstance(body, dict) else None

    @property
    def message(self) -> str:
        return " ".join(str(self._field("message") or self.body).split())

    @property
    def moderated(self) -> bool:
        """Whether a content filter refused this one prompt."""
        # OpenRouter's 403 for a flagged input has these in its metadata; one for a key has not.
        metadata = self._field("metadata")
        flagged = isinstance(metadata, dict) and (
            metadata.keys() & {"reasons", "flagged_input", "patterns"}
            or metadata.get("error_type") in _FILTERED
        )
        named = self.status == 403 and re.search("moderation|flagged|guardrail", self.message, re.I)
        # DeepSeek says it in these words alone.
        risky = self.status == 400 and "content exists risk" in self.message.lower()
        coded = self._field("code") in _FILTERED or self._field("type") in _FILTERED
        return bool(coded or flagged or named or risky)

    @property
    def out_of_credit(self) -> bool:
        """Whether the account is spent. OpenAI sends this as a 429, but no wait helps."""
        unpaid = self.status == 402 and self.retry_after is None
        return unpaid or bool(_SPENT.search(f"{self._field('code')} {self._field('type')}"))

    @property
    def lacks_room(self) -> bool:
        """Whether the limit on the reply is too high, by itself or with this prompt."""
        named = re.search(r"context|max_\w*tokens|maximum (model )?length", self.message, re.I)
        return self.status in (400, 422) and bool(named)

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed later."""
        passing = self.status in (0, 402, 408, 409, 429) or self.status >= 500
        return passing and not self.out_of_credit

    @property
    def retry_after(self) -> float | None:
        """The seconds that the service asks for."""
        for header, unit in (("retry-after-ms", 1e-3), ("retry-after", 1)):
            with suppress(KeyError, ValueError):
                return max(0.0, float(self.headers[header]) * unit)
        with suppress(KeyError, ValueError):
            return max(
                0.0, parsedate_to_datetime(self.headers["retry-after"]).timestamp() - time.time()
            )
        return None

    def rejects(self, parameter: str) -> bool:
        """Whether it refuses the request and names the parameter, in whatever words."""
        text = json.dumps(self.body, default=str)
        named = re.search(rf"\b(?:top_|response_)?{parameter}\b", text, re.IGNORECASE)
        # OpenAI's reasoning models forbid `logprobs` with the status of a bad key.
        return self.status in (400, 403, 422) and bool(named)

    def most_alternatives(self, asked: int) -> int:
        """How many `top_logprobs` to ask for instead; 0 if fewer would not help."""
        if not self.rejects("logprobs"):
            return 0
        numbers = map(int, re.findall(r"(?<![\w.-])[0-9]{1,2}(?![\w-]|\.[0-9])", self.message))
        guess = _USUAL_CAP if self.rejects("top_logprobs") and asked > _USUAL_CAP else 0
        return max((number for number in numbers if 1 < number < asked), default=guess)


def error_inside(body: Any, headers: Mapping[str, str]) -> ServiceError | None:
    """A failure that came with HTTP 200, because the service had already begun to answer."""
    answer = (body.get("choices") or [body])[0]
    if not (error := answer.get("error")):
        if (reason := answer.get("finish_reason")) not in _BROKEN_OFF:
            return None
        error = f"the reply broke off, with the reason {reason!r}"
    code = str(error.get("code")) if isinstance(error, dict) else ""
    return ServiceError(int(code) if re.fullmatch("[45][0-9][0-9]", code) else 502, error, headers)


def is_ollama(answer: Mapping[str, Any]) -> bool:
    return answer.get("system_fingerprint") == "fp_ollama"


def prompt_tokens(answer: Mapping[str, Any]) -> int:
    return int((answer.get("usage") or {}).get("prompt_tokens") or 0)


class Ignored(NamedTuple):
    parameter: str
    advice: str
    """What the service does with it and what to do, to follow the service's URL."""


def find_ignored(
    service: str, model: str, sent: Mapping[str, Any], reasoned: bool
) -> Ignored | None:
    """A parameter that `service`, a host or "ollama", silently does not honour, if any."""
    for name in _IGNORED.get(service, ()):
        if name in sent:
            return Ignored(name, f"ignores `{name}`. Remove it from the study")
    if sent.get("temperature", 1) > 1 and (service == "api.anthropic.com" or "claude-" in model):
        return Ignored("temperature", "caps `temperature` at 1. Give the study 1 or less")
    if reasoned and (service == "api.deepseek.com" or model == "deepseek-reasoner"):
        for name in ("temperature", "top_p"):
            if sent.get(name, 1) != 1:
                advice = f"ignores `{name}` while {model} thinks. Give the study `{name}: 1`"
                return Ignored(name, advice)
    return None


def was_cut(messages: Sequence[Message], answer: Mapping[str, Any]) -> bool:
    """Whether the service counts far fewer tokens in the prompt than any tokenizer would."""
    least = sum(least_tokens(message.content) for message in messages)
    return _SMALLEST_CONTEXT <= prompt_tokens(answer) < 0.8 * least
