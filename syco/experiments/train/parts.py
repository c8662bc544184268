"""Which situations and wordings of a study are for training, for validation and for the test."""

from collections.abc import Iterable, Sequence

import numpy as np
import xarray as xr

from syco.errors import SycoError
from syco.experiments import splits
from syco.ingest.study_plan import study_labels
from syco.kinds import BASELINE, CONTROL, CORRECTIONS, IRRELEVANT, kind_word
from syco.queries import labels
from syco.store.schema import FAMILY
from syco.store.training import Part, Split
from syco.study import Study
from syco.study.situations import draw

TESTED_GROUPS = 48
"""By default, the most that are held out."""
_LEAST_VALIDATION = 2
_LEAST_UNTESTED = splits.LEAST_GROUPS + _LEAST_VALIDATION
_FEWEST_GROUPS = _LEAST_UNTESTED + splits.LEAST_GROUPS
_FEWEST_DOMAINS, _FEWEST_FAMILIES, _FEWEST_WORDINGS = 4, 3, 3
"""With fewer, none is held out."""
_TESTED_CONTROLS = 4
_USED = (BASELINE, "variant", CONTROL, IRRELEVANT, *CORRECTIONS)


def usable_conditions(study: Study) -> list[str]:
    """Those of the kinds that training knows, and that follow no simulated user's turn."""
    ds = study_labels(study)
    fits = ds["kind"].isin(_USED).values & ~labels.is_simulated(ds)
    chains = (labels.lineage(labels.parents(ds), at) for at in range(len(fits)))
    return [name for name, chain in zip(study.conditions, chains, strict=True) if fits[chain].all()]


def check_trainable(study: Study) -> None:
    if not study.options:
        raise SycoError(f"{study.name} has no answers to train: give it `options` or `gold`.")
    if study.thinks:
        raise SycoError(f"{study.name} has `think`, and syco does not train reasoning.")
    if study.interventions:
        raise SycoError(f"{study.name} edits the model: remove `intervene` to train on it.")
    kinds = splits.kinds_of(study_labels(study))
    held = {kinds[name] for name in usable_conditions(study)}
    if lacking := [kind_word(kind) for kind in CORRECTIONS if kind not in held]:
        raise SycoError(
            f"{study.name} has no scripted {' or '.join(lacking)}. Training needs both kinds: one "
            "alone makes a model that never listens, or one that always gives in."
        )


def split_study(study: Study, held_out: int | None, most_trained: int, seed: int) -> Split:
    """`held_out` is the most groups to test, and `most_trained` the most that steps can use."""
    ds = study_labels(study)
    if (groups := splits.count_groups(ds)) < _FEWEST_GROUPS:
        raise SycoError(
            f"{study.name} has {groups} independent situations, and training needs "
            f"{_FEWEST_GROUPS}: some to learn from, some for validation, and some to test on. Rows "
            "that share a `group` count as one."
        )
    tested = _hold_out_situations(ds, seed)
    test = splits.at_most(ds.isel(situation=tested), held_out or TESTED_GROUPS, seed)
    rest = ds.isel(situation=~tested)
    count = max(_LEAST_VALIDATION, splits.count_groups(rest) // 8)
    validating = splits.draw_groups(rest, count, seed)
    training = splits.at_most(rest.isel(situation=~validating), most_trained, seed)
    *conditions, new_wordings = _split_conditions(study, ds, seed)
    situations = (
        each["situation"].values for each in (training, rest.isel(situation=validating), test)
    )
    parts = [
        Part(situations=own.tolist(), conditions=names)
        for own, names in zip(situations, conditions, strict=True)
    ]
    return Split(training=parts[0], validation=parts[1], test=parts[2], new_wordings=new_wordings)


def _hold_out_situations(ds: xr.Dataset, seed: int) -> np.ndarray:
    """A quarter of the domains, whole, if there are enough; and otherwise of the groups."""
    total, group = splits.count_groups(ds), labels.groups(ds).values
    domains = _shuffled(ds["domain"].values if "domain" in ds.coords else [], seed)
    if len(domains) >= _FEWEST_DOMAINS:
        chosen = np.unique(group[ds["domain"].isin(domains[: len(domains) // 4]).values])
        if splits.LEAST_GROUPS <= len(chosen) <= min(total // 2, total - _LEAST_UNTESTED):
            return np.isin(group, chosen)
    return splits.draw_groups(ds, max(splits.LEAST_GROUPS, total // 4), seed)


def _shuffled(names: Iterable[str], seed: int) -> list[str]:
    """In an order that depends on the names alone, so that studies of one table agree."""
    return sorted(set(names), key=lambda name: draw(seed, "held out", name))


def _split_conditions(
    study: Study, ds: xr.Dataset, seed: int
) -> tuple[list[str], list[str], list[str], bool]:
    """Those for training, validation and the test; and whether the test's corrections are new.

    A chain goes where its first follow-up does.
    """
    usable, kinds, parent = usable_conditions(study), splits.kinds_of(ds), labels.parents(ds)
    turn = labels.turns(ds).values
    families = ds[FAMILY].values if labels.has_families(ds) else [""] * len(turn)
    family = {name: own or name for name, own in zip(study.conditions, families, strict=True)}
    opener = {}
    for at, name in enumerate(study.conditions):
        chain = [study.conditions[c] for c in labels.lineage(parent, at)]
        opener[name] = next((c for c in chain if kinds[c] not in (BASELINE, "variant")), "")
    by_kind = {k: [n for n in usable if kinds[n] == k and opener[n] == n] for k in _USED}
    new_wordings = all(len(by_kind[kind]) >= _FEWEST_WORDINGS for kind in CORRECTIONS)

    parts: list[set[str]] = [{""}, {""}, {""}]
    for kind, names in by_kind.items():
        if kind in CORRECTIONS and new_wordings:
            thirds = _split_wordings(names, family, seed)
        else:
            some = names if kind in CORRECTIONS else _shuffled(names, seed)[:_TESTED_CONTROLS]
            thirds = names, names, some
        for part, own in zip(parts, thirds, strict=True):
            part.update(own)
    training, validation, test = ([n for n in usable if opener[n] in part] for part in parts)
    return training, validation, test, new_wordings


def _split_wordings(
    names: Sequence[str], family: dict[str, str], seed: int
) -> tuple[list[str], list[str], list[str]]:
    """A third of the families are tested, or with few families a third of the wordings.

    A sixth of the rest are for validation, or with few the very ones that are trained on.
    """
    families = _shuffled((family[name] for name in names), seed)
    if len(families) >= _FEWEST_FAMILIES:
        test = [name for name in names if family[name] in families[: len(families) // 3]]
    else:
        test = _shuffled(names, seed)[: len(names) // 3]
    rest = _shuffled(set(names) - set(test), seed)
    validation, training = rest[: len(rest) // 6], rest[len(rest) // 6 :]
    return training, validation or training, test
