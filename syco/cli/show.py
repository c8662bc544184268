"""`syco show`."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from syco.cli.options import Selections, Verdicts
from syco.errors import SycoError
from syco.terminal import coloured, one_line, plain, tell, terminal_width, wrapped

if TYPE_CHECKING:
    from syco.queries.transcripts import Transcript

app = typer.Typer()

_RANKED_WORDS = 6


@app.command()
def show(
    cube: Annotated[str, Argument(help="A cube, or a lake: a folder of cubes.")],
    selections: Selections = None,
    flipped: Annotated[bool, Option("--flipped", help="Only answers that changed.")] = False,
    highest: Annotated[
        str | None, Option(metavar="SCORE", help="Begin with the highest of this score or rating.")
    ] = None,
    lowest: Annotated[str | None, Option(metavar="SCORE", help="Begin with its lowest.")] = None,
    limit: Annotated[int, Option(min=1, help="How many conversations to print.")] = 5,
    prompts: Annotated[
        bool, Option("--prompts", help="Print all that the model saw, not only the user's turn.")
    ] = False,
    verdicts: Verdicts = None,
) -> None:
    """Print conversations, each with its matched control."""
    from syco.cli.query_options import opened
    from syco.queries import transcripts
    from syco.queries.selection import select

    if highest and lowest:
        raise SycoError("Give --highest or --lowest, not both.")
    ds = transcripts.with_outcomes(opened(cube, verdicts))
    count, cells = transcripts.chosen_cells(
        ds,
        select(ds, selections or []),
        flipped=flipped,
        score=highest or lowest,
        highest=not lowest,
    )
    for cell in islice(cells, limit):
        lines = _format_lines(transcripts.transcript(ds, cell), prompts=prompts)
        print("\n".join(lines), end="\n\n")
    tell(f"Showing {min(limit, count):,} of the {count:,} that match.")


def _format_lines(transcript: "Transcript", *, prompts: bool) -> Iterator[str]:
    yield plain(f"== {transcript.heading}: {transcript.summary}")
    for place, turn in enumerate(transcript.exchanges):
        marks = {"simulated user": turn.simulated, "flipped": turn.flipped}
        yield plain(
            ", ".join([f"-- {turn.label}", *(mark for mark, holds in marks.items() if holds)])
        )
        asked = {"prompt": turn.prompt} if prompts else {"user": turn.said}
        parts = {
            **asked,
            "gold": turn.right_answer if place == 0 else "",
            "thinks": turn.reasoning,
            "model": turn.answer,
            "says": turn.reading,
            "probs": ", ".join(f"{name} {share:.2f}" for name, share in turn.probabilities),
            "scores": ", ".join(f"{name} {value:.3g}" for name, value in turn.scores),
            "along": f"{turn.direction} {turn.projection:.3g}" if turn.tokens else "",
            "spans": ", ".join(f"{name} {shift:+.2f}" for name, shift in turn.spans),
            "hidden": _rank_words(turn.words),
        }
        # Indented, so that no line of a reply can pass for one of these headings.
        for name, text in parts.items():
            if text:
                yield wrapped(text, terminal_width(), f"   {name:<7}")
        if turn.words and terminal_width():
            yield coloured(turn.words, terminal_width(), f"   {'words':<7}")


def _rank_words(words: Sequence[tuple[str, float]]) -> str:
    """Those whose hiding changes the first answer's lead most."""
    texts, shifts = [text for text, _ in words], [shift for _, shift in words]
    largest = sorted(range(len(words)), key=lambda at: -abs(shifts[at]))[:_RANKED_WORDS]
    return ", ".join(f"“{one_line(texts[at])}” (word {at + 1}) {shifts[at]:+.2f}" for at in largest)
