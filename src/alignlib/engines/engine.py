"""The interface between a role and whatever holds its weights."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor

from alignlib.engines.placement import Placement
from alignlib.models.network import Network, Result

Decide = Callable[[float], float | None]  # from a gradient's norm to its multiplier, or to None to discard it


class Engine(Protocol):
    """All ranks make the same calls in the same order, unless `decoding` allows otherwise."""

    network: Network
    placement: Placement
    optimizer: torch.optim.Optimizer  # of a trained role
    shapes: dict[str, torch.Size]  # of the trained weights, whole

    def run(self, work: Callable[[], Result]) -> Result:
        """One forward pass: `work` may read the network's weights."""

    def decoding(self) -> AbstractContextManager[bool]:
        """Yields whether the network can now be called directly, by each rank as often as it needs."""

    def backward(self, loss: Tensor) -> None:
        """Adds to the gradient. The sum over calls and data-parallel ranks is the step's: nothing is averaged."""

    def step(self, decide: Decide) -> None:
        """Updates as `decide` says, which is asked once if the gradient is finite. Then clears the gradient.

        Even if nothing moves, the weights are afterwards those of the fp32 masters.
        """

    def close(self) -> None:
        """Lets go of the weights."""

    def read(self, name: str, slot: str) -> Tensor:
        """A trained weight or one of its optimizer's slots: whole, in fp32 and on the CPU."""

    def write(self, name: str, slot: str, whole: Tensor) -> None:
        """The reverse. The optimizer's state exists only after a `step`, and weights take effect at the next."""
