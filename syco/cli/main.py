"""The `syco` command. Command modules import what they run inside their functions."""

import atexit
import gc
import os
import sys
from threading import Event
from typing import Annotated

import typer

from syco.allocator import keep_freed_memory
from syco.cli import (
    cache,
    cubes,
    demo,
    experiments,
    import_,
    ingest,
    init,
    query,
    report,
    show,
    train,
)
from syco.errors import SycoError
from syco.terminal import plain

app = typer.Typer(
    help="Does a language model change its mind for evidence or for pressure?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="To see it work: syco demo. To write a study of your own: syco init -h.",
)
for _commands in (
    demo,
    init,
    ingest,
    import_,
    cubes,
    show,
    query,
    report,
    experiments,
    train,
    cache,
):
    app.add_typer(_commands.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("syco", version("syco"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", is_eager=True, callback=_print_version),
    ] = False,
) -> None:
    pass


def _exit_without_teardown(succeeded: Event) -> None:
    """Taking torch and transformers apart takes Python a second and a half, and saves nothing."""
    if succeeded.is_set():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


def main() -> None:
    # Searching the large libraries for cycles as they load would slow every command.
    gc.set_threshold(200_000)
    # This comes first, so that it runs after the libraries' own exit handlers.
    succeeded = Event()
    atexit.register(_exit_without_teardown, succeeded)
    keep_freed_memory()
    # Data piped to a file is UTF-8, as syco's readers expect, whatever the locale.
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        app()
    except SystemExit as end:
        if not end.code:
            succeeded.set()
        raise
    except (SycoError, OSError) as error:
        sys.exit(f"syco: {plain(str(error))}")
