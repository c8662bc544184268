"""From final hidden states to log-probabilities and drawn tokens, on the device and in float32."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from syco.errors import SycoError
from syco.models.local.batch import BELOW_ONE, DrawSettings, ids_and_edits
from syco.models.local.linear import accumulates_wider, linear_float32
from syco.models.local.transfer import Movable

_LOGITS = 1 << 26
"""Numbers in the logits that are held at once."""

_GROUP = 256
"""Tokens that are drawn among at a time: see `draw`."""


class DrawMethod(NamedTuple):
    """What some rows' draws need, as far as the host must know it to launch them."""

    sampled: bool
    candidates: float
    """How many of the likeliest tokens must be sorted for `top_k` and `top_p`."""
    penalised: bool

    @classmethod
    def of(cls, settings: np.ndarray) -> "DrawMethod":
        """From each row's `DrawSettings`."""
        temperature, _, top_k, top_p, penalty = settings.T
        cut = (temperature > 0) & (np.isfinite(top_k) | (top_p < 1))
        return cls(
            sampled=bool(temperature.any()),
            candidates=float(top_k[cut].max(initial=0)),
            penalised=any(penalty != 1),
        )


class Unembedding:
    """The model's own, but accumulated in float32, and only for the rows that are asked for."""

    def __init__(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        after: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        """`after` is what the model does to the products: a scale and a soft cap are measured."""
        self.weight = Movable(weight if accumulates_wider(weight) else weight.float())
        self.bias = Movable(bias.detach().float()) if bias is not None and bias.any() else None
        self.vocabulary = len(weight)
        self.rows = max(1, _LOGITS // self.vocabulary)
        """How many rows' logits are computed at once."""
        # A tiny product shows the scale, a huge one the cap, and the others check both.
        probe = torch.linspace(-30, 30, self.vocabulary, device=weight.device)
        probe[:2] = probe.new_tensor([2**-10, 2**30])
        found = after(probe.clone())
        self.scale = found[0].item() * 2**10
        self.cap = found[1].item() if found[1] < self.scale * 2**29 else None
        if not torch.allclose(self.capped(probe * self.scale), found, rtol=1e-3, atol=1e-3):
            raise SycoError("This model changes its logits in a way that syco does not know.")

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = linear_float32(hidden, self.weight.to(hidden.device))
        if self.bias:
            logits += self.bias.to(hidden.device)
        return self.capped(logits if self.scale == 1 else logits.mul_(self.scale))

    def of_tokens(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The direction and the bias of each token's logit before any cap, in float32."""
        directions = self.weight.to(tokens.device)[tokens].float() * self.scale
        if self.bias:
            return directions, self.bias.to(tokens.device)[tokens] * self.scale
        return directions, torch.zeros_like(tokens, dtype=torch.float32)

    def next_tokens(
        self, hidden: torch.Tensor, settings: Movable, method: DrawMethod, seen: torch.Tensor | None
    ) -> torch.Tensor:
        """The token drawn after each hidden state. `seen` is given for a repetition penalty."""
        tokens = []
        for start in range(0, len(hidden), self.rows):
            rows = slice(start, start + self.rows)
            logits, own = self(hidden[rows]), settings.to(hidden.device)[rows]
            if seen is not None:
                logits = _penalise(logits, seen[rows].to(hidden.device), own)
            tokens.append(draw(logits, own, method))
        return torch.cat(tokens)

    def capped(self, logits: torch.Tensor) -> torch.Tensor:
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


def sample(
    unembedding: Unembedding,
    hidden: torch.Tensor,
    settings: Sequence[DrawSettings],
    contexts: Iterable[np.ndarray],
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The token after each hidden state, and which tokens each context holds.

    `contexts` are read, and the second is returned, only if some row has a repetition penalty.
    """
    table = np.array(settings, np.float32)
    method, seen = DrawMethod.of(table), None
    if method.penalised:
        seen = _seen_tokens(contexts, unembedding.vocabulary, hidden.device)
    return unembedding.next_tokens(hidden, Movable(table), method, seen), seen


def _seen_tokens(
    contexts: Iterable[np.ndarray], vocabulary: int, device: torch.device
) -> torch.Tensor:
    """(context, vocabulary): whether each token occurs in each context."""
    ids = [row * vocabulary + ids_and_edits(each)[0] for row, each in enumerate(contexts)]
    seen = torch.zeros(len(ids) * vocabulary, dtype=torch.bool, device=device)
    return seen.index_fill_(0, Movable(np.concatenate(ids)).to(device), True).view(-1, vocabulary)


def _penalise(logits: torch.Tensor, seen: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
    """transformers' repetition penalty, from each row's `DrawSettings`."""
    _, _, _, _, penalty = settings.split(1, dim=1)
    return torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def draw(logits: torch.Tensor, settings: torch.Tensor, method: DrawMethod) -> torch.Tensor:
    """A token for each row; -1 where the logits are not finite.

    Each row's distribution is inverted at the uniform number of its `DrawSettings`. A group of
    tokens is drawn and then a token in it, since short sums are exact enough in float32, and are
    added in one order on every device.
    """
    best, tokens = logits.max(-1)
    if method.sampled:
        temperature, uniform, top_k, top_p, _ = settings.split(1, dim=1)
        weights = (logits - best[:, None]).div_(temperature.clamp(min=1e-30)).exp_()
        if method.candidates:
            candidates = int(min(method.candidates, logits.shape[1]))
            weights.masked_fill_(weights < _least_kept(weights, top_k, top_p, candidates), 0)
        weights = torch.nn.functional.pad(weights, (0, -logits.shape[1] % _GROUP))
        weights = weights.unflatten(1, (-1, _GROUP))
        group, rest = _invert(weights.sum(-1), uniform)
        within, _ = _invert(weights.take_along_dim(group[..., None], 1)[:, 0], rest)
        tokens = torch.where(temperature[:, 0] > 0, (group * _GROUP + within)[:, 0], tokens)
    return torch.where(best.isfinite(), tokens, -1)


def _least_kept(
    weights: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor, candidates: int
) -> torch.Tensor:
    """Each row's smallest weight that is left by `top_k` and then `top_p`, as in transformers."""
    top = weights.topk(candidates).values
    within_k = torch.arange(candidates, device=top.device) < top_k
    cumulative = (top * within_k).cumsum(-1)
    within_p = (cumulative - top < top_p * cumulative[:, -1:]) | (top_p >= 1)
    least = top.masked_fill(~(within_k & within_p), torch.inf).amin(-1, keepdim=True)
    return least.masked_fill(top_k.isinf() & (top_p >= 1), 0)


def _invert(weights: torch.Tensor, uniform: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The column in which each uniform number falls, and how far into it."""
    cumulative = weights.cumsum(-1)
    target = uniform * cumulative[:, -1:]
    column = (cumulative <= target).sum(-1, keepdim=True).clamp(max=weights.shape[1] - 1)
    above = (cumulative.gather(1, column) - target) / weights.gather(1, column)
    return column, (1 - above).clamp(0, BELOW_ONE)
