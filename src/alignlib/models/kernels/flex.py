"""Attention over packed rows as one GPU kernel: FlexAttention, with a block mask whose empty blocks it skips."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from alignlib.core.transfers import to_device
from alignlib.models.kernels.attention import Kernel, Mix, Packed
from alignlib.models.kernels.self_check import agrees

BLOCK = 128  # tokens on each side of a block of the mask
FEWEST_TOKENS = 128  # below this torch would compile another kernel, and the loop over rows is short
MOST_COMPILATIONS = 64  # each role, window and gradient mode needs its own; torch gives up after 8


@functools.cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(flex_attention)


def block_mask(rows: Packed, window: int | None, device: torch.device) -> BlockMask:
    """The mask of packed rows, [tokens, tokens]. A token sees a span of its own row, and a span of its lender's.

    The kernel skips a block that is not listed, and computes no mask in one that is listed as full. We list the blocks
    ourselves, since `create_block_mask` would build a matrix of all pairs of tokens.
    """
    own_span, lent_span = _spans(rows, window)
    touching, covering = _seeing_blocks(own_span) + _seeing_blocks(lent_span)
    full = covering == BLOCK
    own, lent, lent_end = (to_device(each.int(), device) for each in (own_span.start, lent_span.start, lent_span.end))

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return ((own[query] <= key) & (key <= query)) | ((lent[query] <= key) & (key < lent_end[query]))

    return BlockMask.from_kv_blocks(
        *_listed(to_device((touching > 0) & ~full, device)),
        *_listed(to_device(full, device)),
        BLOCK_SIZE=BLOCK,
        mask_mod=visible,
        seq_lengths=(len(own), len(own)),
    )


class Span(NamedTuple):
    """For each token of the packed sequence, a run of keys that it sees. It is empty unless `start < end`."""

    start: Tensor  # [tokens]
    end: Tensor  # [tokens], exclusive


def _spans(rows: Packed, window: int | None) -> tuple[Span, Span]:
    """The keys that each token sees in its own row, and those in its lender's. They do not overlap."""
    lengths = torch.tensor(rows.lengths)
    row_borrowed = torch.tensor(rows.borrowed or [0] * len(lengths))
    row_start = lengths.cumsum(0) - lengths
    row_lender = row_start.where(row_borrowed == 0, 0).cummax(0).values
    start, borrowed, lender = torch.stack([row_start, row_borrowed, row_lender]).repeat_interleave(lengths, dim=1)
    index = torch.arange(len(start))
    position = index - start + borrowed  # within its row, counting the borrowed tokens
    first = (position + 1 - (window or len(index))).clamp(min=0)  # the first position that it sees
    return Span(start + (first - borrowed).clamp(min=0), index + 1), Span(lender + first, lender + borrowed)


