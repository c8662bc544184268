"""A study as a plan: the cube that it fills on a local or a hosted model, and the work in that."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from math import prod

import numpy as np
import xarray as xr
import xxhash

from syco.conversation import RESULTS_REVISION, Turn
from syco.errors import SycoError
from syco.ingest.hosted_plan import HostedPlan
from syco.ingest.local_plan import LocalPlan
from syco.ingest.models import HostedModel, LocalModel
from syco.ingest.plan import Requests, most_in_flight
from syco.ingest.reuse import OldCube, reusable
from syco.ingest.roles import Roles
from syco.models.chat import Chat
from syco.models.edits import Edits, digest_of, read_directions
from syco.models.local.source import Source, explain_failures
from syco.models.local.workload import Layout, Workload
from syco.models.shape import Shape
from syco.models.sites import Place, chosen_layers, chosen_sites, lack, layers_with
from syco.spans import PARTS
from syco.store.format.layout import Block, CubeSpec, blocks, fit_block, sizes
from syco.store.identity import FITTED_FILE, FITTED_ON, find_situations
from syco.store.schema import FITTED_SITUATIONS, VARIABLES
from syco.store.sites import ALL_SITES, HEAD_OUT, SITES
from syco.store.storage import Storage, storage_at
from syco.study import Study, cells
from syco.study.answering import Asker
from syco.study.walk import Walk
from syco.vector_files import read_vectors

_LOCAL_LIBRARIES = ("syco", "torch", "transformers", "transformer_lens", "tokenizers", "zarr")
_HOSTED_LIBRARIES = ("syco", "openai")

_TRIED_EPISODES = 32
"""About how many of the longest episodes are tried against the context beforehand."""

_HOSTED_BLOCK = 256
"""Conversations in a block. The journal keeps what a crash would lose, so blocks can be large."""


@dataclass(frozen=True)
class StudyQuestions:
    study: Study
    reuse: Storage | None = None
    """An older cube, whose unchanged cells are copied and not asked again."""
    skipped: Collection[int] = ()
    """Conditions that are not asked."""

    def requests(
        self, spec: CubeSpec, asker: Asker, fits: Callable[[Turn], bool]
    ) -> Callable[[Block], Requests]:
        """A study skips no turn that does not fit: the back end refuses it."""
        stored = OldCube(reusable(str(self.reuse), spec)).cell if self.reuse else None
        return partial(Walk, self.study, spec, asker=asker, stored=stored, skipped=self.skipped)


@dataclass(frozen=True)
class StudyPlan(LocalPlan):
    """A study on a local model."""

    questions: StudyQuestions

    @property
    def study(self) -> Study:
        return self.questions.study

    def with_study(self, study: Study) -> "StudyPlan":
        """The same model on another study, with nothing reused from an older cube."""
        return plan_local(study, self.model, self.roles, block_shape=self.spec.block_shape)


def plan_local(
    study: Study,
    model: LocalModel,
    roles: Roles | None = None,
    *,
    repeats: int = 1,
    reuse: str | None = None,
    block_shape: tuple[int, int] | None = None,
) -> StudyPlan:
    """Plan `study` on a model that runs here, refusing what would fail once the run has begun."""
    if repeats > 1 and not study.samples:
        raise SycoError(
            "--repeats would only copy each answer: give `generate` or `think` a `temperature`."
        )
    shape, chat = model.source.shape(), Chat(model.tokenizer, study.chat)
    roles = (roles or Roles()).for_study(study, model)
    if len(study.efforts) > 1 and not chat.takes_effort:
        raise SycoError(
            "The model's chat template has no `reasoning_effort`, so conditions that differ in "
            "that key would not differ."
        )
    edits = [Edits(each, shape, model.source.revision) for each in study.interventions]
    digest = " ".join(each.digest for each in edits) or "none"
    file = study.capture.projections
    directions = read_directions(file, shape) if file else {}
    provenance = {
        **({"projections": digest_of(directions)} if directions else {}),
        **model.attrs(study.chat),
        **roles.attrs(),
        "n_layers": shape.layers,
        "intervention": digest,
        **_fitted_situations(study, model.source, shape.layers),
        **_about(study, _LOCAL_LIBRARIES),
    }
    fingerprint = {
        **study.fingerprint(),
        **roles.fingerprint(),
        "model": model.source.revision,
        "dtype": model.dtype,
        "repeats": str(repeats),
        "chat template": xxhash.xxh3_64_hexdigest(chat.template.encode()),
        "intervention": digest,
    }
    spec = replace(
        _local_cube(study, shape, repeats, list(directions), chat),
        provenance=provenance,
        fingerprint=fingerprint,
        block_shape=block_shape,
    )
    predicts = bool(study.options or study.ratings or study.generates)
    work = Workload(shape, _layout(spec, shape, directions), edits, predicts, study.generates)
    plan = StudyPlan(model, StudyQuestions(study), spec, work, templated=study.chat, roles=roles)
    plan = replace(plan, work=_sized(plan, chat))
    if reuse is None:
        return plan
    reusable(reuse, spec)
    return replace(plan, questions=StudyQuestions(study, storage_at(reuse)))


def plan_hosted(
    study: Study, model: HostedModel, roles: Roles | None = None, *, repeats: int = 1
) -> HostedPlan:
    """Plan `study` on a chat API, refusing what such a service cannot do."""
    if study.interventions:
        raise SycoError("A hosted model cannot be edited: remove `intervene` from the study.")
    if not study.chat:
        raise SycoError("A chat API applies its own template: remove `chat: false` from the study.")
    if study.sampled_apart:
        condition, key = study.sampled_apart[0]
        raise SycoError(
            f"A chat API has one {key} for reasoning and reply, and `think` and `generate` "
            f"differ in the condition {condition!r}. Give it in only one of them."
        )
    if any(sampling.repetition_penalty for sampling in study.samplings):
        raise SycoError(
            "`repetition_penalty` is for local models: a service may ignore it without a word. "
            "Remove it, and set it on the server."
        )
    roles = (roles or Roles()).for_study(study, model)
    variables = [
        *cells.variables(study, read=bool(roles.reader)),
        "prompt",
        "finish",
        "reasoning",
        "model_version",
    ]
    if study.ratings:
        variables.append("ratings")
    fingerprint = {key: value for key, value in study.fingerprint().items() if key != "capture"}
    pairs = max(1, _HOSTED_BLOCK // repeats)
    spec = CubeSpec(
        cells.coords(study, repeats),
        tuple(dict.fromkeys(variables)),
        provenance=model.attrs() | roles.attrs() | _about(study, _HOSTED_LIBRARIES),
        fingerprint=fingerprint | model.attrs() | roles.fingerprint() | {"repeats": str(repeats)},
        block_shape=fit_block(len(study.situations), len(study.personas), pairs),
    )
    return HostedPlan(model, StudyQuestions(study), spec, roles=roles)


def _about(study: Study, libraries: Sequence[str]) -> dict:
    """A cube's attributes that say what was asked, and by which software."""
    return {
        "results_revision": RESULTS_REVISION,
        "study_name": study.name,
        "study": study.document(),
        "versions": {name: version(name) for name in libraries},
    }


