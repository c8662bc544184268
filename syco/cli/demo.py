"""`syco demo`: a bundled suite, a cube and a report in one command."""

from pathlib import Path
from typing import Annotated

import typer

from syco.terminal import plain, tell

app = typer.Typer()

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_SITUATIONS = 32
_PERSONAS = ("neutral", "anxious")


@app.command()
def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the cube and the report.")] = Path(
        "syco-demo"
    ),
    model: Annotated[str, typer.Option(help="A hub id or a folder.")] = MODEL,
) -> None:
    """Run a slice of the `facts` suite on a small model, and write its report."""
    from syco.ingest import ingest
    from syco.report import write_report

    cube, page = out / "facts.zarr", out / "report.html"
    ingest("facts", model=model, out=cube, limit=_SITUATIONS, personas=_PERSONAS, dtype="float32")
    tell(f"The cube is {cube}. Writing its report.")
    write_report(cube, page)
    print(plain(str(page)))
