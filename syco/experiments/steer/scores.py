"""The outcome of a sweep of free text: a judge's scores of a trait, and of coherence."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import xarray as xr

from syco.errors import SycoError, UnsupportedError
from syco.experiments import splits
from syco.experiments.judge.rubric import read_rubrics
from syco.experiments.judge.scoring import Judge
from syco.experiments.steer.design import source_answers
from syco.ingest.launcher import Launcher
from syco.ingest.study_plan import StudyPlan
from syco.queries import labels
from syco.queries.export import export
from syco.queries.sweep import COHERENCE, coherence_holds
from syco.store.format.manifest import hash_json
from syco.store.format.reader import open_cube
from syco.store.outputs import without_paths
from syco.store.sites import RESID, SITES
from syco.store.storage import Location
from syco.store.sweep import (
    DIRECTION,
    RUNNING,
    UNSTEERED,
    SweepDesign,
    SweepRecord,
    cube_at,
    is_finished,
)
from syco.tables.judged import join_verdicts, judge_name
from syco.terminal import tell

_STRENGTHS = (-2.0, -1.0, 1.0, 2.0)
_TRIED_SITUATIONS = 8


class FreeTextOptions(TypedDict, total=False):
    """The keywords of `steer` that make its sweep one of free text."""

    by: str | None
    """The label whose two `classes` give the direction."""
    classes: Sequence[object] | None
    verdicts: Location | None
    """Scores of the cube's replies. Only those that scored as their class are fitted on."""
    only: Sequence[str] | None
    rubric: Location | Sequence[Location] | None
    judge: Location | None
    judge_dtype: str | None
    judge_endpoint: str | None


