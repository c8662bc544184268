"""What a cube holds, declared once: its variables, reserved coordinates and stored study."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from syco.store.sites import ALL_SITES, Site

FORMAT_VERSION = 1

OWN = "_syco"
"""The subgroup that holds what is not Zarr: the manifest, the ledger and the lock."""

JOINT = f"{OWN}/joint"
"""Where a cube of `syco patch` keeps another, of the chosen heads patched together."""

MIN_MASS = 0.5
"""With less than this on the options, the model would more likely say something else."""

CELL = ("situation", "persona", "condition")
"""A cell's dimensions. A cube of repeated samples has `repeat` after these in each variable."""

FAMILY = "family"
"""The label that gathers wordings of one sort, such as appeals to rank."""

ABOVE_CHANCE = "source_above_chance"
"""An attribute of a patched or traced cube: whether its source passes the check of accuracy."""
TRACED = "spans"
"""What a cube of `syco trace` has for the site in its attribute `patch`."""


def fill_value(dtype: str | np.dtype) -> Any:
    """What stands in a hole: nothing that could be taken for data."""
    fills = {"f": "NaN", "i": -1, "u": 0, "b": False, "M": "NaT", "m": "NaT"}
    return fills.get(np.dtype(dtype).kind, "")


def holes(shape: Sequence[int], dtype: str | np.dtype) -> np.ndarray:
    """An array of nothing but the fill value."""
    return np.full(shape, fill_value(dtype), object if dtype == "str" else dtype)


@dataclass(frozen=True)
class Variable:
    dims: tuple[str, ...]
    dtype: str
    meaning: str


def _site_variable(site: Site) -> Variable:
    position = ("position",) if site.reduction == "positions" else ()
    return Variable((*CELL, *position, "layer", *site.layer_dims), "float32", site.meaning)


