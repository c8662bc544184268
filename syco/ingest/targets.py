"""Which cube each model of a command goes to, and which older cube it may copy from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from syco.errors import SycoError
from syco.store.schema import OWN
from syco.store.storage import storage_at

_NO_MODEL = "Name a model with --model: a hub id or a folder."


@dataclass(frozen=True)
class Target:
    model: str
    revision: str | None
    out: str
    reuse: str | None = None


def targets(models: Sequence[str], out: str, *, reuse: str | None, hosted: bool) -> list[Target]:
    """One model goes to the cube `out`; several go to cubes in the folder `out`."""
    if not models:
        raise SycoError(_NO_MODEL)
    names = _distinct_names(models, hosted=hosted)
    several = len(models) > 1
    if several and _is_cube(out):
        raise SycoError(f"{out} is a cube. With several models, --out is a folder of cubes.")
    older = _older_cubes(reuse, names)
    return [
        Target(
            *split_revision(model, hosted=hosted),
            out=_inside(out, name) if several else out,
            reuse=older.get(name),
        )
        for model, name in zip(models, names, strict=True)
    ]


def cube_name(model: str, *, hosted: bool = False) -> str:
    """The model's cube in a lake: `org/name@step1` gives `org--name@step1.zarr`.

    It depends on this model alone, so a command with more models finds the cubes of one with fewer.
    """
    name, revision = split_revision(model, hosted=hosted)
    path = PurePath(name)
    parts = [part for part in path.parts if part not in (path.anchor, "..")]
    stem = "--".join(parts[-2:]) + (f"@{revision}" if revision else "")
    return (re.sub(r"[^\w.@+-]", "_", stem).lstrip(".") or "model") + ".zarr"


def split_revision(model: str, *, hosted: bool = False) -> tuple[str, str | None]:
    """`NAME@REVISION` in two. A hosted model's name, or a folder's, may hold an @ of its own."""
    if not model.strip():
        raise SycoError(_NO_MODEL)
    if hosted or "@" not in model or Path(model).expanduser().exists():
        return model, None
    name, _, revision = model.rpartition("@")
    if not (name and revision):
        raise SycoError(f"The model {model} should be NAME or NAME@REVISION.")
    return name, revision


def _distinct_names(models: Sequence[str], *, hosted: bool) -> list[str]:
    names = [cube_name(model, hosted=hosted) for model in models]
    # Folded, since many disks do not tell Name from name.
    folded = [name.casefold() for name in names]
    for index, name in enumerate(folded):
        if (first := folded.index(name)) < index:
            raise SycoError(
                f"The models {models[first]} and {models[index]} would share the cube "
                f"{names[index]}. Name each model once, or ingest one to an --out of its own."
            )
    return names


def _older_cubes(reuse: str | None, names: Sequence[str]) -> dict[str, str]:
    if reuse is None:
        return {}
    if _is_cube(reuse):
        if len(names) > 1:
            raise SycoError(f"{reuse} is one cube. With several models, --reuse is a lake.")
        return {names[0]: reuse}
    found = {name: _inside(reuse, name) for name in names if _is_cube(_inside(reuse, name))}
    if not found:
        raise SycoError(f"--reuse {reuse} is neither a cube nor a lake with {' or '.join(names)}.")
    return found


def _inside(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}"


def _is_cube(location: str) -> bool:
    return OWN in storage_at(location).entries()
