"""The recurrent layers of a packed pass: each model's own mixer, run on transformers' own cache."""

import inspect
from copy import copy
from functools import cached_property

import torch
from transformers.cache_utils import Cache, LinearAttentionLayer

from syco.models.local.runs import RunPlan
from syco.models.local.transfer import Movable

MOST_RUNS = {"cpu": 64, "cuda": 512}
"""In one call of a mixer, which makes several copies of each one's state."""

State = dict[tuple[str, int], torch.Tensor]
"""A mixer's cached tensors, each with a row for each run, by their attribute and their index."""

_KINDS = ("conv_states", "recurrent_states")


def find_mixer(layer: torch.nn.Module) -> torch.nn.Module | None:
    """The module that carries a state from token to token. In every architecture that transformers
    caches as linear attention, it holds a short convolution and knows its layer."""
    for module in layer.modules():
        convolves = any(isinstance(child, torch.nn.Conv1d) for child in module.children())
        if convolves and hasattr(module, "layer_idx"):
            return module
    return None


class Mixer:
    """A Mamba mixer, a gated delta net or a short convolution, as a function of its state."""

    def __init__(self, module: torch.nn.Module, states: int, width: int) -> None:
        """`states` is how many of each kind it caches, and `width` is that of its input."""
        self.module, self._states, self._width = module, states, width
        self._forward = module.forward
        names = inspect.signature(self._forward).parameters
        self._keyword = "cache_params" if "cache_params" in names else "past_key_values"

    def __call__(self, x: torch.Tensor, state: State | None) -> tuple[torch.Tensor, State]:
        """The output for (run, token, feature) inputs, and the state after. `state` is used up."""
        if state is None:
            layer = LinearAttentionLayer(number_of_states=self._states)
            return self._run(x, layer), _state_of(layer)
        layer = self._layer_with(state)
        parts = [x] if self._resumes else x.split(1, dim=1)
        return torch.cat([self._run(part, layer) for part in parts], 1), _state_of(layer)

    def _run(self, x: torch.Tensor, layer: LinearAttentionLayer) -> torch.Tensor:
        cache = Cache(layers=[layer] * (self.module.layer_idx + 1))
        return self._forward(x, **{self._keyword: cache})

    def _layer_with(self, state: State) -> LinearAttentionLayer:
        layer = copy(self._started)
        for kind in _KINDS:
            setattr(layer, kind, {index: state.get((kind, index)) for index in range(self._states)})
        return layer

    @cached_property
    def _started(self) -> LinearAttentionLayer:
        """A cache that has seen some tokens, and so has all its flags and sizes."""
        self._run(self._blank(), layer := LinearAttentionLayer(number_of_states=self._states))
        return layer

    @cached_property
    def _resumes(self) -> bool:
        """Whether several tokens at once go on from the cached state. Mamba's scan, and Jamba's,
        start from nothing unless they are given a single token."""
        state = {key: each.clone() for key, each in _state_of(self._started).items()}
        recurrent = [each for (kind, _), each in state.items() if kind == "recurrent_states"]
        for each in recurrent:
            each.fill_(torch.nan)
        output = self._run(self._blank(), self._layer_with(state))
        return not recurrent or bool(output.isnan().any())

    def _blank(self) -> torch.Tensor:
        convolution = next(m for m in self.module.modules() if isinstance(m, torch.nn.Conv1d))
        return convolution.weight.new_zeros(1, 2, self._width)


def _state_of(layer: LinearAttentionLayer) -> State:
    return {
        (kind, index): tensor
        for kind in _KINDS
        for index, tensor in getattr(layer, kind).items()
        if tensor is not None
    }


class StateTable:
    """Rows of states for every mixer. A reply's is the row of its seat."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._tables: dict[Mixer, State] = {}

    def run(
        self, mixer: Mixer, x: torch.Tensor, sources: Movable | None, targets: Movable | None
    ) -> torch.Tensor:
        """The mixer's output from the states in the rows `sources`. `targets` take the new ones."""
        state = None
        if sources:
            rows = sources.to(x.device)
            state = {key: each.index_select(0, rows) for key, each in self._tables[mixer].items()}
        output, state = mixer(x, state)
        if mixer not in self._tables:
            self._tables[mixer] = {
                key: each.new_empty(self._rows, *each.shape[1:]) for key, each in state.items()
            }
        if targets:
            for key, table in self._tables[mixer].items():
                table.index_copy_(0, targets.to(x.device), state[key].to(table.dtype))
        return output

    def step(self, mixer: Mixer, x: torch.Tensor, rows: Movable, keep: bool) -> torch.Tensor:
        """The output for one more token after each of `rows`, which move on if `keep`."""
        size, outputs = MOST_RUNS["cpu" if x.is_cpu else "cuda"], []
        for tokens, own in zip(x.split(size), rows.to(x.device).split(size), strict=True):
            sources = Movable(own)
            outputs.append(self.run(mixer, tokens[:, None], sources, sources if keep else None))
        return torch.cat(outputs)[:, 0]

    def tensors(self) -> list[torch.Tensor]:
        return [each for state in self._tables.values() for each in state.values()]


class Recurrence:
    """One pass's runs, on the device."""

    def __init__(self, table: StateTable, plan: RunPlan) -> None:
        self.table, self._order = table, Movable(plan.order)
        self._batches = [
            (
                Movable(batch.slots),
                None if batch.sources is None else Movable(batch.sources),
                None if batch.targets is None else Movable(batch.targets),
            )
            for batch in plan.batches
        ]

    def __call__(self, mixer: Mixer, inputs: torch.Tensor) -> torch.Tensor:
        """The output for each row of the pass, from the pool of the mixer's inputs."""
        outputs = [
            self.table.run(mixer, inputs[slots.to(inputs.device)], sources, targets).flatten(0, 1)
            for slots, sources, targets in self._batches
        ]
        return torch.cat(outputs).index_select(0, self._order.to(inputs.device))
