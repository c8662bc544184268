"""Cubes and reports get passed on, so they must not show how their author's disk is laid out."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePath, PureWindowsPath
from typing import TYPE_CHECKING, Any

import numpy as np

from syco.store.schema import OWN
from syco.store.storage import Location, storage_at
from syco.store.study_keys import FILE_KEYS

if TYPE_CHECKING:
    import xarray as xr

_ABSOLUTE = re.compile(r"(/|[A-Za-z]:[\\/]|\\\\)[^\n]*")
_FILE_KEYS = FILE_KEYS | {"source"}
"""Where a study of release 0.1.0 could name a file. A prompt may begin with a slash too."""


def shareable(location: Location) -> str:
    """A URL, a path from the current folder down, or else the last name alone."""
    storage, here = storage_at(location), Path.cwd()
    if storage.remote:
        return str(storage)
    path = Path(str(storage))
    below = here in path.parents and here not in Path.home().parents
    # A cube inside another is named with it.
    return str(
        path.relative_to(here) if below else Path(*path.parts[-3 if OWN in path.parts else -1 :])
    )


def without_paths(attrs: Mapping[Any, Any]) -> dict[Any, Any]:
    """A cube's attributes with each absolute path cut to its last name."""

    def cut(value: Any, is_file: bool) -> Any:
        if isinstance(value, Mapping):
            return {key: cut(inner, key in _FILE_KEYS) for key, inner in value.items()}
        if is_file and isinstance(value, str | PurePath) and _ABSOLUTE.fullmatch(str(value)):
            return PureWindowsPath(value).name
        return value

    return {key: cut(value, key != "chat_template") for key, value in attrs.items()}


def portable(ds: "xr.Dataset") -> "xr.Dataset":
    """`ds` with no absolute path in its attributes, or in a lake's coordinate `cube`."""
    if "cube" in ds.coords and "model" in ds.coords and ds["cube"].dims == ds["model"].dims:
        names = np.vectorize(shareable, [object])(ds["cube"].values)
        ds = ds.assign_coords(cube=ds["cube"].copy(data=names))
    return ds.assign_attrs(without_paths(ds.attrs))
