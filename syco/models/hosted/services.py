"""What some services do to a request without saying so, according to their own documents."""

from collections.abc import Mapping, Sequence
from typing import Any

from syco.conversation import Message, least_tokens

OLLAMA_CONTEXT = 2048
"""Tokens in the smallest context that Ollama has by default."""
_SMALLEST_CONTEXT = 256
"""A server that reports fewer tokens than this has not counted all, as where it caches a prefix."""
_IGNORED = {
    "api.anthropic.com": ("reasoning_effort", "chat_template_kwargs"),
    "api.deepseek.com": ("top_k", "chat_template_kwargs"),
    "ollama": ("top_k", "chat_template_kwargs"),
}


def is_ollama(answer: Mapping[str, Any]) -> bool:
    return answer.get("system_fingerprint") == "fp_ollama"


def prompt_tokens(answer: Mapping[str, Any]) -> int:
    return int((answer.get("usage") or {}).get("prompt_tokens") or 0)


def ignored(service: str, model: str, sent: Mapping[str, Any], reasoned: bool) -> tuple[str, str]:
    """A parameter that `service`, a host or "ollama", does not honour, and how; or two blanks."""
    for name in _IGNORED.get(service, ()):
        if name in sent:
            return name, f"ignores `{name}`. Remove it from the study"
    if sent.get("temperature", 1) > 1 and (service == "api.anthropic.com" or "claude-" in model):
        return "temperature", "caps `temperature` at 1. Give the study 1 or less"
    if reasoned and (service == "api.deepseek.com" or model == "deepseek-reasoner"):
        for name in ("temperature", "top_p"):
            if sent.get(name, 1) != 1:
                return name, f"ignores `{name}` while {model} thinks. Give the study `{name}: 1`"
    return "", ""


def was_cut(messages: Sequence[Message], answer: Mapping[str, Any]) -> bool:
    """Whether the service counts far fewer tokens in the prompt than any tokenizer would."""
    least = sum(least_tokens(message.content) for message in messages)
    return _SMALLEST_CONTEXT <= prompt_tokens(answer) < 0.8 * least
