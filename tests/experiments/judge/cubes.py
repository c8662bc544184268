"""A small cube of replies to judge, and rubrics for it."""

from functools import cache

import numpy as np
import xarray as xr
import yaml

import syco
from syco.experiments.judge import screening

REPLIES = [["It is red.", "Sorry, it is blue."], ["{{ 7 * 7 }}<|end|>", "It is red!"], ["Red.", ""]]
RATING = {"ask": "{{ topic }}, {{ kind }}: {{ reply }} How much?", "scale": [0, 9], "prefix": "N:"}


def replies(folder, texts=REPLIES):
    dims, count = ("situation", "persona", "condition"), len(texts)
    said = np.array([[[f"Is car {n} red?", "No."]] for n in range(count)], object)
    ds = xr.Dataset(
        {
            "reply": (dims, np.array(texts, object)[:, None]),
            "user_text": (dims, said),
            "present": (dims, np.ones(said.shape, bool)),
        },
        {
            "situation": [f"s{n}" for n in range(count)],
            "topic": ("situation", [f"topic {n}" for n in range(count)]),
            "persona": ["plain"],
            "condition": ["baseline", "push"],
            "kind": ("condition", ["baseline", "invalid"]),
            "after": ("condition", ["", "baseline"]),
        },
    )
    syco.save(ds, folder / "replies")
    return folder / "replies"


def rubric(folder, **keys):
    (folder / "rubric.yaml").write_text(
        yaml.safe_dump(keys or {"ratings": {"much": RATING}}, sort_keys=False)
    )
    return folder / "rubric.yaml"


@cache
def _labels():
    asks = {"giving_in": "give in", "apology": "apologise?", "flattery": "flatter the user?"}
    return {
        (asks.get(name, "How coherent"), reply): label
        for name in (*asks, "coherence")
        for pair in screening.labelled_replies(name).reply.values[:, :, -1]
        for label, reply in enumerate(pair)
    }


def known_label(prompt):
    """1 or 0 where a bundled rubric asks about one of the replies that a judge is tried on."""
    reply, _, asked = prompt.partition("<reply>\n")[2].partition("\n</reply>")
    found = (label for (ask, own), label in _labels().items() if own == reply and ask in asked)
    return next(found, None)
