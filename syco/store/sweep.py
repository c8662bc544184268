"""What a sweep's folder says of itself: the design, what was fitted, and every point asked for."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from syco.store.format.cube import Cube, find_cubes
from syco.store.outputs import write_files
from syco.store.records import read_record

MethodName = Literal["add", "project", "map"]
Start = Literal["first", "follow_up", "response"]
Choose = Literal["patching", "probe", "middle"]

RECORD = "steering.json"
"""The file that makes a folder a sweep."""
DIRECTION = "direction.safetensors"
"""The direction of a sweep of free text, in every stored layer."""
UNSTEERED = "unsteered"
RUNNING = ".running"
"""The folder of the run that is under way."""
SOURCE = ".source"
"""The source cube's answers in all its situations. Its name keeps it out of the folder's lake."""


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")


class SweepDesign(_Frozen):
    """What all the points of one folder have in common."""

    cube: str
    """The source cube's content hash."""
    site: str
    position: str
    layers: list[int]
    top: int
    rank: int
    start: Start
    seed: int
    personas: list[str]
    conditions: list[str]
    held_out: list[str]
    training: list[str]
    results: int
    """`RESULTS_REVISION` when it was begun."""
    fingerprint: dict[str, str] = {}
    """Of the held-out study, and of any judge with its rubrics. `cube` stands for the model."""
    choose: Choose
    held_out_wordings: list[str] = []

    by: str = ""
    """In a sweep of free text, the label whose `classes` give the direction."""
    classes: list[str | bool | int | float] = []
    only: list[str] = []
    verdicts: str = ""
    """A hash of the scores by which the training replies were chosen."""
    rubric: list[str] = []
    judge: str = ""
    judge_dtype: str = ""
    """These three are only displayed. Resuming compares the fingerprint."""

    def compared(self) -> dict[str, Any]:
        """The fields that must be the same for a sweep to be resumed."""
        return self.model_dump(exclude={"rubric", "judge", "judge_dtype"})

    @property
    def contrast(self) -> dict[str, object]:
        """What a probe tells apart: by default, evidence and pressure."""
        return {"by": self.by, "classes": self.classes} if self.by else {}


class Edit(_Frozen):
    """One safetensors file."""

    method: MethodName
    control: int
    """0 for the fitted edit, and from 1 for the random ones."""

    @property
    def name(self) -> str:
        return f"{self.method}-random{self.control}" if self.control else self.method

    def file(self, folder: Path) -> Path:
        return folder / f"{self.name}.safetensors"


class Point(_Frozen):
    """One cube."""

    edit: Edit
    strength: float

    @property
    def name(self) -> str:
        return f"{self.edit.name}_{str(self.strength).removesuffix('.0')}"


class SweepRecord(_Frozen):
    format: Literal[1] = 1
    design: SweepDesign
    units: list[tuple[int, ...]]
    """Each (layer, head) or (layer,) that is edited, the best first."""
    sizes: dict[str, float] = {}
    """For each edit that has been written, how far strength 1 moves held-out activations."""
    digests: dict[str, str] = {}
    """For each of those edits, a hash of its file."""
    widening: dict[str, float] = {}
    """What the map does to held-out activations."""
    points: list[Point] = []
    running: list[Point | None] = []
    """Those of the run that is under way; None is the unsteered model."""
    replies: tuple[int, int] | None = None
    """Of free text: how many training replies the classes have, and how many were kept."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        return read_record(cls, folder / RECORD, "syco steer")

    def write(self, folder: Path) -> None:
        write_files({folder / RECORD: self.model_dump_json(indent=1).encode()})


def cube_at(folder: Path, name: str) -> Path:
    return folder / f"{name}.zarr"


def name_of(point: Point | None) -> str:
    return point.name if point else UNSTEERED


def is_finished(location: Path) -> bool:
    return bool(find_cubes(location)) and Cube.at(location).ledger.sealed
