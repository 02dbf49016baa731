"""Options that wrap each of a model's repeated blocks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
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