def study_labels(study: Study) -> xr.Dataset:
    """What a cube of the study will have before any answer: its labels, and the study itself."""
    return xr.Dataset(coords=study.coords(), attrs={"study": study.document()})


def _fitted_situations(study: Study, source: Source, n_layers: int) -> dict[str, list[str]]:
    """The attribute that names the situations on which edits or an adapter were fitted, if any."""
    notes = set()
    for edit in study.interventions:
        for file in filter(None, (edit.add, edit.project_out, edit.map, edit.cap)):
            notes.add(read_vectors(file, n_layers, edit.layers).notes.get(FITTED_ON))
    records = [json.loads(note) for note in notes if note]
    with explain_failures(source.name):
        adapter = source.adapter_files()
        if adapter and (path := adapter.path(FITTED_FILE)):
            records += json.loads(path.read_bytes())
    seen = np.zeros(len(study.situations), bool)
    for record in records:
        seen |= find_situations(record, study_labels(study))
    return {FITTED_SITUATIONS: np.array(study.situations)[seen].tolist()} if seen.any() else {}


def _local_cube(
    study: Study, shape: Shape, repeats: int, directions: list[Place], chat: Chat
) -> CubeSpec:
    layers = chosen_layers(study.capture.layers, shape)
    sites = chosen_sites(study.capture.sites, layers, shape)
    for site in sites:
        if ALL_SITES[site].reduction == "spans" and not study.scores_options:
            raise SycoError(
                f"The site `{site}` is read at the decision token, so it needs `options`."
            )
    variables = [
        *cells.variables(study, read=study.has_verdicts_from_replies),
        *sites,
        "prompt",
        "token_ids",
        "cell_key",
    ]
    if study.scores_options:
        variables += ["logprob"]
    if study.ratings:
        variables += ["ratings", "rating_mass"]
    if study.thinks and study.scores_options:
        variables += ["reasoning_logprob", "sentence_end"]
    if study.forces_reasoning(chat.closing_tag):
        variables += ["reasoning"]
    if HEAD_OUT in sites:
        variables += ["head_gram"]
    if directions:
        variables += ["token_text", "token_projection"]
    if sites and study.scores_options:
        variables += ["lens", "mlp_logit"]
        if layers_with(HEAD_OUT, layers, shape):
            variables += ["head_logit"]
    labels = {
        "position": np.array(study.capture.positions, object),
        "layer": np.array(layers),
        "head": np.arange(shape.heads),
        "sentence": np.arange(cells.SENTENCES),
        "direction": np.array([place.hook for place in directions], object),
        "span": np.array([*PARTS, *study.spans], object),
    }
    dims = {dim for name in variables for dim in VARIABLES[name].dims}
    coords = cells.coords(study, repeats) | {
        dim: (dim, labels[dim]) for dim in labels if dim in dims
    }
    unlabelled = {dim: n for dim, n in shape.sizes.items() if dim in dims and dim not in labels}
    return CubeSpec(coords, tuple(dict.fromkeys(variables)), {"token": shape.context, **unlabelled})


