"""The folder that an experiment writes: one run at a time, and only ever of one design."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from syco.errors import SycoError, flag
from syco.store.identity import changed, spelled_changes
from syco.store.outputs import check_output
from syco.store.storage import Location, storage_at


class OutputFolder:
    def __init__(self, out: Location, what: str, record: str) -> None:
        """`what` names the experiment, such as "sweep". The file `record` marks a folder as one."""
        if storage_at(out).remote:
            raise SycoError(f"--out must be a folder on a disk, not {os.fspath(out)}.")
        self.path, self._what = Path(out).expanduser().absolute(), what
        self._record = self.path / record
        check_output(self.path)
        if self.path.is_file() or (any(self.path.glob("[!.]*")) and not self.begun):
            raise SycoError(f"{out} holds something other than a {what}. Choose another --out.")

    @property
    def begun(self) -> bool:
        return self._record.exists()

    def require_same(self, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
        """Refuse to go on with a run of another design.

        A design has `results`, the `RESULTS_REVISION`; `cube`, the source's identity; the options
        by their names; and `fingerprint`, which has the hashes of what they stand for.
        """
        differing = changed(stored, wanted)
        if not differing:
            return
        if "results" in differing:
            how = "with another release of syco"
        elif "cube" in differing:
            how = "with another cube"
        elif differing != ["fingerprint"]:
            option = next(name for name in differing if name != "fingerprint")
            how = f"with another {flag(option)}"
        else:
            parts = spelled_changes(stored["fingerprint"], wanted["fingerprint"])
            how = f"that differs in {', '.join(parts)}"
        raise SycoError(f"{self.path} holds a {self._what} {how}. Choose another --out.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise SycoError(f"{self.path} is in use: another {self._what} is writing it.") from None
        with held:
            yield
