"""The output head, applied in chunks so that a [tokens, vocabulary] tensor is never held for a whole batch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from alignlib.models.kernels.projection import Projection

CHUNK_LOGITS = 8_000_000  # in fp32, just under the 32 MiB above which glibc maps fresh memory for every tensor
KEPT_CHUNKS = 6
# Each chunk reads and rewrites the head's whole fp32 gradient. On paper that takes a GPU as long as the products of
# some 300 rows do, so a chunk needs several times as many: 1 GiB of logits is 1,024 rows of the largest vocabularies.
GPU_CHUNK_LOGITS = 2**28
GPU_TILE = 128  # rows; a matrix product on a GPU pays for whole tiles
GPU_PIECES = 8  # of a chunk, for a loss on logits, which holds about ten tensors of the size that it is given


class Chunking(NamedTuple):
    """How the head divides a micro-batch's targets. A row of logits takes 4 bytes for each token of the vocabulary."""

    rows: int  # the most targets in one chunk
    kept: int  # the chunks whose log-probs are kept for the backward pass, which computes any others again
    loss_rows: int  # the most targets that a loss on two models' logits is given at once


def chunking(vocabulary: int, device_type: str) -> Chunking:
    """The chunks for a head of `vocabulary` tokens on a `cpu` or a `cuda` device. It needs no weights."""
    if device_type == "cpu":
        rows = max(1, CHUNK_LOGITS // vocabulary)
        return Chunking(rows, KEPT_CHUNKS, loss_rows=rows)
    rows = max(1, GPU_CHUNK_LOGITS // vocabulary // GPU_TILE) * GPU_TILE
    return Chunking(rows, kept=1, loss_rows=rows // GPU_PIECES)


def spans(start: int, stop: int, size: int) -> Iterator[slice]:
    """Splits a range into slices of at most `size`."""
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


@dataclass(frozen=True)
class LogitTransform:
    """What a model does after its head's linear layer: scaling (Cohere, Granite), then soft-capping (Gemma-2).

    With a cap, logits = cap * tanh(scale * x / cap). `Network.measure_logit_transform` finds a model's own.
    """

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        """Transforms the linear layer's output in place, and returns it."""
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def tempered(self, temperature: float) -> "LogitTransform":
        """This transform followed by a division by the temperature."""
        return LogitTransform(self.scale / temperature, self.cap / temperature if self.cap else None)

    def slope(self, transformed: Tensor) -> Tensor | float:
        """The transform's derivative at each logit, given its result there."""
        return (transformed / self.cap).square_().neg_().add_(1).mul_(self.scale) if self.cap else self.scale


@dataclass(frozen=True)
class Head:
    """The map from final hidden states to logits, at one temperature. `Network.head` makes it."""

    weight: Tensor  # [vocabulary, hidden]
    bias: Tensor | None  # [vocabulary]
    transform: LogitTransform  # with the temperature folded in
    width: int | None = None  # the number of real tokens, to leave out the layer's padding; None keeps every row

    @property
    def projection(self) -> Projection:
        """The linear layer alone, before the transform."""
        return Projection(self.weight, self.bias, self.width)

    @property
    def chunking(self) -> Chunking:
        return chunking(len(self.weight), self.weight.device.type)

    def narrowed(self, width: int | None) -> "Head":
        """The head over the first `width` tokens. None leaves it as it is."""
        return replace(self, width=width or self.width)

    def detached(self) -> "Head":
        """The head with no gradient. It keeps the weights' memory alive after ZeRO-3 has released them."""
        return replace(self, weight=self.weight.detach(), bias=None if self.bias is None else self.bias.detach())

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, hidden] to [tokens, width], in fp32 and with no gradient."""
        with torch.no_grad():
            return self.transform.apply_(self.projection(hidden))

    def chunks(self, count: int) -> Iterator[slice]:
        """Splits `count` tokens into chunks of the size that suits the device."""
        return spans(0, count, self.chunking.rows)

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The log-probability of each target: [tokens, hidden] and [tokens] to [tokens], in fp32, with a gradient."""
        return _TargetLogProbs.apply(hidden, self.weight, self.bias, targets, self)


class _TargetLogProbs(torch.autograd.Function):
    """log_softmax(logits)[target], a chunk at a time in both passes."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head) -> Tensor:
        target_log_probs = hidden.new_empty(len(hidden), dtype=torch.float32)
        # A cap's slope needs the logits themselves, which log-probs do not give back.
        keeps_chunks = hidden.requires_grad and not head.transform.cap
        ctx.kept = []
        for chunk in head.chunks(len(hidden)):
            log_probs = head.logits(hidden[chunk])
            torch.log_softmax(log_probs, -1, out=log_probs)
            target_log_probs[chunk] = log_probs.gather(-1, targets[chunk, None])[:, 0]
            if keeps_chunks and len(ctx.kept) < head.chunking.kept:
                ctx.kept.append(log_probs)
            del log_probs  # or the next chunk would be computed beside this one
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.transform, ctx.width = head.transform, head.width
        return target_log_probs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        head = Head(weight, bias, ctx.transform, ctx.width)
        gradients = head.projection.start_backward(hidden, ctx.needs_input_grad)
        for chunk in head.chunks(len(hidden)):
            factor = -upstream[chunk, None]
            if ctx.kept:
                probs, factor = ctx.kept.pop(0).exp_(), factor * head.transform.scale
            else:
                probs = head.logits(hidden[chunk])
                factor = factor * head.transform.slope(probs)
                torch.softmax(probs, -1, out=probs)
            # d log p(target) / d logits = -(probs - one_hot(target)), computed in the memory of `probs`.
            probs[torch.arange(len(probs), device=probs.device), targets[chunk]] -= 1
            gradients.add(chunk, probs.mul_(factor))
            del probs, factor
        return *gradients.result(), None, None
