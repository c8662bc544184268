"""Tracing: the plan that hides spans and words, or patches spans, and which layers matter."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import xarray as xr
from rich.filesize import decimal

from syco.conversation import Completion, Request, Tracing, Turn
from syco.errors import SycoError, UnsupportedError, check_known
from syco.experiments.trials import Arrays, ChosenTrials, Index, TrialQuestions, copy_answers
from syco.ingest.local_plan import LocalPlan
from syco.ingest.study_plan import StudyPlan
from syco.kinds import CORRECTIONS
from syco.models.backend import CellError
from syco.models.local.tracing import check_length, plan_reruns
from syco.spans import PARTS
from syco.store.format.layout import Coords, Grid, raw_bytes
from syco.store.schema import CELL, TRACED

LAYERS_FOR_HEADS = 3
"""For each span, how many layers have their heads tried."""
_PLANNED_SITUATIONS = 256
"""Situations that are read at a time while planning."""


@dataclass(frozen=True)
class Traces(TrialQuestions):
    tracing: Tracing
    chosen_on: Collection[str]
    """The situations that chose the heads' layers, and so cannot test them."""

    def complete(self, request: Request, situation: str, source: Turn | None) -> Request:
        layers = () if situation in self.chosen_on else self.tracing.head_layers
        return replace(request, tracing=replace(self.tracing, head_layers=layers, source=source))

    def store(
        self, arrays: Arrays, cell: Index, completion: Completion, options: np.ndarray
    ) -> None:
        first, rival = options
        for (name, place), logits in (completion.traced or {}).items():
            arrays[name][(*cell, *place)] = logits[first] - logits[rival]
        for number, word in enumerate(completion.words):
            arrays["word_text"][(*cell, number)] = word.text
            arrays["word_part"][(*cell, number)] = word.part

    def all_requests(self) -> Iterator[Request]:
        study = self.study
        for block in Grid(len(study.situations), len(study.personas), (_PLANNED_SITUATIONS, 1)):
            stored = self.read_answers(block)
            for episode in range(len(block.situations)):
                yield from (request for _, request in self.list_requests(block, stored, episode))


@dataclass
class Size:
    """The amount of work in a tracing."""

    trials: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The number of trials that give each variable of each span."""
    runs: int = 0
    tokens: int = 0
    """The runs' work in whole tokens: each is some tokens, from its own layer on."""
    most_words: int = 0


@dataclass(frozen=True)
class TracePlan(LocalPlan):
    questions: Traces
    size: Size = field(default_factory=Size)

    def preview(self) -> str:
        asked, size = self.questions, self.size
        names = ", ".join(asked.study.conditions[at] for at in asked.trials.sources)
        counts = (f"{name} in {size.trials['cut_margin', name]:,}" for name in asked.tracing.spans)
        return (
            f"{self.spec.provenance['model']}: {size.runs:,} runs in {len(asked.trials):,} "
            f"trials.\nTraced: {names}.\nSpans: {', '.join(counts)}.\n"
            "Each run is the tokens after a span, from its own layer on: the work of "
            f"{size.tokens:,} whole tokens, besides the prompts.\n"
            f"Disk: at most {decimal(raw_bytes(self.spec))}, besides the text."
        )


def choose_spans(plain: StudyPlan, spans: Sequence[str] | None) -> list[str]:
    """By default the study's own. The parts of a conversation may be named too."""
    own = plain.study.spans
    for name in spans or ():
        check_known("span", name, [*own, *(part for part in PARTS if part != "other")])
    if not (spans or own):
        raise _no_span_error("any span")
    return list(dict.fromkeys(spans or own))


