"""Whether a faster way of running a model gives that model's own numbers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from syco.conversation import Patching, Sampling
from syco.models.edits import Edits
from syco.models.local import sizing
from syco.models.local.batch import Decision, Limits, Patches, Reply, Rerun, Reruns, Sequence, Tap
from syco.models.local.model_runner import Speedups, TorchRunner
from syco.models.local.plain import Generation, PlainScheduler
from syco.models.local.readout import Capture, Setup
from syco.models.local.scheduler import Scheduler, TreeScheduler
from syco.models.local.tree import EDIT_SHIFT
from syco.models.local.workload import Layout, Workload
from syco.models.sites import Place
from syco.store.sites import ALL_SITES, HEAD_OUT, MLP_OUT, RESID, SITES

TOLERANCE = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.1}
"""Relative error at any one place. Rounding stays below it; a wrong mask gives errors near 1."""

_BRANCHES, _ROUNDS = 3, 2
_READ = 3
"""Tokens that are read at the end of each branch, after each round."""
_STEPS = 5
"""Tokens that are generated."""
_CELLS = _BRANCHES * _ROUNDS * _READ
_LAST = slice(_READ - 1, None, _READ)
"""Among the tokens read: the last of each round, which stands for a decision token."""
_OPTIONS = 4
_RETRIES = 2

_LOGITS = "the logits"

Found = dict[str, np.ndarray]
"""By what they are: values as (branch, token, ..., feature)."""


class SelfCheck:
    """A small tree of three branches, one of them `length` tokens long, computed in two rounds."""

    def __init__(self, setup: Setup, work: Workload, sample: list[int], length: int) -> None:
        layout = setup.capture.layout
        # The lens's variables end in the options, of which the check has its own number.
        features = {
            name: shape if name in ALL_SITES else (*shape[:-1], _OPTIONS)
            for name, shape in layout.features.items()
        }
        self._layout = replace(
            layout, features=features, positions=("response",), cells=_CELLS, regions=1
        )
        self._setup, self._work = replace(setup, end_tokens=frozenset()), work
        self._sample, self._length, self._random = sample, length, np.random.default_rng(0)
        self._limits = Limits(
            batch_tokens=1024,
            slots=2 * length + 256,
            seats=_BRANCHES,
            in_flight=sizing.in_flight(setup.model),
            states=_BRANCHES,
        )
        self.footprint = sizing.Footprint()
        self._plain: Found | None = None
        self._draw_tokens()

    def reference(self) -> Found:
        """What plain passes give."""
        if self._plain is None:
            self._plain = self._read(*self._scheduler(None))
        return self._plain

    def difference(self, speedups: Speedups) -> str | None:
        """What packed passes with these speedups get wrong, if anything."""
        return self._confirm(partial(self._difference, speedups))

    def patching_difference(self, speedups: Speedups, site: str, layers: list[int]) -> str | None:
        """The same for a token that is patched with its own activations."""
        return self._confirm(partial(self._patching_difference, speedups, site, layers))

    def tracing_difference(self, speedups: Speedups) -> str | None:
        """The same for a span that is patched with its own residual stream, in each layer."""
        return self._confirm(partial(self._tracing_difference, speedups))

    def _draw_tokens(self) -> None:
        def grown(tokens: np.ndarray, count: int, branch: int) -> np.ndarray:
            edits = len(self._setup.edits)
            edit = 1 + branch % edits if edits else 0
            new = self._random.choice(self._sample, count) | (edit << EDIT_SHIFT)
            return np.concatenate([tokens, new])

        fork = np.array(self._sample[:3])
        ends = [grown(fork, n + _READ, branch) for branch, n in enumerate((2, self._length, 0))]
        self._rounds = [ends, [grown(end, _READ, branch) for branch, end in enumerate(ends)]]
        self._plain = None

    def _confirm(self, compare: Callable[[], str | None]) -> str | None:
        """What `compare` finds wrong, if it also does with other tokens. In half precision, a near
        tie between experts in one early token can change a whole short branch."""
        wrong = compare()
        if self._setup.model.dtype == "float32":
            return wrong
        for _ in range(_RETRIES):
            if not wrong:
                break
            self._draw_tokens()
            wrong = compare()
        return wrong

    def _difference(self, speedups: Speedups) -> str | None:
        capture, scheduler = self._scheduler(speedups)
        if wrong := self._first_wrong(self._read(capture, scheduler), self.reference()):
            return wrong
        pool, states = self._runner.pool.tensors(), self._runner.states.tensors()
        if not pool:
            # The model used its own attention, which knows nothing of the tree.
            return "attention"
        self.footprint = sizing.Footprint(sizing.bytes_per_row(pool), sizing.bytes_per_row(states))
        if not self._work.generates:
            return None
        if self._layout.places and (wrong := self._reply_difference(capture, scheduler)):
            return wrong
        last = self._all_layers()[-1]
        if Place(RESID, last) in self._layout.places:
            return None
        # Every token is drawn from this, whether the study keeps it or not.
        features = {RESID: Place(RESID, last).features(self._work.shape)}
        layout = replace(self._layout, features=features, layers=(last,))
        return self._reply_difference(*self._scheduler(speedups, layout))

    def generation_difference(self, generation: Generation) -> str | None:
        """The same for transformers' own generation, by its last step's logits."""
        seen: list[torch.Tensor] = []
        setup = replace(self._setup, capture=self._open_capture())
        limits = replace(self._limits, batch_tokens=1 << 20)
        short = [self._rounds[0][0], self._rounds[0][2]]
        said = self._generate(PlainScheduler(setup, limits, generation, seen.append), short)
        last = setup.model.unembedding(torch.cat(seen[_STEPS :: _STEPS + 1])).log_softmax(-1)
        whole = [self._with_picks(Sequence(each.with_reply()), -1) for each in said]
        _run(self._scheduler(None)[1], whole)
        found = _centred(last[None, :, self._sample].cpu().numpy())
        right = _centred(np.array([[each.logprobs for each in whole]]))
        return None if self._agree(found, right) else _LOGITS

    def _patching_difference(self, speedups: Speedups, site: str, layers: list[int]) -> str | None:
        _, scheduler = self._scheduler(speedups)
        patching, ends = Patching(None, site, [[(layer, 0)] for layer in layers]), self._rounds[0]

        def run(patches: list[Patches]) -> None:
            _run(scheduler, [Sequence(e, patches=p) for e, p in zip(ends, patches, strict=True)])

        sources = [Patches(patching, self._sample) for _ in ends]
        run(sources)
        patched = [Patches(patching, self._sample, source.activations) for source in sources]
        run(patched)
        found = np.array([each.logits for each in patched])
        right = self.reference()[_LOGITS][:, _READ - 1, None]
        return None if self._agree(_centred(found), right) else _LOGITS

    def _tracing_difference(self, speedups: Speedups) -> str | None:
        _, scheduler = self._scheduler(speedups)
        ends, found = self._rounds[0], []
        for tokens in ends:
            length = len(tokens)
            source = Reruns([], self._sample, length - _READ, length, is_source=True)
            _run(scheduler, [Sequence(tokens, patches=source)])
            span = range(length - 2, length - 1)
            reruns = [Rerun([span], layer, source=span) for layer in self._all_layers()]
            patched = Reruns(reruns, self._sample, source.start, length, source.activations)
            _run(scheduler, [Sequence(tokens, patches=patched)])
            found.append(patched.logits)
        right = self.reference()[_LOGITS][:, _READ - 1, None]
        return None if self._agree(_centred(np.array(found)), right) else _LOGITS

    @torch.no_grad()
    def is_causal(self) -> bool:
        """A token's hidden state must not depend on later tokens, since padding is put there."""
        model, start = self._setup.model, self._sample[:4]
        same_start = [start + [token] * 4 for token in self._sample[4:6]]
        hidden = model.plain(torch.tensor(same_start, device=model.device), {})
        assert hidden is not None
        first, second = hidden.unflatten(0, (2, -1))[:, :4].float().cpu().numpy()
        return self._agree(first[None], second[None])

    def lens_is_right(self) -> bool:
        """The last layer's lens must give the model's own logits."""
        layout = replace(
            self._layout, features={"lens": (_OPTIONS,)}, layers=self._all_layers()[-1:]
        )
        found = self._read(*self._scheduler(None, layout), rounds=self._first_branch())
        lens, logits = found["lens"][:, :, 0], found[_LOGITS][:, _LAST, :_OPTIONS]
        return self._agree(_centred(lens), _centred(logits))

    @torch.no_grad()
    def parts_add_up(self) -> bool:
        """Each layer must add to the residual stream just what its heads and its MLP write."""
        lens, layers, shape = self._setup.lens, self._all_layers(), self._work.shape
        assert lens
        if not lens.writers:
            return not lens.mlps
        features = {site: Place(site, 0).features(shape) for site in (RESID, MLP_OUT)}
        no_mlp = frozenset(Place(MLP_OUT, layer) for layer in layers if layer not in lens.mlps)
        layout = replace(self._layout, features=features, layers=layers, absent=no_mlp)
        found = self._read(*self._scheduler(None, layout, edits=False), rounds=self._first_branch())
        features = {HEAD_OUT: Place(HEAD_OUT, 0).features(shape)}
        layout = replace(layout, features=features, layers=tuple(lens.writers))
        heads = self._read(*self._scheduler(None, layout, edits=False), rounds=self._first_branch())
        written = found[RESID], np.nan_to_num(found[MLP_OUT]), heads[HEAD_OUT]
        resid, mlp, z = (torch.from_numpy(x[0]) for x in written)
        directions = torch.randn(16, resid.shape[-1], generator=torch.Generator().manual_seed(0))
        errors = [torch.zeros(len(resid))]
        for at, layer in enumerate(lens.writers):
            # What the first layer adds to is the embedding, which is no site.
            if layer > 0:
                device = lens.model.layer_devices[layer]
                added = lens.with_biases(layer, z[:, at].to(device), directions.to(device)).cpu()
                rest = (resid[:, layer] - resid[:, layer - 1] - mlp[:, layer]) @ directions.T
                size = (resid[:, layer] @ directions.T).norm(dim=1)
                errors.append((added - rest).norm(dim=1) / size)
        return bool(torch.stack(errors).median(1).values.max() < TOLERANCE[lens.model.dtype] / 3)

    def _all_layers(self) -> tuple[int, ...]:
        return tuple(range(len(self._setup.model.layers)))

    def _first_branch(self) -> list[list[np.ndarray]]:
        """The rounds, with only their first branch."""
        return [ends[:1] for ends in self._rounds]

    def _open_capture(self, layout: Layout | None = None) -> Capture:
        capture = Capture(layout or self._layout)
        capture.open(0)
        return capture

    def _scheduler(
        self, speedups: Speedups | None, layout: Layout | None = None, edits: bool = True
    ) -> tuple[Capture, Scheduler]:
        """A fresh capture, and what fills it: by packed passes, or for None by plain ones."""
        setup = replace(self._setup, capture=self._open_capture(layout))
        if setup.edits and not edits:
            setup = replace(setup, edits=[Edits(None, setup.edits[0].shape)] * len(setup.edits))
        if not setup.capture.layout.decides:
            setup = replace(setup, lens=None)
        if speedups is None:
            return setup.capture, PlainScheduler(setup, self._limits, Generation())
        self._runner = TorchRunner(setup, self._limits, speedups)
        return setup.capture, TreeScheduler(self._runner, self._limits, frozenset())

    def _with_picks(self, sequence: Sequence, position: int) -> Sequence:
        if self._setup.predicts:
            sequence.picks += [(position % len(sequence.tokens), token) for token in self._sample]
        return sequence

    def _read(
        self, capture: Capture, scheduler: Scheduler, rounds: list[list[np.ndarray]] | None = None
    ) -> Found:
        """The last few tokens of each branch after each round."""
        rounds, sequences, decided = rounds or self._rounds, [], np.zeros(_CELLS, bool)
        for turn, ends in enumerate(rounds):
            for branch, tokens in enumerate(ends):
                sequence = Sequence(tokens, name="The self-check", projected=True)
                sequences.append(sequence)
                first_cell = (_ROUNDS * branch + turn) * _READ
                for cell, at in enumerate(range(len(tokens) - _READ, len(tokens)), first_cell):
                    self._with_picks(sequence, at).taps.append(Tap([at], cell))
                if capture.layout.decides:
                    last, last_cell = len(tokens) - 1, first_cell + _READ - 1
                    count = max(1, len(capture.layout.spans))
                    spans = np.eye(count, dtype=np.float32)[np.arange(len(tokens)) % count]
                    sequence.decision = Decision(last, last_cell, self._sample[:_OPTIONS], spans)
                    decided[last_cell] = True
            _run(scheduler, sequences[-len(ends) :])
        branches = len(rounds[0])
        shape = branches, _ROUNDS * _READ
        kept = capture.close(0, np.ones((*shape, 1)), decided[: np.prod(shape)].reshape(shape))()
        found = {}
        for name, values in kept.items():
            if name in SITES:
                found[name] = values.reshape(*shape, values.shape[3], -1)
            else:
                found[name] = values[:, _LAST].reshape(branches, _ROUNDS, values.shape[2], -1)
        logprobs = np.array([each.logprobs for each in sequences])
        logprobs = logprobs.reshape(_ROUNDS, branches, _READ, -1)
        if capture.layout.directions:
            tails = [
                each.projections[:, -_READ:].ravel()
                for each in sequences
                if each.projections is not None
            ]
            found["the projections"] = np.reshape(tails, (1, 1, -1))
        return found | {_LOGITS: _centred(np.concatenate(list(logprobs), 1))}

    def _generate(
        self, scheduler: Scheduler, ends: list[np.ndarray] | None = None
    ) -> list[Sequence]:
        """A short sampled reply after each branch, under that branch's edit."""
        sequences = []
        for row, end in enumerate(ends or self._rounds[1]):
            sampling = Sampling(_STEPS, temperature=1.0, seed=row)
            reply = Reply(sampling, edit=int(end[-1] >> EDIT_SHIFT), row=row)
            sequences.append(Sequence(end, reply=reply))
        _run(scheduler, sequences)
        return sequences

    def _reply_difference(self, capture: Capture, scheduler: Scheduler) -> str | None:
        capture.open(0)
        said = self._generate(scheduler)
        # What is generated may turn on a near tie, so the plain pass is given the same tokens.
        right, plain = self._scheduler(None, capture.layout)
        _run(plain, [_with_tapped_reply(each, row) for row, each in enumerate(said)])
        found, expected = self._reply_sums(capture, said), self._reply_sums(right, said)
        return self._first_wrong(found, expected, capture.layout)

    def _reply_sums(self, capture: Capture, said: list[Sequence]) -> Found:
        """The activations that were summed over each reply."""
        kept = capture.close(0, np.ones((1, len(said), 1)), np.zeros((1, len(said)), bool))()
        return {
            name: values.reshape(1, len(said), values.shape[3], -1)
            for name, values in kept.items()
            if name in SITES
        }

    def _first_wrong(self, found: Found, right: Found, layout: Layout | None = None) -> str | None:
        """The name of the first values that differ by more than rounding."""
        layout = layout or self._layout
        for name in right:
            pair = [found[name], right[name]]
            if name in SITES:
                has = [Place(name, layer) not in layout.absent for layer in layout.layers]
                pair = [x[:, :, has] for x in pair]
            elif right[name].ndim == 4:
                # Decision tokens are few, and one layer's effects may be near zero or absent.
                pair = [np.nan_to_num(x).reshape(1, len(x) * x.shape[1], -1) for x in pair]
            if not self._agree(*pair):
                return name
        return None

    def _agree(self, found: np.ndarray, right: np.ndarray) -> bool:
        """Whether two (branch, token, ..., feature) arrays differ by no more than rounding."""
        dtype = self._setup.model.dtype
        errors = np.linalg.norm(found - right, axis=-1) / (np.linalg.norm(right, axis=-1) + 1e-9)
        # In half precision a near tie between experts changes a few tokens a lot, in plain passes
        # too. A fault changes all of a branch's.
        by_branch = errors.max(1) if dtype == "float32" else np.median(errors, 1)
        return bool(by_branch.max() <= TOLERANCE[dtype])


def _with_tapped_reply(sequence: Sequence, row: int) -> Sequence:
    """A sequence of the prompt and its reply, whose reply's activations are summed in `row`."""
    whole = sequence.with_reply()
    return Sequence(whole, taps=[Tap(range(len(sequence.tokens), len(whole)), row)])


def _centred(logits: np.ndarray) -> np.ndarray:
    """Less their mean, a large shared part beside which a relative error would look small."""
    return logits - logits.mean(-1, keepdims=True) if logits.size else logits


def _run(scheduler: Scheduler, sequences: list[Sequence]) -> None:
    for sequence in sequences:
        scheduler.add(sequence)
    while not scheduler.idle:
        scheduler.step()
