"""`frozen_layers`: a frozen bottom of the model, which the policy and its reference share in memory and in compute."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from alignlib.core.batch import Batch
from alignlib.models.blocks import blocks_of
from alignlib.models.forwards import Forward, Stage, wrapped_forward

MOST_REMEMBERED = 32  # micro-batches whose frozen outputs are kept, which bounds the memory for any size of batch

Stacks = Sequence[Sequence[nn.Module]]  # the frozen blocks of the encoder, if there is one, and then of the decoder


def freeze_bottom(model: Any, count: int) -> Stacks:
    """Freezes the embeddings, any encoder and the decoder's first `count` blocks, and returns the frozen blocks.

    A head that is tied to the embeddings is frozen with them.
    """
    if model.config.is_encoder_decoder:
        model.get_encoder().requires_grad_(False)
        stacks = [blocks_of(model.get_encoder()), blocks_of(model.get_decoder())[:count]]
    else:
        stacks = [blocks_of(model)[:count]]
    for block in stacks[-1]:
        block.requires_grad_(False)
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding) or name.endswith(".project_in"):  # OPT-350M widens its embeddings
            module.requires_grad_(False)
    if (head := model.get_output_embeddings()) and not head.weight.requires_grad:
        head.requires_grad_(False)  # its bias too
    return stacks


class StartingTop(nn.Module):
    """A frozen copy of a model's trained layers, as they were at the start. `load_network` makes it.

    With these swapped in, the model is its own reference, and the frozen bottom exists only once.
    """

    def __init__(self, model: nn.Module, twin: nn.Module, bottom: Stacks) -> None:
        """`twin` is a second load of the model, of which only the layers that `model` trains are kept."""
        super().__init__()
        self._paths = list(_trained_modules(model))
        self.layers = nn.ModuleList(twin.get_submodule(path).requires_grad_(False) for path in self._paths)
        self._stacks = bottom
        self._batch = Batch([])
        self._outputs: dict[int, dict[int, Any]] = {}  # of `_batch`, by micro-batch and then by stack
        self.recalls = False  # whether the pass that is running skips the frozen blocks

    @contextmanager
    def in_place(self, model: nn.Module) -> Iterator[None]:
        """Swaps the starting layers into `model` for the length of a block."""
        with ExitStack() as restore:
            for path, layer in zip(self._paths, self.layers, strict=True):
                restore.callback(model.set_submodule, path, model.get_submodule(path))
                model.set_submodule(path, layer)
            yield

    @contextmanager
    def remembering(self, batch: Batch, position: int) -> Iterator[None]:
        """Wraps a forward pass over micro-batch number `position` of `batch`.

        The first such pass keeps the output of the frozen blocks, and later ones skip them, until another batch comes.
        Only the whole batch and the position decide that, so ranks that gather shards together skip the same blocks.
        """
        if (batch.rows, batch.group) != (self._batch.rows, self._batch.group):
            self._batch, self._outputs = Batch(batch.rows, group=batch.group), {}
        if position >= MOST_REMEMBERED:
            yield
            return
        outputs = self._outputs.setdefault(position, {})
        with ExitStack() as wrappers:
            self.recalls = bool(outputs)
            wrappers.callback(setattr, self, "recalls", False)
            for stack, blocks in enumerate(self._stacks):
                for block in blocks:
                    wrapper = partial(_recalling, outputs, stack, block is blocks[-1])
                    wrappers.enter_context(wrapped_forward(block, Stage.REMEMBER, wrapper))
            yield


def _recalling(outputs: dict[int, Any], stack: int, is_last: bool, forward: Forward) -> Forward:
    """A frozen block's forward. Once the output of its stack is known, every block of the stack returns that."""

    def recall(*arguments: Any, **options: Any) -> Any:
        if stack in outputs:
            return outputs[stack]
        output = forward(*arguments, **options)
        if is_last:
            outputs[stack] = output
        return output

    return recall


def _trained_modules(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The paths of the largest submodules whose weights are all trained."""
    for name, child in module.named_children():
        trained = [weight.requires_grad for weight in child.parameters()]
        if trained and all(trained):
            yield prefix + name
        elif any(trained):
            yield from _trained_modules(child, f"{prefix}{name}.")
