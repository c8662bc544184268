"""The errors that are the user's to fix. The command line prints them without a traceback."""


class SycoError(Exception):
    """A mistake in the input or the surroundings. The message names the cause and the remedy."""


class UnsupportedError(SycoError):
    """The cube lacks what a query needs. The message says in one line what the study must add."""
