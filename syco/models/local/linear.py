"""Linear layers: their products at a device's best rate, and their weights however they are held.

The `weight` and `bias` of one of peft's layers are those of the base model. Only calling the layer
applies the adapter.
"""

import os
import platform
from copy import deepcopy
from functools import partial
from itertools import chain
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from syco.errors import SycoError

_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_ONEDNN_FROM = 1 << 16
"""Weights with fewer numbers do not repay preparing a kernel for each batch size."""

_BASIS_ROWS = 512
"""Of the identity matrix, given at a time to a layer whose weights are to be read."""

FLOAT32_TOLERANCE, ROUNDED_TOLERANCE = 1e-3, 0.1
"""Relative errors: of float32, and of 16 bits or quantised weights. These bound gradients and
adapters' logits. `selfcheck.TOLERANCE` bounds activations."""


def prefer_onednn(model: torch.nn.Module) -> bool:
    """Give oneDNN the linear layers that suit it, and say whether there are any."""
    suited = [m for m in model.modules() if type(m) is torch.nn.Linear and _suits_onednn(m.weight)]
    if suited:
        # oneDNN and torch each keep 1,024 kernels by default, which take 3 MB for each batch size.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
        os.environ.setdefault("LRU_CACHE_CAPACITY", "32")
    for module in suited:
        module.forward = partial(linear, weight=module.weight, bias=module.bias)
    return bool(suited)


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """PyTorch gives float32 products to MKL, which has half of oneDNN's rate on AMD's CPUs."""
    if _suits_onednn(weight) and x.numel():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)


def linear_float32(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Accumulated and returned in float32: near 20, bfloat16's values are 0.125 apart."""
    if weight.dtype != torch.float32 and accumulates_wider(weight):
        return torch.mm(x.to(weight.dtype), weight.T, out_dtype=torch.float32)
    return linear(x.float(), weight.float())


def accumulates_wider(weight: torch.Tensor) -> bool:
    """Whether its device can return a product in a wider type than the operands'."""
    return weight.is_cuda and torch.cuda.get_device_capability(weight.device)[0] >= 8


def _suits_onednn(weight: torch.Tensor) -> bool:
    plain = weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()
    return _ONEDNN and plain and weight.numel() >= _ONEDNN_FROM


def is_unmerged(module: torch.nn.Module) -> bool:
    """Whether it is one of peft's layers, which adds its update to a base layer's output."""
    return hasattr(module, "get_base_layer")


@torch.no_grad()
def weights_of(module: torch.nn.Module, dtype: torch.dtype) -> torch.Tensor:
    """A linear layer's (output, input) matrix, however it is stored. It computes in `dtype`."""
    if type(module) is torch.nn.Linear and type(module.weight) is torch.nn.Parameter:
        return module.weight.detach()
    if type(module) is Conv1D:
        return module.weight.detach().T
    if is_unmerged(module):
        return _adapted_weights(module, dtype)
    # Quantised weights mean something only to their own layer, so ask it, but not its hooks.
    like = next(chain(module.parameters(), module.buffers()))
    basis = torch.eye(module.in_features + 1, module.in_features, dtype=dtype, device=like.device)
    outputs = module.forward(basis)
    return (outputs[:-1] - outputs[-1]).T


@torch.no_grad()
def _adapted_weights(layer: Any, dtype: torch.dtype) -> torch.Tensor:
    """The (output, input) matrix of an adapted linear layer, in float32 to keep a small update."""
    base, tolerance = layer.get_base_layer(), ROUNDED_TOLERANCE
    if type(base) in (torch.nn.Linear, Conv1D) and type(base.weight) is torch.nn.Parameter:
        layer, dtype, tolerance = deepcopy(layer).float(), torch.float32, FLOAT32_TOLERANCE
    bias = bias_of(layer, dtype)
    assert bias is not None
    basis = torch.eye(linear_features(base)[0], dtype=dtype, device=bias.device)
    weights = bias.new_empty(len(bias), len(basis))
    for start in range(0, len(basis), _BASIS_ROWS):
        rows = slice(start, start + _BASIS_ROWS)
        weights[:, rows] = (layer.forward(basis[rows]) - bias).T
    x = torch.randn(8, len(basis), generator=torch.Generator().manual_seed(0)).to(basis)
    if relative_error(x @ weights.T + bias, layer.forward(x)) > tolerance:
        raise SycoError(
            "This adapter is not linear in the model's head or in an attention layer's output "
            "projection, so syco cannot read the weights there."
        )
    return weights


@torch.no_grad()
def bias_of(layer: Any, dtype: torch.dtype) -> torch.Tensor | None:
    """Of a linear layer that computes in `dtype`. An adapter may add one, or scale the base's."""
    if not is_unmerged(layer):
        return layer.bias
    width, _ = linear_features(layer.get_base_layer())
    return layer.forward(next(layer.parameters()).new_zeros(1, width, dtype=dtype))[0]


def linear_features(base: Any) -> tuple[int, int]:
    """The numbers of a linear layer's inputs and outputs."""
    return (base.nx, base.nf) if isinstance(base, Conv1D) else (base.in_features, base.out_features)


def relative_error(found: torch.Tensor, right: torch.Tensor) -> float:
    """The median of the rows' relative errors. A near tie between experts changes a few a lot."""
    found, right = (x.float().cpu().nan_to_num(0, 0, 0) for x in (found, right))
    return float(((found - right).norm(dim=1) / (right.norm(dim=1) + 1e-9)).median())