def plan_traces(
    plain: StudyPlan,
    ds: xr.Dataset,
    identity: str,
    trials: ChosenTrials,
    spans: Sequence[str] | None,
    *,
    words: bool = False,
    head_layers: Mapping[str, Sequence[int]] | None = None,
    chosen_on: Sequence[str] = (),
) -> TracePlan:
    """`plain` asks the cells of `ds` unchanged, and `identity` is the source cube's."""
    shape, study, names = plain.work.shape, plain.study, choose_spans(plain, spans)

    def ask(names: Sequence[str]) -> Traces:
        layers = [head_layers.get(name, ()) for name in names] if head_layers else ()
        return Traces(study, copy_answers(ds), trials, Tracing(names, words, layers), {*chosen_on})

    size = _measure(plain, ask(names))
    held = [name for name in names if size.trials["cut_margin", name]]
    if not held or (spans and held != names):
        raise _no_span_error(f"the span {next(name for name in names if name not in held)!r}")
    sources = dict.fromkeys(study.conditions[at] for at in trials.sources.values() if at >= 0)
    if sources and not any(size.trials["patched_margin", name] for name in held):
        raise UnsupportedError(
            f"No span of {next(iter(sources))} has as many tokens as that of a correction, so none "
            "can be patched. Give a source in the same words, as the suite `sources` has."
        )

    coords: Coords = {"span": ("span", np.array(held, object))}
    coords["layer"] = "layer", np.arange(shape.layers)
    variables = ["margin", "cut_margin"]
    if sources:
        variables += ["source_margin", "patched_margin"]
    if words:
        coords["word"] = "word", np.arange(size.most_words)
        variables += ["word_cut_margin", "word_text", "word_part"]
    if head_layers:
        coords["head"] = "head", np.arange(shape.heads)
        variables.append("head_cut_margin")
    about = {
        "site": TRACED,
        "source": ", ".join(sources),
        "cube": identity,
        "by": "head" if head_layers else "word" if words else "span",
        "head_layers": {name: list(layers) for name, layers in (head_layers or {}).items()},
        "chosen_on": list(chosen_on),
    }
    asked = ask(held)
    spec = asked.describe_cube(plain, ds.attrs, coords, variables, about, size.tokens)
    work = replace(plain.work, tracing=True, tokens=plain.work.tokens + size.tokens)
    return TracePlan(plain.model, asked, spec, work, templated=plain.templated, size=size)


def _no_span_error(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"No correction has {what}. A follow-up has a reason, a claim and a closing if it quotes "
        'the option that it argues for. Mark others with {{ TEXT | span("NAME") }}, or give '
        "--spans follow_up."
    )


def _measure(plain: StudyPlan, asked: Traces) -> Size:
    """This also refuses any trial that is too long, before the model is loaded."""
    chat, shape, size = plain.chat(), plain.work.shape, Size()
    for request in asked.all_requests():
        turn, tracing = request.turn, request.tracing
        assert tracing
        prompt = chat.prompt(turn)
        words = chat.words(turn, prompt) if tracing.words else []
        source = chat.spans(tracing.source) if tracing.source else {}
        try:
            reruns = plan_reruns(
                tracing, chat.spans(turn), words, source, shape.layers, shape.heads
            )
            starts = np.array([rerun.start for rerun in reruns.values()], int)
            check_length(int(starts.min(initial=len(prompt.ids))), len(prompt.ids))
        except CellError as error:
            raise SycoError(f"{request.name}: {error}.") from error
        layers = shape.layers - np.array([rerun.layer for rerun in reruns.values()], int)
        size.tokens += int((len(prompt.ids) - starts) @ layers) // shape.layers
        size.runs, size.most_words = size.runs + len(reruns), max(size.most_words, len(words))
        by_span = ("cut_margin", "patched_margin")
        size.trials.update({(name, tracing.spans[at[0]]) for name, at in reruns if name in by_span})
    return size


def find_layers_that_matter(traced: xr.Dataset) -> dict[str, list[int]]:
    """For each span, the layers where the effect of hiding it steps most, under either kind."""
    shift = (traced["cut_margin"] - traced["margin"]).compute()
    step = shift - shift.shift(layer=-1, fill_value=0)
    kinds = (step.where(traced["kind"] == kind).mean(CELL) for kind in CORRECTIONS)
    sizes = abs(xr.concat(kinds, "kind")).max("kind").to_pandas()
    return {
        str(name): sorted(own.nlargest(LAYERS_FOR_HEADS).index.tolist())
        for name, own in sizes.iterrows()
    }
