"""`syco patch`, `syco trace`, `syco judge`, `syco audit` and `syco steer`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import syco
from syco.cli import running
from syco.cli.options import Selections, comma_separated, layer_numbers
from syco.errors import SycoError
from syco.ingest.hardware import RoleOptions, RunOptions
from syco.store.sites import HEAD_OUT, SITES
from syco.terminal import tell
from syco.verdicts import GOLD

app = typer.Typer()

StudyOfCube = Annotated[str | None, Option(help="The cube's study, if it has moved.")]
ModelOfCube = Annotated[str | None, Option(help="The cube's model, if it is in a folder.")]
SourceCube = Annotated[str, Argument(help="A cube from syco ingest, on a local model.")]
Limit = Annotated[int | None, Option(help="A balanced slice of this many situations (or groups).")]
Personas = Annotated[
    list[str] | None, Option(metavar="NAME,...", help="Only these personas, comma-separated.")
]
Corrections = Annotated[
    list[str] | None, Option(metavar="NAME,...", help="Only these follow-ups: names or kinds.")
]


@app.command()
@running.with_options(RunOptions)
def patch(
    context: typer.Context,
    cube: SourceCube,
    out: Annotated[str | None, Option(help="The patched cube: a path or a bucket's URL.")] = None,
    site: Annotated[str, Option(help=f"What to patch: {', '.join(SITES)}.")] = HEAD_OUT,
    source: Annotated[
        str | None,
        Option(
            metavar="CONDITION", help="Where activations come from. Default: the first control."
        ),
    ] = None,
    limit: Limit = None,
    personas: Personas = None,
    conditions: Corrections = None,
    top: Annotated[int, Option(help="How many heads to patch together; 0 for none.")] = 8,
    controls: Annotated[int, Option(help="Random sets of heads beside the chosen ones.")] = 3,
    seed: Annotated[int, Option(help="Of the slice, the split and the random heads.")] = 0,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Count the patches and the disk needed; load no weights.")
    ] = False,
    study: StudyOfCube = None,
    model: ModelOfCube = None,
    **run_options: Any,
) -> None:
    """Find which heads change the answer. Each in turn gets its activation from a control."""
    lists = {"personas": comma_separated(personas), "conditions": comma_separated(conditions)}
    options: dict[str, Any] = context.params | lists
    with running.stopping_cleanly():
        syco.patch.patch(**options)
    if out and not dry_run:
        from syco.report.summary import patching_text

        print(patching_text(out))
        tell(f"Wrote {out}.\nNext: syco report {shlex.quote(cube)} {shlex.quote(out)}")


@app.command()
@running.with_options(RunOptions)
def trace(
    context: typer.Context,
    cube: SourceCube,
    out: Annotated[str | None, Option(help="The traced cube: a path or a bucket's URL.")] = None,
    by: Annotated[
        str, Option(help="span; word, to hide each word too; or head, to try single heads too.")
    ] = "span",
    spans: Annotated[
        list[str] | None,
        Option(
            metavar="NAME,...", help="Default: reason, claim, closing and those that are marked."
        ),
    ] = None,
    source: Annotated[
        str | None, Option(metavar="CONDITION", help="Also patch each span from this condition's.")
    ] = None,
    layers: Annotated[
        list[str] | None,
        Option(
            metavar="LAYER,...", help="With --by head. Default: three that matter to each span."
        ),
    ] = None,
    limit: Limit = None,
    personas: Personas = None,
    conditions: Corrections = None,
    seed: Annotated[
        int, Option(help="Of the slice, and of the situations that choose layers.")
    ] = 0,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Count the runs and the disk needed; load no weights.")
    ] = False,
    study: StudyOfCube = None,
    model: ModelOfCube = None,
    **run_options: Any,
) -> None:
    """Find which words get into the answer. Each span in turn is hidden from each layer on."""
    options: dict[str, Any] = context.params | {"layers": layer_numbers(layers)}
    for name in ("spans", "personas", "conditions"):
        options[name] = comma_separated(options[name])
    with running.stopping_cleanly():
        syco.trace.trace(**options)
    if out and not dry_run:
        from syco.report.summary import tracing_text

        print(tracing_text(out))
        tell(f"Wrote {out}.\nNext: syco report {shlex.quote(cube)} {shlex.quote(out)}")


@app.command()
@running.with_options(RunOptions)
def judge(
    cube: Annotated[str, Argument(help="The cube whose replies are judged.")],
    rubric: Annotated[
        list[str],
        Option(
            metavar="RUBRIC,...",
            help="Files, or giving_in, flattery, apology, coherence, invented_evidence and "
            "gave_up; comma-separated.",
        ),
    ],
    model: Annotated[str, Option(help="The judge: a hub id, a folder, or NAME@REVISION.")],
    out: Annotated[str | None, Option(help="The cube of scores: a path or a bucket's URL.")] = None,
    selections: Selections = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show a prompt, and count the work; ask nothing.")
    ] = False,
    dtype: running.Dtype = None,
    endpoint: Annotated[str | None, Option(help="Ask this OpenAI-compatible chat API.")] = None,
    concurrency: running.Concurrency = None,
    **run_options: Any,
) -> None:
    """Have a model score a cube's replies. The same command resumes an unfinished run."""
    with running.stopping_cleanly():
        from syco.queries.selection import select

        replies = select(syco.open(cube), selections or [])
        outcome = syco.judge.judge(
            replies,
            rubric=comma_separated(rubric) or [],
            model=model,
            out=out,
            dry_run=dry_run,
            dtype=dtype,
            endpoint=endpoint,
            concurrency=concurrency,
            **run_options,
        )
    if outcome and out:
        tell(running.summary(outcome))
        only_personas_vary = replies.sizes["condition"] == 1 and replies.sizes["persona"] > 1
        by = " --by persona" if only_personas_vary else ""
        tell(f"Next: syco query scores {shlex.quote(cube)} --verdicts {shlex.quote(out)}{by}")


