"""Products of bf16 or fp16 matrices whose results are never rounded to that precision. They have no gradient.

bf16 keeps 8 bits, so a logit near 100 would be off by up to 0.25, and a probability by more than PPO's clip allows.
CUDA can write a product's fp32 sums as they are. Elsewhere the operands are widened to fp32, which gives the same.
"""

import functools

import torch
from torch import Tensor

from alignlib.models.kernels.matmul import add_product_, product
from alignlib.models.kernels.self_check import agrees

WIDENED = 2**21  # elements of a matrix that are widened at a time, few enough to stay in a CPU's cache


def fp32_product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias` in fp32: [rows, in], [out, in] and [out] to [rows, out]."""
    if weight.dtype == torch.float32:
        return product(inputs, weight, bias)
    result = (_direct if writes_fp32(weight.dtype, weight.device) else _widened)(inputs, weight)
    return result if bias is None else result.add_(bias)


def add_fp32_product_(total: Tensor, inputs: Tensor, weight: Tensor) -> None:
    """Adds `inputs @ weight.T` to the fp32 `total`. On a GPU that is one kernel, with no temporary of its size."""
    if writes_fp32(weight.dtype, weight.device):
        _add_directly_(total, inputs, weight)
    else:
        add_product_(total, inputs, weight)


@functools.cache
def writes_fp32(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the device multiplies half-precision matrices straight into fp32.

    The first call for a GPU runs a self-check, which makes the host wait, so `Network` makes it before any pass.
    """
    if device.type != "cuda" or dtype == torch.float32:
        return False
    generator = torch.Generator().manual_seed(0)
    inputs, weight = (torch.randn(rows, 64, generator=generator).to(device, dtype) for rows in (24, 40))

    def fast() -> list[Tensor]:
        total = torch.ones(24, 40, dtype=torch.float32, device=device)
        _add_directly_(total, inputs, weight)
        return [_direct(inputs, weight), total]

    return agrees("The head's product into fp32", fast, lambda: [plain := _widened(inputs, weight), plain + 1])


def _direct(inputs: Tensor, weight: Tensor) -> Tensor:
    return torch.mm(inputs, weight.T, out_dtype=torch.float32)


def _add_directly_(total: Tensor, inputs: Tensor, weight: Tensor) -> None:
    torch.addmm(total, inputs, weight.T, out_dtype=torch.float32, out=total)


def _widened(inputs: Tensor, weight: Tensor) -> Tensor:
    """A slice of the weight at a time, since an fp32 copy of a whole head would take gigabytes."""
    result = inputs.new_empty((len(inputs), len(weight)), dtype=torch.float32)
    inputs, size = inputs.float(), max(1, WIDENED // weight.shape[1])
    for columns, part in zip(result.split(size, dim=1), weight.split(size), strict=True):
        columns.copy_(product(inputs, part.float()))
    return result
