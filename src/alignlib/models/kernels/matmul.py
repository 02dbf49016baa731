"""Matrix products in fp32 on a CPU, by the faster of torch's default (MKL) and oneDNN.

oneDNN wins on a few rows, as in decoding. On AMD's processors it also wins on the output head, and on every product if
they have AVX-512, which MKL leaves unused there. The choice follows from the processor and the shapes, never from
timing, so that a run repeats exactly.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from alignlib.models.forwards import Forward, Stage, through, wrap_forward
from alignlib.models.kernels.accumulation import own_gradient

SMALLEST = 2**16  # elements in a matrix; below this, building a kernel for each shape costs more than it saves
MOST_PACKED = 2**30  # bytes of packed copies of weights
FEW_ROWS = 64  # up to this many rows, as in decoding, a product's time goes into reading the weight
HEAD_SIZED = 2**24  # elements in a weight as large as an output head

# These private operators are the ones that torch.compile emits.
# The public `to_mkldnn` copies each input and output, and cannot pack.
_ONEDNN = torch.ops.mkldnn
_AVAILABLE = hasattr(_ONEDNN, "_linear_pointwise") and hasattr(_ONEDNN, "_reorder_linear_weight")
_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_AMD = bool(torch.cpu.get_capabilities().get("sse4a"))  # no other maker's processors have SSE4a
_MKL_USES_FULL_WIDTH = not (_AMD and _AVX512)
_packed: list[dict[Any, Tensor]] = []  # for each open `packing`, the packed weights by their address and shape


def _suits(matrix: Tensor) -> bool:
    """Whether oneDNN is available, and worth using for a product with this matrix."""
    worthwhile = matrix.is_cpu and matrix.dtype == torch.float32 and matrix.numel() >= SMALLEST
    return worthwhile and _AVAILABLE and bool(torch.backends.mkldnn.enabled)


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias`: [..., in], [out, in] and [out] to [..., out]. It has no gradient."""
    if not (_suits(weight) or _suits(inputs)) or not inputs.numel():
        return linear(inputs, weight, bias)
    rows = inputs.numel() // inputs.shape[-1]
    head_on_amd = _AMD and weight.numel() >= HEAD_SIZED and weight.is_contiguous()
    if rows > FEW_ROWS and _MKL_USES_FULL_WIDTH and not head_on_amd:
        return linear(inputs, weight, bias)
    if rows <= FEW_ROWS and weight.numel() >= HEAD_SIZED and inputs.dim() == 2 and bias is None and not _AVX512:
        # With the operands swapped, the large weight is streamed through once and never rearranged.
        return _ONEDNN._linear_pointwise(weight, inputs, None, "none", [], "").T.contiguous()
    if _packed and rows <= FEW_ROWS:
        weight = _packed_copy(weight, rows)
    return _ONEDNN._linear_pointwise(inputs, weight, bias, "none", [], "")


def add_product_(total: Tensor, inputs: Tensor, weight: Tensor) -> None:
    """Adds `inputs @ weight.T` to `total`. Where it can, it makes no temporary of that size."""
    if total.dtype == weight.dtype and (_MKL_USES_FULL_WIDTH or not total.is_cpu):
        torch.addmm(total, inputs, weight.T, out=total)  # torch's `FlopCounterMode` would miss `addmm_`
    else:
        total.add_(product(inputs, weight))


def _packed_copy(weight: Tensor, rows: int) -> Tensor:
    """The weight in oneDNN's own memory order, or as it is once the copies have used up `MOST_PACKED`."""
    known, key = _packed[-1], (weight.data_ptr(), weight.shape, weight.stride())
    if key not in known:
        fits = 4 * sum(each.numel() for each in (*known.values(), weight)) <= MOST_PACKED
        known[key] = _ONEDNN._reorder_linear_weight(weight, rows) if fits else weight
    return known[key]


@contextmanager
def packing() -> Iterator[None]:
    """Keeps each weight packed in oneDNN's own memory order, for a block in which no weight changes.

    Otherwise every product packs its weight again, which on a few rows takes half of the time.
    """
    _packed.append({})
    try:
        yield
    finally:
        _packed.pop()


def use_fast_matmul(model: nn.Module) -> None:
    """Sends the model's plain linear layers through `product`, and lets them add to their gradients in place."""
    for layer in model.modules():
        if type(layer) in (nn.Linear, Conv1D):
            wrap_forward(layer, Stage.KERNEL, through(_forward, layer))


def _forward(layer: Any, plain: Forward, inputs: Tensor) -> Tensor:
    weight, transposed = layer.weight, isinstance(layer, Conv1D)
    if not _suits(weight):
        return plain(inputs)
    if not torch.is_grad_enabled():  # in decoding, autograd's own call would take as long as a small product
        return product(inputs, weight.T if transposed else weight, layer.bias)
    return _Linear.apply(inputs, weight, layer.bias, transposed)


class _Linear(torch.autograd.Function):
    """A linear layer whose products all go through `product`. GPT-2's `Conv1D` holds its weight `transposed`.

    It saves the weight itself and no view of it, so that ZeRO-3 can release it until the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        ctx.transposed, ctx.weight = transposed, weight  # under checkpointing, the saved one is another object
        return product(inputs, weight.T if transposed else weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), flat = ctx.saved_tensors, upstream.flatten(0, -2)
        gradients: list[Tensor | None] = [None] * 4
        if ctx.needs_input_grad[0]:
            gradients[0] = product(upstream, weight if ctx.transposed else weight.T)
        if ctx.needs_input_grad[1]:
            flat_inputs = inputs.flatten(0, -2)
            factors = (flat_inputs.T, flat.T) if ctx.transposed else (flat.T, flat_inputs.T)
            if (own := own_gradient(ctx.weight)) is None:
                gradients[1] = product(*factors)
            else:
                add_product_(own, *factors)
        if ctx.needs_input_grad[2]:
            gradients[2] = flat.sum(0)
        return tuple(gradients)
