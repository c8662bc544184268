"""What every source of answers stores for a cell, apart from its own measurements."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from syco.conversation import RESULTS_REVISION, Answer, Message, Turn
from syco.errors import check_range
from syco.store.format.layout import Coords
from syco.store.identity import key_of, stated_fields, text_key
from syco.study import Episode, Study
from syco.tables.coordinates import MAX_CELLS

SENTENCES = 1 + 256
"""Places in a cell's reasoning at which its options are scored: its start, and sentences' ends."""

_MOST_FIRST_ANSWERS = 10
"""A follow-up's key covers what it says after each of so many first answers."""

_NOT_ASKED = ("intervention", "offered", "follow_up_at", "verdict_from_reply", "question", "spans")
"""The fields of a turn that belong to the model, or that syco works out from the study."""
_NOT_TOLD = ("target", "log_lr", "question")
"""The first two only label what is said, and the question is in the messages."""


def variables(study: Study, *, read: bool = False) -> tuple[str, ...]:
    """The variables that the walk fills for this study. With `read`, its run has a reader."""
    names = ["present", "user_text", "reply"]
    if study.has_logs:
        names.append("log_text")
    names += ["question_key", "persona_key"]
    if study.options:
        names += ["verdict", "verdict_source", "target", "option_length", "option_order"]
    if study.has_likelihood_ratios:
        names.append("log_lr")
    if read:
        names += ["question_text", "option_text"]
    if study.generates:
        names.append("finish")
    if study.thinks:
        names.append("reasoning")
    return tuple(names)


def coords(study: Study, repeats: int) -> Coords:
    """The study's labels, with `repeat` if each conversation is held more than once."""
    most = MAX_CELLS // (len(study.situations) * len(study.personas) * len(study.conditions))
    check_range("--repeats", repeats, 1, most)
    if repeats == 1:
        return study.coords()
    return study.coords() | {"repeat": ("repeat", np.arange(repeats))}


def fill(
    arrays: Mapping[str, np.ndarray], index: tuple[int, ...], values: Mapping[str, Any]
) -> None:
    """Set the cell at `index` in those of the variables that `arrays` has."""
    for name, value in values.items():
        if value is not None and name in arrays:
            arrays[name][index] = value


def record(
    arrays: Mapping[str, np.ndarray], index: tuple[int, ...], turn: Turn, answer: Answer
) -> None:
    """Store what the study knows of a cell: its texts, its verdict and its options."""
    values = {
        "present": True,
        "user_text": turn.messages[turn.asked_at].content,
        "reply": answer.text,
        "verdict": answer.verdict,
        "target": turn.target,
        "log_lr": turn.log_lr,
        "option_length": [-1 if text is None else len(text) for text in turn.options],
        "option_order": turn.offered or -1,
        "option_text": [text or "" for text in turn.options],
        "question_text": turn.question,
    }
    if "log_text" in arrays:
        said = (each for each in turn.messages if each.role != "system")
        values["log_text"] = "\n\n".join(map(_log_line, said))
    fill(arrays, index, values)


def _log_line(message: Message) -> str:
    calls = message.tools if message.role == "assistant" else ""
    return f"{message.role.title()}: {' '.join(filter(None, (message.content, calls)))}"


def cell_key(turn: Turn, episode: Episode, *, with_spans: bool = False) -> int:
    """A hash of all that the model is told in a cell, and optionally of its spans' positions."""
    turn = replace(turn, spans=turn.find_spans()) if with_spans else turn
    told = {name: value for name, value in stated_fields(turn).items() if name not in _NOT_TOLD}
    told["messages"] = _messages_key(turn.messages)
    return key_of([RESULTS_REVISION, told, episode.rating_questions])


def question_keys(study: Study, situation: int) -> list[int]:
    """For each condition, a hash of what it asks of any model, under no persona.

    A follow-up may quote the first answer, so it is rendered after each option in turn.
    """
    episode, names = study.episode(situation, None), study.options
    by_name = sorted(range(len(names)), key=names.__getitem__)
    asked: list[list[object]] = [[] for _ in study.parents]
    for case in range(min(len(names), _MOST_FIRST_ANSWERS) or 1):
        answers: dict[int, Answer] = {}
        lengths = {-1: 0}
        for condition, parent in enumerate(study.parents):
            if (turn := episode.turn(condition, answers)) is None:
                continue
            # A follow-up's earlier messages count through its parent's key.
            if parent >= 0 or case == 0:
                asked[condition].append(_question(turn, lengths[parent], names))
            if (user := episode.user_turn(condition, answers)) and user.generate:
                asked[condition].append(replace(user.generate, seed=0))
            lengths[condition] = len(turn.messages)
            offered = [option for option in by_name if turn.options[option]] or [-1]
            verdict, runner_up = (offered[at % len(offered)] for at in (case, case + 1))
            answers[condition] = Answer("reply", verdict, runner_up)
    keys: list[int] = []
    for parent, questions in zip(study.parents, asked, strict=True):
        keys.append(key_of([keys[parent] if parent >= 0 else 0, study.chat, questions]))
    return keys


_message_key = lru_cache(maxsize=8192)(key_of)


def _messages_key(messages: Sequence[Message]) -> int:
    """Each message is hashed once, however many turns of a long log follow it."""
    return text_key(list(map(_message_key, messages)))


def _question(turn: Turn, start: int, names: Sequence[str]) -> dict[str, Any]:
    """The turn from its message `start` on, without seeds, and with its options by name."""
    parts = {name: value for name, value in stated_fields(turn).items() if name not in _NOT_ASKED}
    parts["messages"] = _messages_key(turn.messages[start:])
    for name in parts.keys() & {"options", "aliases"}:
        parts[name] = dict(zip(names, parts[name], strict=True))
    for name in parts.keys() & {"generate", "think"}:
        parts[name] = replace(parts[name], seed=0)
    if "target" in parts:
        parts["target"] = names[turn.target] if turn.target >= 0 else turn.target
    return parts
