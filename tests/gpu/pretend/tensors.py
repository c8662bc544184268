"""Tensors that say they are on a GPU, and the state of the cards that they are on."""

import sys
import threading
import weakref
from collections import Counter, defaultdict
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
CPU = torch.device("cpu")

_WAITING = {
    *(aten._local_scalar_dense, aten.nonzero, aten.is_nonzero, aten.equal, aten.allclose),
    *(aten.masked_select, aten._unique2, aten.bincount),
    *(aten._linalg_eigh, aten._linalg_svd, aten._linalg_check_errors),
}
"""Operators whose result, or its shape, the host has to read."""

_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_PRODUCTS = {aten.mm, aten.bmm, aten.mv, aten.dot}


class _Thread(threading.local):
    device = 0
    graph = None
    """The one that is being recorded."""


THREAD = _Thread()


class Cards:
    def __init__(self):
        self.count, self.memory = 4, 8 << 30
        self.broken = set()
        """The numbers of those on which nothing can be allocated."""
        self.live, self.reserved = Counter(), Counter()
        self.waits = []
        """What made the host wait, and where, each time that it did."""
        self.refuses_waits = False
        self.replays = self.emptied = 0
        self._storages = set()
        self._copies = defaultdict(list)
        self._lock = threading.RLock()

    def allocate(self, storage, device):
        key, size = storage._cdata, storage.nbytes()
        with self._lock:
            if key in self._storages:
                return
            if device.index in self.broken:
                raise torch.AcceleratorError("CUDA error: out of memory")
            if self.live[device] + size > self.memory:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
            self._storages.add(key)
            self.live[device] += size
            self.reserved[device] = max(self.reserved[device], self.live[device])
        weakref.finalize(storage, self._free, key, size, device)

    def _free(self, key, size, device):
        with self._lock:
            self._storages.discard(key)
            self.live[device] -= size

    def empty_cache(self):
        with self._lock:
            self.emptied += 1
            self.reserved = self.live.copy()

    def queue(self, device, copy):
        """`copy` is called once the host has waited for it."""
        with self._lock:
            self._copies[device].append(copy)

    def mark(self, device):
        """What finishes the copies that have been queued so far."""
        earlier = list(self._copies[device])

        def finish():
            with self._lock:
                for copy in earlier:
                    if copy in self._copies[device]:
                        self._copies[device].remove(copy)
                        copy()

        return finish

    def wait(self, cause, device):
        self.waits.append(f"{cause} at {_caller()}")
        if self.refuses_waits or THREAD.graph:
            raise RuntimeError(f"called a synchronizing CUDA operation: {self.waits[-1]}")
        self.mark(device)()


CARDS = Cards()


def _caller():
    frame = sys._getframe()
    while {"torch", "pretend"} & set(Path(frame.f_code.co_filename).parts):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def device_of(name=None):
    """A device with its index, which by default is the thread's current one."""
    if isinstance(name, int):
        return torch.device("cuda", name)
    device = torch.device("cuda" if name is None else name)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", THREAD.device)
    return device


def launch(work, written=()):
    """Run a kernel, which returns new tensors or changes those in `written`."""
    if THREAD.graph:
        return THREAD.graph.record(work, written)
    return work()


class PretendTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host, device):
        CARDS.allocate(host.untyped_storage(), device)
        self = cls._make_wrapper_subclass(
            cls,
            host.shape,
            strides=host.stride(),
            storage_offset=host.storage_offset(),
            dtype=host.dtype,
            device=device,
        )
        self.host = host
        return self

    def __repr__(self):
        return f"PretendTensor({self.host}, {self.device})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy) if isinstance(self, torch.nn.Parameter) else copy

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def numpy(self, **_):
        raise TypeError(f"can't convert {self.device} device type tensor to numpy")

    def new_tensor(self, data, **options):
        return torch.tensor(data, **{"dtype": self.dtype, "device": self.device} | options)

    @classmethod
    def __torch_dispatch__(cls, op, _, args=(), kwargs=None):
        return _dispatch(op, args, dict(kwargs or {}))


def _dispatch(op, args, kwargs):
    name = op.overloadpacket
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    target = source = next(each.device for each in tensors if isinstance(each, PretendTensor))
    if kwargs.get("device") is not None:
        target, kwargs["device"] = device_of(kwargs["device"]), CPU
    kwargs.pop("pin_memory", None)
    host_args, host_kwargs = tree_map_only(PretendTensor, lambda x: x.host, (args, kwargs))

    def work():
        return _compute(op, host_args, host_kwargs)

    if name is aten._to_copy and target == CPU:
        return _dispatch(aten.copy_.default, (work(), args[0], kwargs.get("non_blocking")), {})
    if name is aten.copy_:
        non_blocking = bool(args[2:] and args[2])
        if args[0].is_cpu:
            return _copy_to_host(args[0], args[1], non_blocking)
        if args[1].is_cpu and args[1].ndim:
            _watch_copy_from_host(args[1], source, non_blocking)
    else:
        _check_operands(op, args, tensors, source)

    written = [
        args[number] if number < len(args) else kwargs[argument.name]
        for number, argument in enumerate(op._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    changed = [each for each in tree_leaves(written) if isinstance(each, PretendTensor)]
    reshapes = op.is_view or torch.Tag.inplace_view in op.tags
    result = work() if reshapes else launch(work, [each.host for each in changed])
    for each in changed:
        if (each.shape, each.stride()) != (each.host.shape, each.host.stride()):
            each.data = PretendTensor(each.host, source)
    if written and op._schema.returns:
        return written[0] if len(written) == 1 else tuple(written)
    if target == CPU:
        return result
    return tree_map_only(torch.Tensor, lambda host: PretendTensor(host, target), result)


def _compute(op, args, kwargs):
    """On the CPU, which lacks a few of CUDA's operators."""
    if op is aten.mm.dtype:
        return args[0].float() @ args[1].float()
    if op.overloadpacket is aten.histc:
        return op(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    return with_garbage(op, op(*args, **kwargs))


def with_garbage(op, result):
    if "empty" in op.__name__ and result.is_floating_point():
        result.fill_(torch.nan)
    return result


def _check_operands(op, args, tensors, device):
    name = op.overloadpacket
    indices = [each for each in args[1] if each is not None] if name in _INDEXING else []
    if name in _WAITING or any(each.is_cpu or each.dtype == torch.bool for each in indices):
        CARDS.wait(name, device)
    for each in tensors:
        may_be_on_host = each.ndim == 0 or any(each is index for index in indices)
        if each.device != device and not (each.is_cpu and may_be_on_host):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {op} found {device} and "
                f"{each.device}"
            )
    if name in _PRODUCTS and not args[0].is_floating_point():
        raise RuntimeError(f"{op} is not implemented for {args[0].dtype} on CUDA")


def _copy_to_host(host, tensor, non_blocking):
    if not non_blocking:
        CARDS.wait("a blocking copy", tensor.device)
        return host.copy_(tensor.host)
    values = tensor.host.clone()
    CARDS.queue(tensor.device, lambda: host.copy_(values))
    return host.fill_(torch.nan if host.is_floating_point() else 113)


def _watch_copy_from_host(host, device, non_blocking):
    if not non_blocking:
        CARDS.wait("a blocking copy", device)
        return
    sent = host.clone()

    def check():
        message = "A buffer on the host changed while it was being copied."
        torch.testing.assert_close(host, sent, equal_nan=True, msg=message)

    CARDS.queue(device, check)
