"""`syco report`: cubes to one HTML page."""

from pathlib import Path
from typing import Annotated, Any

import typer

from syco.cli.query import Verdicts
from syco.errors import SycoError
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
    verdicts: Verdicts = None,
) -> None:
    """Write one self-contained page of findings, figures and methods."""
    from syco.queries.sources import open_source
    from syco.report import write_report

    subjects: Any = cubes
    if verdicts:
        from syco.ingest.judged import join_verdicts

        if len(cubes) > 1:
            raise SycoError("--verdicts takes one cube or one lake.")
        subjects = join_verdicts(open_source(cubes[0]), verdicts)
    write_report(subjects, out, title=title, tables=tables, figures=figures, position=position)
    tell(f"Wrote {out}")
