"""Adding to the gradient of the vocabulary's weights in place.

Autograd would make a new matrix of that size for the head and another for the embedding in each micro-batch, and on
a CPU fresh memory is slow.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_allowed: list[bool] = []


@contextmanager
def in_place() -> Iterator[None]:
    """Around a backward pass whose gradients no hook waits for."""
    _allowed.append(True)
    try:
        yield
    finally:
        _allowed.pop()


def own_gradient(weight: Tensor | None) -> Tensor | None:
    """The tensor to add to, where that is allowed."""
    return weight.grad if _allowed and weight is not None and weight.is_leaf and weight.is_cpu else None


def blank_gradient(weight: Any) -> Tensor:
    spare = vars(weight).pop("spare_gradient", None)
    return torch.zeros_like(weight, dtype=torch.float32) if spare is None else spare.zero_()


def handed_over(weight: Any, gradient: Tensor, factor: Tensor) -> Tensor | None:
    """What to give autograd for `factor` times a gradient from `blank_gradient`."""
    if (own := own_gradient(weight)) is None:
        return gradient.mul_(factor)
    own.add_(gradient, alpha=factor.item())
    weight.spare_gradient = gradient
    return None


def accumulate_embeddings(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Embedding and layer.max_norm is None:
            layer.forward = partial(_look_up, layer)  # type: ignore[method-assign]


def _look_up(layer: nn.Embedding, input: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return nn.Embedding.forward(layer, input)
    return _Lookup.apply(layer.weight, input, layer.padding_idx)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int | None) -> Tensor:
        ctx.weight, ctx.ids, ctx.padding = weight, ids.flatten(), -1 if padding is None else padding
        return nn.functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        own, trained = own_gradient(ctx.weight), ctx.ids != ctx.padding
        gradient = torch.zeros_like(ctx.weight) if own is None else own
        gradient.index_add_(0, ctx.ids[trained], upstream.flatten(0, -2)[trained])
        return gradient if own is None else None, None, None
