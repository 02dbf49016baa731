"""The output head's linear layer, forward and backward, a chunk of tokens at a time.

`Projection` is all that the head knows of the kernels. Its output is in fp32 whatever the weights' precision. On a CPU
it chooses the faster library for the products, and adds to the weight's gradient in place.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from alignlib.models.kernels.accumulation import blank_gradient, hand_over, own_gradient
from alignlib.models.kernels.fp32_products import add_fp32_product_, fp32_product
from alignlib.models.kernels.matmul import product

SLICE = 4096  # tokens of the vocabulary, few enough that their gradient fits a CPU's cache


class Gradients(NamedTuple):
    """What autograd is given for a projection. None means not needed, or already added in place."""

    hidden: Tensor  # [tokens, hidden]
    weight: Tensor | None  # [vocabulary, hidden]
    bias: Tensor | None  # [vocabulary]


@dataclass(frozen=True)
class Projection:
    """`hidden @ weight.T + bias`, with its gradients found by hand. A `Head` makes it."""

    weight: Tensor  # [vocabulary, hidden]
    bias: Tensor | None  # [vocabulary]
    width: int | None  # only the first so many tokens of the vocabulary are used; None uses all

    def __call__(self, hidden: Tensor) -> Tensor:
        """[tokens, hidden] to [tokens, width], in fp32. It has no gradient, so call it under `no_grad`."""
        bias = None if self.bias is None else self.bias[: self.width]
        return fp32_product(hidden, self.weight[: self.width], bias)

    def start_backward(self, hidden: Tensor, needed: Sequence[bool]) -> "GradientSum":
        """Starts the gradients for `hidden`, [tokens, hidden]. `needed` has a flag for it, the weight and the bias."""
        weight = own_gradient(self.weight)
        if weight is None and needed[1]:
            weight = blank_gradient(self.weight)
        bias = None
        if self.bias is not None and needed[2]:
            bias = torch.zeros_like(self.bias, dtype=torch.float32)
        return GradientSum(self, hidden, Gradients(torch.empty_like(hidden), weight, bias))

    def scaled(self, gradients: Gradients, factor: Tensor) -> Gradients:
        """Multiplies gradients that were found during the forward pass by a scalar. It uses them up."""
        hidden, weight, bias = gradients
        return Gradients(
            hidden.mul_(factor),
            None if weight is None else hand_over(self.weight, weight, factor),
            None if bias is None else bias.mul_(factor),
        )


@dataclass(frozen=True)
class GradientSum:
    """The backward pass of a `Projection`, which is fed the gradient of its output a chunk at a time."""

    projection: Projection
    inputs: Tensor  # [tokens, hidden]
    totals: Gradients

    def add(self, chunk: slice, grad: Tensor) -> None:
        """`grad`, [tokens in the chunk, width], is the gradient of the output for those tokens."""
        hidden, weight, bias = self.totals
        width = grad.shape[1]
        if bias is not None:
            bias[:width] += grad.sum(0)
        grad = grad.to(self.inputs.dtype)
        size = SLICE if grad.is_cpu and grad.dtype == torch.float32 else width
        slices = [slice(start, min(start + size, width)) for start in range(0, width, size)]
        hidden[chunk] = sum(product(grad[:, each], self.projection.weight[each].T) for each in slices)  # type: ignore[assignment]
        if weight is not None:
            inputs = self.inputs[chunk].T
            for each in slices:
                add_fp32_product_(weight[each], grad[:, each].T, inputs)

    def result(self) -> Gradients:
        """The gradients, once every chunk has been added."""
        added_in_place = self.totals.weight is own_gradient(self.projection.weight)
        return self.totals._replace(weight=None) if added_in_place else self.totals
