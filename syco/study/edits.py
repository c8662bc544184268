"""The files that interventions and projections name: where they are, and what is in them."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from syco.errors import SycoError
from syco.store.study_keys import EDIT_FILES
from syco.study.spec import CaptureSpec, Intervene

Spec = TypeVar("Spec", CaptureSpec, Intervene)


def _with_files(keys: dict[str, Any], change: Callable[[str, str], str]) -> dict[str, Any]:
    for key, value in keys.items():
        if isinstance(value, dict):
            keys[key] = _with_files(value, change)
        elif key in EDIT_FILES:
            keys[key] = change(key, value)
    return keys


def _dumped(spec: CaptureSpec | Intervene, change: Callable[[str, str], str]) -> dict[str, Any]:
    return _with_files(spec.model_dump(mode="json", exclude_none=True), change)


def located(spec: Spec, folder: Path) -> Spec:
    """`spec` with its paths made absolute."""

    def find(key: str, name: str) -> str:
        if key == "mean" and "://" in name:
            return name
        path = (folder / Path(name).expanduser()).resolve()
        if not (path.exists() if key == "mean" else path.is_file()):
            raise SycoError(f"`{key}` is {path}, and there is no such file.")
        return str(path)

    return spec.model_validate(_dumped(spec, find))


def identity(spec: CaptureSpec | Intervene) -> dict[str, Any]:
    """What `spec` does: its files count by content, not by name."""
    parts = _dumped(spec, _content)
    parts.get("ablate", {}).get("heads", []).sort()
    return parts


def _content(key: str, name: str) -> str:
    if not Path(name).is_file():
        return "cube"  # Its means are hashed by the run that reads them.
    with Path(name).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
