"""One request to a chat API, asked again until it is answered or cannot be."""

import json
import os
import random
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import openai

from syco.conversation import Message
from syco.errors import SycoError
from syco.models.hosted import services
from syco.models.hosted.services import HostedReply, ServiceError, error_inside, read_reply

KEY_VARIABLE = "SYCO_API_KEY"
_NO_KEY = "none"
"""The client library insists on a key, and a server that wants none ignores it."""
_PADDING = 64
"""Words that are added to a prompt, to see whether the server counts them."""
_TOP_LOGPROBS = 20
"""The most log-probabilities that OpenAI gives for one token."""
_TOKEN_LIMITS = {"max_tokens", "max_completion_tokens"}
CONCURRENCY = 8
LONGEST_WAIT = 120
"""Seconds. A service that asks for more stops the run."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    timeout: float = 300
    """Seconds, for each attempt at a request."""
    retries: int = 10
    key_variable: str = KEY_VARIABLE
    """Each service of a run has its own, so that none is sent another's key."""

    @classmethod
    def at(cls, url: str, model: str, **options: Any) -> "Endpoint":
        return cls(url.strip().rstrip("/"), model, **options)

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise SycoError("The endpoint must be a URL such as http://localhost:8080/v1.")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise SycoError(
                "The endpoint is stored in the cube, so it may hold no password or query. "
                f"Put the key in the environment variable {self.key_variable}."
            )

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def uses_openai_variables(self) -> bool:
        """Whether the `OPENAI_` variables are for this endpoint: OpenAI's, or the one they name."""
        own = urlsplit(self.url)
        if named := os.environ.get("OPENAI_BASE_URL", "").strip():
            return named.lower().split("/")[:3] == self.url.lower().split("/")[:3]
        return own.scheme == "https" and f".{self.host}".endswith(".api.openai.com")

    def variables(self) -> list[str]:
        """Those of the environment that a request to it needs."""
        usual = [name for name in os.environ if name.startswith("OPENAI_")]
        return [self.key_variable, *usual] if self.uses_openai_variables else [self.key_variable]

    def key(self) -> str:
        usual = os.environ.get("OPENAI_API_KEY", "") if self.uses_openai_variables else ""
        key = (os.environ.get(self.key_variable) or usual).strip()
        if not (key.isascii() and key.isprintable()):
            raise SycoError("The API key in the environment has characters that no key has.")
        return key

    def headers(self) -> dict[str, Any]:
        """Headers that keep what the client library reads for OpenAI from other services."""
        if self.uses_openai_variables:
            return {}
        lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")
        custom = [line.partition(":")[0].strip() for line in lines if ":" in line]
        names = ["OpenAI-Organization", "OpenAI-Project", *custom]
        omitted = {name: openai.Omit() for name in names if name.lower() != "authorization"}
        return omitted | {"Authorization": f"Bearer {self.key() or _NO_KEY}"}


class OneRequestError(SycoError):
    """The service rejected this request for good, and might not reject another."""