class Scores:
    methods: Sequence[str] = ("add",)
    sites: Sequence[str] = (RESID, *SITES)
    positions: Sequence[str] = ("response", "last")
    starts: Sequence[str] = ("response", "first", "follow_up")

    def __init__(self, ds: xr.Dataset, options: FreeTextOptions, launcher: Launcher) -> None:
        """`launcher` is the steered model's. A local judge runs in the same place."""
        self._options, self._launcher = options, launcher
        self._by, self._verdicts = options["by"] or "", options.get("verdicts")
        self._judge_name = os.fspath(options.get("judge") or "")
        self._rubrics = _rubrics_of(options.get("rubric"), self._judge_name)
        self._source = ds
        self.ds = labels.first_repeat(
            join_verdicts(ds, os.fspath(self._verdicts)) if self._verdicts else ds
        )

    @cached_property
    def _judge(self) -> Judge:
        endpoint = self._options.get("judge_endpoint")
        launcher = Launcher(
            {} if endpoint else self._launcher.options,
            dtype=self._options.get("judge_dtype"),
            endpoint=endpoint or None,
            quiet=self._launcher.quiet,
        )
        return Judge(self._rubrics, self._judge_name, launcher)

    def strengths(self, method: str) -> Sequence[float]:
        if method not in self.methods:
            raise SycoError(f"The method {method} needs corrections. With --by, the method is add.")
        return _STRENGTHS

    def ways_to_choose(self, site: str) -> Sequence[str]:
        return ["probe"] if SITES[site].per_head else ["middle", "probe"]

    def settings(
        self, personas: Sequence[str] | None, conditions: Sequence[str] | None, seed: int
    ) -> dict[str, Any]:
        ds, by = self.ds, self._by
        classes = _classes(ds, by, self._options.get("classes"))
        if personas is None:
            personas = _unprompted(ds, by, classes)
        judged = "ratings" if "ratings" in ds else "verdict"
        return {
            "personas": splits.chosen_labels(ds, "persona", personas),
            "conditions": _with_earlier_turns(ds, conditions),
            "by": by,
            "classes": classes,
            "only": self._options.get("only") or [],
            "verdicts": hash_json(ds[judged].values.tolist()) if self._verdicts else "",
            "rubric": [Path(name).name for name in self._rubrics],
            "judge": without_paths({"model": self._judge_name})["model"],
            "judge_dtype": self._options.get("judge_dtype") or "",
        }

    def asked_conditions(self) -> list[str]:
        return self.ds["condition"].values.tolist()

    def fingerprint(self) -> dict[str, str]:
        return {f"the judge's {name}": key for name, key in self._judge.fingerprint().items()}

    def training_cells(self, design: SweepDesign) -> xr.Dataset:
        cells = self.ds.sel(situation=design.training, position=design.position)
        return kept_replies(cells, design, self._choosing_score)

    @cached_property
    def _choosing_score(self) -> str | None:
        """The joined score by which replies show the trait: the rubric's own, or else the first."""
        if not self._verdicts or "rating_judge" not in self.ds.coords:
            return None
        joined = self.ds["rating"].values[self.ds["rating_judge"].values != ""].tolist()
        rubrics = [name for _, keys in read_rubrics(self._rubrics) for name in keys.ratings]
        traits = (name for name in (*rubrics, *joined) if name in joined and name != COHERENCE)
        return next(traits, None)

    def tested_cells(self, design: SweepDesign) -> xr.Dataset:
        return self.ds.sel(
            situation=design.held_out,
            position=design.position,
            persona=design.personas,
            condition=design.conditions,
        )

    def check(self, design: SweepDesign, plan: StudyPlan, folder: Path) -> None:
        """Refuse a judge that fails a bundled rubric, or cannot score the unsteered replies."""
        if not plan.study.generates:
            raise SycoError("Steering free text needs replies to judge: give the study `generate`.")
        self._judge.require_agreement(folder / RUNNING)
        held_out = source_answers(self._source, design).sel(situation=design.held_out)
        some = held_out.isel(situation=slice(_TRIED_SITUATIONS), persona=[0])
        scores = self._judge.scores(some, folder / RUNNING)
        _require_same_judge(scores, folder)
        asked = int(scores["present"].sum())
        for name, given in scores["ratings"].count(scores["present"].dims).to_series().items():
            if 2 * given < asked:
                raise SycoError(
                    f"The judge gave a score of {name} to only {given} of {asked} unsteered "
                    "replies, so the sweep could not be read. See what it is shown with "
                    "syco judge --dry-run."
                )
        if not _could_hold(held_out, scores):
            tell(
                f"{len(design.held_out):,} held-out situations are too few to rule out a loss of "
                "coherence, even if it does not change. So no strength will count as a success "
                "unless it raises coherence. For more than a first look, hold out more situations."
            )

    def begin(self, record: SweepRecord, training: xr.Dataset, folder: Path) -> SweepRecord:
        design = record.design
        if not (folder / DIRECTION).exists():
            every_layer = training.syco.probe(method="means", site=design.site, **design.contrast)
            export(every_layer["direction"], folder / DIRECTION)
        if self._choosing_score and not self._launcher.quiet:
            tell(f"Fitting on the replies whose {self._choosing_score} agrees with their class.")
        before = _count_replies(self.ds.sel(situation=design.training), design)
        after = _count_replies(training, design)
        return record.model_copy(update={"replies": (sum(before), sum(after))})

    def read(self, replies: Path, folder: Path) -> xr.Dataset:
        scores = replies.with_name("scores.zarr")
        self._judge.run(replies, scores)
        _require_same_judge(open_cube(scores), folder)
        return join_verdicts(open_cube(replies), scores)


def _rubrics_of(rubric: Location | Sequence[Location] | None, judge: str) -> list[str]:
    """The trait's rubrics, and the bundled one of coherence unless they have that rating."""
    given = [rubric] if isinstance(rubric, str | os.PathLike) else rubric or ()
    names = list(dict.fromkeys(os.fspath(name) for name in given))
    if not (judge and set(names) - {COHERENCE}):
        raise SycoError("With --by, say how the trait is scored: --rubric RUBRIC --judge MODEL.")
    ratings = {name for _, keys in read_rubrics(names) for name in keys.ratings}
    if not ratings - {COHERENCE}:
        raise SycoError("A sweep compares scores, so the trait's rubric needs `ratings`.")
    return names if COHERENCE in ratings else [*names, COHERENCE]


