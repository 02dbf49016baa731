"""Activation functions as one fused operation."""

from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation

from alignlib.models.forwards import Stage, wrap_forward


def fuse_activations(model: nn.Module) -> None:
    """Replaces the tanh approximations of GELU with torch's own.

    transformers spells them out in eight operations, and keeps four intermediate results for the backward pass.
    """
    for module in model.modules():
        if isinstance(module, NewGELUActivation | FastGELUActivation):
            wrap_forward(module, Stage.KERNEL, lambda _: _gelu)


def _gelu(inputs: Tensor) -> Tensor:
    """One function for all layers. With an object for each, every block would be compiled for itself."""
    return nn.functional.gelu(inputs, approximate="tanh")
