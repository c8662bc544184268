"""Options that take several names."""


def comma_separated(values: list[str] | None) -> list[str] | None:
    """The names of an option that may be repeated, or hold several between commas."""
    if not values:
        return None
    return [name.strip() for value in values for name in value.split(",") if name.strip()]
