"""Attention over packed rows, plugged into transformers' own model classes through their attention interface.

The forward call takes a `layout` keyword, which transformers hands down to each layer's attention function.
Queries, keys and values arrive as [1, heads, tokens, size], and the result leaves as [1, tokens, heads, size].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

IMPLEMENTATION = "alignlib_packed"

# Using the interface does not make a model safe to pack: some mix tokens outside it, or keep their window in a mask
# that we never build. Each architecture here is tested against its own forward pass; all others run padded.
PACKABLE = frozenset(
    {"gpt2", "opt", "gpt_neox", "llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text"}
    | {"cohere", "granite", "olmo2", "phi", "phi3", "smollm3"}
)


@dataclass(frozen=True)
class Kernel:
    """One layer's kind of attention."""

    scaling: float | None
    window: int | None
    softcap: float | None
    dropout: float = 0.0

    def visible(self, query_positions: Tensor, key_count: int) -> Tensor:
        """[queries, keys]: which keys a query at each position sees."""
        distance = query_positions[:, None] - torch.arange(key_count, device=query_positions.device)
        return (distance >= 0) & (distance < (self.window or key_count))

    def causal(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The queries are those of the last keys."""
        start, length = key.shape[2] - query.shape[2], key.shape[2]
        plain = not (start or self.softcap) and length <= (self.window or length)
        mask = None if plain else self.visible(torch.arange(start, length, device=query.device), length)
        return self.masked(query, key, value, mask)

    def masked(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        groups = query.shape[1] // key.shape[1]
        grouped = {"enable_gqa": True} if groups > 1 else {}  # compiled, the comparison itself is no plain bool
        if not self.softcap:
            return scaled_dot_product_attention(
                query, key, value, mask, self.dropout, is_causal=mask is None, scale=self.scaling, **grouped
            )
        assert mask is not None
        scores = query @ key.repeat_interleave(groups, 1).mT * (self.scaling or query.shape[-1] ** -0.5)
        scores = (torch.tanh(scores / self.softcap) * self.softcap).masked_fill(~mask, -torch.inf)
        weights = torch.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), self.dropout, train=True)
        return weights @ value.repeat_interleave(groups, 1)


class Layout(Protocol):
    def attend(self, layer: Any, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Packed:
    """Rows end to end. Each attends to itself alone, so the cost is the sum of their squares."""

    lengths: Sequence[int]
    # A row may leave out so many opening tokens, and attend to those of the last row that left out none.
    borrowed: Sequence[int] = ()
    read: Tensor | None = None  # the positions whose final states are used, each once; by default all

    def attend(self, layer: torch.nn.Module, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows = zip(*(states.split(list(self.lengths), dim=2) for states in (query, key, value)), strict=True)
        results = []
        for (queries, *own), borrowed in zip(rows, self.borrowed or [0] * len(self.lengths), strict=True):
            if not borrowed:
                lender = seen = own
            else:
                seen = [torch.cat([lent[:, :, :borrowed], mine], dim=2) for lent, mine in zip(lender, own, strict=True)]
            if queries.shape[2]:
                results.append(kernel.causal(queries, *seen).transpose(1, 2))
        return torch.cat(results, dim=1)


def _attend(layout: Layout, *arguments: Any) -> Tensor:
    return layout.attend(*arguments)


_attend_uncompiled = torch.compiler.disable(_attend)  # loops that follow the rows would be compiled for each batch


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[Tensor, None]:
    attend = _attend if getattr(layout, "static", False) else _attend_uncompiled
    return attend(layout, module, Kernel(scaling, sliding_window, softcap, dropout), query, key, value), None


AttentionInterface.register(IMPLEMENTATION, _attention)
