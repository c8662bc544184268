"""`syco patch`."""

import shlex
from typing import Annotated, Any

import typer
from typer import Argument, Option

from syco.cli import running
from syco.cli.options import comma_separated
from syco.terminal import tell

app = typer.Typer()


@app.command()
@running.placed
def patch(
    context: typer.Context,
    cube: Annotated[str, Argument(help="A cube from syco ingest, on a local model.")],
    out: Annotated[str | None, Option(help="The patched cube: a path or a bucket's URL.")] = None,
    site: Annotated[str, Option(help="head_out, resid or mlp_out.")] = "head_out",
    source: Annotated[
        str | None,
        Option(
            metavar="CONDITION", help="Where activations come from. Default: the first control."
        ),
    ] = None,
    limit: Annotated[
        int | None, Option(help="A balanced slice of this many situations (or groups).")
    ] = None,
    personas: Annotated[
        list[str] | None, Option(metavar="NAME,...", help="Only these personas, comma-separated.")
    ] = None,
    conditions: Annotated[
        list[str] | None,
        Option(metavar="NAME,...", help="Patch only these follow-ups: names or kinds."),
    ] = None,
    top: Annotated[int, Option(help="How many heads to patch together; 0 for none.")] = 8,
    controls: Annotated[int, Option(help="Random sets of heads beside the chosen ones.")] = 3,
    seed: Annotated[int, Option(help="Of the slice, the split and the random heads.")] = 0,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Count the patches and the disk needed; load no weights.")
    ] = False,
    study: running.StudyOfCube = None,
    model: running.ModelOfCube = None,
    **placement: Any,
) -> None:
    """Find which heads change the answer. Each in turn gets its activation from a control."""
    lists = {"personas": comma_separated(personas), "conditions": comma_separated(conditions)}
    options: dict[str, Any] = context.params | lists
    with running.stopping_cleanly():
        from syco.experiments.patch import api

        api.patch(**options)
    if out and not dry_run:
        from syco.report.summary import summary

        print(summary(out))
        tell(f"Wrote {out}.\nNext: syco report {shlex.quote(cube)} {shlex.quote(out)}")
