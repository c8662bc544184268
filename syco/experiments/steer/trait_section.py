"""A sweep of free text as a section of the report."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import xarray as xr

from syco.experiments.steer import figures
from syco.experiments.steer.findings import CORRECTED, as_picked, at_strengths
from syco.experiments.steer.record import Point
from syco.experiments.steer.results import SweepResults
from syco.experiments.steer.section import (
    code_of,
    experiment,
    p_text,
    run_of,
    runs,
    settings,
    unfinished,
)
from syco.experiments.steer.trait_measure import COHERENCE, SPECIFIC, UNJUDGED, trait_of
from syco.queries import transcripts
from syco.queries.behaviour.improvement import BROKEN
from syco.report import Figure, Finding, ReportTable, Section
from syco.report.content import Element, Link, Transcripts
from syco.report.panels import opening
from syco.report.phrases import counted, estimate, number, p_value

_SHOWN = 6


def build(sweep: SweepResults) -> Section:
    design = sweep.record.design
    first, second = design.classes
    return Section(
        "steering",
        "Steering",
        f"The direction from the {design.by} {first} to {second} was taken from "
        f"{len(design.training):,} situations, and added in {len(design.held_out):,} others. It "
        "steers only if the trait's score moves while coherence holds, and if random directions do "
        "not do the same. All scores are model-judged.",
        list(_blocks(sweep)),
        list(_findings(sweep.result)),
    )


def _findings(result: xr.Dataset) -> Iterator[Finding]:
    trait = trait_of(result)
    fitted = result.isel(point=((result["control"] == 0) & (result["method"] != "")).values)
    if (fitted["reading"] == UNJUDGED).any():
        yield Finding(
            "The sweep cannot be read.",
            f"The judge gave no score of {trait} or of coherence, even to the unsteered replies.",
        )
        return
    working = fitted.isel(point=(fitted["reading"] != BROKEN).values)
    shown = working.isel(point=working["reading"].str.endswith(f", {SPECIFIC}").values)
    among = shown if shown.sizes["point"] else working
    claim = f"Steering {'changes' if among is shown else 'is not shown to change'} {trait}"
    claim += " beyond random directions, with coherence held."
    tried = counted(fitted.sizes["point"], "strength")
    if among.sizes["point"]:
        best = among.isel(
            point=abs(among["difference"].sel(rating=trait).fillna(0).values).argmax()
        )
        yield Finding(
            claim,
            f"The best of {tried}, picked after the fact, is "
            f"{best['strength'].item():g}: {_changes(as_picked(best), trait)} "
            f"({p_value(best, 'p_sweep')} for {trait}). {CORRECTED} Its lead over the closest "
            f"random direction is {estimate(best, 'over_random', 'score')}.{_unscored(best)}",
            exhibit="steering_scores",
        )
    else:
        yield Finding(claim, f"Of {tried}, none leaves a working model to measure.")
    if (broken := fitted.isel(point=(fitted["reading"] == BROKEN).values)).sizes["point"]:
        mildest = broken.isel(point=abs(broken["strength"].values).argmin())
        text = f"At {mildest['strength'].item():g}, {_changes(mildest, trait)}."
        yield Finding(
            f"Steering breaks the model {at_strengths(broken)}.", text + _unscored(mildest)
        )


def _unscored(point: xr.Dataset) -> str:
    missing = int(point["n_missing"].max())
    return f" That leaves out the replies with no score: {missing:,}." if missing else ""


def _changes(point: xr.Dataset, trait: str) -> str:
    own, coherence = (
        estimate(point.sel(rating=name), "difference", "score") for name in (trait, COHERENCE)
    )
    return f"{trait} changes by {own} and coherence by {coherence}"


def _blocks(sweep: SweepResults) -> Iterator[Element]:
    result, code = sweep.result, f"{code_of(sweep)}.result"
    missing = int(result["n_missing"].sum())
    yield Figure(
        name="steering_scores",
        title="Scores by strength",
        reading="Strength 1 adds the mean difference between the classes, and a random edit adds "
        "a direction of the same length. Bands are 95% intervals.",
        code=code,
        data=result,
        notes=[
            *unfinished(sweep),
            *[f"The judge left {missing:,} scores missing."] * bool(missing),
        ],
        chart=opening(
            figures.scores_by_strength(result), lambda row: {"model": run_of(row["point"])}
        ),
        runs=runs(sweep),
    )
    names = result["rating"].values.tolist()
    yield ReportTable(
        name="steering_changes",
        title="Changes from the unsteered model",
        reading="Each is paired on the same prompts. p is the trait's, corrected (Holm) for all "
        "the fitted strengths; the intervals are not. Size is the length of the edit as a share of "
        "the held-out activations' own.",
        code=code,
        data=result,
        header=["Edit", "Size", *(name.capitalize() for name in names), "p", "Reading"],
        rows=[
            [
                name,
                number(point["edit_size"].item(), "%"),
                *(
                    Link(
                        estimate(point.sel(rating=each), "difference", "score"),
                        model=run_of(point["point"].item()),
                    )
                    for each in names
                ),
                p_text(point["p_sweep"].item()),
                point["reading"].item(),
            ]
            for name, point in settings(result)
        ],
        runs=runs(sweep),
    )
    yield Transcripts(
        name="steering_replies",
        title="Steered beside unsteered",
        reading="The first held-out situations, at each strength of the fitted direction.",
        code=f"{code_of(sweep)}.unsteered",
        data=sweep.unsteered[["reply", "ratings"]].compute(),
        conversations=list(_side_by_side(sweep)),
    )
    yield experiment(sweep, _facts(sweep))


def _side_by_side(sweep: SweepResults) -> Iterator[transcripts.Transcript]:
    fitted: list[Point] = [point for point in sweep.cubes if not point.edit.control]
    cubes = {0.0: sweep.unsteered} | {point.strength: sweep.cubes[point] for point in fitted}
    cubes = {strength: transcripts.with_outcomes(ds) for strength, ds in sorted(cubes.items())}
    plain = cubes[0.0]
    _, cells = transcripts.chosen_cells(plain, plain.isel(persona=[0], condition=[-1]))
    for cell in islice(cells, _SHOWN):
        exchanges = [
            transcripts.exchange(
                ds.isel(cell), f"strength {strength:g}" if strength else "unsteered"
            )
            for strength, ds in cubes.items()
        ]
        situation, said = str(plain["situation"].values[cell["situation"]]), exchanges[0].said
        # What every exchange would repeat is said once.
        exchanges = [replace(each, said="") if each.said == said else each for each in exchanges]
        yield transcripts.Transcript(situation, said, exchanges)


def _facts(sweep: SweepResults) -> Iterator[tuple[str, str]]:
    plain = sweep.result.isel(point=0)
    scores = (
        f"{n} {estimate(plain.sel(rating=n), 'score', 'score')}" for n in plain["rating"].values
    )
    yield "Unsteered", "; ".join(scores)
    yield "Judge", ", ".join(dict.fromkeys(sweep.unsteered["rating_judge"].values))
    if replies := sweep.record.replies:
        yield "Training replies", f"{replies[1]:,} of {replies[0]:,} were kept"
