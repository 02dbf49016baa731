"""Attention over packed rows, plugged into transformers' own model classes through their attention interface.

The model's forward call takes an `attention_pattern` keyword, which transformers hands down to each layer's attention
function. Only the model types that `architectures.py` marks as packing are loaded with it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

IMPLEMENTATION = "alignlib_packed"  # the `attn_implementation` under which transformers knows our function


@dataclass(frozen=True)
class Kernel:
    """The arithmetic of one layer's attention, made for each call from the options that the layer passes."""

    scaling: float | None  # of the scores; None is 1 / sqrt(size)
    window: int | None  # a query sees this many keys, its own included; None is all before it
    softcap: float | None  # scores become softcap * tanh(score / softcap)
    dropout: float = 0.0

    def visible(self, query_positions: Tensor, key_count: int) -> Tensor:
        """[queries, keys]: whether a query at each of the positions, [queries], sees each key."""
        distance = query_positions[:, None] - torch.arange(key_count, device=query_positions.device)
        return (distance >= 0) & (distance < (self.window or key_count))

    def causal(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Causal attention within one row, whose queries are those of its last tokens. Shapes are as in `masked`."""
        start, length = key.shape[2] - query.shape[2], key.shape[2]
        needs_mask = start or self.softcap or length > (self.window or length)
        mask = self.visible(torch.arange(start, length, device=query.device), length) if needs_mask else None
        return self.masked(query, key, value, mask)

    def masked(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """Attention under a boolean mask that broadcasts to [rows, heads, queries, keys]. None is the causal mask.

        `query` and the result are [rows, heads, queries, size]. `key` and `value` are [rows, key heads, keys, size].
        """
        groups = query.shape[1] // key.shape[1]
        # Under torch.compile `groups > 1` is symbolic, and `enable_gqa` takes only a plain bool.
        grouped = {"enable_gqa": True} if groups > 1 else {}
        if not self.softcap:
            return scaled_dot_product_attention(
                query, key, value, mask, self.dropout, is_causal=mask is None, scale=self.scaling, **grouped
            )
        assert mask is not None
        scores = query @ key.repeat_interleave(groups, 1).mT * (self.scaling or query.shape[-1] ** -0.5)
        scores = (torch.tanh(scores / self.softcap) * self.softcap).masked_fill(~mask, -torch.inf)
        weights = torch.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), self.dropout, train=True)
        return weights @ value.repeat_interleave(groups, 1)


class AttentionPattern(Protocol):
    """Says which tokens of a forward pass attend to which, and computes that attention for every layer.

    The network makes one for packed rows, and the sampler for each pass that writes to its key-value cache. A pattern
    may also have `read`, as `Packed` does.
    """

    def attend(self, layer: Any, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[1, heads, tokens, size] to [1, tokens, heads, size]. `layer` is transformers' attention module."""


@dataclass(frozen=True)
class Packed:
    """The pattern of rows laid end to end. Each attends only to itself, so the cost is the sum of squared lengths."""

    lengths: Sequence[int]  # the tokens that each row has in the packed sequence
    # How many opening tokens each row leaves out. It attends to those of its lender: the last row that left out none.
    borrowed: Sequence[int] = ()
    read: Tensor | None = None  # the distinct positions whose final states are used; None is all

    def attend(self, layer: torch.nn.Module, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows = zip(*(states.split(list(self.lengths), dim=2) for states in (query, key, value)), strict=True)
        results = []
        for (queries, keys, values), borrowed in zip(rows, self.borrowed or [0] * len(self.lengths), strict=True):
            if not borrowed:
                lender_keys, lender_values = keys, values
            else:
                keys = torch.cat([lender_keys[:, :, :borrowed], keys], dim=2)
                values = torch.cat([lender_values[:, :, :borrowed], values], dim=2)
            if queries.shape[2]:
                results.append(kernel.causal(queries, keys, values).transpose(1, 2))
        return torch.cat(results, dim=1)


@torch.compiler.disable  # a compiled block would otherwise be compiled again for each batch, or each layer's cache
def _attend(pattern: AttentionPattern, *arguments: Any) -> Tensor:
    return pattern.attend(*arguments)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attention_pattern: AttentionPattern,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[Tensor, None]:
    """The function that transformers calls in each layer. It returns no attention weights."""
    kernel = Kernel(scaling, sliding_window, softcap, dropout)
    return _attend(attention_pattern, module, kernel, query, key, value), None


AttentionInterface.register(IMPLEMENTATION, _attention)