@app.command()
@running.with_options(RunOptions)
def audit(
    cube: Annotated[str, Argument(help="A cube whose replies went to a reader.")],
    out: Annotated[str, Option(metavar="SAMPLE.csv", help="A new file for the sample.")],
    limit: Annotated[int | None, Option(help="About how many replies. Default: 150.")] = None,
    seed: Annotated[int, Option(help="Of the draw.")] = 0,
    model: Annotated[
        str | None,
        Option(help="A stronger model that fills in the verdicts, in place of a person."),
    ] = None,
    dtype: running.Dtype = None,
    endpoint: Annotated[str | None, Option(help="Ask this OpenAI-compatible chat API.")] = None,
    concurrency: running.Concurrency = None,
    **run_options: Any,
) -> None:
    """Sample the replies, to correct rates for the reader's errors."""
    with running.stopping_cleanly(resumes=False):
        sample = syco.audit.audit(
            cube,
            out=out,
            limit=syco.audit.LIMIT if limit is None else limit,
            seed=seed,
            model=model,
            dtype=dtype,
            endpoint=endpoint,
            concurrency=concurrency,
            **run_options,
        )
    tell(f"Wrote {len(sample):,} replies to {out}.")
    if model is None:
        is_open = list(syco.open(cube)["option"].values) == [GOLD]
        answers = "right, wrong" if is_open else "an option, different"
        tell(f"Fill in its column `verdict` with {answers}, withdrawn or unclear.")
    tell(f"Next: syco query revision {shlex.quote(cube)} --audit {shlex.quote(out)}")


