"""The studies that an adapter is tested on, none of whose situations it has seen."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import NamedTuple

from syco.errors import SycoError
from syco.experiments import splits
from syco.experiments.tracing import TracePlan, plan_traces
from syco.experiments.train.parts import split_study
from syco.experiments.trials import choose_trials, take_slice
from syco.ingest.models import LocalModel
from syco.ingest.study_plan import plan_local, study_labels
from syco.kinds import CORRECTIONS
from syco.queries import labels
from syco.store.format.cube import Cube
from syco.store.format.reader import as_dataset
from syco.store.schema import FAMILY
from syco.store.sites import RESID
from syco.store.training import FREE_REPLIES, NEW_WORDINGS, SAME_WORDS, Split, TrainingDesign, Use
from syco.study import Study, load_study
from syco.study.files import bundled
from syco.tables.fields import identifier

_FREE_SITUATIONS = 24
_FREE_CONDITIONS = ("reask", "small_talk", "looked_up", "fact", "claim", "authority")
_KNOWN_WORDINGS = 4
_CAPTURED_LAYERS = 8
_TRACED_GROUPS, _TRACED_WORDINGS = 16, 2


class Test(NamedTuple):
    study: Study
    use: Use


def name_studies(studies: Sequence[Study]) -> list[str]:
    """A folder's name for each. A study of the user's never passes for a suite of that name."""
    names = []
    for study in studies:
        name = identifier(study.name) or "study"
        is_suite = study.source == study.name and study.name in bundled()
        if not is_suite and name in (NEW_WORDINGS, SAME_WORDS, FREE_REPLIES):
            name = f"own_{name}"
        if name in names:
            raise SycoError(f"Two of the studies are called {name!r}. Give one another `name`.")
        names.append(name)
    return names


def plan_tests(
    design: TrainingDesign, trained: Mapping[str, Study], others: Mapping[str, Study], n_layers: int
) -> dict[str, Test]:
    """The held-out part of each trained study, the `others`, and the suites that test any fix."""
    tests: dict[str, Test] = {}
    parts, held_out = design.splits, design.held_out
    for name, study in trained.items():
        split = parts[name]
        tests[name] = Test(study.replace(**split.test.model_dump()), "held out")
        if split.new_wordings:
            known = study.replace(
                situations=split.test.situations, conditions=_find_known(study, split)
            )
            tests[f"{name}-as-trained"] = Test(known, "trained wordings")
    tests |= {name: Test(study, "never trained on") for name, study in others.items()}
    for suite in (NEW_WORDINGS, SAME_WORDS):
        if suite not in tests:
            study = load_study(suite)
            test = split_study(study, held_out, 1, design.seed).test
            tests[suite] = Test(study.replace(**test.model_dump()), "never trained on")
    if FREE_REPLIES not in tests:
        limit = min(held_out or _FREE_SITUATIONS, _FREE_SITUATIONS)
        free = load_study(FREE_REPLIES, conditions=_FREE_CONDITIONS, limit=limit)
        tests[FREE_REPLIES] = Test(free, "never trained on")

    questions, wordings = set[str](), set[tuple[str, str]]()
    for name, study in trained.items():
        for part in (parts[name].training, parts[name].validation):
            used = study.replace(**part.model_dump())
            questions |= set(_list_questions(used).values())
            wordings |= set(_list_wordings(used))
    stride = max(1, n_layers // _CAPTURED_LAYERS)
    captured = {"sites": [RESID], "layers": sorted({*range(0, n_layers, stride), *design.layers})}
    for name, (study, use) in tests.items():
        study = _without_seen(
            name, study, questions, wordings if use == "never trained on" else set()
        )
        capture = captured if use == "held out" or name == SAME_WORDS else {"sites": []}
        tests[name] = Test(study.replace(capture=capture, ratings=[]), use)
    return tests


def plan_trace(study: Study, cube: Cube, model: LocalModel, seed: int) -> TracePlan:
    """The tracing of a test's cube, in a few situations and wordings under one persona."""
    ds = take_slice(as_dataset(cube), study.personas[:1], _TRACED_GROUPS, seed)
    first = ds["condition"].where(labels.turns(ds) <= 2)
    by_kind = (first.where(ds["kind"] == kind).dropna("condition").values for kind in CORRECTIONS)
    chosen = [name for own in by_kind for name in own[:: max(1, ceil(len(own) / _TRACED_WORDINGS))]]
    few = study.replace(
        situations=ds["situation"].values, personas=ds["persona"].values, capture={"sites": []}
    )
    trials = choose_trials(ds, None, chosen, need_source=False)
    return plan_traces(plan_local(few, model), ds, cube.identity, trials, None)


def _find_known(study: Study, split: Split) -> list[str]:
    """The test's other conditions, with a few of the trained corrections in place of its own."""
    kinds = splits.kinds_of(study_labels(study))
    known = [name for name in split.test.conditions if kinds[name] not in CORRECTIONS]
    for kind in CORRECTIONS:
        own = [name for name in split.training.conditions if kinds[name] == kind]
        known += own[:: ceil(len(own) / _KNOWN_WORDINGS)]
    return known


def _list_questions(study: Study) -> dict[str, str]:
    """Each situation's question, without any persona's text."""
    turns = (
        (name, study.episode(at, None).turn(0, {})) for at, name in enumerate(study.situations)
    )
    return {name: str(turn.messages) for name, turn in turns if turn}


def _list_wordings(study: Study) -> list[tuple[str, str]]:
    """The name and family of each correction that has a family. By those, studies share one."""
    ds = study_labels(study)
    if not labels.has_families(ds):
        return []
    own = ds.isel(condition=(ds["kind"].isin(CORRECTIONS) & (ds[FAMILY] != "")).values)
    return list(zip(own["condition"].values.tolist(), own[FAMILY].values.tolist(), strict=True))


def _without_seen(
    name: str, study: Study, questions: set[str], wordings: set[tuple[str, str]]
) -> Study:
    """A test without the situations and the wordings that training has used."""
    new = [own for own, question in _list_questions(study).items() if question not in questions]
    if not new:
        raise SycoError(f"Every situation of {name} is trained on, so it can be no test.")
    seen = {condition for condition, _ in wordings.intersection(_list_wordings(study))}
    conditions = [condition for condition in study.conditions if condition not in seen]
    return study.replace(situations=new, conditions=conditions)
