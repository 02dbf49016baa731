"""A pretend CUDA device for a CPU-only torch. Call `install` before importing alignlib or DeepSpeed.

Tensors stay ordinary CPU tensors, so autograd, `param.data = ...`, fused AdamW and gloo all work. A mark on the
storage says which side a tensor is on. `.device` and `.is_cuda` report the mark, and a dispatch mode applies CUDA's
rules to every operator: no mixed devices, no host tensors in NCCL, and no waiting during a graph capture.

Only torch is patched. That cannot be undone, so the device needs a process of its own.
"""

import collections
import contextlib
import functools
import os
import sys
import types
from dataclasses import dataclass, field

import torch
import torch._dynamo  # it must see the original factories
import torch.nn.attention.flex_attention as flex
from torch import Tensor
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from support.pretend_gpu import IN_A_PASS

aten = torch.ops.aten
# Without CUDA_VISIBLE_DEVICES each rank of a node has a GPU, and sees them all.
_visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()
VISIBLE = _visible or range(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
CUDA = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % len(VISIBLE))
HOST, GPU = "host", "gpu"
EITHER = "either"  # a temporary that C++ made with another tensor's options, which do not carry the mark

_real_device, _real_to = torch._C.TensorBase.device.__get__, torch._C.TensorBase.to


# What the device has seen


@dataclass
class Observed:
    """What this process has done on the device since `clear`."""

    faults: list[str] = field(default_factory=list)  # each starts with its kind, such as "mixed devices: "
    counts: collections.Counter = field(default_factory=collections.Counter)  # of operators, kernels and bytes
    waits: collections.Counter = field(default_factory=collections.Counter)  # of the host, by cause and line
    on_fault: object = None  # called with each fault, as a worker may end with no clean-up

    def add_fault(self, kind, detail):
        self.faults.append(f"{kind}: {detail}")
        if self.on_fault:
            self.on_fault(self.faults[-1])

    def clear(self):
        for each in (self.faults, self.counts, self.waits):
            each.clear()


observed = Observed()
_state = types.SimpleNamespace(capturing=None, waiting_forbidden=False)


def _files_and_lines():
    """The call stack, innermost first."""
    frame = sys._getframe()
    while frame := frame.f_back:
        yield frame.f_code.co_filename, frame.f_lineno


def _caller():
    """The innermost line outside torch and this file."""
    skipped = ("/torch/", "/typing_extensions.py", __file__)  # torch wraps its deprecated functions with the second
    file, line = next(each for each in _files_and_lines() if not any(part in each[0] for part in skipped))
    return f"{file.split('site-packages/')[-1].split('src/')[-1]}:{line}"


def _refuse(kind, detail):
    """Raises as CUDA would. The fault is noted too, since the caller may catch the error and take another path."""
    observed.add_fault(kind, f"{detail}, at {_caller()}")
    raise RuntimeError(observed.faults[-1])


def _wait(cause):
    if _state.capturing:
        _refuse("wait", f"{cause} makes the host wait during a graph capture")
    if _state.waiting_forbidden:
        _refuse("wait", f"{cause} makes the host wait")
    observed.waits[f"{cause}, at {_caller()}"] += 1
    if _in_a_pass():
        observed.counts[f"{IN_A_PASS}{cause}, at {_caller()}"] += 1


def _in_a_pass():
    """Whether an engine is running micro-batches, forward or backward, or a classifier its rows."""
    frame = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_qualname in ("Engine.forward", "Engine.forward_backward", "Network.classify"):
            return True
    return False


@contextlib.contextmanager
def no_waiting():
    """Makes each wait of the host a fault, as `torch.cuda.set_sync_debug_mode("error")` does."""
    before, _state.waiting_forbidden = _state.waiting_forbidden, True
    try:
        yield
    finally:
        _state.waiting_forbidden = before


# Which side a tensor is on


