"""What the driver, the supervisor and the actors say to each other, besides a worker's events."""

import traceback
from dataclasses import dataclass
from typing import Self

from syco.errors import SycoError
from syco.ingest.hardware import Placement
from syco.ingest.worker import Job


@dataclass(frozen=True)
class HardwareRequest:
    """Asks for the hardware of a cluster."""

    address: str


@dataclass(frozen=True)
class RunRequest:
    jobs: list[Job]
    placement: Placement
    payload: bytes
    """The plan and the block writer, pickled, so that the supervisor need not import the model."""
    environment: dict[str, str]
    """For the actors. It holds credentials, which Ray would log if it went in a runtime_env."""


@dataclass(frozen=True)
class TeamRequest:
    placement: Placement
    payload: bytes
    """A function of a worker's devices and of where it reports, pickled."""
    environment: dict[str, str]


Request = HardwareRequest | RunRequest | TeamRequest


@dataclass(frozen=True)
class Idle:
    """An actor asks for its next job."""


@dataclass(frozen=True)
class Finished:
    pass


@dataclass(frozen=True)
class Failed:
    """An exception as text, since not every exception survives pickling."""

    text: str
    is_user_error: bool

    @classmethod
    def of(cls, error: BaseException) -> Self:
        if isinstance(error, SycoError | OSError):
            return cls(str(error), True)
        return cls("".join(traceback.format_exception(error)), False)

    def exception(self) -> Exception:
        if self.is_user_error:
            return SycoError(self.text)
        return RuntimeError(f"A Ray worker failed:\n{self.text}")
