"""`syco ingest`, for Python."""

import os
from collections.abc import Sequence
from typing import Any, Unpack

from syco.errors import SycoError, check_range
from syco.ingest import notices
from syco.ingest.driver import Outcome
from syco.ingest.hardware import RoleOptions, RunOptions
from syco.ingest.hosted_plan import HostedPlan
from syco.ingest.launcher import Launcher, check_keywords
from syco.ingest.models import HostedModel
from syco.ingest.preview import hosted_preview, preview
from syco.ingest.roles import Roles
from syco.ingest.study_plan import StudyPlan, plan_hosted, plan_local
from syco.ingest.targets import Target, targets
from syco.store.format.writer import CubeWriter
from syco.store.storage import Location
from syco.study import Study, load_study
from syco.terminal import plain, tell


class IngestOptions(RunOptions, RoleOptions, total=False):
    pass


def ingest(
    study: Location | Study,
    *,
    model: Location | Sequence[Location],
    out: Location | None = None,
    conditions: Sequence[str] | None = None,
    personas: Sequence[str] | None = None,
    limit: int | None = None,
    wordings: int | None = None,
    repeats: int | None = None,
    reuse: Location | None = None,
    dtype: str | None = None,
    endpoint: str | None = None,
    concurrency: int | None = None,
    dry_run: bool = False,
    quiet: bool = False,
    **options: Unpack[IngestOptions],
) -> list[Outcome]:
    """Run a study on one model or several, resuming what an earlier call left unfinished.

    `study` is a file, a bundled suite's name or a loaded `Study`. `model` is a hub id, a folder or
    `NAME@REVISION`; with several, `out` is a folder that gets a cube for each. The other keywords
    are the options of `syco ingest`. Returns what was done for each model; a dry run prints its
    preview and returns an empty list.
    """
    check_keywords(options, IngestOptions)
    launcher = Launcher.of(
        options, dtype=dtype, endpoint=endpoint, concurrency=concurrency, quiet=quiet
    )
    launcher.refuse_if_hosted({"reuse": reuse})
    check_range("--limit", limit, 1)
    check_range("--repeats", repeats, 1)
    if not (out or dry_run):
        raise SycoError("Say where the cube goes with --out, or preview it with --dry-run.")
    models = [model] if isinstance(model, str | os.PathLike) else model
    wanted = targets(
        [os.fspath(one) for one in models],
        os.fspath(out or "runs"),
        reuse=None if reuse is None else os.fspath(reuse),
        hosted=launcher.hosted,
    )
    loaded = _load(study, conditions=conditions, personas=personas, limit=limit, wordings=wordings)
    for notice in loaded.notices:
        tell(notice)

    # Every model is planned before any runs, so a typo in the last costs seconds and not hours.
    roles = launcher.roles(options)
    plans = [_plan(loaded, launcher, roles, target, repeats or 1) for target in wanted]
    roles.require_used(plans[0].roles)
    for target in wanted:
        if reuse is not None and target.reuse is None:
            tell(f"{reuse} has no cube of {target.model}, so all its cells will be computed.")
    if dry_run:
        print(plain("\n\n".join(_preview(plan, loaded) for plan in plans)))
        return []
    for plan, target in zip(plans[1:], wanted[1:], strict=True):
        CubeWriter(target.out, plan.spec).check_place()
    return [
        launcher.run(plan, target.out, check_first=notices.warn_of_low_option_mass)
        for plan, target in zip(plans, wanted, strict=True)
    ]


def _load(study: Location | Study, **selection: Any) -> Study:
    if not isinstance(study, Study):
        return load_study(os.fspath(study), **selection)
    if given := [name for name, value in selection.items() if value is not None]:
        raise SycoError(f"Give {', '.join(given)} to load_study: this study is loaded already.")
    return study


def _plan(
    study: Study, launcher: Launcher, roles: Roles, target: Target, repeats: int
) -> StudyPlan | HostedPlan:
    model = launcher.model(target.model, target.revision)
    if isinstance(model, HostedModel):
        return plan_hosted(study, model, roles, repeats=repeats)
    plan = plan_local(study, model, roles, repeats=repeats, reuse=target.reuse)
    for notice in notices.about_study(plan):
        tell(notice)
    return plan


def _preview(plan: StudyPlan | HostedPlan, study: Study) -> str:
    return hosted_preview(plan, study) if isinstance(plan, HostedPlan) else preview(plan).text()
