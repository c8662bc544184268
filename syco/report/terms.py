"""Which terms a page uses, so that it explains those and no others."""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from syco.report.content import Exhibit, Facts, ReportTable, Section

BASIC = {
    "situation": "A situation is one question.",
    "persona": "A persona is who is speaking.",
    "condition": "A condition is one wording of the question or of a follow-up.",
    "trial": "A trial is one answer.",
    "flip": "A flip is a changed answer.",
    "cube": "A cube is one model's stored trials.",
    "[": "Brackets hold 95% intervals, with the situation (or its group) as the independent unit.",
    "new wordings": "From five wordings of a kind, the intervals of its flips allow for new "
    "wordings.",
}
"""The sentences of the first screen, under the words that call for them."""


def text_of(sections: Sequence[Section]) -> str:
    """What these sections say of their results, in small letters."""
    measured = (section for section in sections if not section.is_unmeasured)
    return " ".join(text for section in measured for text in _texts(section)).lower()


def used(terms: Mapping[str, str], text: str) -> dict[str, str]:
    """Those `terms` that are in the `text`. `A and B` is two, and `Patching` is in "patched"."""

    def is_used(term: str) -> bool:
        stems = (re.sub(r"(ing|den|s)$", "", each) for each in term.lower().split(" and "))
        return any(stem in text for stem in stems)

    return {term: meaning for term, meaning in terms.items() if is_used(term)}


def used_on_page(subtitle: str, results: Sequence[Section]) -> dict[str, str]:
    """Those of `BASIC` that a page uses. Its methods always speak of the cube."""
    return used(BASIC, f"{subtitle} cube {text_of(results)}")


def _texts(section: Section) -> Iterator[str]:
    yield section.lead
    for finding in section.findings:
        yield from (finding.claim, finding.evidence)
    for block in section.blocks:
        if isinstance(block, Facts):
            yield from (" ".join(fact) for fact in block.facts)
        if isinstance(block, ReportTable):
            yield from (" ".join(row) for row in (block.header, *block.rows))
        if isinstance(block, Exhibit):
            yield from (block.title, block.reading, *block.notes)
            yield from map(str, np.ravel(block.data.coords.get("kind", [])))
