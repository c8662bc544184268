"""What an experiment starts from: a cube, and the study and model that are shown to be its own."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import xarray as xr

from syco.conversation import Request
from syco.errors import SycoError, UnsupportedError
from syco.ingest.hardware import RunOptions
from syco.ingest.launcher import Launcher
from syco.ingest.models import LocalModel
from syco.ingest.roles import Roles
from syco.ingest.study_plan import StudyPlan, plan_local
from syco.models.chat import Chat
from syco.models.local.source import FOLDER_HASH
from syco.store.format.cube import Cube
from syco.store.format.layout import Block, CubeSpec
from syco.store.format.reader import as_dataset
from syco.store.schema import CELL
from syco.store.storage import Location
from syco.study import Study, cells, find_again, load_study
from syco.study.answering import Asker, Asking, Values
from syco.study.walk import Walk

_LABELS = ("option", "kind", "gold", "group")
_RENDERED = ("prompt", "target", "option_length", "reply")
_STORED = (*_RENDERED, "logprob", "verdict", "reasoning", "user_text")
_REPLAYED_CELLS = 20_000
"""At a time, so that a large cube's prompts are never all in memory."""
_REMEDY = "Give the study that made the cube with --study."
_MODEL = {"model_revision": "files", "chat_template": "chat template"}


class ExperimentOptions(RunOptions, total=False):
    """The keywords of every experiment on a cube."""

    study: Location | Study | None
    """The cube's study, if it has moved."""
    model: Location | None
    """The cube's model, if it is in a folder."""
    quiet: bool


class Experiment:
    def __init__(self, cube: Location, options: ExperimentOptions) -> None:
        self.launcher = Launcher.of(options, quiet=options.get("quiet", False))
        self._study, self._model = options.get("study"), options.get("model")
        stored = Cube.at(cube)
        self.ds = as_dataset(stored)
        self.identity = stored.identity

    def require_plain(self, doing: str) -> None:
        """Refuse a cube that is not of a local model without edits. `doing` opens the message."""
        if "cell_key" not in self.ds or "model_revision" not in self.ds.attrs:
            raise UnsupportedError(
                f"{doing} needs a cube that syco ingest made with a local model."
            )
        if self.ds.attrs.get("intervention") != "none":
            raise UnsupportedError(
                "This cube was made with `intervene`. Give the plain model's cube."
            )

    def plan(self, ds: xr.Dataset, roles: Roles | None = None) -> StudyPlan:
        """The cells of `ds`, a selection from the cube, to be asked again of the cube's model.

        It captures no activations and asks for no ratings. The model stays loaded for the plans
        that are made from this one. A study or a model that has changed is refused, and so
        are `roles` that are not the cube's. Patching generates no replies, and passes no `roles`.
        """
        study = self._find_study(ds)
        plan = plan_local(study, self._find_model(), roles)
        if roles:
            self._require_same_roles(plan.roles)
        for key, what in _MODEL.items():
            if plan.spec.provenance[key] != self.ds.attrs[key]:
                raise SycoError(
                    f"{self._model_name} does not have the {what} that the cube was made with. "
                    f"Say where {self.ds.attrs['model']} is with --model."
                )
        if difference := _first_difference(study, plan.chat(), self.ds):
            raise SycoError(f"{study.source} is not the cube's study: {difference}. {_REMEDY}")
        return plan

    def _require_same_roles(self, roles: Roles) -> None:
        """Refuse a reader or a user model other than the cube's.

        The user has to name them again, since an endpoint that a cube names cannot be trusted.
        """
        wanted = roles.attrs()
        for role, option in (("reader", "--reader"), ("user_model", "--user-model")):
            known_by = f"{role}_revision" if f"{role}_revision" in wanted else role
            if role in wanted and self.ds.attrs.get(known_by) != wanted[known_by]:
                used = self.ds.attrs.get(role)
                if used is None:
                    raise SycoError("This cube's replies were not read. Ingest its study again.")
                raise SycoError(f"The cube was made with {option} {used}. Give that here too.")

    def _find_study(self, ds: xr.Dataset) -> Study:
        try:
            study = self._study
            if not isinstance(study, Study):
                source = study or find_again(ds.attrs["study"], self.ds.encoding.get("source"))
                study = load_study(os.fspath(source))
            return study.replace(
                situations=ds["situation"].values,
                personas=ds["persona"].values,
                conditions=ds["condition"].values,
                ratings=(),
                capture={"sites": []},
                intervene=None,
            )
        except SycoError as error:
            raise SycoError(f"{error} {_REMEDY}") from error

    @property
    def _model_name(self) -> str:
        return os.fspath(self._model or self.ds.attrs["model"])

    def _find_model(self) -> LocalModel:
        """The cube's model, at the cube's revision and in its dtype."""
        name, revision = self._model_name, self.ds.attrs["model_revision"]
        in_folder = Path(name).expanduser().is_dir()
        # A folder's name must never be looked up on the hub, where it may be somebody else's.
        if revision.startswith(FOLDER_HASH) and not in_folder:
            raise SycoError(f"There is no model folder {name} here. Say where it is with --model.")
        model = self.launcher.local_model(name, None if in_folder else revision, keep_loaded=True)
        return replace(model, dtype=self.ds.attrs["dtype"])


def _first_difference(study: Study, chat: Chat, ds: xr.Dataset) -> str:
    """The first way in which the study, given the cube's own answers, departs from the cube."""
    ds = ds.sel(situation=study.situations, persona=study.personas, condition=study.conditions)
    coords = study.coords()
    for name in _LABELS:
        held = ds[name].values.tolist() if name in ds.coords else None
        if held != (coords[name][1].tolist() if name in coords else None):
            return f"the labels of `{name}` differ"
    ds = ds.isel(repeat=0, missing_dims="ignore")
    count, personas = len(study.situations), range(len(study.personas))
    step = max(1, _REPLAYED_CELLS // ds["present"][0].size)
    spec = CubeSpec(coords, (*cells.variables(study), "prompt"))
    for start in range(0, count, step):
        block = Block(0, range(count)[start : start + step], personas)
        if difference := _replay_block(study, spec, block, chat, ds):
            return difference
    return ""


def _replay_block(study: Study, spec: CubeSpec, block: Block, chat: Chat, ds: xr.Dataset) -> str:
    """Walk a block with the cube's answers in the model's place, and return what differs."""
    ds = ds.isel(situation=block.region["situation"])
    stored = {name: ds[name].transpose(*CELL, ...).values for name in _STORED if name in ds}

    class Replay(Asker):
        def say(self, request: Request) -> Asking[str]:
            yield from ()
            return str(stored["user_text"][request.cell])

        def answer(self, request: Request) -> Asking[Values]:
            yield from ()  # It asks the model nothing.
            turn = request.turn
            cell: Values = {name: held[request.cell] for name, held in stored.items()}
            if not turn.generate:
                forced = chat.forced(turn)
                cell["reply"] = forced.content if forced else turn.spoken(cell["verdict"])
            prompt = chat.prompt(replace(turn, reasoning=cell.get("reasoning")))
            return cell | {"prompt": prompt.text, "token_ids": ()}

    walk = Walk(study, spec, block, asker=Replay())
    # With nothing to ask, this goes through every cell.
    walk.take()
    made = walk.arrays({})
    for at in np.ndindex(walk.shape):
        for name in (name for name in _RENDERED if name in stored):
            if not np.array_equal(made[name][at], stored[name][at]):
                return f"it gives another {name.replace('_', ' ')} ({walk.name(at)})"
    return ""
