"""Process groups, sums and joins over one, and a relay along one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from alignlib.distributed.mesh import Mesh

_made: dict[tuple[Any, tuple[int, ...]], Any] = {}


def group_of(ranks: Sequence[int]) -> Any:
    """The process group of these ranks. The first time, every rank of the run must ask for it."""
    key = torch.distributed.group.WORLD, tuple(ranks)
    if key not in _made:
        _made[key] = torch.distributed.new_group(list(ranks))
    return _made[key]


def own_group(mesh: Mesh) -> Any:
    """The group of the ranks that run this one's rows. The first time, every rank of the run must call this."""
    return [group_of(mesh.ranks_of(replica)) for replica in range(mesh.data_size)][mesh.data_rank]


def concatenated(part: Tensor, group: Any, dimension: int = 0) -> Tensor:
    """The equal parts of a group's ranks as one tensor, on each of them. It has no gradient."""
    parts = [torch.empty_like(part) for _ in range(group.size())]
    torch.distributed.all_gather(parts, part.contiguous(), group)
    return torch.cat(parts, dimension)


def summed(values: Tensor, group: Any) -> Tensor:
    """The sum over a group, on each of its ranks. The gradient is that of the sum of all their losses."""
    return _Sum.apply(values, group)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, values.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(upstream, ctx.group), None


@dataclass(frozen=True)
class Relay:
    """One stage's ends of a pipeline, for a pass that all stages wait for."""

    group: Any
    ranks: Sequence[int]  # of the stages, in order
    stage: int

    def send(self, values: Tensor) -> None:
        torch.distributed.send(values.contiguous(), self.ranks[self.stage + 1], self.group)

    def receive(self, like: Tensor) -> Tensor:
        values = torch.empty_like(like, memory_format=torch.contiguous_format)
        torch.distributed.recv(values, self.ranks[self.stage - 1], self.group)
        return values

    def from_last(self, values: Tensor) -> Tensor:
        values = values.contiguous()
        torch.distributed.broadcast(values, self.ranks[-1], self.group)
        return values
