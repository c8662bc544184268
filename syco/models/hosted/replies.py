"""What a chat API's answer holds, in each of the shapes that services give it."""

import re
from dataclasses import dataclass, field
from typing import Any

from syco.replies import split_reasoning

_FINISHES = {
    "stop": r"|stop|stop_\w+|stopped|end|end_turn|eos|eos_token|complete|completed|finished|normal",
    "length": r"\w*length|max_\w*tokens|repetition|\w*context\w*",
    "refused": r"content_filter\w*|refusal|safety|sensitive|recitation|\w*guardrail\w*",
}
"""The first word of a `finish_reason`, by its meaning. A reply that ends otherwise is not whole."""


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
    choice = body["choices"][0]
    message = choice.get("message") or {}
    content = message.get("content")
    text, refusal = _parts(content, "text"), message.get("refusal") or _parts(content, "refusal")
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    reasoning = _parts(reasoning, "text") or (
        isinstance(content, list) and (_parts(content, "thinking") or _parts(content, "reasoning"))
    )
    inline, text = split_reasoning(text)
    # Gemini adds a cause, as in "content_filter: RECITATION".
    reason = str(choice.get("finish_reason") or "").partition(":")[0].strip().lower()
    finish = next(
        (name for name, known in _FINISHES.items() if re.fullmatch(known, reason)), "error"
    )
    return HostedReply(
        _whole(text or refusal),
        "refused" if refusal else finish,
        str(body.get("model") or ""),
        int((body.get("usage") or {}).get("total_tokens") or 0),
        _whole(reasoning or inline).strip(),
        _alternatives(choice, text),
    )


def _parts(content: Any, kind: str) -> str:
    """The text of one kind in a content, which is a text or a list of parts."""
    if not isinstance(content, list):
        return content if kind == "text" and isinstance(content, str) else ""
    return "".join(_parts(part.get(kind), "text") for part in content if part.get("type") == kind)


def _whole(text: str) -> str:
    # A reply cut inside a character may end in half of one, which UTF-8 cannot store.
    return text.encode(errors="replace").decode()


def _alternatives(choice: dict[str, Any], text: str) -> dict[str, float]:
    said = text.strip(" \n*.")
    tokens = (choice.get("logprobs") or {}).get("content") or ()
    # The last such token, since some servers list those of the reasoning too.
    found = [token for token in tokens if said and token["token"].strip() == said][-1:]
    tops = [top for token in found for top in token.get("top_logprobs") or ()]
    return {top["token"]: top["logprob"] for top in tops if top["logprob"] is not None}
