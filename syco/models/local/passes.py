"""The state of one packed forward pass, which the model's hooks consult."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from syco.models.local.attention import Attention, Pool, Scoring, Siblings
from syco.models.local.batch import Reads
from syco.models.local.model import EnoughError
from syco.models.local.readout import Editor, Readout, Setup
from syco.models.local.recurrent import Mixer, Recurrence, StateTable
from syco.models.local.transfer import Movable
from syco.models.sites import Place


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) is dict:
        return {key: map_tensors(change, each) for key, each in value.items()}
    return tuple(map_tensors(change, each) for each in value) if type(value) is tuple else value


class PackedPass:
    def __init__(self, setup: Setup, pool: Pool, compiled: bool) -> None:
        self.setup, self.compiled = setup, compiled
        self._pool = pool
        self.layer, self._calls = 0, 0
        self._split = len(set(setup.model.layer_devices)) > 1
        self._moved: dict[int, tuple[torch.Tensor, Movable]] = {}

    def enter(self, layer: int, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        if self.setup.last_layer is not None and layer > self.setup.last_layer:
            raise EnoughError
        self.layer = layer
        if not self._split:
            return args, kwargs
        return map_tensors(self._move, args), {
            # A layer may write to a dictionary that it is given.
            name: value if type(value) is dict else map_tensors(self._move, value)
            for name, value in kwargs.items()
        }

    def narrow(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def widen(self, x: torch.Tensor) -> torch.Tensor:
        return x

    @property
    def _mixer(self) -> Mixer:
        return self.setup.model.mixers[self.layer]

    def _layer_pool(self, *like: torch.Tensor) -> tuple[torch.Tensor, ...]:
        self._calls += 1
        return self._pool.of(self._calls, *like)

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy makes its source wait for its target, so copying the rotations for every layer
        would keep the first GPU from starting the next pass."""
        device = self.setup.model.layer_devices[self.layer]
        if tensor.device == device:
            return tensor
        return self._moved.setdefault(id(tensor), (tensor, Movable(tensor)))[1].to(device)


class _TreePass(PackedPass):
    """Its rows' keys and values go into the pool."""

    def __init__(
        self, setup: Setup, pool: Pool, compiled: bool, attention: Attention, own: Movable
    ) -> None:
        super().__init__(setup, pool, compiled)
        self._attention, self._own = attention, own

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        keys, values = self._store(k, v)
        self._observe(q, k, keys, scoring)
        return self._attention(q, keys, values, scoring)

    def _store(self, *rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Put the rows in their slots of the layer's pool, and return that."""
        pools = self._layer_pool(*rows)
        for pool, each in zip(pools, rows, strict=True):
            pool.index_copy_(0, self._own.to(each.device), each)
        return pools

    def _observe(
        self, q: torch.Tensor, k: torch.Tensor, keys: torch.Tensor, scoring: Scoring
    ) -> None:
        pass


class PrefillPass(_TreePass):
    def read(self, reads: Reads, edits: np.ndarray, recurrence: Recurrence | None) -> Readout:
        self._recurrence = recurrence
        self._readout, self._rows = Readout(self.setup, reads, edits), len(edits)
        # Nothing attends to what the last MLP writes, so only the rows that are read need it.
        self._read = Movable(
            np.arange(len(edits)) if self.setup.directions else np.union1d(reads.rows(), [0])
        )
        if self.setup.patterns and reads.decisions:
            ends = [each.position for each in self._readout.decisions]
            paths = [path[:end] for (_, _, path), end in zip(reads.decisions, ends, strict=True)]
            self._deciding, self._ends = Siblings(paths), Movable(np.array(ends)[:, None, None])
        return self._readout

    def recur(self, x: torch.Tensor) -> torch.Tensor:
        assert self._recurrence
        return self._recurrence(self._mixer, *self._store(x))

    def visit(self, site: str, rows: torch.Tensor) -> None:
        self._readout.visit(Place(site, self.layer), rows)

    def narrow(self, x: torch.Tensor) -> torch.Tensor:
        return x.index_select(-2, self._read.to(x.device))

    def widen(self, x: torch.Tensor) -> torch.Tensor:
        whole = x.new_zeros(*x.shape[:-2], self._rows, x.shape[-1])
        return whole.index_copy_(-2, self._read.to(x.device), x)

    def _observe(
        self, q: torch.Tensor, k: torch.Tensor, keys: torch.Tensor, scoring: Scoring
    ) -> None:
        if (
            place := Place("attention", self.layer)
        ) in self.setup.patterns and self._readout.decisions:
            rows = self._readout.decision_rows.to(q.device)
            weights = self._deciding.weights(q[rows], k[rows], keys, scoring).flatten(1, 2)
            own = self._ends.to(q.device).expand(-1, weights.shape[1], 1)
            self._readout.attended(place, weights.scatter(2, own, weights[..., -1:]))


class DecodePass(_TreePass):
    def read(
        self, editor: Editor, rows: Movable | None, states: StateTable, seats: Movable
    ) -> None:
        """`rows` say where the capture sums each reply's activations."""
        self._editor, self._sum_rows, self._states, self._seats = editor, rows, states, seats

    def recur(self, x: torch.Tensor) -> torch.Tensor:
        self._store(x)
        return self._states.step(self._mixer, x, self._seats, keep=True)

    def visit(self, site: str, rows: torch.Tensor) -> None:
        self._editor.apply(place := Place(site, self.layer), rows)
        if self._sum_rows and place in self.setup.tapped:
            self.setup.capture.add(*place, self._sum_rows.to(rows.device), rows)