def _seeing_blocks(span: Span) -> Tensor:
    """[2, query blocks, key blocks]: how many of a block's queries see some of a block's keys, and how many see all."""
    blocks = math.ceil(len(span.start) / BLOCK)
    offset = torch.arange(len(span.start)) // BLOCK * (blocks + 1)

    def count(first: Tensor, end: Tensor, counted: Tensor) -> Tensor:
        """Each query adds 1 at its first key block and takes it off after its last, so a running sum counts them."""
        changes = torch.zeros(blocks * (blocks + 1), dtype=torch.int32)
        changes.index_add_(0, offset + first.clamp(max=blocks), counted.int())
        changes.index_add_(0, offset + end, -counted.int())
        return changes.view(blocks, blocks + 1).cumsum(1, dtype=torch.int32)[:, :blocks]

    first_whole, end_whole = (span.start + BLOCK - 1) // BLOCK, span.end // BLOCK
    some = count(span.start // BLOCK, (span.end + BLOCK - 1) // BLOCK, span.start < span.end)
    return torch.stack([some, count(first_whole, end_whole, first_whole < end_whole)])


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """[query blocks, key blocks] flags in `BlockMask`'s form: the number in each row, and their indices first."""
    flags = chosen.int()[None, None]
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()


def capping(cap: float | None) -> Callable[..., Tensor] | None:
    """FlexAttention's `score_mod` for a layer's soft cap."""
    if not cap:
        return None

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return torch.tanh(score / cap) * cap

    return capped


@dataclass(frozen=True)
class Flex(Packed):
    """The pattern of `Packed`, computed by FlexAttention. The loop takes dropout, few tokens and mutual spans."""

    masks: dict[int | None, BlockMask] = field(default_factory=dict)  # by window, shared by all layers

    def attend(self, layer: Any, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if kernel.dropout or query.shape[2] < FEWEST_TOKENS or any(self.mutual.spans):
            return super().attend(layer, kernel, query, key, value)
        if kernel.window not in self.masks:
            self.masks[kernel.window] = block_mask(self, kernel.window, query.device)
        attention: Any = _compiled() if query.is_cuda else flex_attention
        with torch._dynamo.config.patch(recompile_limit=MOST_COMPILATIONS):
            options = {"scale": kernel.scaling, "enable_gqa": query.shape[1] > key.shape[1]}
            result = flex(attention, kernel, query, key, value, self.masks[kernel.window], **options)
        return result.transpose(1, 2)


def flex(
    attention: Any, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> Tensor:
    """Calls FlexAttention with a layer's cap and sinks."""
    if kernel.sinks is None:
        return attention(query, key, value, capping(kernel.softcap), mask, **options)
    result, extras = attention(
        query, key, value, capping(kernel.softcap), mask, return_aux=AuxRequest(lse=True), **options
    )
    return kernel.sunk(result, extras.lse)


@dataclass
class Survey:
    """An attention pattern for a single token, which records the kinds of attention that a model's layers use."""

    kinds: set[tuple[Any, ...]] = field(default_factory=set)

    def attend(self, layer: Any, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        sizes = query.shape[1], key.shape[1], query.shape[3], value.shape[3]
        self.kinds.add((replace(kernel, sinks=None), kernel.sinks is not None, *sizes, query.dtype, query.device))
        return Packed([1]).attend(layer, kernel, query, key, value)

    def mix(self, layer: Any, run: Mix, hidden: Tensor) -> Tensor:
        return run(hidden, None)

    def flex_works(self, learns: bool) -> bool:
        """Whether `Flex` passes its self-check for every recorded kind, with gradients too if the model `learns`."""
        return all(_works(*kind, learns) for kind in self.kinds)


@functools.cache
def _works(
    kernel: Kernel,
    has_sinks: bool,
    heads: int,
    key_heads: int,
    size: int,
    value_size: int,
    dtype: torch.dtype,
    device: torch.device,
    learns: bool,
) -> bool:
    """Compares `Flex` with `Packed` on random rows, one of which borrows a prompt. Some blocks are full."""
    if has_sinks:
        kernel = replace(kernel, sinks=torch.linspace(-2, 4, heads).to(device, dtype))

    def results(pattern: type[Packed]) -> list[Tensor]:
        found, generator = [], torch.Generator().manual_seed(0)
        for lengths in ([150, 40, 3], [140, 270, 300]):  # torch compiles again for the second length it meets
            query, key, value, upstream = (
                torch.randn(1, sum(lengths), count, width, generator=generator).to(device, dtype).requires_grad_(learns)
                for count, width in ((heads, size), (key_heads, size), (key_heads, value_size), (heads, value_size))
            )
            inputs = [each.transpose(1, 2) for each in (query, key, value)]
            result = pattern(lengths, [0, 135, 0]).attend(None, kernel, *inputs)  # type: ignore[arg-type]
            found += [result, *(torch.autograd.grad(result, inputs, upstream) if learns else ())]
        return found

    return agrees("FlexAttention", lambda: results(Flex), lambda: results(Packed))
