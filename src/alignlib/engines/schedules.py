"""Schedules of the learning rate. Being functions of the update's number, they have no state to drift."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from alignlib.core.bounds import Count, Positive
from alignlib.core.lazy import torch
from alignlib.core.registry import register

Share = Callable[[int], float]  # of the full learning rate, after so many updates


class Schedule:
    """The base class of a schedule. Register a subclass with `@register("schedule", NAME)`."""

    decays: ClassVar[bool] = True

    def shape(self, warmup: int, total: int) -> Share:
        """The share of the learning rate: it rises to 1 over `warmup` updates, and falls towards 0 by `total`."""
        raise NotImplementedError

    def lifted(self, share: float, floor: float) -> float:
        """Maps a share of the decay from [0, 1] to [floor, 1], for `min_lr`."""
        return floor + (1 - floor) * share


def from_transformers(name: str, warmup: int, total: int, **options: Any) -> Share:
    """The function behind one of transformers' schedulers."""
    import transformers

    placeholder = torch.optim.SGD([torch.zeros(())], lr=1)
    return transformers.get_scheduler(name, placeholder, warmup, total, options).lr_lambdas[0]


@register("schedule", "constant")
@register("schedule", "constant_with_warmup")
@dataclass
class Constant(Schedule):
    decays: ClassVar = False

    def shape(self, warmup: int, total: int) -> Share:
        return from_transformers("constant_with_warmup", warmup, total)


@register("schedule", "linear")
@dataclass
class Linear(Schedule):
    def shape(self, warmup: int, total: int) -> Share:
        return from_transformers("linear", warmup, total)


@register("schedule", "exponential")
@dataclass
class Exponential(Linear):
    def lifted(self, share: float, floor: float) -> float:
        return floor ** (1 - share)


@register("schedule", "cosine")
@dataclass
class Cosine(Schedule):
    def shape(self, warmup: int, total: int) -> Share:
        return from_transformers("cosine", warmup, total)


@register("schedule", "cosine_with_restarts")
@dataclass
class CosineWithRestarts(Schedule):
    cycles: Count = 1

    def shape(self, warmup: int, total: int) -> Share:
        return from_transformers("cosine_with_restarts", warmup, total, num_cycles=self.cycles)


@register("schedule", "polynomial")
@dataclass
class Polynomial(Schedule):
    power: Positive = 1.0

    def shape(self, warmup: int, total: int) -> Share:
        return from_transformers("polynomial", warmup, total, power=self.power, lr_end=0)


@register("schedule", "noam")
@dataclass
class Noam(Polynomial):
    """A polynomial decay of power 0.5, which is what MiniLLM's code means by this name."""

    power: Positive = 0.5


@register("schedule", "inverse_sqrt")
@dataclass
class InverseSqrt(Schedule):
    timescale: Count | None = None  # by default the warm-up, or 10,000 updates without one

    def shape(self, warmup: int, total: int) -> Share:
        return from_transformers("inverse_sqrt", warmup, total, timescale=self.timescale)
