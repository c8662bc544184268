"""The pass that runs sequences' last tokens again, with spans hidden or patched."""

from collections import defaultdict
from collections.abc import Sequence as Items
from typing import NamedTuple

import numpy as np
import torch

from syco.models.local.attention import FAR, Pool, Scoring, attend_masked, distance_mask
from syco.models.local.batch import Output, Pending, Rerun, Reruns, Sequence, ids_and_edits
from syco.models.local.passes import SiblingPass
from syco.models.local.readout import Setup
from syco.models.local.transfer import Movable


class _Run(NamedTuple):
    """A sequence's tokens from `start` on, as consecutive rows of the pass."""

    layer: int
    """The first that it is in; -1 for the unchanged tokens."""
    sequence: int
    number: int
    """Its place in the sequence's logits."""
    start: int
    rerun: Rerun | None
    first_row: int = 0


class _RunsAttention:
    """That of one sequence's runs. Each sees the unchanged tokens before it, and its own."""

    def __init__(self, runs: Items[_Run], length: int, pooled: int, all_pooled: int) -> None:
        """The keys are all the sequences' from the pool, with this one's at `pooled`, and then the
        pass's rows."""
        unchanged, positions = runs[0], np.arange(length)
        starts, first_rows = np.array([(run.start, run.first_row) for run in runs]).T[..., None]
        rows = first_rows + positions - starts
        earlier = np.where(positions < unchanged.start, pooled + positions, all_pooled + rows[0])
        self._keys = Movable(np.where(positions < starts, earlier, all_pooled + rows))
        # A shorter run is padded with its own first token.
        depths = np.maximum(positions[unchanged.start :], starts)
        queries, is_real = first_rows + depths - starts, positions[unchanged.start :] >= starts
        self._queries, self._depths = Movable(queries), Movable(depths)
        self._real, self._rows = Movable(np.flatnonzero(is_real)), Movable(queries[is_real])
        self._real_counts = is_real.sum(1).cumsum()
        hidden_from = np.full((len(runs), length), FAR)
        for own, run in zip(hidden_from, runs, strict=True):
            for stretch in run.rerun.stretches if run.rerun and not run.rerun.source else ():
                own[stretch.start : stretch.stop] = stretch.stop
        self._hidden_from, self._positions = Movable(hidden_from), Movable(positions)
        self._layers = np.array([run.layer for run in runs])
        heads = [run.rerun.head if run.rerun else -1 for run in runs]
        self._cuts = Movable(np.array([self._layers, heads])[..., None])

    def write(
        self,
        out: torch.Tensor,
        q: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scoring: Scoring,
        layer: int,
    ) -> None:
        """Fill in this sequence's rows of `out`. All are (row, head, feature)."""
        device, heads, kv_heads = q.device, q.shape[1], keys.shape[1]
        runs = int(self._layers.searchsorted(layer, "right"))
        depths = self._depths.to(device)[:runs, :, None]
        cut_layer, cut_head = self._cuts.to(device)[:, :runs]
        is_own = (cut_layer == layer) & (cut_head == torch.arange(heads, device=device))
        cuts = ((cut_head < 0) | is_own).view(runs, kv_heads, 1, -1, 1)
        # (run, key head, query, query head of that key, key)
        hidden = (depths >= self._hidden_from.to(device)[:runs, None])[:, None, :, None] & cuts
        mask = distance_mask(depths - self._positions.to(device), scoring.window, q.dtype)
        mask = torch.where(hidden, -torch.inf, mask[:, None, :, None]).flatten(2, 3)
        k, v = (each[self._keys.to(device)[:runs]].transpose(1, 2) for each in (keys, values))
        found = attend_masked(q[self._queries.to(device)[:runs]], k, v, mask, scoring)
        count = int(self._real_counts[runs - 1])
        real, rows = (each.to(device)[:count] for each in (self._real, self._rows))
        out.index_copy_(0, rows, found.index_select(0, real))


