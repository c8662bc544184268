"""What each way in which a chat API fails means: wait, give up on one prompt, or stop."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any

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
    def said(self) -> str:
        return " ".join(str(self._field("message") or self.body).split())

    @property
    def moderated(self) -> bool:
        """OpenRouter's 403 for a flagged input has these in its metadata; one for a key has not."""
        metadata = self._field("metadata")
        flagged = isinstance(metadata, dict) and (
            metadata.keys() & {"reasons", "flagged_input", "patterns"}
            or metadata.get("error_type") in _FILTERED
        )
        named = self.status == 403 and re.search("moderation|flagged|guardrail", self.said, re.I)
        # DeepSeek says it in these words alone.
        risky = self.status == 400 and "content exists risk" in self.said.lower()
        coded = self._field("code") in _FILTERED or self._field("type") in _FILTERED
        return bool(coded or flagged or named or risky)

    @property
    def out_of_credit(self) -> bool:
        """OpenAI sends this as a 429, but no wait helps."""
        unpaid = self.status == 402 and self.wait is None
        return unpaid or bool(_SPENT.search(f"{self._field('code')} {self._field('type')}"))

    @property
    def lacks_room(self) -> bool:
        """Whether the limit on the reply is too high, by itself or with this prompt."""
        named = re.search(r"context|max_\w*tokens|maximum (model )?length", self.said, re.I)
        return self.status in (400, 422) and bool(named)

    @property
    def passes(self) -> bool:
        """Whether the same request may succeed later."""
        passing = self.status in (0, 402, 408, 409, 429) or self.status >= 500
        return passing and not self.out_of_credit

    @property
    def wait(self) -> float | None:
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
        """Each service has its own words for a parameter that it does not take."""
        text = json.dumps(self.body, default=str)
        named = re.search(rf"\b(?:top_|response_)?{parameter}\b", text, re.IGNORECASE)
        # OpenAI's reasoning models forbid `logprobs` with the status of a bad key.
        return self.status in (400, 403, 422) and bool(named)

    def most_alternatives(self, asked: int) -> int:
        """How many `top_logprobs` to ask for instead; 0 if fewer would not help."""
        if not self.rejects("logprobs"):
            return 0
        numbers = map(int, re.findall(r"(?<![\w.-])[0-9]{1,2}(?![\w-]|\.[0-9])", self.said))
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
