"""The folder that a sweep is written to."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from syco.errors import SycoError
from syco.experiments.steer import RECORD
from syco.experiments.steer.record import (
    SweepDesign,
    SweepRecord,
)
from syco.store.identity import changed, spelled_changes
from syco.store.outputs import check_output
from syco.store.storage import Location, storage_at

_NOT_OPTIONS = {"fingerprint", "rubric", "judge", "judge_dtype"}
"""The fingerprint is compared part by part, and has the content behind the other three."""


def sweep_folder(out: Location) -> Path:
    if storage_at(out).remote:
        raise SycoError(f"--out must be a folder on a disk, not {os.fspath(out)}.")
    folder = Path(out).expanduser().absolute()
    check_output(folder)
    if folder.is_file() or (any(folder.glob("[!.]*")) and not (folder / RECORD).exists()):
        raise SycoError(f"{out} holds something other than a sweep. Choose another --out.")
    return folder


def earlier(folder: Path, wanted: SweepDesign) -> SweepRecord | None:
    """The record of the sweep that the folder holds, which must be the one that is wanted."""
    if not (folder / RECORD).exists():
        return None
    record = SweepRecord.read(folder)
    if record.design.results != wanted.results:
        raise SycoError(
            f"{folder} holds a sweep with another release of syco. Choose another --out."
        )
    then, now = (each.model_dump(exclude=_NOT_OPTIONS) for each in (record.design, wanted))
    for name in changed(then, now):
        what = "cube" if name == "cube" else f"--{name.replace('_', '-')}"
        raise SycoError(f"{folder} holds a sweep with another {what}. Choose another --out.")
    if parts := spelled_changes(record.design.fingerprint, wanted.fingerprint):
        raise SycoError(
            f"{folder} holds a sweep that differs in {', '.join(parts)}. Choose another --out."
        )
    return record


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise SycoError(f"{folder} is in use: another syco steer is writing it.") from None
    with held:
        yield