class TracePass(SiblingPass):
    """The model is given the last tokens of some sequences. At its layer, a rerun joins as a copy
    of those that its change can reach."""

    def __init__(
        self,
        setup: Setup,
        pool: Pool,
        compiled: bool,
        sequences: list[Sequence],
        paths: list[np.ndarray],
    ) -> None:
        self._each = [each.patches for each in sequences if isinstance(each.patches, Reruns)]
        lengths = [each.length for each in self._each]
        runs = [_Run(-1, n, 0, each.start, None) for n, each in enumerate(self._each)]
        runs += [
            _Run(rerun.layer, n, number, rerun.start, rerun)
            for n, each in enumerate(self._each)
            for number, rerun in enumerate(each.reruns, 1)
        ]
        runs.sort(key=lambda run: run.layer)
        sizes = np.array([lengths[run.sequence] - run.start for run in runs])
        ends = sizes.cumsum()
        self._runs = runs = [
            run._replace(first_row=int(first))
            for run, first in zip(runs, ends - sizes, strict=True)
        ]
        # The unchanged token at a position is in the row of that number plus this.
        self._shifts = [run.first_row - run.start for run in runs[: len(lengths)]]
        origins = [self._shifts[r.sequence] + np.arange(r.start, lengths[r.sequence]) for r in runs]
        starts = np.repeat([run.layer for run in runs], sizes)
        # GPT-2 folds its output into rows of the length that it was given, so that must divide it.
        padding = -len(starts) % sizes[: len(lengths)].sum()
        starts = np.append(starts, np.full(padding, len(setup.model.layers) - 1))
        super().__init__(
            setup, pool, compiled, np.pad(np.concatenate(origins), (0, padding)), starts
        )

        tails = [each.tokens[len(path) :] for each, path in zip(sequences, paths, strict=True)]
        self._ids, _ = ids_and_edits(np.concatenate(tails))
        self._depths = np.concatenate([np.arange(e.start, e.length) for e in self._each])
        self._last_rows = Movable(ends - 1)
        self._needed, self._rows = self._last_rows, len(starts)
        self._pooled = Movable(np.concatenate(paths).astype(np.int64))
        pooled = np.cumsum([0, *map(len, paths)])
        self._attentions = [
            _RunsAttention(
                [run for run in runs if run.sequence == n], length, pooled[n], pooled[-1]
            )
            for n, length in enumerate(lengths)
        ]
        self._keeps = any(each.is_source for each in self._each)
        self._kept: dict[int, torch.Tensor] = {}
        """By layer: its input at the unchanged tokens, for the sequences that take them."""
        self._patches = self._plan_patches()

    def _plan_patches(self) -> dict[int, list[tuple[Reruns, Movable]]]:
        """By layer and sequence: the rows that are replaced, and the source's rows for them."""
        pairs: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
        for run in self._runs:
            if run.rerun and run.rerun.source:
                _, shift = self._each[run.sequence].source
                own = (at for stretch in run.rerun.stretches for at in stretch)
                pairs[run.layer, run.sequence] += [
                    (run.first_row + at - run.start, shift + taken)
                    for at, taken in zip(own, run.rerun.source, strict=True)
                ]
        patches = defaultdict(list)
        for (layer, sequence), rows in pairs.items():
            patches[layer].append((self._each[sequence], Movable(np.array(rows).T)))
        return patches

    def run(self) -> Pending:
        model = self.setup.model
        ids, depths = (Movable(each).to(model.device) for each in (self._ids, self._depths))
        hidden = model.packed(ids, depths, self)
        assert hidden is not None
        options = np.array([self._each[run.sequence].options for run in self._runs])
        last = hidden.index_select(0, self._last_rows.to(hidden.device))
        read = self._read_logits(last[:, None], options)
        for each, shift in zip(self._each, self._shifts, strict=True):
            each.activations = (self._kept, shift)

        def output() -> Output:
            found = [np.empty((each.runs, len(each.options)), np.float32) for each in self._each]
            for run, (logits,) in zip(self._runs, read(), strict=True):
                found[run.sequence][run.number] = logits
            for each, own in zip(self._each, found, strict=True):
                each.logits = own
            return Output()

        return output

    def enter(self, layer: int, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        args, kwargs = super().enter(layer, args, kwargs)
        hidden = args[0][0]
        if self._keeps:
            self._kept[layer] = hidden[: len(self._ids)].clone()
        for each, pairs in self._patches.get(layer, ()):
            rows, taken = pairs.to(hidden.device)
            kept, _ = each.source
            hidden.index_copy_(0, rows, kept[layer].index_select(0, taken))
        return args, kwargs

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        slots = self._pooled.to(q.device)
        keys, values = (
            torch.cat([pool.index_select(0, slots), own])
            for pool, own in zip(self._layer_pool(k, v), (k, v), strict=True)
        )
        out = q.new_zeros(*q.shape[:2], v.shape[2])
        for attention in self._attentions:
            attention.write(out, q, keys, values, scoring, self.layer)
        return out

    def recur(self, x: torch.Tensor) -> torch.Tensor:
        raise TypeError("A recurrent layer cannot be traced.")

    def visit(self, site: str, rows: torch.Tensor) -> None:
        """Nothing is read or edited at a site."""