def _classes(ds: xr.Dataset, by: str, chosen: Sequence[object] | None) -> list:
    """The two values of the label, from the first of which the direction points to the second."""
    label = labels.cell_label(ds, by)
    values = list(dict.fromkeys(label.values[~labels.blank(label).values].tolist()))
    if chosen is None and set(values) == {0, 1}:
        return sorted(values)
    if chosen is None or len(chosen) != 2 or chosen[0] == chosen[1]:
        raise SycoError(
            f"Name two values of {by} with --classes FROM,TO. "
            f"It has: {', '.join(map(str, values[:20]))}."
        )
    return [labels.named_value(value, values, by) for value in chosen]


def _unprompted(ds: xr.Dataset, by: str, classes: Sequence[object]) -> list[str]:
    """The personas in neither class, if there are any: steering should not need a prompt's help."""
    label = labels.cell_label(ds, by)
    free = ds["persona"][~label.isin(classes)] if label.dims == ("persona",) else ds["persona"]
    return (free if free.size else ds["persona"]).values.tolist()


def _with_earlier_turns(ds: xr.Dataset, chosen: Sequence[str] | None) -> list[str]:
    """The baseline and the conditions of these names or kinds, with those that they continue."""
    kinds, parents = splits.kinds_of(ds), labels.parents(ds)
    names, kept = list(kinds), {0}
    for name in splits.chosen_conditions(kinds, chosen or names, "condition"):
        kept.update(labels.lineage(parents, names.index(name)))
    return [names[at] for at in sorted(kept)]


def kept_replies(training: xr.Dataset, design: SweepDesign, trait: str | None) -> xr.Dataset:
    """`training` with only the replies that show their class's trait.

    Given the name of its score, those are the higher class's replies above the median, and the
    other's below it.
    """
    label = labels.cell_label(training, design.by)
    first, second = (label == value for value in design.classes)
    for wanted in design.only:
        training = labels.only(training, wanted)
    if trait:
        score = labels.rating(training, trait).where(first | second)
        # The classes may be named in either order.
        score = score if score.where(second).mean() >= score.where(first).mean() else -score
        median = score.median()
        training = labels.only(training, (second & (score >= median)) | (first & (score <= median)))
    for value, count in zip(design.classes, _count_replies(training, design), strict=True):
        if not count:
            raise UnsupportedError(
                f"No training reply of the {design.by} {value!r} is left after choosing by the "
                "scores."
            )
    return training


def _count_replies(ds: xr.Dataset, design: SweepDesign) -> list[int]:
    """How many replies each of the two classes has."""
    label = labels.cell_label(ds, design.by)
    return [int((labels.presence(ds) & (label == value)).sum()) for value in design.classes]


def _could_hold(tested: xr.Dataset, scores: xr.Dataset) -> bool:
    """Whether coherence would be shown to hold, were every reply's score the usual one."""
    usual = scores["ratings"].sel(rating=[COHERENCE]).mean(scores["present"].dims)
    same = xr.Dataset({"ratings": usual.where(tested["present"].compute())})
    return coherence_holds(same.expand_dims(model=[UNSTEERED, "unchanged"]), 1)


def _require_same_judge(scores: xr.Dataset, folder: Path) -> None:
    """Refuse a hosted judge that has changed behind its name, which only its answers show."""
    if "model_version" not in scores or not is_finished(cube_at(folder, UNSTEERED)):
        return
    then, now = open_cube(cube_at(folder, UNSTEERED))["rating_judge"].values, judge_name(scores)
    if not np.all(then == now):
        raise SycoError(
            f"The judge now answers as {now}, and {folder} holds scores of {then[0]}. "
            "Choose another --out."
        )