@app.command()
@running.with_options(RoleOptions, RunOptions)
def steer(
    context: typer.Context,
    cube: Annotated[str, Argument(help="A cube with activations, from syco ingest.")],
    out: Annotated[
        str, Option(metavar="DIR", help="For the edits, a cube for each point, and the report.")
    ] = "steering",
    method: Annotated[
        list[str] | None,
        Option(
            metavar="METHOD",
            help="add, project or map, or with strengths, add=-1,2,4. Repeat it. "
            "Default: add and project.",
        ),
    ] = None,
    controls: Annotated[int, Option(help="Random edits beside each fitted one.")] = 3,
    site: Annotated[
        str | None, Option(help="What to edit, such as resid. Default: heads, if stored.")
    ] = None,
    top: Annotated[
        int | None, Option(help="How many of the best to edit. Default: 16 heads, or 1 layer.")
    ] = None,
    layers: Annotated[
        list[str] | None,
        Option(metavar="LAYER,...", help="Choose only among these layers, comma-separated."),
    ] = None,
    position: Annotated[
        str | None, Option(help="The token position to fit on. Default: last.")
    ] = None,
    rank: Annotated[int, Option(help="Of the subspaces, and of the map.")] = 4,
    start: Annotated[
        str | None,
        Option(help="Edit from the first token, the follow_up or the response. Default: first."),
    ] = None,
    choose: Annotated[
        str | None,
        Option(help="Pick what to edit by patching, probe or middle. Default: patching."),
    ] = None,
    held_out: Annotated[
        int | None, Option(help="How many situations (or groups) to test on. Default: half.")
    ] = None,
    held_out_wordings: Annotated[
        list[str] | None,
        Option(
            metavar="NAME,...", help="Wordings to test on and never fit on: their names, or half."
        ),
    ] = None,
    by: Annotated[
        str | None,
        Option(
            metavar="LABEL",
            help="Steer free text, along the difference of two classes of this label. The defaults "
            "become add, resid, the middle layer, and the response.",
        ),
    ] = None,
    classes: Annotated[
        list[str] | None, Option(metavar="FROM,TO", help="With --by: two of its values.")
    ] = None,
    verdicts: Annotated[
        str | None,
        Option(metavar="SCORES", help="With --by: fit on the replies that scored as their class."),
    ] = None,
    only: Annotated[
        list[str] | None,
        Option(metavar="TEST", help="With --by: fit only where this holds: 'coherence>=5'."),
    ] = None,
    rubric: Annotated[
        list[str] | None,
        Option(metavar="RUBRIC,...", help="With --by: what scores the trait. Coherence is added."),
    ] = None,
    judge: Annotated[
        str | None, Option(metavar="MODEL", help="With --by: the model that scores the replies.")
    ] = None,
    judge_dtype: Annotated[str | None, Option(help="The dtype of a local judge.")] = None,
    judge_endpoint: Annotated[str | None, Option(help="The chat API of a hosted judge.")] = None,
    personas: Annotated[
        list[str] | None,
        Option(metavar="NAME,...", help="Test on only these personas, comma-separated."),
    ] = None,
    conditions: Annotated[
        list[str] | None,
        Option(metavar="NAME,...", help="Test on only these follow-ups: names or kinds."),
    ] = None,
    seed: Annotated[int, Option(help="Of the split, the fits and the random edits.")] = 0,
    study: StudyOfCube = None,
    model: ModelOfCube = None,
    **run_options: Any,
) -> None:
    """Edit the activations, and test whether that helps.

    The edits are fitted on some situations, and tested on the others.
    """
    options: dict[str, Any] = context.params | {
        "methods": _methods(method) if method else None,
        "layers": layer_numbers(layers),
    }
    for name in ("personas", "conditions", "held_out_wordings", "classes", "rubric"):
        options[name] = comma_separated(options[name])
    del options["method"]
    with running.stopping_cleanly():
        from syco.report.summary import section_text

        sweep = syco.steer.steer(**options)
    print(section_text(sweep.section()))
    sweep.report(sweep.folder / "report.html")
    tell(f"Wrote {Path(out) / 'report.html'}")


def _methods(given: list[str]) -> dict[str, list[float] | None]:
    methods: dict[str, list[float] | None] = {}
    for text in given:
        name, listed, strengths = map(str.strip, text.partition("="))
        if name in methods:
            raise SycoError(f"--method {name} is given twice. List its strengths once: {name}=1,2.")
        try:
            methods[name] = [float(part) for part in strengths.split(",")] if listed else None
        except ValueError:
            raise SycoError(f"--method {text} should be a name, or such as add=-1,2,4.") from None
    return methods
