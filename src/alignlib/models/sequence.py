"""Sequence parallelism: the ranks of a group each run a part of a packed pass's tokens.

Around attention they trade tokens for heads, as in Ulysses, so each attends over the whole pass with some of the heads.
Every rank ends with the whole result and computes the same loss. Its engine divides that by the size of the group.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from alignlib.distributed.groups import summed
from alignlib.models.kernels.attention import Kernel, Mix, Packed

HEADS, TOKENS = 2, 1  # the dimensions of [1, tokens, heads, size]


@dataclass(frozen=True)
class SequenceSplit:
    """This rank's part in a group that splits tokens. The engine's factory gives a `Network` one."""

    group: Any
    part: int
    ways: int
    exchange: Callable[[Tensor, int, int], Tensor]  # scatters the first dimension given, and gathers the second

    def own(self, count: int) -> slice:
        """This rank's share of so many things. With fewer things than ranks, some shares are empty."""
        return slice(count * self.part // self.ways, count * (self.part + 1) // self.ways)

    def total(self, values: Tensor) -> Tensor:
        return summed(values, self.group)

    def joined(self, values: Tensor, count: int) -> Tensor:
        """[count, ...]: all ranks' values, of which these are this rank's `own`."""
        own, rest = self.own(count), values.shape[1:]
        before, after = values.new_zeros(own.start, *rest), values.new_zeros(count - own.stop, *rest)
        return self.total(torch.cat([before, values, after]))

    def at_least_one(self, count: int) -> tuple[slice, int]:
        """This rank's share and its size. For an empty one the slice has one thing, so that the same weights run."""
        own = self.own(count)
        return (own, own.stop - own.start) if own.start < own.stop else (slice(0, 1), 0)


@dataclass(frozen=True)
class SplitPattern:
    """The pattern of one rank's tokens, where `whole` is that of the pass."""

    whole: Packed
    split: SequenceSplit
    read: Tensor  # among this rank's tokens

    def attend(self, layer: Any, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        split, heads = self.split, query.shape[1]
        if key.shape[1] % split.ways:  # too few to divide, so each rank gets copies for its own queries
            key, value = (each.repeat_interleave(heads // each.shape[1], dim=1) for each in (key, value))
        if kernel.sinks is not None:
            kernel = replace(kernel, sinks=kernel.sinks[split.own(heads)])
        inputs = [split.exchange(each.transpose(1, 2), HEADS, TOKENS).transpose(1, 2) for each in (query, key, value)]
        return split.exchange(self.whole.attend(layer, kernel, *inputs), TOKENS, HEADS)

    def mix(self, layer: nn.Module, run: Mix, hidden: Tensor) -> Tensor:
        """A recurrent layer has no heads to trade, so every rank runs all of it."""
        count = hidden.shape[1] * self.split.ways
        return self.whole.mix(layer, run, self.split.joined(hidden[0], count)[None])[:, self.split.own(count)]
