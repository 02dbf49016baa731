"""Frozen first layers, which a policy shares with its reference in memory and in compute."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from alignlib.core.batch import Batch
from alignlib.models.blocks import blocks_of

MOST_REMEMBERED = 32  # micro-batches, which bounds the memory whatever the size of a batch

Stacks = Sequence[Sequence[nn.Module]]  # the frozen blocks of any encoder, and of the decoder


def freeze_bottom(model: Any, count: int) -> Stacks:
    """Freezes all that runs before block `count`, and so a head that is tied to the embeddings."""
    whole = [model.get_encoder()] if model.config.is_encoder_decoder else []
    decoder = model.get_decoder() if whole else model
    stacks = [*map(blocks_of, whole), blocks_of(decoder)[:count]]
    inputs = [  # OPT-350M widens its embeddings with a layer
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding) or name.endswith(".project_in")
    ]
    for module in (*whole, *stacks[-1], *inputs):
        module.requires_grad_(False)
    if (head := model.get_output_embeddings()) and not head.weight.requires_grad:
        head.requires_grad_(False)
    return stacks


class StartingTop(nn.Module):
    """The trained layers as they started. In their places they make the model its own reference."""

    def __init__(self, model: nn.Module, twin: nn.Module, bottom: Stacks) -> None:
        super().__init__()
        self._places = list(_trained_modules(model, ""))
        self.layers = nn.ModuleList(twin.get_submodule(path).requires_grad_(False) for path in self._places)
        self._stacks = bottom
        self._batch = Batch([])
        self._outputs: dict[int, dict[int, Any]] = {}  # by micro-batch and stack

    @contextmanager
    def in_place(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for path, layer in zip(self._places, self.layers, strict=True):
                stack.callback(model.set_submodule, path, model.get_submodule(path))
                model.set_submodule(path, layer)
            yield

    @contextmanager
    def remembering(self, batch: Batch, position: int) -> Iterator[None]:
        """The frozen blocks run once for a micro-batch, until another batch comes.

        Only the whole batch and the position decide, so ranks that gather shards together all skip the same blocks.
        """
        if (batch.rows, batch.group) != (self._batch.rows, self._batch.group):
            self._batch, self._outputs = Batch(batch.rows, group=batch.group), {}
        if position >= MOST_REMEMBERED:
            yield
            return
        known = self._outputs.setdefault(position, {})

        def recall(number: int, last: bool, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            if number in known:
                return known[number]
            output = forward(*arguments, **options)
            return known.setdefault(number, output) if last else output

        with ExitStack() as stack:
            for number, blocks in enumerate(self._stacks):
                for block in blocks:
                    stack.callback(setattr, block, "forward", block.forward)
                    block.forward = partial(recall, number, block is blocks[-1], block.forward)
            yield


def _trained_modules(module: nn.Module, prefix: str) -> Iterator[str]:
    for name, child in module.named_children():
        trained = {weight.requires_grad for weight in child.parameters()}
        if trained == {True}:
            yield prefix + name
        elif True in trained:
            yield from _trained_modules(child, f"{prefix}{name}.")
