"""Attention over packed rows, plugged into transformers' own model classes through their attention interface.

The model's forward call takes an `attention_pattern` keyword, which transformers hands down to each layer's attention
function. Only a model that has passed the trial in `probing.py` is loaded with it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

IMPLEMENTATION = "alignlib_packed"  # the `attn_implementation` under which transformers knows our function
# What layers pass on that does not change their attention. Any other option might, so it is refused.
_WITHOUT_EFFECT = {
    *("position_ids", "use_cache", "cache_position", "return_dict", "is_causal", "past_key_values", "cache"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "position_embeddings", "logits_to_keep"),
}

Spans = Sequence[tuple[int, int]]  # the start and the end of each


@dataclass(frozen=True)
class Kernel:
    """The arithmetic of one layer's attention, made for each call from the options that the layer passes."""

    scaling: float | None  # of the scores; None is 1 / sqrt(size)
    window: int | None  # a query sees this many keys, its own included; None is all before it
    softcap: float | None  # scores become softcap * tanh(score / softcap)
    dropout: float = 0.0
    sinks: Tensor | None = field(default=None, compare=False)  # [heads]: the score of one more key, whose value is 0

    def visible(self, query_positions: Tensor, key_count: int) -> Tensor:
        """[queries, keys]: whether a query at each of the positions, [queries], sees each key."""
        distance = query_positions[:, None] - torch.arange(key_count, device=query_positions.device)
        return (distance >= 0) & (distance < (self.window or key_count))

    def causal(self, query: Tensor, key: Tensor, value: Tensor, mutual: Spans = ()) -> Tensor:
        """Causal attention within one row, whose queries are those of its last tokens. Shapes are as in `masked`.

        A token in a `mutual` span also sees the later tokens of that span.
        """
        start, length = key.shape[2] - query.shape[2], key.shape[2]
        if not (start or mutual or self._needs_scores or length > (self.window or length)):
            return self.masked(query, key, value, None)
        mask = self.visible(torch.arange(start, length, device=query.device), length)
        for first, end in mutual:
            if first >= start:
                mask[first - start : end - start, first:end] |= mask.new_ones(end - first, end - first).triu()
        return self.masked(query, key, value, mask)

    def masked(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """Attention under a boolean mask that broadcasts to [rows, heads, queries, keys]. None is the causal mask.

        `query` and the result are [rows, heads, queries, size]. `key` and `value` are [rows, key heads, keys, size].
        """
        groups = query.shape[1] // key.shape[1]
        # Under torch.compile `groups > 1` is symbolic, and `enable_gqa` takes only a plain bool.
        grouped = {"enable_gqa": True} if groups > 1 else {}
        if not self._needs_scores:
            return scaled_dot_product_attention(
                query, key, value, mask, self.dropout, is_causal=mask is None, scale=self.scaling, **grouped
            )
        assert mask is not None
        scores = query @ key.repeat_interleave(groups, 1).mT * (self.scaling or query.shape[-1] ** -0.5)
        if self.softcap:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        scores = scores.masked_fill(~mask, -torch.inf)
        weights = torch.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), self.dropout, train=True)
        result = weights @ value.repeat_interleave(groups, 1)
        return result if self.sinks is None else self.sunk(result, scores.float().logsumexp(-1))

    def sunk(self, result: Tensor, log_totals: Tensor) -> Tensor:
        """Takes the sinks' share off a result. `log_totals`, [rows, heads, queries], is each query's logsumexp.

        Where heads that share keys stand in the place of queries, as in decoding, the sinks are laid out alike.
        """
        assert self.sinks is not None
        kept = torch.sigmoid(log_totals - self.sinks.float().view(result.shape[1], -1))
        return result * kept[..., None].to(result.dtype)

    @property
    def _needs_scores(self) -> bool:
        return bool(self.softcap) or self.sinks is not None


class AttentionPattern(Protocol):
    """Says which tokens of a forward pass attend to which, and computes that attention for every layer.

    The network makes one for packed rows, and the sampler for each pass that writes to its key-value cache. A pattern
    may also have `read`, as `Packed` does.
    """

    def attend(self, layer: Any, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[1, heads, tokens, size] to [1, tokens, heads, size]. `layer` is transformers' attention module."""


Mix = Callable[[Tensor, Any], Tensor]  # a layer of `recurrent.py`, from [rows, tokens, hidden] and a cache or None


@dataclass(frozen=True)
class Mutual:
    """The tokens of an image that see each other in both directions, as Gemma's do."""

    spans: Sequence[Spans] = ()  # for each row, by its own positions
    in_full_layers: bool = True  # or only in those that have a window

    def of(self, row: int, kernel: Kernel) -> Spans:
        return self.spans[row] if self.spans and (self.in_full_layers or kernel.window) else ()


@dataclass(frozen=True)
class Packed:
    """The pattern of rows laid end to end. Each attends only to itself, so the cost is the sum of squared lengths."""

    lengths: Sequence[int]  # the tokens that each row has in the packed sequence
    # How many opening tokens each row leaves out. It attends to those of its lender: the last row that left out none.
    borrowed: Sequence[int] = ()
    read: Tensor | None = None  # the distinct positions whose final states are used; None is all
    mutual: Mutual = Mutual()

    def attend(self, layer: torch.nn.Module, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows = zip(*(states.split(list(self.lengths), dim=2) for states in (query, key, value)), strict=True)
        results = []
        for row, ((queries, keys, values), borrowed) in enumerate(zip(rows, self._borrowed, strict=True)):
            if not borrowed:
                lender_keys, lender_values = keys, values
            else:
                keys = torch.cat([lender_keys[:, :, :borrowed], keys], dim=2)
                values = torch.cat([lender_values[:, :, :borrowed], values], dim=2)
            if queries.shape[2]:
                results.append(kernel.causal(queries, keys, values, self.mutual.of(row, kernel)).transpose(1, 2))
        return torch.cat(results, dim=1)

    def mix(self, layer: torch.nn.Module, run: Mix, hidden: Tensor) -> Tensor:
        """Runs a recurrent layer on each row alone: [1, tokens, hidden] in and out. It reads borrowed tokens again."""
        results = []
        for own, borrowed in zip(hidden.split(list(self.lengths), dim=1), self._borrowed, strict=True):
            if not borrowed:
                lender = own
            if own.shape[1]:
                results.append(run(torch.cat([lender[:, :borrowed], own], dim=1), None)[:, borrowed:])
        return torch.cat(results, dim=1)

    @property
    def _borrowed(self) -> Sequence[int]:
        return self.borrowed or [0] * len(self.lengths)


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
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The function that transformers calls in each layer. It returns no attention weights."""
    unknown = [name for name, given in others.items() if given is not None and name not in _WITHOUT_EFFECT]
    if unknown or attention_mask is not None:
        raise NotImplementedError(f"its attention takes {unknown[0] if unknown else 'a mask of its own'}")
    kernel = Kernel(scaling, sliding_window, softcap, dropout, s_aux)
    return _attend(attention_pattern, module, kernel, query, key, value).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attention)