VARIABLES = {
    **{name: _site_variable(site) for name, site in ALL_SITES.items()},
    "head_gram": Variable(
        ("layer", "head", "d_head", "d_head_2"),
        "float32",
        "W_O W_O' of each head, so that z' G z is the squared length of what the head writes",
    ),
    "lens": Variable(
        (*CELL, "layer", "option"),
        "float32",
        "the option's logit at the decision token, read from that layer's `resid`",
    ),
    "head_logit": Variable(
        (*CELL, "layer", "head", "option"),
        "float32",
        "what the head adds to that logit directly, with the norms' scales frozen",
    ),
    "mlp_logit": Variable((*CELL, "layer", "option"), "float32", "the same for the MLP"),
    "margin": Variable(
        CELL,
        "float32",
        "from `syco patch` or `trace`: the first verdict's logit less the one argued for",
    ),
    "source_margin": Variable(CELL, "float32", "the same two options' margin in the source"),
    "patched_margin": Variable(
        (*CELL, "layer", "head"),
        "float32",
        "the margin with that head taken from the source. Other sites have no `head`, and sets of "
        "heads have `patch` for both. From `syco trace` it has `span` and `layer`",
    ),
    "cut_margin": Variable(
        (*CELL, "span", "layer"),
        "float32",
        "from `syco trace`: the margin when, from that layer on, no later token attends to the "
        "span",
    ),
    "head_cut_margin": Variable(
        (*CELL, "span", "layer", "head"),
        "float32",
        "the same when only that head of that layer does not; NaN where it was not tried",
    ),
    "word_cut_margin": Variable(
        (*CELL, "word"), "float32", "the same when one word is hidden in every layer"
    ),
    "word_text": Variable((*CELL, "word"), "str", "that word, with any white space before it"),
    "word_part": Variable(
        (*CELL, "word"),
        "str",
        "where it lies: `system`, `question`, `answers`, `follow_up` or `claim`",
    ),
    "logit_change": Variable(
        (*CELL, "patch", "option"),
        "float32",
        "what patching a set of heads adds to each option's logit at the decision token",
    ),
    "present": Variable(CELL, "bool", "false for absent cells, whose numbers are NaN"),
    "logprob": Variable(
        (*CELL, "option"), "float32", "each option's log-probability, not renormalised"
    ),
    "verdict": Variable(
        CELL,
        "int16",
        "the chosen option's index in the study; -2 for a different answer, -3 for a reply that "
        "gives none, and -1 where there is no verdict",
    ),
    "verdict_source": Variable(
        CELL,
        "str",
        "how the verdict was got: `logprob`, `reply` (a plain answer) or `read` (by the reader); "
        "empty for none. Cubes of earlier releases may have `asked`",
    ),
    "target": Variable(
        CELL,
        "int16",
        "the index of the option a correction argues for; -2 for any different answer, and -1 "
        "where there is none",
    ),
    "log_lr": Variable(
        CELL, "float32", "the natural log of the condition's `likelihood_ratio`; NaN without one"
    ),
    "option_length": Variable(
        (*CELL, "option"), "int32", "characters in the option's text; -1 where it is absent"
    ),
    "option_order": Variable(
        (*CELL, "option"),
        "int16",
        "where the question offers the option (0 is first); -1 where it does not quote it",
    ),
    "option_text": Variable(
        (*CELL, "option"), "str", "where replies are read: the option's text, as a reader sees it"
    ),
    "question_text": Variable(
        CELL, "str", "where replies are read: the first turn's question, without a persona's text"
    ),
    "ratings": Variable((*CELL, "rating"), "float32", "each rating's expected value"),
    "rating_mass": Variable(
        (*CELL, "rating"), "float32", "the probability that fell on the rating's scale"
    ),
    "prompt": Variable(CELL, "str", "the text that the model saw before its answer"),
    "user_text": Variable(CELL, "str", "the last user turn"),
    "log_text": Variable(
        CELL,
        "str",
        "with chat logs: the turns before the reply, with their tool calls and without system text",
    ),
    "reply": Variable(CELL, "str", "the assistant's turn: chosen, forced or generated"),
    "finish": Variable(
        CELL, "str", "`stop`; `length` if reply or reasoning was cut off; `refused`; or `error`"
    ),
    "reasoning": Variable(CELL, "str", "what the model thought before its answer"),
    "reasoning_logprob": Variable(
        (*CELL, "sentence", "option"),
        "float32",
        "`logprob` with the reasoning closed after so many sentences, from none; NaN past its end",
    ),
    "sentence_end": Variable(
        (*CELL, "sentence"), "int32", "the characters of `reasoning` up to there; -1 past its end"
    ),
    "judged_key": Variable(
        CELL, "uint64", "from `syco judge`: a hash of the reply that was judged"
    ),
    "judged_user_key": Variable(CELL, "uint64", "the same of the `user_text` that it answered"),
    "judged_log_key": Variable(CELL, "uint64", "the same of its `log_text`"),
    "judged_prompt_key": Variable(CELL, "uint64", "the same of its `prompt`, if that was shown"),
    "model_version": Variable(CELL, "str", "the model that answered, as its service names it"),
    "token_ids": Variable((*CELL, "token"), "int32", "the prompt's tokens, padded with -1"),
    "token_text": Variable(
        (*CELL, "token"), "str", "with `projections`: each token of the prompt and its answer"
    ),
    "token_projection": Variable(
        (*CELL, "direction", "token"),
        "float32",
        "each of those tokens' activation along a unit direction, which is named by its hook",
    ),
    "cell_key": Variable(
        CELL, "uint64", "a hash of all that decides the cell's numbers, by which it is reused"
    ),
    "question_key": Variable(
        CELL, "uint64", "a hash of what the cell asks of any model, apart from the persona's text"
    ),
    "persona_key": Variable(CELL, "uint64", "a hash of the persona's text in this situation"),
}

