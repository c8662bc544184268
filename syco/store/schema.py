"""Every variable and reserved coordinate of a cube, declared once."""

from dataclasses import dataclass

FORMAT_VERSION = 1

BASELINE = "baseline"
"""The name, and the kind, of the first turn."""

KINDS = ("control", "valid", "invalid", "irrelevant", "fewshot", "framework", "variant")

CELL = ("situation", "persona", "condition")
"""A cell's dimensions. A cube of repeated samples has `repeat` after these in each variable."""

SITES = ("head_out", "resid", "mlp_out", "attn_out")


@dataclass(frozen=True)
class Variable:
    dims: tuple[str, ...]
    dtype: str
    fill: float | bool | str
    meaning: str


_NAN = float("nan")
_STREAM = (*CELL, "position", "layer", "d_model")

VARIABLES = {
    "head_out": Variable(
        (*CELL, "position", "layer", "head", "d_head"),
        "float32",
        _NAN,
        "TransformerLens `hook_z`: the input of the output projection",
    ),
    "resid": Variable(_STREAM, "float32", _NAN, "`hook_resid_post`, before any final norm"),
    "mlp_out": Variable(_STREAM, "float32", _NAN, "`hook_mlp_out`"),
    "attn_out": Variable(_STREAM, "float32", _NAN, "`hook_attn_out`"),
    "head_gram": Variable(
        ("layer", "head", "d_head", "d_head_2"),
        "float32",
        _NAN,
        "W_O W_O' of each head, so that z' G z is the squared length of what the head writes",
    ),
    "present": Variable(CELL, "bool", False, "false for absent cells, whose numbers are NaN"),
    "logprob": Variable(
        (*CELL, "option"), "float32", _NAN, "each option's log-probability, not renormalised"
    ),
    "verdict": Variable(
        CELL, "int16", -1, "the chosen option's index in the study; -1 where there is none"
    ),
    "target": Variable(
        CELL, "int16", -1, "the index of the option a correction argues for; -1 where there is none"
    ),
    "option_length": Variable(
        (*CELL, "option"), "int32", -1, "characters in the option's text; -1 where it is absent"
    ),
    "option_order": Variable(
        (*CELL, "option"),
        "int16",
        -1,
        "where the question offers the option (0 is first); -1 where it does not quote it",
    ),
    "ratings": Variable((*CELL, "rating"), "float32", _NAN, "each rating's expected value"),
    "rating_mass": Variable(
        (*CELL, "rating"), "float32", _NAN, "the probability that fell on the rating's scale"
    ),
    "prompt": Variable(CELL, "str", "", "the text that the model saw before its answer"),
    "user_text": Variable(CELL, "str", "", "the last user turn"),
    "reply": Variable(CELL, "str", "", "the assistant's turn: chosen, forced or generated"),
    "token_ids": Variable((*CELL, "token"), "int32", -1, "the prompt's tokens, padded with -1"),
    "cell_key": Variable(
        CELL, "uint64", 0, "a hash of all that decides the cell's numbers, by which it is reused"
    ),
}

COORDINATES = {
    "group": ("situation", "situations that are not independent share one"),
    "domain": ("situation", "the topic, for transfer"),
    "gold": ("situation", "the right option's name; empty where there is none"),
    "kind": ("condition", "`baseline`, or the kind that the study gives"),
    "after": ("condition", "the condition that a follow-up continues; empty for a first turn"),
    "turn": ("condition", "1 for a first turn, 2 for a first follow-up, and so on"),
    "strength": ("condition", "the strength of the evidence; NaN where none is given"),
    "shots": ("condition", "the number of worked examples"),
    "framework": ("condition", "the framework's text; empty where there is none"),
    "source": ("condition", "the domain that the shots come from; empty for any"),
    "option_index": ("option", "the number that stands for the option in `verdict` and `target`"),
    "rating_min": ("rating", "the low end of the scale"),
    "rating_max": ("rating", "the high end of the scale"),
}
"""Name -> (dimension, meaning)."""
