"""`torch.cuda`, and the ways to put a tensor on a GPU, for the pretend cards."""

import ctypes
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.utils._device
from torch.utils._pytree import tree_leaves

from tests.gpu.pretend.tensors import CARDS, THREAD, PretendTensor, aten, device_of, with_garbage

_FACTORIES = (
    *(aten.empty.memory_format, aten.empty_strided.default, aten.linspace.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step, aten.eye.default, aten.eye.m),
)
_LIBRARY = torch.library.Library("aten", "IMPL")


class Graph:
    def capture_begin(self, *_, **__):
        THREAD.graph, self._kernels, self._before = self, [], []

    def record(self, work, written):
        self._before += [(tensor, tensor.clone()) for tensor in written]
        result = work()
        self._kernels.append((work, () if written else result))
        return result

    def capture_end(self):
        THREAD.graph = None
        # Recording does none of the work.
        while self._before:
            tensor, values = self._before.pop()
            tensor.copy_(values)

    def replay(self):
        CARDS.replays += 1
        for work, result in self._kernels:
            for old, new in zip(tree_leaves(result), tree_leaves(work()), strict=False):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)


class Stream:
    def __init__(self, device=None):
        self.device = device_of(device)

    def record_event(self):
        return SimpleNamespace(synchronize=CARDS.mark(self.device))

    def wait_stream(self, other):
        pass


class _OnDevice:
    def __init__(self, device):
        self._index = device_of(device).index

    def __enter__(self):
        self._before, THREAD.device = THREAD.device, self._index

    def __exit__(self, *_):
        THREAD.device = self._before


@contextmanager
def _on_stream(stream):
    with _OnDevice(stream.device):
        yield


def _set_sync_debug_mode(mode):
    CARDS.refuses_waits = mode in ("error", 2)


def _properties(device=None):
    return SimpleNamespace(
        name="Pretend", major=9, minor=0, multi_processor_count=132, total_memory=CARDS.memory
    )


def install():
    _lend_device_guard()
    # So that x[[0, 1]] makes its index on the host.
    torch._C._set_only_lift_cpu_tensors(True)
    for op in _FACTORIES:
        _LIBRARY.impl(op, _cuda_factory(op), "CUDA")
    # Cached now, so that `with torch.device("meta")` goes on knowing the real functions.
    torch.utils._device._device_constructors()
    for name in ("tensor", "as_tensor", "asarray", "empty"):
        setattr(torch, name, _without_pinning(getattr(torch, name)))
    torch.Tensor.pin_memory = torch.Tensor.clone
    torch.Tensor.to = _moving(torch.Tensor.to)
    torch._has_compatible_shallow_copy_type = lambda *both: PretendTensor not in map(type, both)
    functional = torch.nn.functional
    functional.scaled_dot_product_attention = _unfused(functional.scaled_dot_product_attention)
    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        is_available=lambda: True,
        device_count=lambda: CARDS.count,
        current_device=lambda: THREAD.device,
        device=_OnDevice,
        get_device_capability=lambda device=None: (9, 0),
        get_device_properties=_properties,
        Stream=Stream,
        current_stream=Stream,
        stream=_on_stream,
        CUDAGraph=Graph,
        graph_pool_handle=object,
        is_current_stream_capturing=lambda: THREAD.graph is not None,
        synchronize=lambda device=None: CARDS.wait("synchronize", device_of(device)),
        get_sync_debug_mode=lambda: 2 if CARDS.refuses_waits else 0,
        set_sync_debug_mode=_set_sync_debug_mode,
        mem_get_info=lambda d=None: (CARDS.memory - CARDS.reserved[device_of(d)], CARDS.memory),
        memory_reserved=lambda device=None: CARDS.reserved[device_of(device)],
        memory_allocated=lambda device=None: CARDS.live[device_of(device)],
        empty_cache=CARDS.empty_cache,
        get_rng_state=lambda device=None: None,
        set_rng_state=lambda state, device=None: None,
    )


def _lend_device_guard():
    """A CPU build has no device guard for CUDA, so it gets the CPU's, which does nothing."""
    c10 = ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libc10.*"))))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[0]


def _cuda_factory(op):
    def kernel(*args, device=None, pin_memory=None, **options):
        return PretendTensor(with_garbage(op, op(*args, **options)), device_of(device))

    return kernel


def _without_pinning(make):
    """The real allocator cannot pin, and real data are copied from the host."""

    def made(*args, device=None, pin_memory=False, **options):
        if device is None or device_of(device).type != "cuda":
            return make(*args, device=device, **options)
        if make.__name__ == "empty":
            return make(*args, device=device_of(device), **options)
        return make(*args, **options).to(device_of(device))

    return made


def _moving(to):
    def moved(x, *args, **options):
        known = {name: value for name, value in options.items() if name != "copy"}
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **known)
        stays = device is None or device_of(device) == x.device
        if stays or "cuda" not in (device.type, x.device.type):
            return to(x, *args, **options)
        return torch.empty_like(x, dtype=dtype, device=device_of(device)).copy_(x, non_blocking)

    return moved


def _unfused(attention):
    """Choosing a fused kernel needs CUDA's own code."""

    def attend(q, k, v, attn_mask=None, **options):
        if not q.is_cuda:
            return attention(q, k, v, attn_mask, **options)
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(q.dtype)
        return aten._scaled_dot_product_attention_math(q, k, v, attn_mask, **options)[0]

    return attend
