"""What the keys of a study mean, both in its file and as a cube stores them."""

from collections.abc import Mapping
from typing import Any

EDIT_FILES = frozenset({"add", "project_out", "map", "cap", "mean", "projections"})
"""The keys of `intervene` and `capture` that name a file."""
FILE_KEYS = EDIT_FILES | {"situations", "personas", "table"}

LOG_KEYS = "log_keys"
"""Added to a stored study: by condition, a hash of its chat logs' system messages and reasoning."""

MAX_TOKENS = {"generate": 128, "think": 1024}
"""The keys that sample, and how many tokens each allows by default."""

_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}
"""Those that pydantic takes for a boolean."""


def switch(value: Any) -> Any:
    """True or False for a word that turns something on or off; any other value as it is."""
    return _WORDS.get(value.lower(), value) if isinstance(value, str) else value


def with_off_stated(keys: Mapping[str, Any]) -> dict[str, Any]:
    """A study's keys to store. In older cubes an empty `generate` or `think` was on."""
    made = {**keys, **{key: "false" for key in MAX_TOKENS if keys.get(key) == ""}}
    if isinstance(conditions := keys.get("conditions"), Mapping):
        made["conditions"] = {name: with_off_stated(each) for name, each in conditions.items()}
    return made


def sampling(stored: Mapping[str, Any], key: str) -> tuple[float, float] | None:
    """The `max_tokens` and `temperature` of a stored `generate` or `think`; None if it is off."""
    if (value := switch(stored.get(key))) in (None, False):
        return None
    given = value if isinstance(value, Mapping) else {}
    return float(given.get("max_tokens", MAX_TOKENS[key])), float(given.get("temperature", 0))
