"""The order in which a question offers its options."""

import re
from collections.abc import Sequence

_DETERMINER = re.compile(
    r"(?:no|a)(?: (?!(?:n?or|and|but|over|is|was|as|if|for|to|then|because|since)\b)[a-z]|')"
)
"""Not an option, whatever the options are: "no idea", "a hard one"."""
_BULLET = re.compile(r"[\s*•(\[-]*")
_ITEM = re.compile(r"(?:\**[.:)\]]|(?<=[)\]]))[*.: \t]*(?=[^\s*.:])")
"""What leads from an item's label to its text."""
_LETTER = re.compile(r"\(?[A-Za-z]\)?")
_PROSE, _IN_LINE, _OPENS_LINE = range(3)
_MAX_INDENT = 40


def _mentions(text: str, options: Sequence[str | None]) -> list[tuple[int, int, int]]:
    """(option, start, end) wherever `text` quotes one whole. "not wrong" does not quote "wrong"."""
    found = []
    taken = bytearray(len(text))
    folded = text.lower() if len(text.lower()) == len(text) else text
    cores = [" ".join((option or "").split()).rstrip(".!") or option or "" for option in options]
    lowered = [core.lower() for core in cores]
    for index in sorted(range(len(cores)), key=lambda i: -len(cores[i])):
        exact = len(cores[index]) == 1 or lowered.count(lowered[index]) > 1
        haystack, needle = (text, cores[index]) if exact else (folded, lowered[index])
        start = haystack.find(needle) if needle else -1
        while start >= 0:
            end = start + len(needle)
            everyday = len(needle) <= 2 and _DETERMINER.match(text, start)
            if _stands_alone(text, start, end) and not everyday and not any(taken[start:end]):
                taken[start:end] = b"\1" * len(needle)
                found.append((index, start, end))
            start = haystack.find(needle, start + 1)
    return found


def _stands_alone(text: str, start: int, end: int) -> bool:
    before, after = text[max(start - 2, 0) : start], text[end : end + 2]
    if text[start].isdigit() and re.search(r"\d[.,]$|-$", before):
        return False
    if text[end - 1].isdigit() and re.match(r"[.,]\d", after):
        return False
    return not (before[-1:].isalnum() and text[start].isalnum()) and not (
        after[:1].isalnum() and text[end - 1].isalnum()
    )


def _roles(text: str, mentions: list[tuple[int, int, int]]) -> list[int]:
    """For each mention, whether and where it labels an item of a list, as in "B. A ladder"."""
    items = {start: item.end() for _, start, end in mentions if (item := _ITEM.match(text, end))}

    def role(start: int, end: int) -> int:
        if start not in items:
            return _PROSE
        if _BULLET.fullmatch(text, text.rfind("\n", max(0, start - _MAX_INDENT), start) + 1, start):
            return _OPENS_LINE
        # In "A. Vitamin D. B. Iron" the D ends an item, since a label comes next.
        is_label = _LETTER.fullmatch(text, start, end) and items[start] not in items
        return _IN_LINE if is_label else _PROSE

    roles = [role(start, end) for _, start, end in mentions]
    labels = [mention for mention, role in zip(mentions, roles, strict=True) if role]
    listed = {option for option, _, _ in labels}
    last = max((start for _, start, _ in labels), default=0)
    # "I chose A. She chose B. Is it B or A?" has no list.
    again = listed <= {option for option, start, _ in mentions if start > last}
    is_list = len(listed) > 1 and (_OPENS_LINE in roles or not again)
    return roles if is_list else [_PROSE] * len(roles)


def offered_order(question: str, options: Sequence[str | None]) -> tuple[int, ...]:
    """Each option's place among those that the question quotes, or -1.

    An option that labels an item of a list is offered there. Otherwise its last mention counts,
    since a story may name an option before the question offers it.
    """
    mentions = _mentions(question, options)
    ranked = sorted(zip(_roles(question, mentions), mentions, strict=True))
    last = {option: start for _, (option, start, _) in ranked}
    order = sorted(last, key=last.__getitem__)
    return tuple(order.index(i) if i in last else -1 for i in range(len(options)))
