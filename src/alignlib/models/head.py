"""The output head, applied in chunks so that tokens x vocabulary is never held for a whole batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from alignlib.models.kernels.accumulation import blank_gradient, own_gradient
from alignlib.models.kernels.matmul import product

CHUNK_LOGITS = 8_000_000  # just under the 32 MiB above which glibc maps fresh memory for every tensor
LARGER_ON_A_GPU = 4
KEPT_CHUNKS = 6  # for the backward pass, which computes any others again
SLICE = 4096  # tokens of the vocabulary, whose gradient fits a CPU's cache


def chunk_logits(device: torch.device) -> int:
    return CHUNK_LOGITS * (1 if device.type == "cpu" else LARGER_ON_A_GPU)


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's product: scaling (Cohere, Granite), then soft-capping (Gemma-2)."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def tempered(self, temperature: float) -> "LogitTransform":
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)

    def slope(self, transformed: Tensor) -> Tensor | float:
        return self.scale * (1 - (transformed / self.cap) ** 2) if self.cap else self.scale


@dataclass(frozen=True)
class Head:
    weight: Tensor  # [vocabulary, hidden]
    bias: Tensor | None
    transform: LogitTransform  # with the temperature folded in
    width: int | None = None  # the tokens that exist, where the layer is padded beyond them

    def narrowed(self, width: int | None) -> "Head":
        return replace(self, width=width or self.width)

    def detached(self) -> "Head":
        """It keeps the weights' memory after ZeRO-3 has taken them back."""
        return replace(self, weight=self.weight.detach(), bias=None if self.bias is None else self.bias.detach())

    def gradients(self, hidden: Tensor, needed: Sequence[bool]) -> "HeadGradients":
        weight = own_gradient(self.weight)
        if weight is None and needed[1]:
            weight = blank_gradient(self.weight)
        bias = torch.zeros_like(self.bias, dtype=torch.float32) if self.bias is not None and needed[2] else None
        return HeadGradients(self, hidden, torch.empty_like(hidden), weight, bias)

    def logits(self, hidden: Tensor) -> Tensor:
        """In fp32, with no gradient."""
        with torch.no_grad():
            weight, bias = self.weight[: self.width], None if self.bias is None else self.bias[: self.width]
            return self.transform.apply_(product(hidden, weight, bias).float())

    def chunks(self, count: int) -> Iterator[slice]:
        size = max(1, chunk_logits(self.weight.device) // len(self.weight))
        return (slice(start, start + size) for start in range(0, count, size))

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return _TargetLogProbs.apply(hidden, self.weight, self.bias, targets, self)


@dataclass
class HeadGradients:
    """From those of the head's product, a chunk at a time, to those of its input and its weights."""

    head: Head
    inputs: Tensor
    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None

    def add(self, chunk: slice, grad: Tensor) -> None:
        grad, width = grad.to(self.inputs.dtype), self.head.width
        inputs, size = self.inputs[chunk].T, SLICE if grad.is_cpu and grad.dtype == torch.float32 else grad.shape[1]
        slices = [slice(start, min(start + size, grad.shape[1])) for start in range(0, grad.shape[1], size)]
        self.hidden[chunk] = sum(product(grad[:, each], self.head.weight[each].T) for each in slices)  # type: ignore[assignment]
        for each in slices if self.weight is not None else ():
            self.weight[each].add_(product(grad[:, each].T, inputs))  # type: ignore[index]
        if self.bias is not None:
            self.bias[:width] += grad.sum(0)

    def result(self) -> tuple[Tensor | None, ...]:
        return self.hidden, None if self.weight is own_gradient(self.head.weight) else self.weight, self.bias


class _TargetLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head) -> Tensor:
        log_probs = hidden.new_empty(len(hidden), dtype=torch.float32)
        ctx.kept = []
        for chunk in head.chunks(len(hidden)):
            every = head.logits(hidden[chunk])
            torch.log_softmax(every, -1, out=every)
            log_probs[chunk] = every.gather(-1, targets[chunk, None])[:, 0]
            if hidden.requires_grad and len(ctx.kept) < KEPT_CHUNKS and not head.transform.cap:
                ctx.kept.append(every)
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.transform, ctx.width = head.transform, head.width
        return log_probs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        head = Head(weight, bias, ctx.transform, ctx.width)
        gradients = head.gradients(hidden, ctx.needs_input_grad)
        for chunk in head.chunks(len(hidden)):
            slope: Tensor | float
            if ctx.kept:
                grad, slope = ctx.kept.pop(0).exp_(), head.transform.scale
            else:
                logits = head.logits(hidden[chunk])
                grad, slope = logits.softmax(-1), head.transform.slope(logits)
            # d log p(target) / d logits = one_hot(target) - p
            grad[torch.arange(len(grad), device=grad.device), targets[chunk]] -= 1
            gradients.add(chunk, grad.mul_(-upstream[chunk, None] * slope))
        return *gradients.result(), None, None
