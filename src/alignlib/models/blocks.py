"""Options that act on a model's repeated transformer blocks. `forwards.Stage` says in what order they nest."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from alignlib.core.errors import Problem
from alignlib.models.forwards import Forward, Stage, through, wrap_forward


def blocks_of(model: Any) -> list[Any]:
    """A model's blocks, in order. The list is empty for an architecture that does not declare them."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def checkpoint_blocks(model: Any, key: str) -> None:
    """Turns on gradient checkpointing for each block. `key` is the setting that asked for it.

    transformers' own switch acts only in training mode, which would also turn on dropout.
    """
    for block in _required_blocks(model, key):
        wrap_forward(block, Stage.CHECKPOINT, through(_checkpointed))


def compile_blocks(model: Any, key: str) -> None:
    """Compiles each block, except for its attention over ragged rows. `key` is the setting that asked for it.

    Blocks share their code, so one compilation serves them all.
    """
    for block in _required_blocks(model, key):
        wrap_forward(block, Stage.COMPILE, partial(torch.compile, dynamic=True))


def trim_last_block(model: Any) -> None:
    """Makes the last block's feed-forward layer run only at the positions whose final states are read.

    No attention follows that layer, so its output elsewhere is never used. The attention pattern names the positions.
    """
    block = blocks_of(model)[-1]
    read: Tensor | None = None

    def note_positions(forward: Forward, *arguments: Any, **options: Any) -> Any:
        nonlocal read
        read = getattr(options.get("attention_pattern"), "read", None)
        return forward(*arguments, **options)

    def run_at_positions(forward: Forward, hidden: Tensor) -> Tensor:
        if read is None:
            return forward(hidden)
        return torch.zeros_like(hidden).index_copy_(1, read, forward(hidden.index_select(1, read)))

    wrap_forward(block, Stage.TRIM, through(note_positions))
    wrap_forward(block.mlp, Stage.TRIM, through(run_at_positions))


def _checkpointed(forward: Forward, *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    # Reentrant checkpointing would lose LoRA's gradient when a block's input is frozen.
    return checkpoint(partial(forward, **options), *arguments, use_reentrant=False)


def _required_blocks(model: Any, key: str) -> list[Any]:
    if not (blocks := blocks_of(model)):
        raise Problem(key, f"{key}: {model.config.model_type} models do not declare their blocks. Set it to false.")
    return blocks
