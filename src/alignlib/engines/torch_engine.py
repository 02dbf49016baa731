"""Plain torch in one process: the oracle for every other layout, and the home of frozen models that are not sharded."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from alignlib.distributed.ranks import Ranks
from alignlib.engines.engine import Decide, Engine, Weights
from alignlib.engines.optimizers import OptimizerSettings
from alignlib.engines.placement import Placement
from alignlib.engines.stepping import apply, build_optimizer
from alignlib.models.kernels.accumulation import accumulate_embeddings, in_place
from alignlib.models.loading import ModelSpec, load_network
from alignlib.models.network import Result


class TorchEngine(Engine):
    """Holds a whole model on one device, and trains it with plain autograd."""

    def __init__(self, spec: ModelSpec, placement: Placement, settings: OptimizerSettings | None, ranks: Ranks) -> None:
        super().__init__(spec, placement, ranks)
        self.network = load_network(spec, placement.dtype, ranks.device).to(ranks.device)
        self.weights = self.network.trained_weights()
        self.shapes = {name: weight.shape for name, weight in self.weights.items()}
        # Half precision would round small updates away, so the optimizer works on fp32 copies.
        self.masters = {
            name: weight if weight.dtype == torch.float32 else weight.detach().float()
            for name, weight in self.weights.items()
        }
        self._copies = [
            (weight, self.masters[name]) for name, weight in self.weights.items() if weight is not self.masters[name]
        ]
        if settings:
            self.optimizer = build_optimizer(settings, spec, self.masters)
        self._keeps_gradients = bool(settings) and ranks.device.type == "cpu" and not self._copies
        if self._keeps_gradients:
            accumulate_embeddings(self.network)
            for weight in self.weights.values():  # from the start, so that a resume adds in the same order
                weight.grad = torch.zeros_like(weight)

    def run(self, work: Callable[[], Result]) -> Result:
        return work()

    @contextmanager
    def decoding(self) -> Iterator[bool]:
        yield True

    def _backward(self, loss: Tensor) -> None:
        with in_place():
            loss.backward()
        for weight, master in self._copies:
            if weight.grad is not None:
                master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
                weight.grad = None

    def step(self, decide: Decide) -> None:
        gradients = [master.grad for master in self.masters.values() if master.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients).item()
        apply(self.optimizer, decide(norm) if math.isfinite(norm) else None)
        self.optimizer.zero_grad(set_to_none=not self._keeps_gradients)
        for weight, master in self._copies:
            weight.data.copy_(master)

    def close(self) -> None:
        del self.network

    def gather(self, name: str, slot: str) -> Tensor:
        return self._slot(name, slot)

    def write(self, name: str, slot: str, whole: Tensor) -> None:
        self._slot(name, slot).copy_(whole)

    def load_weights(self, weights: Weights) -> None:
        for name, whole in weights:
            self.network.get_parameter(name).data.copy_(whole)

    def _slot(self, name: str, slot: str) -> Tensor:
        master = self.masters[name]
        return master.data if slot == "weight" else self.optimizer.state[master][slot]
