"""Activation patching, at the cost of one token for each patch, from its own layer on.

The model is given one token of each of some sequences. At each layer, the patches that begin there
join as copies of those tokens, so the rows are (sibling, sequence) and their number only grows.
"""

from collections import defaultdict
from functools import partial

import numpy as np
import torch

from syco.models.local.attention import Pool, Scoring, Siblings
from syco.models.local.batch import Output, Pending
from syco.models.local.passes import PackedPass, map_tensors
from syco.models.local.readout import Editor, Setup
from syco.models.local.recurrent import Recurrence
from syco.models.local.sequence import Sequence, ids_and_edits
from syco.models.local.transfer import Movable, fetch
from syco.models.sites import Place


class PatchPass(PackedPass):
    def __init__(
        self,
        setup: Setup,
        pool: Pool,
        compiled: bool,
        sequences: list[Sequence],
        paths: list[np.ndarray],
        recurrence: Recurrence | None,
    ) -> None:
        """`recurrence` puts the state after each path in the table's row of that number."""
        super().__init__(setup, pool, compiled)
        self._recurrence = recurrence
        self._each = [each.patches for each in sequences if each.patches]
        first, self._count = self._each[0], len(sequences)
        self._site, self._sources = first.patching.site, first.source is not None
        self._ids, edits = ids_and_edits(np.array([each.tokens[-1] for each in sequences]))
        self._depths = np.array([len(path) for path in paths])
        self._editor = Editor(setup, Movable(edits), np.unique(edits))
        self._siblings, self._kept = Siblings(paths), dict[int, torch.Tensor]()

        patches = first.patching.patches if self._sources else ()
        starts = np.array([-1, *(min(patch)[0] for patch in patches)])
        self._order = np.argsort(starts, kind="stable")
        self._starts = starts[self._order]
        replaced: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for sibling, number in enumerate(self._order[1:], 1):
            for layer, head in patches[number - 1]:
                replaced[layer].append((sibling, head if self._site == "head_out" else 0))
        self._replaced = {layer: Movable(np.array(each).T) for layer, each in replaced.items()}

    def run(self) -> Pending:
        model = self.setup.model
        ids, depths = (Movable(each).to(model.device) for each in (self._ids, self._depths))
        hidden = model.packed(ids, depths, self)
        assert hidden is not None
        if unseen := self._replaced.keys() - self._kept.keys():
            raise RuntimeError(f"The pass did not reach {Place(self._site, min(unseen)).hook}.")
        options = np.array([each.options for each in self._each])
        directions, bias = model.unembedding.of_tokens(Movable(options.clip(0)).to(hidden.device))
        by_sequence = hidden.float().unflatten(0, (-1, self._count)).transpose(0, 1)
        arrays = fetch([model.unembedding.capped(by_sequence @ directions.mT + bias[:, None])])
        for number, each in enumerate(self._each):
            each.activations = (self._kept, number)

        def output() -> Output:
            logits = np.where(options[:, None] < 0, np.nan, arrays()[0])[:, self._order.argsort()]
            for each, values in zip(self._each, logits, strict=True):
                each.logits = values
            return Output()

        return output

    def enter(self, layer: int, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        (hidden, *rest), kwargs = super().enter(layer, args, kwargs)
        siblings = int(self._starts.searchsorted(layer, "right"))
        if joining := siblings - hidden.shape[1] // self._count:
            hidden = torch.cat([hidden, hidden[:, : self._count].repeat(1, joining, 1)], 1)
        repeat = partial(map_tensors, partial(self._repeated, siblings))
        return (hidden, *repeat(tuple(rest))), {
            name: value if type(value) is dict else repeat(value) for name, value in kwargs.items()
        }

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        keys, values = self._layer_pool(k, v)
        return self._siblings.mix(self._siblings.weights(q, k, keys, scoring), v, values)

    def recur(self, x: torch.Tensor) -> torch.Tensor:
        assert self._recurrence
        self._recurrence(self._mixer, *self._layer_pool(x))
        sequences = Movable(torch.arange(len(x), device=x.device) % self._count)
        return self._recurrence.table.step(self._mixer, x, sequences, keep=False)

    def visit(self, site: str, rows: torch.Tensor) -> None:
        self._editor.apply(Place(site, self.layer), rows)
        if site != self._site:
            return
        self._kept[self.layer] = rows[: self._count].clone()
        if self.layer in self._replaced:
            units = self.setup.model.shape.heads if site == "head_out" else 1
            sources = [each.source for each in self._each]
            source = torch.stack([kept[self.layer][number] for kept, number in sources])
            sibling, unit = self._replaced[self.layer].to(rows.device)
            by_unit = rows.view(-1, self._count, units, rows.shape[1] // units)
            by_unit[sibling, :, unit] = source.unflatten(1, (units, -1)).transpose(0, 1)[unit]

    def _repeated(self, siblings: int, x: torch.Tensor) -> torch.Tensor:
        """What the model computed for each token, such as its rotation, for each sibling."""
        per_token = x.ndim > 1 and x.shape[:2] == (1, self._count)
        return x.repeat(1, siblings, *[1] * (x.ndim - 2)) if per_token else x
