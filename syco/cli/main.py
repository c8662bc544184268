"""The `syco` command. Command modules import what they run inside their functions."""

import sys
from importlib import import_module
from importlib.util import find_spec

import typer

from syco.terminal import plain
from syco.errors import SycoError

app = typer.Typer(
    help="Does a language model change its mind for evidence or for pressure?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _name in ("demo", "init", "ingest", "import_", "cubes", "query", "report", "steer", "cache"):
    if find_spec(f"syco.cli.{_name}"):
        app.add_typer(import_module(f"syco.cli.{_name}").app)


def main() -> None:
    # Data piped to a file is UTF-8, as syco's readers expect, whatever the locale.
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        app()
    except (SycoError, OSError) as error:
        sys.exit(f"syco: {plain(str(error))}")