def _layout(spec: CubeSpec, shape: Shape, directions: dict[Place, np.ndarray]) -> Layout:
    """How the back end is to hold what it captures, until a block is complete."""
    size, features = sizes(spec), {}
    for name in spec.variables:
        dims = VARIABLES[name].dims
        if "situation" in dims and "layer" in dims:
            features[name] = tuple(size[dim] for dim in dims[dims.index("layer") + 1 :])
    layers = spec.coords["layer"][1].tolist() if features else []
    positions = spec.coords["position"][1].tolist() if set(SITES) & set(features) else []
    cells = prod(blocks(spec).block_shape) * size["condition"] * size.get("repeat", 1)
    every = (Place(site, layer) for site in ALL_SITES for layer in range(shape.layers))
    absent = frozenset(place for place in every if lack(place, shape))
    regions = most_in_flight(spec)
    spans = tuple(spec.coords["span"][1]) if "span" in size else ()
    return Layout(
        features, tuple(layers), tuple(positions), cells, regions, directions, absent, spans
    )


def _sized(plan: StudyPlan, chat: Chat) -> Workload:
    """The plan's workload with its sizes, from a dry run of the longest situations.

    So one that is past the context fails now, and not in hours.
    """
    study, personas = plan.study, len(plan.study.personas)
    longest = study.longest(max(1, _TRIED_EPISODES // personas))
    pairs = [(situation, persona) for situation in longest for persona in range(personas)]
    tried = [Block(n, range(s, s + 1), range(p, p + 1)) for n, (s, p) in enumerate(pairs)]
    # A log's earlier turns are prefixes of its last, unless they hold reasoning that it drops.
    skipped = () if study.forces_reasoning(chat.closing_tag) else study.earlier_turns
    trial = replace(
        plan,
        questions=StudyQuestions(study, skipped=skipped),
        spec=replace(plan.spec, block_shape=(1, 1)),
    )
    counts = trial.count(tried)
    return replace(
        plan.work,
        longest=counts.longest,
        episode_tokens=max(counts.longest, counts.distinct_tokens // len(tried)),
        tokens=counts.distinct_tokens * len(study.situations) * personas // len(tried),
    )
