"""A frozen model that waits on the host, and visits its GPU for each use."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

SLAB = 2**30  # bytes
ALIGNMENT = 512  # bytes


class OffloadedWeights:
    """Keeps a network's weights in pinned memory, from which a GPU reads at the bus's full speed with no wait.

    The weights do not change on the device, so they are dropped there and never copied back. Buffers are small, and
    stay on the device.
    """

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        self.device, self._weights = device, list(network.parameters())
        self._is_on_device = False
        sizes, places = _packed([weight.nbytes for weight in self._weights])
        slabs = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for size in sizes]
        self._resting: list[Tensor] = []
        for weight, (slab, start) in zip(self._weights, places, strict=True):
            pinned = slabs[slab][start : start + weight.nbytes].view(weight.dtype).view(weight.shape)
            weight.data = pinned.copy_(weight.data)
            self._resting.append(pinned)

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Puts the weights on the device for a block, which must not change them. Blocks may nest."""
        if self._is_on_device:
            yield
            return
        self._is_on_device = True
        try:
            for weight, pinned in zip(self._weights, self._resting, strict=True):
                weight.data = pinned.to(self.device, non_blocking=True)
            yield
        finally:
            for weight, pinned in zip(self._weights, self._resting, strict=True):
                weight.data = pinned
            self._is_on_device = False


def pinned_bytes(sizes: Sequence[int]) -> int:
    """The pinned memory that `OffloadedWeights` takes for weights of these sizes, in bytes."""
    return sum(_packed(sizes)[0])


def _packed(sizes: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """Packs tensors into slabs. Returns the slabs' sizes, and each tensor's slab and offset, all in bytes.

    torch rounds each pinned allocation up to a power of two, so pinning weights one by one could waste nearly half.
    """
    aligned = [-(-size // ALIGNMENT) * ALIGNMENT for size in sizes]
    slabs: list[int] = []
    used: list[int] = []
    places, left = {}, sum(aligned)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        size = aligned[index]
        slab = next((at for at in range(len(slabs)) if used[at] + size <= slabs[at]), len(slabs))
        if slab == len(slabs):
            slabs.append(1 << (max(size, min(left, SLAB)) - 1).bit_length())
            used.append(0)
        places[index] = slab, used[slab]
        used[slab] += size
        left -= size
    return slabs, [places[index] for index in range(len(sizes))]
