"""A lock in a bucket: an object that its holder keeps renewing, taken by a conditional write."""

import json
import os
import socket
import sys
import threading
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

import psutil
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

from syco.store.errors import in_use

LEASE_SECONDS = 60.0
"""A lock that has not been renewed for this long has lost its holder."""


def holder_of(lock: bytes | None) -> dict[str, Any]:
    try:
        return dict(json.loads(lock or b""))
    except (TypeError, ValueError):
        return {}


class Lease:
    def __init__(self, storage: object, client: Any, path: str) -> None:
        self.session = uuid4().hex
        self._storage, self._client, self._path = storage, client, path
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def acquire(self) -> None:
        mode: Any = "create"
        with suppress(FileNotFoundError):
            holder, meta = self._current()
            if not _has_died(holder):
                left = LEASE_SECONDS - (self._server_time() - meta["last_modified"]).total_seconds()
                if left > 0:
                    raise in_use(
                        self._storage,
                        f"process {holder.get('pid')} on {holder.get('host')} (if it has died, "
                        f"its lock lapses in {left:.0f} s)",
                    )
            mode = _unchanged(meta)
        try:
            self._put(mode)
        except (AlreadyExistsError, PreconditionError):
            raise in_use(self._storage) from None
        self._renewer.start()

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        # The lock lapses by itself, and a failure here must not hide the one that ended the run.
        with suppress(BaseError, FileNotFoundError):
            if self._current()[0].get("session") == self.session:
                self._client.delete(self._path)

    def _renew(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 6):
            with suppress(BaseError, FileNotFoundError):
                holder, meta = self._current()
                if holder.get("session") == self.session:
                    self._put(_unchanged(meta))

    def _current(self) -> tuple[dict[str, Any], Any]:
        response = self._client.get(self._path)
        meta = response.meta
        return holder_of(bytes(response.bytes())), meta

    def _put(self, mode: Any) -> None:
        holder = {
            "session": self.session,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "pid_space": pid_space(),
            # An ETag follows the content, and a renewal must change it.
            "renewal": uuid4().hex,
        }
        self._client.put(self._path, json.dumps(holder).encode(), mode=mode)

    def _server_time(self) -> datetime:
        """The lock's age must not depend on how well two machines' clocks agree."""
        path = f"{self._path}-clock-{self.session}"
        self._client.put(path, b"")
        now = self._client.head(path)["last_modified"]
        self._client.delete(path)
        return now


def _unchanged(meta: Any) -> dict[str, str]:
    """The condition of a write. Google compares the version, and the others the ETag."""
    return {key: meta[key] for key in ("e_tag", "version") if meta[key]}


def pid_space() -> str:
    """What processes share if they can see each other. Two containers may have one hostname."""
    if sys.platform != "linux":
        return socket.gethostname()
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return uuid4().hex  # Then no holder is known to be a neighbour.


def _has_died(holder: dict[str, Any]) -> bool:
    """Known only of a holder that this process could see, whose successor then need not wait."""
    if (holder.get("host"), holder.get("pid_space")) != (socket.gethostname(), pid_space()):
        return False
    try:
        return bool(psutil.Process(holder["pid"]).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True
