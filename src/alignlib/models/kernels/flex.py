"""Attention over packed rows as one GPU kernel: FlexAttention, with a block mask whose empty blocks it skips."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from alignlib.models.kernels.attention import Kernel, Packed
from alignlib.models.kernels.self_check import agrees

BLOCK = 128  # tokens on each side of a block of the mask
FEWEST_TOKENS = 128  # below this torch would compile another kernel, and the loop over rows is short
MOST_COMPILATIONS = 64  # each role, window and gradient mode needs its own; torch gives up after 8


@functools.cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(flex_attention)


def block_mask(rows: Packed, window: int | None, device: torch.device) -> BlockMask:
    """The mask of packed rows, [tokens, tokens]. A token sees a span of its own row, and a span of its lender's."""
    # For each token: the first key that it sees in its own row, and the start and end of those in its lender's.
    spans: list[tuple[int, int, int]] = []
    borrowed = rows.borrowed or [0] * len(rows.lengths)
    for start, length, count in zip(itertools.accumulate([0, *rows.lengths]), rows.lengths, borrowed, strict=False):
        if not count:
            lender = start
        for position in range(count, count + length):
            first = max(0, position + 1 - window) if window else 0
            spans.append((start + max(0, first - count), lender + first, lender + count))
    own, lent, lent_end = (torch.tensor(each).to(device, non_blocking=True) for each in zip(*spans, strict=True))

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return ((own[query] <= key) & (key <= query)) | ((lent[query] <= key) & (key < lent_end[query]))

    # We list the blocks ourselves, since `create_block_mask` would build a matrix of all pairs of tokens.
    touched = torch.zeros([math.ceil(len(spans) / BLOCK)] * 2, dtype=torch.int32)
    # Each range is a block of queries, with the first and last block of keys that one of them sees.
    ranges = {(at // BLOCK, span[0] // BLOCK, at // BLOCK) for at, span in enumerate(spans)}
    ranges |= {(at // BLOCK, a // BLOCK, (b - 1) // BLOCK) for at, (_, a, b) in enumerate(spans) if a < b}
    for block, first, last in ranges:
        touched[block, first : last + 1] = 1
    counts, order = (
        each.int()[None, None].to(device, non_blocking=True)
        for each in (touched.sum(-1), touched.argsort(dim=-1, descending=True, stable=True))
    )
    return BlockMask.from_kv_blocks(counts, order, BLOCK_SIZE=BLOCK, mask_mod=visible, seq_lengths=(len(spans),) * 2)


@dataclass(frozen=True)
class Flex(Packed):
    """The pattern of `Packed`, computed by FlexAttention. It falls back on the loop for dropout and for few tokens."""

    masks: dict[int | None, BlockMask] = field(default_factory=dict)  # by window, shared by all layers

    def attend(self, layer: Any, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if kernel.dropout or query.shape[2] < FEWEST_TOKENS:
            return super().attend(layer, kernel, query, key, value)
        if kernel.window not in self.masks:
            self.masks[kernel.window] = block_mask(self, kernel.window, query.device)
        cap = kernel.softcap or 0.0

        def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return torch.tanh(score / cap) * cap

        attention: Any = _compiled() if query.is_cuda else flex_attention
        with torch._dynamo.config.patch(recompile_limit=MOST_COMPILATIONS):
            options = {"scale": kernel.scaling, "enable_gqa": query.shape[1] > key.shape[1]}
            result = attention(query, key, value, capped if cap else None, self.masks[kernel.window], **options)
        return result.transpose(1, 2)


@dataclass
class Survey:
    """An attention pattern for a single token, which records the kinds of attention that a model's layers use."""

    kinds: set[tuple[Any, ...]] = field(default_factory=set)

    def attend(self, layer: Any, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.kinds.add((kernel, query.shape[1], key.shape[1], query.shape[3], query.dtype, query.device))
        return Packed([1]).attend(layer, kernel, query, key, value)

    def flex_works(self, learns: bool) -> bool:
        """Whether `Flex` passes its self-check for every recorded kind, with gradients too if the model `learns`."""
        return all(_works(*kind, learns) for kind in self.kinds)


@functools.cache
def _works(
    kernel: Kernel, heads: int, key_heads: int, size: int, dtype: torch.dtype, device: torch.device, learns: bool
) -> bool:
    """Compares `Flex` with `Packed` on random rows, one of which borrows a prompt."""

    def results(pattern: type[Packed]) -> list[Tensor]:
        found, generator = [], torch.Generator().manual_seed(0)
        for lengths in ([150, 40, 3], [70, 131, 200]):  # torch compiles again for the second length it meets
            query, key, value, upstream = (
                torch.randn(1, sum(lengths), count, size, generator=generator).to(device, dtype).requires_grad_(learns)
                for count in (heads, key_heads, key_heads, heads)
            )
            inputs = [each.transpose(1, 2) for each in (query, key, value)]
            result = pattern(lengths, [0, 50, 0]).attend(None, kernel, *inputs)  # type: ignore[arg-type]
            found += [result, *(torch.autograd.grad(result, inputs, upstream) if learns else ())]
        return found

    return agrees("FlexAttention", lambda: results(Flex), lambda: results(Packed))
