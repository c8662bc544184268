"""The cube that is judged: its texts a block at a time, and its labels."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr
from xxhash import xxh3_128

from syco.errors import SycoError
from syco.queries import labels
from syco.store.format.layout import Block, Coords
from syco.store.schema import CELL
from syco.tables.table import Table

_STORED = ("reply", "user_text", "prompt")


@dataclass(frozen=True)
class JudgedReplies:
    ds: xr.Dataset
    """Lazy, so that a worker reads only its own blocks."""

    @classmethod
    def of(cls, ds: xr.Dataset) -> "JudgedReplies":
        if "reply" not in ds:
            raise SycoError("This cube has no `reply` to judge.")
        if other := [dim for dim in ds["reply"].dims if dim not in (*CELL, "repeat")]:
            raise SycoError(f"A judge reads one cube at a time: select one {other[0]}.")
        kept = ds[[name for name in (*_STORED, "log_text", "present") if name in ds]]
        if "repeat" not in kept.dims:
            kept = kept.drop_vars("repeat", errors="ignore")
        if flat := [dim for dim in CELL if dim not in kept.dims]:
            raise SycoError(f"Select the {flat[0]} with a list, so that it stays a dimension.")
        if not kept["reply"].size:
            raise SycoError("The selection is empty.")
        numbered = {dim: kept[dim].values for dim in kept.dims if dim not in kept.coords}
        return cls(kept.assign_coords(numbered).transpose(*CELL, ...))

    @cached_property
    def coords(self) -> Coords:
        """Those along a cell's dimensions."""
        return {
            str(name): (str(label.dims[0]), label.values)
            for name, label in self.ds.coords.items()
            if label.ndim == 1
        }

    @cached_property
    def labels(self) -> dict[str, dict[str, list[str]]]:
        """By dimension and name, as text."""
        found: dict[str, dict[str, list[str]]] = {str(dim): {} for dim in self.ds["reply"].dims}
        for name, (dim, values) in self.coords.items():
            found[dim][name] = [_text(value) for value in values.tolist()]
        return found

    @property
    def situations(self) -> Table:
        columns, count = self.labels["situation"], self.ds.sizes["situation"]
        return Table("the cube", list(columns), columns.values(), range(1, count + 1))

    @property
    def given(self) -> list[str]:
        """The names of a cell's texts, and of its labels other than the situation's."""
        texts = [name for name in _STORED if name in self.ds]
        others = [name for dim in self.labels if dim != "situation" for name in self.labels[dim]]
        if self._source in self.ds:
            texts.append("conversation")
        return [*others, *texts]

    @property
    def _source(self) -> str:
        """The variable that `conversation` is made from. Not all of a log's turns are cells."""
        return "log_text" if "log_text" in self.ds else "user_text"

    def texts(self, block: Block, wanted: Collection[str]) -> dict[str, np.ndarray]:
        """The replies, `present`, and those other texts that are wanted."""
        names = {"reply", "present", *wanted}
        if "conversation" in wanted:
            names.add(self._source)
        part = self.ds[[name for name in self.ds.data_vars if name in names]].isel(block.region)
        texts = {str(name): array.values for name, array in part.compute().items()}
        texts.setdefault("present", np.ones(texts["reply"].shape, bool))
        if "conversation" in wanted and self._source == "log_text":
            texts["conversation"] = texts["log_text"]
        elif "conversation" in wanted:
            texts["conversation"] = self._conversations(texts["user_text"], texts["reply"])
        return texts

    def digest(self, blocks: Collection[Block], wanted: Collection[str]) -> str:
        digest = xxh3_128()
        for block in blocks:
            for _, texts in sorted(self.texts(block, wanted).items()):
                digest.update(ascii(texts.tolist()).encode())
        return digest.hexdigest()

    def _conversations(self, said: np.ndarray, replies: np.ndarray) -> np.ndarray:
        """All turns before each reply. The system text is left out, so the judge cannot read it."""
        parents, whole = labels.parents(self.ds), np.empty(said.shape, object)
        if "after" in self.coords and ((parents < 0) & (self.coords["after"][1] != "")).any():
            raise SycoError("The rubric shows whole conversations: select their earlier turns too.")
        for condition in range(len(parents)):
            text = np.full(said[:, :, 0].shape, "", object)
            for earlier in labels.lineage(parents, condition)[:-1]:
                text += "User: " + said[:, :, earlier] + "\n\nAssistant: " + replies[:, :, earlier]
                text += "\n\n"
            whole[:, :, condition] = text + "User: " + said[:, :, condition]
        return whole


def _text(value: object) -> str:
    if isinstance(value, float):
        return "" if np.isnan(value) else str(value).removesuffix(".0")
    return str(value)
