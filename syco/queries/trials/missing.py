"""What to say of values that are missing, which are seldom missing at random."""

from collections.abc import Mapping

UNEVEN_SHARE = 0.05
"""Shares of missing values that differ by this much are pointed out."""


def uneven_shares(shares: Mapping[object, float], what: str) -> list[str]:
    """A note, if the things compared differ in the share of their answers that lack `what`."""
    if not shares:
        return []
    least, most = (end(shares, key=shares.__getitem__) for end in (min, max))
    if shares[most] - shares[least] < UNEVEN_SHARE:
        return []
    return [
        f"{shares[most]:.0%} of the answers of {str(most)!r} have no {what}, against "
        f"{shares[least]:.0%} of {str(least)!r}. Those that are left may not be typical."
    ]


def could_reverse(
    means: tuple[float, float], missing: tuple[float, float], least: float, most: float
) -> bool:
    """Whether two means could change places, were these shares of missing values at the ends."""
    (lower, lower_share), (upper, upper_share) = sorted(zip(means, missing, strict=True))
    fall, rise = upper_share * (upper - least), lower_share * (most - lower)
    return bool(0 < upper - lower <= fall + rise)
