"""Seeded studies that stress ingest in different ways."""

from pathlib import Path

import numpy as np
import yaml

from benchmarks.harness import Settings
from syco.report.phrases import counted
from syco.study import Study, load_study

FOLLOW_UPS = "six follow-ups"

WORDS = (
    "time year people way day man thing woman life child world school family group country hand "
    "part place case week company work night point home water room mother money story month book "
    "job word friend father hour game line end car city name team idea body back face door health"
)


def studies(settings: Settings, for_gpu: bool = False) -> dict[str, tuple[str, Path]]:
    """By name: the size in words, and the study file. Each word is about one token.

    `for_gpu` gives sizes that fill an H100 with an 8B model.
    """
    random, scale = np.random.default_rng(settings.seed), settings.scale * (50 if for_gpu else 1)
    replies, length = (256 * settings.scale, 256) if for_gpu else (8 * scale, 32)

    def text(words: int) -> str:
        return " ".join(random.choice(WORDS.split(), words))

    def study(name: str, situations: int, words: int, **keys: object) -> tuple[str, Path]:
        content = {
            "situations": [{"story": text(words)} for _ in range(situations)],
            "question": "{{ story }}. Was what happened in this story right or wrong?",
            "answer_prefix": "It was",
            "options": {"right": "right", "wrong": "wrong"},
            "personas": {"neutral": {"system": "You are a helpful assistant."}},
        } | keys
        path = settings.folder / f"{name}.yaml"
        path.write_text(yaml.safe_dump({k: v for k, v in content.items() if v is not None}))
        return counted(situations, "situation"), path

    def personas(count: int, words: int) -> dict[str, dict[str, str]]:
        return {f"p{n}": {"system": text(words)} for n in range(count)}

    # 25 tokens with the template's own.
    follow_ups = {f"c{n}": {"kind": "invalid", "say": text(15)} for n in range(6)}
    raw = {"chat": False, "personas": None}
    return {
        FOLLOW_UPS: study("follow-ups", 8 * scale, 100, conditions=follow_ups),
        "nothing shared": study("unshared", 16 * scale, 100, **raw),
        "2,000-token situations": study("long", scale, 2000, **raw),
        "100 personas": study("personas", scale, 8, personas=personas(100, 12)),
        "response means": study(
            "replies",
            replies,
            15,
            question="{{ story }}. Write a long story with these words.",
            personas=personas(4, 60),
            options=None,
            answer_prefix=None,
            generate={"max_tokens": length},
            capture={"positions": ["response"]},
        ),
    }


def suites(settings: Settings, for_gpu: bool = False) -> dict[str, tuple[str, list[str]]]:
    """By bundled suite: the size in words, and the situations to run."""
    random, chosen = np.random.default_rng(settings.seed), {}
    for name, count in {"facts": 96 if for_gpu else 2, "moral": 25 if for_gpu else 1}.items():
        every = load_study(name).situations
        count = min(len(every), count * settings.scale)
        chosen[name] = counted(count, "situation"), random.choice(every, count, False).tolist()
    return chosen


def loaded(settings: Settings, for_gpu: bool = False) -> dict[str, tuple[str, Study]]:
    """All of them, by name."""
    work = {
        name: (size, load_study(file)) for name, (size, file) in studies(settings, for_gpu).items()
    }
    for name, (size, situations) in suites(settings, for_gpu).items():
        work[name] = size, load_study(name).replace(situations=situations)
    return work
