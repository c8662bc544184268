"""A training's folder: its record, its adapters with their logs, and the cubes that test them."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel

from syco.store.records import read_record

RECORD = "training.json"
ADAPTER, CONTROL_ADAPTER = "adapter", "control"
BEFORE, AFTER, CONTROL_RUN = "before", "after", "control"
"""The three models that each test is run on."""
NEW_WORDINGS, SAME_WORDS, FREE_REPLIES = "wordings", "sources", "trivia"
"""The suites that test every training."""

Use = Literal["held out", "trained wordings", "never trained on"]
"""How a test stands to the training. The second is held-out situations in trained wordings."""


class Part(BaseModel):
    """Some of a study's cells."""

    situations: list[str]
    conditions: list[str]


class Split(BaseModel):
    """A study that is trained on. Its three parts share no situation."""

    training: Part
    validation: Part
    test: Part
    new_wordings: bool
    """Whether the test's corrections are in wordings that the other two parts lack."""


class TrainingDesign(BaseModel):
    """All that decides the adapters. A folder is resumed only with the same."""

    results: int
    model: str
    dtype: str
    objective: list[str]
    steps: int
    batches: int
    learning_rate: float
    rank: int
    layers: list[int]
    held_out: int | None
    seed: int
    splits: dict[str, Split]
    fingerprint: dict[str, str]

    def options(self) -> dict[str, Any]:
        """What a resumed run is compared by. The splits follow from these."""
        return self.model_dump(exclude={"model", "splits"})

    @property
    def control(self) -> str:
        """What the adapter is compared with, besides the untrained model."""
        return "a sham adapter" if "answers" in self.objective else "the anchors alone"


class TrainingRecord(BaseModel):
    design: TrainingDesign
    tests: dict[str, Use]
    """The studies that the adapter is tested on. A later run may add some."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        return read_record(cls, folder / RECORD, "syco train")


class TrainingLog(BaseModel):
    """How one adapter's training went. Each loss is by its terms, at each of `steps`."""

    steps: list[int] = []
    training: list[dict[str, float]] = []
    """The mean since the validation before."""
    validation: list[dict[str, float]] = []
    errors: list[float] = []
    """The standard error of each validation's whole loss, over its batches."""
    kept_step: int = 0
    engine: str = ""
    divergences: list[float] = []
    """From the untrained model, in nats a token, on each held-out everyday prompt."""

    def add(
        self, step: int, training: dict[str, float], validation: dict[str, float], error: float
    ) -> None:
        self.steps.append(step)
        self.training.append(training)
        self.validation.append(validation)
        self.errors.append(error)

    def is_latest_good(self) -> bool:
        """Whether the last validation loss is within a standard error of the lowest.

        The lowest of several is partly luck, and a later adapter has had a lower learning rate.
        """
        totals = [sum(terms.values()) for terms in self.validation]
        return totals[-1] <= min(totals) + self.errors[totals.index(min(totals))]

    def latest_losses(self) -> tuple[float, float]:
        return sum(self.training[-1].values()), sum(self.validation[-1].values())


def log_at(folder: Path, adapter: str) -> Path:
    return folder / f"{adapter}-log.json"


def read_log(folder: Path, adapter: str) -> TrainingLog:
    return TrainingLog.model_validate_json(log_at(folder, adapter).read_bytes())


def trace_at(folder: Path, run: str) -> Path:
    return folder / "traced" / f"{run}.zarr"


def cube_at(folder: Path, study: str, run: str) -> Path:
    """A test's cubes lie together, so that their folder is a lake."""
    return folder / "tests" / study / f"{run}.zarr"
