"""Matrix products at the device's best rate and precision."""

import os
import platform
from functools import partial
from itertools import chain

import torch
from transformers.pytorch_utils import Conv1D

from syco.models.local.unmerged import adapted_weights, is_unmerged

_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_ONEDNN_FROM = 1 << 16
"""Weights with fewer numbers do not repay preparing a kernel for each batch size."""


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


@torch.no_grad()
def weights_of(module: torch.nn.Module, dtype: torch.dtype) -> torch.Tensor:
    """A linear layer's (output, input) matrix, however it is stored. It computes in `dtype`."""
    if type(module) is torch.nn.Linear and type(module.weight) is torch.nn.Parameter:
        return module.weight.detach()
    if type(module) is Conv1D:
        return module.weight.detach().T
    if is_unmerged(module):
        return adapted_weights(module, dtype)
    # Quantised weights mean something only to their own layer, so ask it, but not its hooks.
    like = next(chain(module.parameters(), module.buffers()))
    basis = torch.eye(module.in_features + 1, module.in_features, dtype=dtype, device=like.device)
    outputs = module.forward(basis)
    return (outputs[:-1] - outputs[-1]).T


def _suits_onednn(weight: torch.Tensor) -> bool:
    plain = weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()
    return _ONEDNN and plain and weight.numel() >= _ONEDNN_FROM