class Client:
    """Asks one endpoint, and learns which parameters it takes. Threads may share it."""

    def __init__(self, endpoint: Endpoint, notices: list[str], optional: Collection[str]) -> None:
        """The `optional` parameters are left out for a model that rejects them."""
        self._endpoint, self._key = endpoint, endpoint.key()
        self._api = openai.OpenAI(
            base_url=endpoint.url,
            api_key=self._key or _NO_KEY,
            default_headers=endpoint.headers(),
            timeout=openai.Timeout(endpoint.timeout, connect=min(endpoint.timeout, 10)),
            # Its own retries miss an error inside a 200, and repeat a spent quota.
            max_retries=0,
        )
        self._notices, self._optional, self._rejected = notices, optional, set[str]()
        self._reached, self._lock = False, threading.Lock()
        self._top_logprobs = _TOP_LOGPROBS
        self._whole_bytes = self._whole_tokens = 0
        """The most in a prompt that is known to have been read whole."""
        self.stopping = threading.Event()
        """Set it to end all waiting."""

    def ask(
        self, messages: Sequence[Message], parameters: Mapping[str, Any], cell: str
    ) -> HostedReply:
        """The service's reply. `cell` names the request in messages."""
        name = cell[0].lower() + cell[1:]
        try:
            self._check_honoured(self._endpoint.host, parameters, reasoned=False)
            self._check_reachable()
            answer = self._complete_with_retries(messages, parameters)
            reply = read_reply(answer)
            service = "ollama" if services.is_ollama(answer) else self._endpoint.host
            self._check_honoured(service, parameters, reasoned=bool(reply.reasoning))
            was_cut = self._was_cut(messages, answer)
        except ServiceError as error:
            if error.moderated:
                return HostedReply("", "refused")
            if cause := self._general_cause(error, parameters):
                raise SycoError(self._failure(cause)) from None
            kind = SycoError if error.is_transient else OneRequestError
            raise kind(self._failure(f"failed on {name} {self._quote(error)}")) from None
        except (ValueError, TypeError, AttributeError, LookupError):
            cause = "did not answer as a chat API does. Its URL usually ends in /v1"
            raise SycoError(self._failure(cause)) from None
        if was_cut:
            cause = (
                f"read only {services.prompt_tokens(answer):,} tokens of the prompt of {name}, or "
                "has no room for more. Give the server a longer context (for Ollama, set "
                "OLLAMA_CONTEXT_LENGTH)"
            )
            raise OneRequestError(self._failure(cause))
        return reply

    def _failure(self, cause: str) -> str:
        return f"{self._endpoint.url} {cause}. Replies so far are kept: the same command resumes."

    def _check_honoured(self, service: str, parameters: Mapping[str, Any], reasoned: bool) -> None:
        """Refuse a parameter that the service would silently ignore, unless it is optional."""
        model, sent = self._endpoint.model, self._parameters_to_send(parameters)
        if (ignored := services.find_ignored(service, model, sent, reasoned)) is None:
            return
        if ignored.parameter not in self._optional:
            raise SycoError(f"{self._endpoint.url} {ignored.advice}, with a new --out.")
        self._leave_out(ignored.parameter)

    def _was_cut(self, messages: Sequence[Message], answer: Mapping[str, Any]) -> bool:
        """Whether the service read only a part of the prompt.

        Ollama silently drops a long prompt's first turns or tokens. So words are added there, to
        see whether they are counted.
        """
        if services.was_cut(messages, answer):
            return True
        size = sum(len(f"{m.content}{m.tools}".encode()) for m in messages)
        tokens = services.prompt_tokens(answer)
        is_short = max(size, tokens + _PADDING) < services.OLLAMA_CONTEXT
        is_known = size <= self._whole_bytes and tokens <= self._whole_tokens
        if is_short or is_known or not (tokens and services.is_ollama(answer)):
            return False
        padded, first = list(messages), [m.role for m in messages].index("user")
        padded[first] = Message("user", "a " * _PADDING + messages[first].content)
        counted = services.prompt_tokens(self._complete_with_retries(padded, {"max_tokens": 1}))
        if counted < tokens + _PADDING // 2:
            return True
        with self._lock:
            self._whole_bytes = max(self._whole_bytes, size)
            self._whole_tokens = max(self._whole_tokens, tokens)
        return False

    def _check_reachable(self) -> None:
        """Fail on a mistyped address now, and not after a minute of retries."""
        with self._lock:
            if not self._reached:
                # Any answer will do: not every server lists its models.
                with self._as_service_errors(), suppress(openai.APIStatusError):
                    self._api.with_options(max_retries=1).get("/models", cast_to=str)
                self._reached = True

    def _complete_with_retries(
        self, messages: Sequence[Message], parameters: Mapping[str, Any]
    ) -> dict[str, Any]:
        attempt = 0
        while True:
            last, sent = attempt == self._endpoint.retries, self._parameters_to_send(parameters)
            wait = min(0.5 * 2**attempt, 8) * random.uniform(0.75, 1)
            try:
                return self._complete(messages, sent)
            except ServiceError as error:
                if not error.moderated and self._adapt_to(error, sent):
                    continue
                wait = wait if error.retry_after is None else error.retry_after
                if last or error.moderated or not error.is_transient or wait > LONGEST_WAIT:
                    raise
            if self.stopping.wait(wait):
                raise ServiceError(0, "the run has stopped")
            attempt += 1

    def _parameters_to_send(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        sent = {name: value for name, value in parameters.items() if name not in self._rejected}
        if "max_tokens" in parameters and self._rejected & _TOKEN_LIMITS == {"max_tokens"}:
            sent["max_completion_tokens"] = parameters["max_tokens"]
        if "logprobs" in sent:
            sent["top_logprobs"] = self._top_logprobs
        return sent

    def _adapt_to(self, error: ServiceError, sent: Mapping[str, Any]) -> bool:
        """Stop sending what the service rejected, if requests can do without. True if so."""
        # Some servers silently ignore the newer name, and reasoning models refuse the older.
        if "max_tokens" in sent and error.rejects("max_completion_tokens"):
            self._rejected.add("max_tokens")
            return True
        # Without a limit, a server allows what is left of its context.
        if "max_tokens" in self._optional and sent.keys() & _TOKEN_LIMITS and error.lacks_room:
            self._rejected |= _TOKEN_LIMITS
            return True
        if fewer := error.most_alternatives(sent.get("top_logprobs", 0)):
            self._top_logprobs = min(self._top_logprobs, fewer)
            return True
        dispensable = list(self._optional)
        # 1 is the API's default.
        if sent.get("temperature") == 1:
            dispensable.append("temperature")
        for name in dispensable:
            if name in sent and error.rejects(name):
                self._leave_out(name)
                return True
        return False

    def _leave_out(self, name: str) -> None:
        with self._lock:
            if name not in self._rejected:
                self._rejected.add(name)
                self._notices.append(f"{self._endpoint.model} takes no `{name}`, so none is sent.")

    def _complete(self, messages: Sequence[Message], parameters: dict[str, Any]) -> dict[str, Any]:
        with self._as_service_errors():
            response = self._api.chat.completions.with_raw_response.create(
                model=self._endpoint.model,
                messages=list(map(_api_message, messages)),
                # The client has no argument for what only other services take, such as `top_k`.
                extra_body=parameters,
            )
        body = json.loads(response.text)
        if error := error_inside(body, response.headers):
            raise error
        return body

    @contextmanager
    def _as_service_errors(self) -> Iterator[None]:
        try:
            yield
        except openai.APIStatusError as error:
            raise ServiceError(error.status_code, error.body, error.response.headers) from None
        except openai.APITimeoutError:
            said = f"gave no answer in {self._endpoint.timeout:g} s, even when asked again"
            raise ServiceError(0, said) from None
        except openai.APIError as error:
            raise ServiceError(0, f"cannot be reached ({error.__cause__ or error})") from None

    def _quote(self, error: ServiceError) -> str:
        # Servers quote the key that they reject.
        said = error.message.replace(self._key, "[key]") if self._key else error.message
        return f"({error.status}: {said[:300]})"

    def _general_cause(self, error: ServiceError, parameters: Mapping[str, Any]) -> str:
        """Why no request can succeed; empty if the fault may lie with this one."""
        said, model = self._quote(error), self._endpoint.model
        if error.out_of_credit:
            return f"says that the account has no credit or quota left {said}. Add some"
        if error.is_transient and (error.retry_after or 0) > LONGEST_WAIT:
            return f"asks for a wait of {error.retry_after:,.0f} s {said}. Come back then"
        if "temperature" in parameters and error.rejects("temperature"):
            return (
                f"will not sample {model} at temperature {parameters['temperature']:g} {said}. "
                "Give the study `temperature: 1`, and a new --out"
            )
        for name in ("chat_template_kwargs", "reasoning_effort", "top_k", "top_p"):
            if name in parameters and error.rejects(name):
                return (
                    f"does not take this `{name}` for {model} {said}. "
                    "Change or remove it in the study, and give a new --out"
                )
        variables = self._endpoint.key_variable
        if self._endpoint.uses_openai_variables:
            variables += " or OPENAI_API_KEY"
        return {
            0: error.message,
            401: f"refused the key {said}. Set {variables}",
            403: f"refused the key {said}. Set {variables}",
            404: f"has no model {model!r}, or its URL lacks /v1 {said}",
            429: f"is still limiting requests {said}. Wait, or lower --concurrency",
        }.get(error.status, "")


def _api_message(message: Message) -> dict[str, Any]:
    """A message as the API takes it: without reasoning, and with a call's arguments as text."""
    sent = {"role": message.role, "content": message.content, **json.loads(message.tools or "{}")}
    for function in (call["function"] for call in sent.get("tool_calls", ())):
        if not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        sent["content"] = message.content or None
    return sent
