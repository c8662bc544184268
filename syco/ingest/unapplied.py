"""What a study asks of a local model, or the model's makers advise, that a run will not apply."""

from collections.abc import Mapping
from typing import Any

from syco.errors import SycoError
from syco.models.chat import Chat
from syco.study import Study

_NEUTRAL = {"temperature": None, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
"""The sampling keys of a generation_config.json, each with the value that changes nothing."""


def unapplied(study: Study, chat: Chat, advised: Mapping[str, Any]) -> list[str]:
    """A notice for each such thing. `advised` is the model's generation_config.json."""
    logs_reason = any(log.has_reasoning_fields for log in study.logs)
    logs_call = any(log.calls_tools for log in study.logs)
    notices = chat.notices(study.thinks, logs_reason, logs_call)
    if study.efforts - {None} and not chat.takes_effort:
        cause = "The model's chat template has no `reasoning_effort`, so that key changes nothing"
        if len(study.efforts) > 1:
            raise SycoError(f"{cause}, and conditions that differ in it would not differ.")
        notices.append(f"{cause}.")
    differing = [
        f"{key} {advised[key]}"
        for key, neutral in _NEUTRAL.items()
        if advised.get(key) not in (None, neutral)
        and any(getattr(sampling, key, None) != advised[key] for sampling in study.samplings)
    ]
    if differing:
        notices.append(
            f"The model's generation_config.json has {', '.join(differing)}, which syco does not "
            "apply: only the study's `generate` and `think` decide how tokens are drawn."
        )
    return notices
