"""A loss on two models' logits over the whole vocabulary, computed a chunk at a time from their hidden states."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from alignlib.losses.base import Logits, LogitsLoss
from alignlib.models.head import Head


class View(NamedTuple):
    """A model's logits at a micro-batch's targets, before they are computed. `NetworkOutputs.view` makes it."""

    hidden: Tensor  # [targets, hidden]
    head: Head


def compare(student: View, teacher: View, targets: Tensor, loss: LogitsLoss) -> dict[str, Tensor]:
    """Applies `loss` to the two models' logits at `targets`, [targets], and returns its terms by name.

    The term `loss` is summed to a scalar, and has a gradient for the student. The others are [targets], with none.
    """
    terms: dict[str, Tensor] = {}  # filled by the forward pass, since autograd can return only tensors
    head = student.head
    total = _ChunkedLoss.apply(
        student.hidden, head.weight, head.bias, head, teacher, targets, loss, terms, torch.is_grad_enabled()
    )
    return terms | {"loss": total}


class _ChunkedLoss(torch.autograd.Function):
    """The sum of a loss over chunks, with its gradient found during the forward pass, so that no head runs twice.

    That is possible because the result is a scalar: the backward pass only has to multiply by the upstream gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,  # the head's own weight and bias, passed apart so that autograd tracks them
        bias: Tensor | None,
        head: Head,
        teacher: View,
        targets: Tensor,
        loss: LogitsLoss,
        terms: dict[str, Tensor],
        learning: bool,
    ) -> Tensor:
        gradients = head.projection.start_backward(hidden, ctx.needs_input_grad) if learning else None
        for chunk in head.chunks(len(hidden)):
            logits = head.logits(hidden[chunk]).requires_grad_(learning)
            with torch.set_grad_enabled(learning):
                chunk_terms = loss(Logits(logits, teacher.head.logits(teacher.hidden[chunk]), targets[chunk], chunk))
                if gradients:
                    (grad,) = torch.autograd.grad(chunk_terms["loss"].sum(), logits)
            if gradients:
                gradients.add(chunk, grad.mul_(head.transform.slope(logits.detach())))
            # Each term is allocated once. A small tensor kept from each chunk would fragment the heap.
            for name, values in chunk_terms.items():
                if name not in terms:
                    terms[name] = values.new_empty(len(hidden))
                terms[name][chunk] = values.detach()
        ctx.projection = head.projection
        ctx.gradients = gradients.result() if gradients else None
        return terms["loss"].sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *ctx.projection.scaled(gradients, upstream), None, None, None, None, None, None
