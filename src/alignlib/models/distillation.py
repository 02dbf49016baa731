"""A loss on two models' logits over the whole vocabulary, computed a chunk at a time from their hidden states."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from alignlib.losses.base import Logits, LogitsLoss
from alignlib.models.head import Head
from alignlib.models.kernels.accumulation import handed_over


class View(NamedTuple):
    """All that a model's logits follow from."""

    hidden: Tensor  # [targets, hidden]
    head: Head


def compare(student: View, teacher: View, targets: Tensor, loss: LogitsLoss) -> dict[str, Tensor]:
    """The loss's terms for each target. The term `loss` comes summed, and alone has a gradient."""
    terms: dict[str, Tensor] = {}
    head = student.head
    total = _Chunked.apply(
        student.hidden, head.weight, head.bias, head, teacher, targets, loss, terms, torch.is_grad_enabled()
    )
    return terms | {"loss": total}


class _Chunked(torch.autograd.Function):
    """The gradient of a sum is known but for one factor, so it is found in the forward pass, and no head runs twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        teacher: View,
        targets: Tensor,
        loss: LogitsLoss,
        terms: dict[str, Tensor],
        learning: bool,
    ) -> Tensor:
        gradients = head.gradients(hidden, ctx.needs_input_grad) if learning else None
        for chunk in head.chunks(len(hidden)):
            logits = head.logits(hidden[chunk]).requires_grad_(learning)
            with torch.set_grad_enabled(learning):
                part = loss(Logits(logits, teacher.head.logits(teacher.hidden[chunk]), targets[chunk], chunk))
                if gradients:
                    (grad,) = torch.autograd.grad(part["loss"].sum(), logits)
            if gradients:
                gradients.add(chunk, grad.mul_(head.transform.slope(logits.detach())))
            # Into tensors made once: a small one kept from each chunk would fragment the heap between the large ones.
            for name, values in part.items():
                if name not in terms:
                    terms[name] = values.new_empty(len(hidden))
                terms[name][chunk] = values.detach()
        ctx.gradients, ctx.weight = gradients and gradients.result(), weight
        return terms["loss"].sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, bias), ctx.gradients = ctx.gradients, None
        weight = None if weight is None else handed_over(ctx.weight, weight, upstream)
        return hidden.mul_(upstream), weight, None if bias is None else bias.mul_(upstream), *[None] * 6
