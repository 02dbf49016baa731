"""A loss on two models' logits over the whole vocabulary, computed a chunk at a time from their hidden states."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from alignlib.losses.base import Logits, LogitsLoss
from alignlib.models.head import Head, spans


class View(NamedTuple):
    """A model's logits at a micro-batch's targets, before they are computed. `NetworkOutputs.view` makes it."""

    hidden: Tensor  # [targets, hidden]
    head: Head

    def at(self, targets: slice) -> "View":
        return View(self.hidden[targets], self.head)


def compare(student: View, teacher: View, targets: Tensor, loss: LogitsLoss, first: int = 0) -> dict[str, Tensor]:
    """Applies `loss` to the two models' logits at `targets`, [targets], and returns its terms by name.

    The term `loss` is summed to a scalar, and has a gradient for the student. The others are [targets], with none.
    `first` is the place of these targets among those of the micro-batch.
    """
    if first:
        loss = partial(_from, first, loss)
    terms: dict[str, Tensor] = {}  # filled by the forward pass, since autograd can return only tensors
    head = student.head
    total = _ChunkedLoss.apply(
        student.hidden, head.weight, head.bias, head, teacher, targets, loss, terms, torch.is_grad_enabled()
    )
    return terms | {"loss": total}


def _from(first: int, loss: LogitsLoss, logits: Logits) -> dict[str, Tensor]:

    return loss(logits._replace(at=slice(first + logits.at.start, first + logits.at.stop)))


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
            own, theirs = head.logits(hidden[chunk]), teacher.head.logits(teacher.hidden[chunk])
            for piece in spans(0, len(own), head.chunking.loss_rows):
                at = slice(chunk.start + piece.start, chunk.start + piece.stop)
                logits = own[piece].requires_grad_(learning)
                with torch.set_grad_enabled(learning):
                    piece_terms = loss(Logits(logits, theirs[piece], targets[at], at))
                    if gradients:
                        (grad,) = torch.autograd.grad(piece_terms["loss"].sum(), logits)
                # Each term is allocated once. A small tensor kept from each chunk would fragment the heap.
                for name, values in piece_terms.items():
                    if name not in terms:
                        terms[name] = values.new_empty(len(hidden))
                    terms[name][at] = values.detach()
                if gradients:  # the gradient takes the place of the logits
                    torch.mul(grad, head.transform.slope(own[piece]), out=own[piece])
            if gradients:
                gradients.add(chunk, own)
            del own, theirs, logits, piece_terms  # or the next chunk would be computed beside this one
        ctx.projection = head.projection
        ctx.gradients = gradients.result() if gradients else None
        return terms["loss"].sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *ctx.projection.scaled(gradients, upstream), None, None, None, None, None, None
