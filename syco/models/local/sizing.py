"""How large a batch and how large a pool of keys and values a worker can afford."""

from dataclasses import replace

import torch

from syco.models.local.backend import Workload
from syco.models.local.batch import Limits
from syco.models.local.model import Model

_BATCH_TOKENS = {"cpu": 2048, "cuda": 8192}
_BATCH_NUMBERS = 1 << 19
"""In a batch's residual stream, at least: a narrow model needs more tokens to repay a pass."""

_SEATS = {"cpu": 512, "cuda": 2048}

_HOST_MEMORY = 2 << 30
"""Bytes of keys and values where the device cannot say what is free."""

_WORKSPACE_PER_FEATURE, _LOGITS_WORKSPACE = 20, 3 << 29
"""Numbers that a pass holds for each feature of each token, and bytes for its logits."""

_COMPILING_FLOPS = 3e14
"""For each of a card's multiprocessors: about 100 s of work, of which compiling saves a fifth."""


def limits(model: Model, work: Workload, bytes_per_slot: dict[torch.device, int]) -> Limits:
    kind = model.device.type
    usual = max(_BATCH_TOKENS.get(kind, 1024), min(8192, _BATCH_NUMBERS // work.shape.d_model))
    batch, seats = work.batch_tokens or usual, _SEATS.get(kind, 256)
    passes = in_flight(model)
    wanted = 4 * (passes + 1) * batch + (4 + seats * work.generates) * work.episode_tokens
    room = [_room(model, work, device, batch) // size for device, size in bytes_per_slot.items()]
    slots = max(min([wanted, *map(_rounded, room)]), work.longest + 1)
    return Limits(min(batch, max(slots // 4, 256)), slots, seats, passes)


def in_flight(model: Model) -> int:
    """One pass on each device, and one more that is queued behind them."""
    return 1 if model.device.type == "cpu" else 1 + len(set(model.layer_devices))


def smaller(limits: Limits, work: Workload) -> Limits:
    return replace(
        limits,
        batch_tokens=max(1, limits.batch_tokens // 2),
        slots=max(limits.slots * 3 // 4, work.longest + 1),
        seats=max(1, limits.seats // 2),
    )


def repays_compiling(model: Model, work: Workload) -> bool:
    # A small model's time goes to memory and launches, which compiling saves most of.
    weights = max(2e9, sum(each.numel() for layer in model.layers for each in layer.parameters()))
    processors = torch.cuda.get_device_properties(model.device).multi_processor_count
    return 2 * weights * work.tokens * (1 + work.generates) > _COMPILING_FLOPS * processors


def _room(model: Model, work: Workload, device: torch.device, batch: int) -> int:
    if device.type != "cuda":
        return _HOST_MEMORY
    size = getattr(torch, model.dtype).itemsize
    share = model.layer_devices.count(device) / len(model.layers)
    capture = work.layout.numbers() * (4 if work.layout.averages else size) * share
    workspace = batch * work.shape.d_model * _WORKSPACE_PER_FEATURE * size + _LOGITS_WORKSPACE
    return max(0, int(0.9 * (torch.cuda.mem_get_info(device)[0] - capture - workspace)))


def _rounded(slots: int) -> int:
    """Down to four significant bits, so that a little less free memory changes no batch."""
    shift = max(0, slots.bit_length() - 4)
    return slots >> shift << shift