def _storage(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    if _real_device(tensor).type == "cpu" and tensor.layout == torch.strided:
        return tensor.untyped_storage()
    return None


def _side(tensor):
    return getattr(_storage(tensor), "side", HOST)


def _mark(tensor, side):
    if (storage := _storage(tensor)) is not None:
        storage.side = side
    return tensor


def _side_of_device(device):
    if device is None:
        return None
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return HOST
    if device.index not in (None, CUDA.index):
        _refuse("mixed devices", f"the rank on {CUDA} asked for {device}")
    return GPU


def _tensors(values):
    """The tensors among an operator's arguments or results. torch's `tree_leaves` would take most of a tiny run."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


# CUDA's rules

INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
MATMULS = {aten.mm, aten.addmm, aten.bmm}
# The host needs a value, or the size of the result.
WAITING = {
    aten._local_scalar_dense,
    aten._unique2,
    aten.allclose,
    aten.bincount,
    aten.equal,
    aten.is_nonzero,
    aten.masked_select,
    aten.nonzero,
    aten.unique_consecutive,
    aten.unique_dim,
}
# Other operators accept a host tensor with no dimensions, as a scalar.
NO_HOST_SCALARS = {aten.cat, aten.stack, aten.searchsorted, aten.isin, aten.gather, aten.index_select}


class CudaRules(TorchDispatchMode):
    """Checks each operator's devices, marks its results, and records it during a graph capture."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled, and torch's wrapper would slow every operator

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = _tensors((*args, *kwargs.values()))
        storages = [_storage(tensor) for tensor in inputs]
        sides = [getattr(storage, "side", HOST) for storage in storages]
        on_host = [tensor for tensor, side in zip(inputs, sides, strict=True) if side == HOST]
        if func.namespace == "c10d":
            _check_collective(func, on_host)
            return func(*args, **kwargs)
        if GPU in sides:
            _check_operator(func, args, kwargs, sides, on_host)

        result = func(*args, **kwargs)

        result_side = _side_of_result(func, sides, on_host)
        settled = [storage for storage, side in zip(storages, sides, strict=True) if side != EITHER]
        for tensor in _tensors([result]):
            storage = _storage(tensor)
            if storage is not None and not any(storage is each for each in settled):
                storage.side = result_side
        if _state.capturing and result_side != HOST and not func.is_view:
            _state.capturing.operators.append((func, args, kwargs, result))
        return result


def _check_collective(func, on_host):
    if func.overloadpacket.__name__ == "barrier":  # its tensor is made in C++
        return
    observed.counts["collectives"] += 1
    if on_host:
        _refuse("host tensor in a collective", f"NCCL cannot run {func} on the CPU")


def _check_operator(func, args, kwargs, sides, on_host):
    """For an operator with an input on the GPU. `sides` has the side of each input."""
    operator = func.overloadpacket
    if operator is aten.set_:
        return
    if operator is aten.copy_ and on_host:
        if sides[0] == HOST:
            observed.counts["bytes copied to the host"] += args[0].nbytes
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
        if _state.capturing or not non_blocking:
            _wait(f"a blocking copy to the {sides[0]}")
        return
    if operator in INDEXING and sides[0] != HOST:  # the indices may be on the host, but not the values
        if any(_side(index) == HOST or index.dtype == torch.bool for index in _tensors(args[1])):
            _wait("indexing by a list or a mask")
        on_host = [value for value in _tensors(args[2:]) if _side(value) == HOST]
    writes_to_host = sides[0] == HOST and func._schema.is_mutable
    if writes_to_host or any(tensor.dim() or operator in NO_HOST_SCALARS for tensor in on_host):
        _refuse("mixed devices", f"{func} got tensors on {sides}")
    if operator in WAITING or (func is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None):
        _wait(operator.__name__)
    if operator in MATMULS:
        observed.counts[f"matmuls in {args[0].dtype}"] += 1


def _side_of_result(func, sides, on_host):
    if GPU in sides:
        return GPU
    if func.overloadpacket is aten.lift_fresh or any(tensor.dim() for tensor in on_host):
        return HOST
    # Autograd's own formulas combine host scalars with temporaries that belong on the GPU.
    in_backward = torch._C._current_graph_task_id() != -1
    return HOST if on_host and not in_backward else EITHER


# Making and moving tensors


class Move(torch.autograd.Function):
    """A copy to the other side, whose gradient is copied back."""

    @staticmethod
    def forward(ctx, tensor, side):
        ctx.origin = _side(tensor)
        return _mark(tensor.clone(), side)

    @staticmethod
    def backward(ctx, gradient):
        return _mark(gradient.clone(), ctx.origin), None


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    # A bare index names a GPU, which a CPU-only torch would not parse.
    if args and type(args[0]) is int:
        args = (torch.device("cuda", args[0]), *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = torch.device("cuda", kwargs["device"])
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    if tensor.is_meta or (device is not None and device.type == "meta"):
        return _real_to(tensor, *args, **kwargs)
    side, result = _side_of_device(device), _real_to(tensor, dtype or tensor.dtype, copy=copy)
    if side is None or _side(result) == side:
        return result
    if getattr(_storage(result), "was_pinned", False):
        observed.counts["bytes copied from pinned memory"] += result.nbytes
    if _state.capturing or not non_blocking:
        _wait(f"a blocking copy to the {side}")
    if side == HOST and _side(result) == GPU:
        observed.counts["bytes copied to the host"] += result.nbytes
    return Move.apply(result, side)


def _factory(make, inherits=False, copies=False):
    """Wraps a function that makes a tensor. It `inherits` its first argument's device, or `copies` Python data."""

    @functools.wraps(make)
    def wrapper(*args, **kwargs):
        device = kwargs.get("device")
        asked = _side_of_device(device)
        side = asked or (_side(args[0]) if inherits else HOST)
        pinned = kwargs.pop("pin_memory", None)
        if asked == GPU:
            kwargs["device"] = "cpu"
        if copies and args and isinstance(args[-1], Tensor):  # the result may share its storage, and so its mark
            return make(*args, **kwargs).to(args[0].device if device is None else device)
        if copies and side == GPU:
            _wait("a blocking copy to the gpu")
        made = _mark(make(*args, **kwargs), side)
        if pinned:
            _storage(made).was_pinned = True
        return made

    return wrapper


def _tolist(tensor):
    if _side(tensor) == GPU:
        _wait("tolist")
    with _disable_current_modes():
        return torch._C.TensorBase.tolist(tensor)


def _numpy(tensor, *, force=False):
    if _side(tensor) == GPU:
        if not force:
            _refuse("mixed devices", "numpy cannot read a tensor on the GPU")
        tensor = tensor.cpu()
    with _disable_current_modes():
        return torch._C.TensorBase.numpy(tensor, force=force)


# Graphs, streams and FlexAttention


class CUDAGraph:
    """Replays the recorded operators on the recorded tensors: no Python runs again, and outputs are overwritten."""

    def __init__(self):
        self.operators = []

    def capture_begin(self, **_):
        observed.counts["graph captures"] += 1
        _state.capturing = self

    def capture_end(self):
        _state.capturing = None

    def replay(self):
        observed.counts["graph replays"] += 1
        with _disable_current_modes(), torch.no_grad():
            for func, args, kwargs, recorded in self.operators:
                for old, new in zip(_tensors([recorded]), _tensors([func(*args, **kwargs)]), strict=True):
                    if old is not new:
                        old.copy_(new)


class Stream:
    """Stands for a stream or an event. All work is done at once, so only the host's wait is noted."""

    cuda_stream, device = 0, CUDA

    def __init__(self, *_, **__): ...
    def wait_stream(self, _): ...
    def wait_event(self, _): ...
    def record(self, *_): ...
    def wait(self, *_): ...

    def query(self):
        return True

    def elapsed_time(self, _):
        return 1.0

    def synchronize(self):
        _wait("synchronize")


def _flex_attention(query, key, value, score_mod=None, block_mask=None, scale=None, enable_gqa=False):
    """Attention over [rows, heads, tokens, size]. Like the Triton kernel, it reads only the listed blocks."""
    if query.shape[-1] < 16:
        raise NotImplementedError("NYI: embedding dimension of the query, key, and value must be at least 16")
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise ValueError("Expect query and key/value to have the same number of heads")
    if block_mask.seq_lengths != (query.shape[2], key.shape[2]):
        raise ValueError(f"block_mask was made for the lengths {block_mask.seq_lengths}")
    if any("/transformers/" in file for file, _ in _files_and_lines()):  # and so not in a self-check
        observed.counts["FlexAttention calls in a model"] += 1
    rows = torch.arange(len(query), device=query.device)[:, None, None, None]
    queries = torch.arange(query.shape[2], device=query.device)[:, None]
    keys = torch.arange(key.shape[2], device=query.device)
    query_block, key_block = block_mask.BLOCK_SIZE

    def listed(counts, indices):
        """[rows, 1, queries, keys]: whether the key's block is in the first `counts` of the query's `indices`."""
        used = torch.arange(indices.shape[-1], device=query.device) < counts[..., None]
        blocks = torch.arange(-(-key.shape[2] // key_block), device=query.device)
        is_listed = (used[..., None] & (indices[..., None] == blocks)).any(-2)
        return is_listed[:, :, queries // query_block, keys // key_block]

    visible = listed(block_mask.kv_num_blocks, block_mask.kv_indices) & block_mask.mask_mod(rows, 0, queries, keys)
    if block_mask.full_kv_num_blocks is not None:  # the kernel skips the mask in these
        visible |= listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = query.float() @ key.float().mT * (scale or query.shape[-1] ** -0.5)
    if score_mod:
        scores = score_mod(scores, 0, 0, queries, keys)
    return scores.masked_fill(~visible, -torch.inf).softmax(-1).to(value.dtype) @ value


# Products into fp32, for which torch has no CPU kernel

_kernels = torch.library.Library("aten", "IMPL")


def _mm_into_fp32(left, right, out_dtype):
    if not (_side(left) == _side(right) == GPU):
        raise NotImplementedError("Could not run 'aten::mm.dtype' with arguments from the 'CPU' backend.")
    if left.dtype != right.dtype or out_dtype != torch.float32:
        raise RuntimeError("input dtypes must be the same, and out_dtype must be fp32 for fp16/bf16 inputs")
    observed.counts["products into fp32"] += 1
    return left.float() @ right.float()


def _addmm_into_fp32(added, left, right, out_dtype, *, beta=1, alpha=1, out):
    if out.dtype != out_dtype:
        raise RuntimeError("out_dtype must be the same as the dtype of the provided out tensor")
    return out.copy_(beta * added + alpha * _mm_into_fp32(left, right, out_dtype))


# Installing


def install():
    """Gives this process a pretend H100, and NCCL played by gloo."""
    os.environ["DS_ACCELERATOR"] = "cuda"
    _patch_tensors()
    _patch_cuda()
    _patch_distributed()
    _kernels.impl("mm.dtype", _mm_into_fp32, "CPU")
    _kernels.impl("addmm.dtype_out", _addmm_into_fp32, "CPU")
    torch.compile = lambda function=None, **_: function or (lambda inner: inner)  # Inductor would need a real GPU
    flex.flex_attention = _flex_attention
    CudaRules().__enter__()


def _patch_tensors():
    _device_constructors()  # cached, so that `with torch.device("meta")` goes on knowing the originals
    Tensor.device = property(lambda tensor: CUDA if _side(tensor) == GPU else _real_device(tensor))
    Tensor.is_cuda = property(lambda tensor: _side(tensor) == GPU)
    Tensor.is_cpu = property(lambda tensor: tensor.device.type == "cpu")
    Tensor.to, Tensor.tolist, Tensor.numpy = _to, _tolist, _numpy
    Tensor.cpu = lambda tensor: tensor.to("cpu")
    Tensor.cuda = lambda tensor, device=None, **options: tensor.to(CUDA if device is None else device, **options)
    Tensor.pin_memory = lambda tensor, *_, **__: tensor
    Tensor.is_pinned = lambda *_: True
    Tensor.record_stream = lambda *_: None
    filled = ("empty", "zeros", "ones", "full")
    for name in (*filled, "empty_strided", "arange", "linspace", "eye", "rand", "randn", "randint", "randperm"):
        setattr(torch, name, _factory(getattr(torch, name)))
    for name in (*filled, "rand", "randn"):
        setattr(torch, f"{name}_like", _factory(getattr(torch, f"{name}_like"), inherits=True))
    for name in filled:
        setattr(Tensor, f"new_{name}", _factory(getattr(Tensor, f"new_{name}"), inherits=True))
    torch.tensor = _factory(torch.tensor, copies=True)
    torch.as_tensor = _factory(torch.as_tensor, copies=True)
    Tensor.new_tensor = _factory(Tensor.new_tensor, inherits=True, copies=True)


def _patch_cuda():
    histogram = torch.histc  # only CUDA's takes integers
    torch.histc = lambda values, *args, **kwargs: histogram(values.double(), *args, **kwargs).to(values.dtype)
    card = types.SimpleNamespace(name="Pretend H100", total_memory=80 * 2**30, major=9, minor=0)
    card.memory_clock_rate, card.memory_bus_width = 2_619_000, 5120  # by which transformers picks the experts' kernel
    card.uuid = f"GPU-{VISIBLE[CUDA.index]}"
    answers = {
        "is_available": True,
        "device_count": len(VISIBLE),
        "current_device": CUDA.index,
        "is_bf16_supported": True,
        "get_device_properties": card,
        "get_device_capability": (card.major, card.minor),
        "get_device_name": card.name,
        "current_stream": Stream(),
        "default_stream": Stream(),
        "stream": contextlib.nullcontext(),
        "get_rng_state": torch.get_rng_state(),  # random numbers come from the CPU's generator
        "memory_stats": {},
        "mem_get_info": (card.total_memory, card.total_memory),
    }
    answers |= dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), 0)
    answers |= dict.fromkeys(("_lazy_init", "set_device", "manual_seed", "manual_seed_all", "set_rng_state"))
    answers |= dict.fromkeys(("empty_cache", "reset_peak_memory_stats", "set_per_process_memory_fraction"))
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.is_current_stream_capturing = lambda: _state.capturing is not None
    torch.cuda.synchronize = lambda *_: _wait("synchronize")
    torch.cuda.set_sync_debug_mode = lambda mode: setattr(_state, "waiting_forbidden", mode == "error")
    torch.cuda.Stream = torch.cuda.Event = Stream
    torch.cuda.CUDAGraph, torch.cuda.graph_pool_handle = CUDAGraph, lambda: (0, 1)
    torch.cuda.nccl.version = lambda: (2, 29, 0)
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: None
    torch._C._cuda_getCurrentRawStream = lambda *_: 0  # bitsandbytes reads it on import


def _patch_distributed():
    start = torch.distributed.init_process_group
    torch.distributed.init_process_group = lambda backend=None, **options: start("gloo", **options)
    torch.distributed.get_backend = lambda *_: "nccl"  # or DeepSpeed would stage tensors on the host
    torch.distributed.distributed_c10d._get_object_coll_device = lambda *_: CUDA
