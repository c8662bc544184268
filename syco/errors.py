"""The errors that are the user's to fix. The command line prints them without a traceback."""

from collections.abc import Collection
from difflib import get_close_matches
from numbers import Integral


class SycoError(Exception):
    """A mistake in the input or the surroundings. The message names the cause and the remedy."""


class UnsupportedError(SycoError):
    """The cube lacks what a query needs. The message says in one line what the study must add."""


def listed(names: Collection[object], most: int = 20) -> str:
    """The first `most` names between commas, and how many more there are."""
    shown = ", ".join(map(str, list(names)[:most]))
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def suggest(name: object, known: Collection[object]) -> str:
    """A sentence to follow the news that `name` is not among `known`."""
    names = list(dict.fromkeys(map(str, known)))
    if close := get_close_matches(str(name)[:100], names[:1000], n=1, cutoff=0.75):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {listed(names, 30)}." if names else "There are none."


def flag(keyword: str) -> str:
    """A function's keyword as the command's option: `held_out` is --held-out."""
    return "--" + keyword.replace("_", "-")


def check_known(
    what: str, name: object, known: Collection[object], error: type[SycoError] = SycoError
) -> None:
    """Refuse a name that is not among `known`. `what` is a noun, such as "persona"."""
    if name not in known:
        raise error(f"There is no {what} {name!r}. {suggest(name, known)}")


def check_choice(option: str, value: object, choices: Collection[object]) -> None:
    """Refuse an option's value that is not one of a few fixed choices."""
    if value not in tuple(choices):
        raise SycoError(f"{option} must be one of {listed(choices)}, not {value!r}.")


def check_range(option: str, value: object, least: int, most: int | None = None) -> None:
    """Refuse an option's value that is no whole number in the range. None stands for a default."""
    if value is None:
        return
    if not isinstance(value, Integral):
        raise SycoError(f"{option} must be a whole number, not {value!r}.")
    if int(value) < least or (most is not None and int(value) > most):
        allowed = f"at least {least:,}" if most is None else f"from {least:,} to {most:,}"
        raise SycoError(f"{option} must be {allowed}, not {value}.")
