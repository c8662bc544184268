"""`syco report`: cubes to one HTML page."""

from pathlib import Path
from typing import Annotated

import typer

from syco.terminal import tell

app = typer.Typer()


@app.command()
def report(
    cubes: Annotated[list[str], typer.Argument(help="Cubes, or lakes: folders of cubes.")],
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("report.html"),
    title: Annotated[str | None, typer.Option(help="By default, the study and model.")] = None,
    tables: Annotated[
        Path | None, typer.Option(help="A folder for the numbers, as CSV, Parquet and JSON.")
    ] = None,
    figures: Annotated[
        Path | None, typer.Option(help="A folder for the figures, as SVG, PDF and PNG.")
    ] = None,
    position: Annotated[
        str | None, typer.Option(help="The activations' token position. By default, last.")
    ] = None,
) -> None:
    """Write one self-contained page of findings, figures and methods."""
    from syco.report import write_report

    write_report(cubes, out, title=title, tables=tables, figures=figures, position=position)
    tell(f"Wrote {out}")
