"""The interface between a role and whatever holds its weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from alignlib.core.batch import Batch
from alignlib.core.errors import RunError
from alignlib.distributed.groups import own_group
from alignlib.distributed.ranks import Ranks
from alignlib.engines.offloading import OffloadedWeights
from alignlib.engines.placement import Placement
from alignlib.losses.base import Loss
from alignlib.models.distillation import View
from alignlib.models.loading import ModelSpec
from alignlib.models.network import Network, Result
from alignlib.models.outputs import NetworkOutputs

Decide = Callable[[float], float | None]  # from a gradient's norm to its multiplier, or to None to discard it
Terms = dict[str, Tensor]  # what a loss returns: `loss`, and its statistics
Weights = Iterable[tuple[str, Tensor]]  # whole, by name


@dataclass(frozen=True)
class MicroBatch:
    """The rows of one forward pass on this rank."""

    batch: Batch  # on the device, with the step's batch as its `whole`
    indices: list[int]  # of its rows in the whole batch
    counts: bool  # false for a filler, which an idle rank runs only to join the others' collectives
    teacher: Callable[[Batch], View] | None = None  # runs the teacher on these rows, if the loss asks for it
    beside: "Beside | None" = None  # the role that the pass may read, for a pipeline, which must run it beforehand


class Beside(Protocol):
    """The part of a `Role` that a pipeline needs to run it beside another."""

    engine: "Engine"

    def in_use(self) -> AbstractContextManager[None]: ...


def terms_of(loss: Loss, outputs: NetworkOutputs) -> Terms:
    """A loss's terms for one micro-batch."""
    return loss(outputs, outputs.batch)


class Engine(ABC):
    """Holds one role's weights, runs its micro-batches, and steps its optimizer. `EngineFactory` makes one per role.

    All ranks make the same calls in the same order, unless `decoding` allows otherwise. A subclass implements the
    abstract methods. One that interleaves micro-batches, as a pipeline does, also overrides `forward` and
    `forward_backward`.
    """

    network: Network
    optimizer: torch.optim.Optimizer  # of a trained role
    shapes: dict[str, torch.Size]  # of the trained weights, whole
    offloaded: OffloadedWeights | None = None  # of a frozen role that waits on the host

    def __init__(self, spec: ModelSpec, placement: Placement, ranks: Ranks) -> None:
        self.spec, self.placement = spec, placement
        self.mesh = ranks.mesh(placement.tensor_parallel, placement.sequence_parallel, placement.pipeline)
        self._group = own_group(self.mesh) if self.mesh.ways > 1 else None

    def forward(
        self, micro_batches: Iterable[MicroBatch], read: Callable[[NetworkOutputs], Result]
    ) -> Iterator[tuple[MicroBatch, Result]]:
        """Runs each micro-batch, and yields it with what `read` takes from its outputs."""
        network = self.network
        start = None if network.model.training else network.start  # with dropout no two passes are alike
        for position, micro_batch in enumerate(micro_batches):
            outputs = NetworkOutputs(network, micro_batch.batch, micro_batch.teacher)
            whole = micro_batch.batch.whole
            with start.remembering(whole, position) if start and whole else nullcontext():
                result = self.run(partial(read, outputs))
            del outputs  # its hidden states would outlive the pass
            yield micro_batch, result

    def forward_backward(
        self, micro_batches: Iterable[MicroBatch], loss: Loss, scale: float = 1.0
    ) -> list[tuple[MicroBatch, Terms]]:
        """Adds the gradient of `scale` times each micro-batch's loss. Returns each with its terms, detached.

        The sum over micro-batches and data-parallel ranks is the step's gradient: nothing is averaged.
        """
        done = []
        for micro_batch, terms in self.forward(micro_batches, partial(terms_of, loss)):
            self._backward(self._scaled_loss(micro_batch, terms, scale))
            done.append((micro_batch, {name: value.detach() for name, value in terms.items()}))
        return done

    def _scaled_loss(self, micro_batch: MicroBatch, terms: Terms, scale: float) -> Tensor:
        if not terms["loss"].requires_grad:
            raise RunError(f"The loss does not depend on any trained weight of {self.spec.source.key}.")
        return terms["loss"] * (scale if micro_batch.counts else 0.0)

    @abstractmethod
    def run(self, work: Callable[[], Result]) -> Result:
        """One forward pass. ZeRO-3 lends the weights only during it, so `work` does all that reads them."""

    @abstractmethod
    def decoding(self) -> AbstractContextManager[bool]:
        """Prepares for sampling. Yields whether each rank may now call the network directly, as often as it needs."""

    def _backward(self, loss: Tensor) -> None:
        """Adds the gradient of one micro-batch's loss."""
        loss.backward()

    @abstractmethod
    def step(self, decide: Decide) -> None:
        """Updates the weights as `decide` says, which is asked once if the gradient is finite. Clears the gradient.

        Even if nothing moves, the weights are afterwards those of the fp32 masters.
        """

    @abstractmethod
    def gather(self, name: str, slot: str) -> Tensor:
        """A trained weight (the slot `weight`) or one of its optimizer's tensors: whole, in fp32 and on the device.

        It may be the engine's own tensor, so it holds only until the next step, and must not be changed.
        """

    def read(self, name: str, slot: str) -> Tensor:
        """A copy on the CPU of what `gather` returns. A rank that only joins the collective calls `gather`."""
        return self.gather(name, slot).to("cpu", copy=True)

    @abstractmethod
    def write(self, name: str, slot: str, whole: Tensor) -> None:
        """Sets a weight's fp32 master, or one of its optimizer's tensors, from a whole tensor.

        Call `step` once before, so that the optimizer's state exists, and once after, so that the model is updated.
        """

    def from_leader(self, value: Result) -> Result:
        """The `value` of the leader of the ranks that sample together. Every one of them must call this."""
        held, mesh = [value], self.mesh.for_sampling
        if mesh.ways > 1:
            torch.distributed.broadcast_object_list(held, mesh.leader, self._group)
        return held[0]

    @abstractmethod
    def load_weights(self, weights: Weights) -> None:
        """Replaces weights of a role that is not being trained, at once."""

    @abstractmethod
    def close(self) -> None:
        """Frees the weights."""
