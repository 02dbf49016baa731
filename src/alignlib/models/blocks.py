"""Options that wrap each of a model's repeated blocks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.modeling_layers import GradientCheckpointingLayer

from alignlib.core.errors import UserError


def checkpoint_blocks(model: Any, key: str) -> None:
    """transformers' own switch acts only in training mode, which would bring dropout with it."""
    for block in _blocks(model, key):
        block.forward = partial(_checkpointed, block.forward)


def compile_blocks(model: Any, key: str) -> None:
    """Blocks share their code, so one compilation serves them all. Attention over ragged rows stays outside it."""
    for block in _blocks(model, key):
        block.forward = torch.compile(block.forward, dynamic=True)


def fuse_activations(model: Any) -> None:
    """transformers spells these out in eight operations, and keeps four results for the backward pass."""
    for module in model.modules():
        if isinstance(module, NewGELUActivation | FastGELUActivation):
            module.forward = partial(torch.nn.functional.gelu, approximate="tanh")


def trim_last_block(model: Any) -> None:
    """Nothing attends to its output, so its feed-forward runs only at the positions that the layout says are read."""
    block, read = blocks_of(model)[-1], None

    def note(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        nonlocal read
        read = getattr(options.get("layout"), "read", None)
        return forward(*arguments, **options)

    def where_read(forward: Callable[..., Any], hidden: torch.Tensor) -> torch.Tensor:
        if read is None:
            return forward(hidden)
        return torch.zeros_like(hidden).index_copy_(1, read, forward(hidden.index_select(1, read)))

    if hasattr(block, "mlp"):
        block.forward, block.mlp.forward = partial(note, block.forward), partial(where_read, block.mlp.forward)


def _checkpointed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    # The reentrant kind loses LoRA's gradient when a block's input is frozen.
    return checkpoint(partial(forward, **options), *arguments, use_reentrant=False)


def blocks_of(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def _blocks(model: Any, key: str) -> list[Any]:
    if not (blocks := blocks_of(model)):
        raise UserError(f"{key}: {model.config.model_type} models do not declare their blocks. Set it to false.")
    return blocks
