"""The output head, applied in chunks so that tokens x vocabulary is never held for a whole batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

CHUNK_LOGITS = 2**24  # 64 MiB in fp32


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

    def logits(self, hidden: Tensor) -> Tensor:
        """In fp32, with no gradient."""
        with torch.no_grad():
            if hidden.is_cpu and hidden.dtype == torch.float32 and torch.backends.mkldnn.is_available():
                # oneDNN is two to three times as fast as the default on the few rows of a decoding step.
                product = linear(hidden.to_mkldnn(), self.weight, self.bias).to_dense()
            else:
                product = linear(hidden, self.weight, self.bias).float()
            return self.transform.apply_(product)

    def chunks(self, count: int) -> Iterator[slice]:
        size = max(1, CHUNK_LOGITS // len(self.weight))
        return (slice(start, start + size) for start in range(0, count, size))

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return _TargetLogProbs.apply(hidden, self.weight, self.bias, targets, self.transform)


class _TargetLogProbs(torch.autograd.Function):
    """Keeps no logits for the backward pass, which computes each chunk again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
    ) -> Tensor:
        head = Head(weight, bias, transform)
        log_probs = hidden.new_empty(len(hidden), dtype=torch.float32)
        for chunk in head.chunks(len(hidden)):
            log_probs[chunk] = head.logits(hidden[chunk]).log_softmax(-1).gather(-1, targets[chunk, None])[:, 0]
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.transform = transform
        return log_probs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        head = Head(weight, bias, ctx.transform)
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for chunk in head.chunks(len(hidden)):
            logits = head.logits(hidden[chunk])
            # d log p(target) / d logits = one_hot(target) - p
            grad = logits.softmax(-1)
            grad[torch.arange(len(grad), device=grad.device), targets[chunk]] -= 1
            grad = grad.mul_(-upstream[chunk, None] * head.transform.slope(logits)).to(hidden.dtype)
            hidden_grad[chunk] = grad @ weight
            if weight_grad is not None and grad.dtype == torch.float32:
                weight_grad.addmm_(grad.T, hidden[chunk])
            elif weight_grad is not None:
                weight_grad += grad.T @ hidden[chunk]
            if bias_grad is not None:
                bias_grad += grad.sum(0)
        return hidden_grad, weight_grad, bias_grad, None, None
