"""The interface between a role and whatever holds its weights."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor

from alignlib.models.network import Network, Result
from alignlib.models.sampler import Call


class Engine(Protocol):
    """All ranks make the same calls in the same order, except inside `decoding`."""

    network: Network
    in_step: bool  # whether forward and backward passes communicate, so that all ranks must make equally many

    def run(self, work: Callable[[], Result]) -> Result:
        """One forward pass: `work` may read the network's weights."""

    def decoding(self) -> AbstractContextManager[Call]:
        """A stand-in for `run` that each rank may call as often as it needs, without gradients."""

    def backward(self, loss: Tensor) -> None:
        """Adds to the gradient. The sum over calls and ranks is the step's gradient: nothing is averaged."""

    def step(self, lr_factor: float, allow: Callable[[], bool]) -> float:
        """Clips, updates if `allow()`, and clears the gradient. Returns its norm before clipping.

        `allow` is asked once the gradient is known to be finite, and not otherwise.
        """

    def trained_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each trained weight, whole, in fp32 and on the CPU."""
