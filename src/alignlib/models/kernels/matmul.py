"""Matrix products through oneDNN, which on AMD processors is up to three times as fast as torch's default in fp32."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

SMALLEST = 2**16  # weights in a matrix; below this, building a kernel for each shape costs more than it saves
MOST_PACKED = 2**30  # bytes
FEW_ROWS = 64
HEAD_SIZED = 2**24

# The operators that torch.compile emits. The public `to_mkldnn` copies each input and output, and cannot pack.
_ONEDNN = torch.ops.mkldnn
_AVAILABLE = hasattr(_ONEDNN, "_linear_pointwise") and hasattr(_ONEDNN, "_reorder_linear_weight")
# Without AVX-512 it has a fast kernel only for operands that are packed or lie row by row.
_ANY_STRIDES = torch.backends.cpu.get_cpu_capability() == "AVX512"
_packed: list[dict[Any, Tensor]] = []  # by the weight's address and shape, while packing is on


def _suits(weight: Tensor) -> bool:
    on_cpu = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= SMALLEST
    return on_cpu and _AVAILABLE and bool(torch.backends.mkldnn.enabled)


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inputs @ weight.T + bias, with no gradient."""
    if not (_suits(weight) or _suits(inputs)) or not inputs.numel():
        return linear(inputs, weight, bias)
    rows = inputs.numel() // inputs.shape[-1]
    if rows <= FEW_ROWS and weight.numel() >= HEAD_SIZED and inputs.dim() == 2 and bias is None and not _ANY_STRIDES:
        return _ONEDNN._linear_pointwise(weight, inputs, None, "none", [], "").T.contiguous()  # streams the weight
    if _packed and rows <= FEW_ROWS:
        known, key = _packed[-1], (weight.data_ptr(), weight.shape, weight.stride())
        if key not in known:
            fits = 4 * sum(each.numel() for each in (*known.values(), weight)) <= MOST_PACKED
            known[key] = _ONEDNN._reorder_linear_weight(weight, rows) if fits else weight
        weight = known[key]
    elif rows > FEW_ROWS and not (_ANY_STRIDES or (inputs.is_contiguous() and weight.is_contiguous())):
        return linear(inputs, weight, bias)
    return _ONEDNN._linear_pointwise(inputs, weight, bias, "none", [], "")


@contextmanager
def packing() -> Iterator[None]:
    """While no weight changes, each is rearranged for the kernel once. On a few rows that is half of a product."""
    _packed.append({})
    try:
        yield
    finally:
        _packed.pop()


def use_fast_matmul(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) in (nn.Linear, Conv1D):
            layer.forward = partial(_forward, layer, layer.forward)  # type: ignore[method-assign]


def _forward(layer: Any, plain: Any, inputs: Tensor) -> Tensor:
    if not _suits(layer.weight):
        return plain(inputs)
    return _Linear.apply(inputs, layer.weight, layer.bias, isinstance(layer, Conv1D))


class _Linear(torch.autograd.Function):
    """Saves the weight itself and no view of it, so that ZeRO-3 can take it back until the backward pass."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        ctx.transposed = transposed
        return product(inputs, weight.T if transposed else weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), flat = ctx.saved_tensors, upstream.flatten(0, -2)
        gradients: list[Tensor | None] = [None] * 4
        if ctx.needs_input_grad[0]:
            gradients[0] = product(upstream, weight if ctx.transposed else weight.T)
        if ctx.needs_input_grad[1]:
            sides = flat.T, inputs.flatten(0, -2).T
            gradients[1] = product(*(sides[::-1] if ctx.transposed else sides))
        if ctx.needs_input_grad[2]:
            gradients[2] = flat.sum(0)
        return tuple(gradients)
