"""Plain torch in one process: the oracle for every other layout, and the home of frozen models that are not sharded."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from alignlib.core.ranks import Ranks
from alignlib.engines.optimizer import build_optimizer
from alignlib.engines.settings import OptimizerSettings
from alignlib.models.loading import Blueprint, load_network
from alignlib.models.network import Result
from alignlib.models.sampler import Call


class TorchEngine:
    in_step = False

    def __init__(self, blueprint: Blueprint, settings: OptimizerSettings | None, ranks: Ranks) -> None:
        self.network, new = load_network(blueprint, torch.float32)
        for weight in new:
            torch.nn.init.zeros_(weight)
        self.network.to(ranks.device).requires_grad_(settings is not None)
        if settings:
            self.settings = settings
            self.optimizer = build_optimizer(settings, self.network.parameters())

    def run(self, work: Callable[[], Result]) -> Result:
        return work()

    @contextmanager
    def decoding(self) -> Iterator[Call]:
        yield self.run

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, lr_factor: float, allow: Callable[[], bool]) -> float:
        norm = torch.nn.utils.clip_grad_norm_(self.network.parameters(), self.settings.clip_norm or math.inf).item()
        if math.isfinite(norm) and allow():
            for group in self.optimizer.param_groups:
                group["lr"] = self.settings.lr * lr_factor
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def trained_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, weight.detach().cpu()) for name, weight in self.network.named_parameters())
