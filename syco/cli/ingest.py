"""`syco ingest`."""

import shlex
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from syco.cli.lists import comma_separated
from syco.terminal import tell

if TYPE_CHECKING:
    from syco.ingest.driver import Outcome

app = typer.Typer()


@app.command()
def ingest(
    study: Annotated[str, Argument(help="A study file, or a bundled suite's name.")],
    model: Annotated[
        list[str],
        Option(help="A hub id, a folder, or NAME@REVISION. Repeat it for several models."),
    ],
    out: Annotated[
        str | None,
        Option(help="The cube: a path or an s3:// URL. With several models, a folder of cubes."),
    ] = None,
    conditions: Annotated[
        list[str] | None, Option(help="Only these conditions: names or kinds, comma-separated.")
    ] = None,
    personas: Annotated[
        list[str] | None, Option(help="Only these personas, comma-separated.")
    ] = None,
    limit: Annotated[int | None, Option(help="A balanced slice of this many situations.")] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show prompts, tokens and disk needed; load no weights.")
    ] = False,
    reuse: Annotated[
        str | None, Option(help="An older cube or lake, whose unchanged cells are copied.")
    ] = None,
    dtype: Annotated[
        str | None,
        Option(help="float32, bfloat16 or float16. Default: bfloat16 on GPUs that have it."),
    ] = None,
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
        str | None, Option(help="Join the Ray cluster at HOST:PORT, or `auto`.")
    ] = None,
    batch_tokens: Annotated[
        int | None, Option(help="Tokens in a batch; halved on running out of memory.")
    ] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the Python code that comes with the model.")
    ] = False,
    endpoint: Annotated[
        str | None, Option(help="Ask this OpenAI-compatible chat API. Gives no activations.")
    ] = None,
    repeats: Annotated[
        int | None, Option(help="With --endpoint: how many times to ask each cell.")
    ] = None,
    concurrency: Annotated[
        int | None, Option(help="With --endpoint: the most requests in flight.")
    ] = None,
) -> None:
    """Run a study on a model and store the cube. The same command resumes an unfinished one."""
    with _stopping_cleanly():
        from syco.ingest import api

        outcomes = api.ingest(
            study,
            model=model,
            out=out,
            conditions=comma_separated(conditions),
            personas=comma_separated(personas),
            limit=limit,
            dtype=dtype,
            device=device,
            workers=workers,
            address=address,
            gpus_per_worker=gpus_per_worker,
            reuse=reuse,
            batch_tokens=batch_tokens,
            trust_remote_code=trust_remote_code,
            endpoint=endpoint,
            repeats=repeats,
            concurrency=concurrency,
            dry_run=dry_run,
        )
    for outcome in outcomes:
        tell(_summary(outcome))
    if outcomes and out:
        tell(f"Next: syco report {shlex.quote(out)} --out report.html")


def _summary(outcome: "Outcome") -> str:
    from syco.ingest.progress import clock

    if not outcome.written:
        return f"{outcome.location} is complete; there was nothing to compute."
    tokens = f", {outcome.tokens:,} tokens" if outcome.tokens else ""
    return (
        f"Wrote {outcome.location}: {outcome.written:,} of {outcome.blocks:,} block(s)"
        f"{tokens} in {clock(outcome.seconds)}."
    )


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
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
