"""Llama's RMS norm and gated feed-forward layer, in fewer passes, and with less kept for the backward pass."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu
from transformers.activations import SiLUActivation

from alignlib.models.forwards import Forward, Stage, wrap_forward


def fuse_llama_layers(model: nn.Module) -> None:
    """Replaces those layers, in a model whose `Architecture` has `llama_layers`."""
    for layer in model.modules():
        if type(layer).__name__.endswith("RMSNorm"):
            wrap_forward(layer, Stage.KERNEL, partial(_with_fused_norm, layer))
        elif isinstance(getattr(layer, "act_fn", None), SiLUActivation | nn.SiLU):
            wrap_forward(layer, Stage.KERNEL, partial(_with_fused_gate, layer))


def _with_fused_norm(layer: Any, plain: Forward) -> Forward:
    def forward(inputs: Tensor) -> Tensor:
        if inputs.is_cuda and inputs.dtype == layer.weight.dtype:  # torch's own is one kernel there, but not on a CPU
            return rms_norm(inputs, inputs.shape[-1:], layer.weight, layer.variance_epsilon)
        if inputs.dtype == torch.float32:
            return _RMSNorm.apply(inputs, layer.weight, layer.variance_epsilon)
        return plain(inputs)

    return forward


def _with_fused_gate(layer: Any, _: Forward) -> Forward:
    return lambda inputs: layer.down_proj(_SwiGLU.apply(layer.gate_proj(inputs), layer.up_proj(inputs)))


class _RMSNorm(torch.autograd.Function):
    """A layer norm that takes the mean to be zero. So it can borrow that norm's fused backward pass."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
        inverse_rms = length.square_().div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(inputs, weight, inverse_rms)
        return (inputs * inverse_rms).mul_(weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, inverse_rms = ctx.saved_tensors
        mean, needed = torch.zeros_like(inverse_rms), [True, ctx.needs_input_grad[1], False]
        of_inputs, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            upstream, inputs, weight.shape, mean, inverse_rms, weight, None, needed
        )
        through_the_mean = (upstream @ weight)[..., None] * inverse_rms / len(weight)  # which that pass took off
        return of_inputs.add_(through_the_mean), of_weight, None


class _SwiGLU(torch.autograd.Function):
    """`silu(gate) * up`. The backward pass computes the first factor again, which autograd would have kept."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(upstream * up, gate), silu(gate).mul_(upstream)