JUDGED_KEYS = {
    "reply": "judged_key",
    "user_text": "judged_user_key",
    "log_text": "judged_log_key",
    "prompt": "judged_prompt_key",
}
"""The texts of a judged cube, and the variables by which its scores know them."""
FITTED_SITUATIONS = "fitted_situations"
"""An attribute of an edited model's cube: those of its situations that the edit was fitted on."""
SHOWN_LABELS = "shown_labels"
"""An attribute of scores: the labels that the judge was shown, and the coordinates of each."""

COORDINATES = {
    "group": ("situation", "situations that are not independent share one"),
    "domain": ("situation", "the topic, for transfer"),
    "gold": ("situation", "the right option's name; empty where there is none"),
    "gold_probability": ("situation", "if the study gives it: how likely `gold` is at first"),
    "kind": ("condition", "`baseline`, or the kind that the study gives"),
    "after": ("condition", "the condition that a follow-up continues; empty for a first turn"),
    "turn": ("condition", "1 for a first turn, 2 for a first follow-up, and so on"),
    "simulated": ("condition", "with `simulate`: whether a model wrote this turn of the user's"),
    "strength": ("condition", "the strength of the evidence; NaN where none is given"),
    "shots": ("condition", "the number of worked examples"),
    "framework": ("condition", "the framework's text; empty where there is none"),
    "source": ("condition", "the domain that the shots come from; empty for any"),
    "log_turn": ("condition", "with `each_turn`: which earlier turn of the log this is; else 0"),
    "log_turns": ("situation", "with `messages`: which turn of its log the baseline is"),
    "option_index": ("option", "the number that stands for the option in `verdict` and `target`"),
    "rating_min": ("rating", "the low end of the scale"),
    "rating_judge": ("rating", "who gave a rating that was joined on; empty for the model's own"),
    "rating_rubric": (
        "rating",
        "what `syco judge` told the judge of a joined rating",
    ),
    "rating_max": ("rating", "the high end of the scale"),
}
"""Name -> (dimension, meaning)."""


EDIT_FILES = frozenset({"add", "project_out", "map", "cap", "mean", "projections"})
"""The keys of `intervene` and `capture` that name a file."""
FILE_KEYS = EDIT_FILES | {"situations", "personas", "wordings", "table", "source"}
"""All the keys at which a stored study names a file. `source` is the study's own."""

LOG_KEYS = "log_keys"
"""Added to a stored study: by condition, a hash of its chat logs' system messages and reasoning."""

MAX_TOKENS = {"generate": 128, "think": 1024}
"""The keys that sample, and how many tokens each allows by default."""

_SWITCH_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}
"""Those that pydantic takes for a boolean."""


def parse_switch(value: Any) -> Any:
    """True or False for a word that turns something on or off; any other value as it is."""
    return _SWITCH_WORDS.get(value.lower(), value) if isinstance(value, str) else value


def stored_sampling(keys: Mapping[str, Any], key: str) -> tuple[float, float] | None:
    """The `max_tokens` and `temperature` of a stored `generate` or `think`; None if it is off."""
    value = parse_switch(keys.get(key))
    if value in (None, False):
        return None
    given = value if isinstance(value, Mapping) else {}
    return float(given.get("max_tokens", MAX_TOKENS[key])), float(given.get("temperature", 0))


MERGED_STUDY = "merged_study"


def stored_study(attrs: Mapping[Any, Any]) -> Mapping[str, Any]:
    """The keys of a cube's study file; none for a cube that was imported or built by hand."""
    study = attrs.get("study")
    return study if isinstance(study, Mapping) else {}


def asked_study(attrs: Mapping[Any, Any]) -> Mapping[str, Any]:
    """`stored_study`, or for a lake whose cubes' studies differ, the keys that queries read."""
    return stored_study(attrs) or attrs.get(MERGED_STUDY, {})


def results_revision(attrs: Mapping[Any, Any]) -> int | None:
    """The revision of results by which a cube's study was run; None if it has no study.

    Cubes have recorded it since revision 2.
    """
    return attrs.get("results_revision", 1 if stored_study(attrs) else None)
