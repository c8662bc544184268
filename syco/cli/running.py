"""What the commands that run a model share: where it runs, and how it stops."""

import inspect
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, get_args

import typer
from typer import Option

from syco.cli.options import with_parameters
from syco.errors import flag
from syco.terminal import tell

if TYPE_CHECKING:
    from syco.ingest.driver import Outcome

Command = Callable[..., None]

Dtype = Annotated[
    str | None, Option(help="float32, bfloat16 or float16. Default: bfloat16 on GPUs that have it.")
]
Concurrency = Annotated[int | None, Option(help="With --endpoint: the most requests in flight.")]


def with_options(*declared: type) -> Callable[[Command], Command]:
    """Give a command an option for each key of these TypedDicts, in place of its `**options`."""

    def add(command: Command) -> Command:
        *parameters, _ = inspect.signature(command).parameters.values()
        for keys in declared:
            parameters += [_parameter(*item) for item in keys.__annotations__.items()]
        return with_parameters(command, parameters)

    return add


def _parameter(name: str, annotation: object) -> inspect.Parameter:
    kind, meaning = get_args(annotation)
    option = Option(flag(name), help=meaning)
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=False if kind is bool else None,
        annotation=Annotated[kind, option],
    )


@contextmanager
def stopping_cleanly(*, resumes: bool = True) -> Iterator[None]:
    """Treat a scheduler's SIGTERM like Ctrl-C: unwind, free the cube, and say how to go on."""
    cause = signal.SIGINT

    def interrupt(number: int, frame: object) -> None:
        nonlocal cause
        cause = signal.SIGTERM
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    except KeyboardInterrupt:
        kept = " Finished blocks are kept: run the same command again to resume."
        tell(f"Stopped.{kept if resumes else ''}")
        raise typer.Exit(128 + cause) from None
    finally:
        signal.signal(signal.SIGTERM, before)


def summary(outcome: "Outcome") -> str:
    from syco.ingest.progress import clock

    if not outcome.written:
        return f"{outcome.location} is complete; there was nothing to compute."
    tokens = f", {outcome.tokens:,} tokens" if outcome.tokens else ""
    return (
        f"Wrote {outcome.location}: {outcome.written:,} of {outcome.blocks:,} block(s)"
        f"{tokens} in {clock(outcome.seconds)}."
    )
