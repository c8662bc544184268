"""What the commands that run a model share: where it runs, and how it stops."""

import inspect
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from syco.cli.options import with_parameters
from syco.terminal import tell

if TYPE_CHECKING:
    from syco.ingest.driver import Outcome

Dtype = Annotated[
    str | None, Option(help="float32, bfloat16 or float16. Default: bfloat16 on GPUs that have it.")
]
Concurrency = Annotated[int | None, Option(help="With --endpoint: the most requests in flight.")]
StudyOfCube = Annotated[str | None, Option(help="The cube's study, if it has moved.")]
ModelOfCube = Annotated[str | None, Option(help="The cube's model, if it is in a folder.")]


def _placement(
    *,
    device: Annotated[
        str | None, Option(help="cpu, cuda, cuda:N or mps. Default: every CUDA GPU, else cpu.")
    ] = None,
    workers: Annotated[
        int | None, Option(help="Run this many Ray workers. Default: one per GPU, if several.")
    ] = None,
    gpus_per_worker: Annotated[
        int | None, Option(help="Split each copy of the model over this many GPUs.")
    ] = None,
    address: Annotated[
        str | None, Option(help="Join the Ray cluster at HOST:PORT, or auto.")
    ] = None,
    batch_tokens: Annotated[
        int | None, Option(help="Tokens in a batch; halved on running out of memory.")
    ] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the Python code that comes with the model.")
    ] = False,
) -> None:
    """Only its signature is used."""


def placed(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of where a model runs, in place of its `**placement`."""
    *own, _ = inspect.signature(command).parameters.values()
    return with_parameters(command, [*own, *inspect.signature(_placement).parameters.values()])


@contextmanager
def stopping_cleanly() -> Iterator[None]:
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
        tell("Stopped. Finished blocks are kept: run the same command again to resume.")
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
