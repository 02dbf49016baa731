"""The engine of a role whose blocks are divided among the stages of a pipeline."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from alignlib.distributed.groups import group_of
from alignlib.distributed.ranks import Ranks
from alignlib.engines.anatomy import Anatomy
from alignlib.engines.engine import Decide, Engine, MicroBatch, Terms, Weights, terms_of
from alignlib.engines.optimizers import OptimizerSettings
from alignlib.engines.pipeline.schedule import run_stages
from alignlib.engines.placement import Placement
from alignlib.engines.stepping import apply, build_optimizer
from alignlib.losses.base import Loss
from alignlib.models.kernels.accumulation import accumulate_embeddings, in_place
from alignlib.models.loading import ModelSpec, load_network
from alignlib.models.network import Result
from alignlib.models.outputs import NetworkOutputs
from alignlib.models.stage_loading import load_stage
from alignlib.models.stages import PipelineCut
from alignlib.models.starting_model import StartingModel


class PipelineEngine(Engine):
    """Holds one stage's weights. The optimizer's state is sharded as in ZeRO-1: each weight has one owner.

    In a step, all the ranks that hold a weight send its owner their gradients, and get the new weight back. That is
    also how tied embeddings, which the first stage and the last both hold, stay one weight.
    """

    def __init__(self, spec: ModelSpec, placement: Placement, settings: OptimizerSettings | None, ranks: Ranks) -> None:
        super().__init__(spec, placement, ranks)
        self.device = ranks.device
        self.cut = cut = PipelineCut(Anatomy(spec).stage_edges(placement.pipeline), self.mesh.part)

        def load(**options: Any) -> Any:
            return load_stage(StartingModel(spec), cut, placement.dtype, ranks.device, **options)

        network = self.network = load_network(spec, placement.dtype, ranks.device, load=load)
        network.join_pipeline(cut, self._group, self.mesh.ranks_of(self.mesh.data_rank))
        self.weights = network.trained_weights()
        self.shapes = {name: weight.shape for name, weight in self.weights.items()}
        stages: dict[Any, tuple[int, ...]] = cut.holders(network.model)
        self._holders = {
            name: self._ranks_of(stages.get(weight, (cut.stages - 1,))) for name, weight in self.weights.items()
        }
        self._groups = {ranks: group_of(ranks) for ranks in sorted(set(self._holders.values())) if len(ranks) > 1}
        self._owners = _owners(self.shapes, self._holders)
        self._held = {name: weight for name, weight in self.weights.items() if ranks.rank in self._holders[name]}
        self._gradients: dict[str, Tensor] = {}  # in fp32, of weights that are not
        self.masters = {
            name: weight if weight.dtype == torch.float32 else weight.detach().float()
            for name, weight in self._held.items()
            if self._owners[name] == ranks.rank
        }
        if settings:
            self.optimizer = build_optimizer(settings, spec, self.weights, self.masters)
            self._prepare_gradients()

    def run(self, work: Callable[[], Result]) -> Result:
        return work()

    def forward(
        self, micro_batches: Iterable[MicroBatch], read: Callable[[NetworkOutputs], Result]
    ) -> Iterator[tuple[MicroBatch, Result]]:
        """Only the last stage has results."""
        done: list[tuple[MicroBatch, Result]] = []
        listed = list(micro_batches)
        run_stages(self.network, self._group, listed, lambda each, outputs: done.append((each, read(outputs))), False)
        return iter(done)

    def forward_backward(
        self, micro_batches: Iterable[MicroBatch], loss: Loss, scale: float = 1.0
    ) -> list[tuple[MicroBatch, Terms]]:
        listed, done = list(micro_batches), []
        # 1F1B needs as many micro-batches as there are stages.
        listed += [replace(listed[-1], counts=False)] * (self.cut.stages - len(listed))

        def scaled_loss(micro_batch: MicroBatch, outputs: NetworkOutputs) -> Tensor:
            terms = terms_of(loss, outputs)
            done.append((micro_batch, {name: value.detach() for name, value in terms.items()}))
            return self._scaled_loss(micro_batch, terms, scale)

        with in_place():
            run_stages(self.network, self._group, listed, scaled_loss, learning=True)
        return done

    @contextmanager
    def decoding(self) -> Iterator[bool]:
        yield True

    def step(self, decide: Decide) -> None:
        for name, weight in self._held.items():
            gradient = self._gradients.pop(name, weight.grad)
            if gradient is None:
                gradient = torch.zeros_like(weight, dtype=torch.float32)
            if group := self._groups.get(self._holders[name]):
                torch.distributed.reduce(gradient, self._owners[name], group=group)
            if name in self.masters:
                self.masters[name].grad = gradient
        gradients = [master.grad for master in self.masters.values() if master.grad is not None]
        squares = torch.nn.utils.get_total_norm(gradients).to(self.device).double().square()
        torch.distributed.all_reduce(squares)
        norm = squares.sqrt().item()
        apply(self.optimizer, decide(norm) if math.isfinite(norm) else None)
        for name, weight in self._held.items():
            if (master := self.masters.get(name, weight)) is not weight:
                weight.data.copy_(master)
                master.grad = None
            if weight.grad is not None:
                weight.grad.zero_()
            if group := self._groups.get(self._holders[name]):
                torch.distributed.broadcast(weight.data, self._owners[name], group=group)

    def gather(self, name: str, slot: str) -> Tensor:
        whole = self._slot(name, slot) if name in self.masters else torch.empty(self.shapes[name], device=self.device)
        torch.distributed.broadcast(whole, self._owners[name])
        return whole

    def write(self, name: str, slot: str, whole: Tensor) -> None:
        if name in self.masters:
            self._slot(name, slot).copy_(whole)

    def load_weights(self, weights: Weights) -> None:
        for name, whole in weights:
            if not (weight := self.network.get_parameter(name)).is_meta:
                weight.data.copy_(whole)

    def close(self) -> None:
        del self.network

    def _ranks_of(self, stages: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(rank for rank in range(self.mesh.size) if rank % self.cut.stages in stages)

    def _prepare_gradients(self) -> None:
        """Has fp32 gradients add up in place, and moves any others into fp32 after each micro-batch."""
        if self.device.type == "cpu" and self.placement.dtype == torch.float32:
            accumulate_embeddings(self.network)
        for name, weight in self._held.items():
            if weight.dtype == torch.float32:
                weight.grad = torch.zeros_like(weight)
            else:
                weight.register_post_accumulate_grad_hook(lambda own, name=name: self._add_in_fp32(name, own))

    def _add_in_fp32(self, name: str, weight: nn.Parameter) -> None:
        assert weight.grad is not None
        earlier = self._gradients.get(name)
        self._gradients[name] = weight.grad.float() if earlier is None else earlier.add_(weight.grad)
        weight.grad = None

    def _slot(self, name: str, slot: str) -> Tensor:
        master = self.masters[name]
        return master.data if slot == "weight" else self.optimizer.state[master][slot]


def _owners(shapes: dict[str, torch.Size], holders: dict[str, tuple[int, ...]]) -> dict[str, int]:
    """Gives each weight, the largest first, to that one of its holders which owns the least so far."""
    owners, loads = {}, dict.fromkeys((rank for ranks in holders.values() for rank in ranks), 0)
    for name in sorted(shapes, key=lambda name: (len(holders[name]), -shapes[name].numel())):
        owners[name] = min(holders[name], key=loads.__getitem__)
        loads[owners[name]] += shapes[name].numel()
    return owners
