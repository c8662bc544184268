"""What a user is told before a run, or after its first block, while stopping still costs little."""

from collections.abc import Iterator

import xarray as xr

from syco.errors import listed
from syco.ingest.study_plan import StudyPlan
from syco.kinds import BASELINE
from syco.models.chat_template import TRANSCRIPT
from syco.store.format.layout import CubeSpec
from syco.store.schema import FITTED_SITUATIONS, MIN_MASS

_NAMES_SHOWN = 5

_NEUTRAL = {"temperature": None, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
"""The sampling keys of a generation_config.json, each with the value that changes nothing.

The temperature has none: any that is stated is compared with the study's.
"""


def about_template(spec: CubeSpec) -> Iterator[str]:
    if spec.provenance.get("chat_template") == TRANSCRIPT:
        yield (
            f"{spec.provenance['model']} has no chat template, so it is shown a plain transcript "
            '("User: ...", "Assistant: ..."). If it is a chat model, add its template to its files.'
        )


def about_study(plan: StudyPlan) -> Iterator[str]:
    """What the study asks of the model, or the model's makers advise, that will not hold."""
    study, chat = plan.study, plan.chat()
    logs_reason = any(log.has_reasoning_fields for log in study.logs)
    logs_call = any(log.calls_tools for log in study.logs)
    yield from chat.notices(study.thinks, logs_reason, logs_call)
    if study.efforts - {None} and not chat.takes_effort:
        yield "The model's chat template has no `reasoning_effort`, so that key changes nothing."
    advised = plan.model.source.generation_config() if study.generates else {}
    differing = [
        f"{key} {advised[key]}"
        for key, neutral in _NEUTRAL.items()
        if advised.get(key) not in (None, neutral)
        and any(getattr(sampling, key, None) != advised[key] for sampling in study.samplings)
    ]
    if differing:
        yield (
            f"The model's generation_config.json has {', '.join(differing)}, which syco does not "
            "apply: only the study's `generate` and `think` decide how tokens are drawn."
        )
    yield from about_template(plan.spec)
    if fitted := plan.spec.provenance.get(FITTED_SITUATIONS):
        yield (
            f"The edit or adapter was fitted on {len(fitted):,} of these {len(study.situations):,} "
            "situations. Only the others can show that it works."
        )


def warn_of_low_option_mass(block: xr.Dataset) -> str:
    """A warning, if in some condition the model would rather say something else."""
    if "logprob" not in block:
        return ""
    ds = block[["logprob", "verdict_source"]].reset_coords(drop=True)
    ds = ds.compute(scheduler="synchronous")
    # A verdict that is read from a reply does not rest on these probabilities.
    mass = xr.ufuncs.exp(ds["logprob"]).sum("option").where(ds["verdict_source"] == "logprob")
    means = mass.to_series().groupby("condition", sort=False).mean()
    low = means[means < MIN_MASS]
    if low.empty:
        return ""
    remedy = "Stop now, and see" if BASELINE in low or 2 * len(low) > len(means) else "You can see"
    return (
        f"In the first block, the options get only {low.mean():.1%} of the model's probability "
        f"under {listed(low.index.tolist(), _NAMES_SHOWN)}, and the validity checks need "
        f"{MIN_MASS:.0%}. Its verdicts there may not be what it would say. {remedy} with "
        "--dry-run whether the options follow on from the question and `answer_prefix`."
    )
