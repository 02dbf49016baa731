"""Adding in place to the gradients of the embedding, the linear layers and the output head, on a CPU.

Autograd would allocate a matrix for each of them in each micro-batch, and on a CPU fresh memory is slow.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from alignlib.models.forwards import Forward, Stage, through, wrap_forward

_is_in_place = False


@contextmanager
def in_place(allowed: bool = True) -> Iterator[None]:
    """Lets the backward passes inside it add straight to `weight.grad`.

    Autograd then never sees those gradients, so this does not suit an engine whose hooks wait for them, as ZeRO's do.
    A forward pass must not run inside it, unless in a block that it is not `allowed` in.
    """
    global _is_in_place
    before, _is_in_place = _is_in_place, allowed
    try:
        yield
    finally:
        _is_in_place = before


def own_gradient(weight: Tensor | None) -> Tensor | None:
    """`weight.grad`, if it exists and may now be added to in place. Otherwise None."""
    if _is_in_place and weight is not None and weight.is_leaf and weight.is_cpu:
        return weight.grad
    return None


def blank_gradient(weight: Any) -> Tensor:
    """fp32 zeros in the weight's shape. It reuses the buffer that `hand_over` last left with the weight."""
    spare = vars(weight).pop("spare_gradient", None)
    return torch.zeros_like(weight, dtype=torch.float32) if spare is None else spare.zero_()


def hand_over(weight: Any, gradient: Tensor, factor: Tensor) -> Tensor | None:
    """Delivers `factor * gradient`, where `gradient` came from `blank_gradient`.

    Returns what to give autograd: that product, or None if it has been added in place.
    """
    if (own := own_gradient(weight)) is None:
        return gradient.mul_(factor)
    own.add_(gradient, alpha=factor.item())
    weight.spare_gradient = gradient
    return None


def accumulate_embeddings(model: nn.Module) -> None:
    """Makes the model's plain embedding layers add to their gradients in place, inside `in_place`."""
    for layer in model.modules():
        if type(layer) is nn.Embedding and layer.max_norm is None:
            wrap_forward(layer, Stage.KERNEL, through(_look_up, layer))


def _look_up(layer: nn.Embedding, plain: Forward, input: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return plain(input)
    return _Lookup.apply(layer.weight, input, layer.padding_idx)


class _Lookup(torch.autograd.Function):
    """An embedding lookup whose backward pass touches only the rows that were looked up."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding_id: int | None) -> Tensor:
        ctx.weight, ctx.ids = weight, ids.flatten()
        ctx.padding_id = -1 if padding_id is None else padding_id
        return nn.functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        own, trained = own_gradient(ctx.weight), ctx.ids != ctx.padding_id
        gradient = torch.zeros_like(ctx.weight) if own is None else own
        gradient.index_add_(0, ctx.ids[trained], upstream.flatten(0, -2)[trained])
        return gradient if own is None else None, None, None
