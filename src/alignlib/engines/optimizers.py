"""The registered optimizers. Each is a config section, and builds a library's own class."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

from alignlib.core.bounds import BelowOne, Count, Natural, NonNegative, Positive
from alignlib.core.errors import Problem, suggest
from alignlib.core.lazy import torch
from alignlib.core.registry import register, registered
from alignlib.core.validation import validated
from alignlib.engines.schedules import Exponential, Schedule, Share

Groups = list[dict[str, Any]]


@dataclass
class OptimizerSettings:
    """The base class of an optimizer: the keys that all of them have, and `build`, which makes the torch optimizer.

    Register a subclass with `@register("optimizer", NAME)`. It gets clipping, schedules and a moving average.
    """

    # Whether each number is updated by itself. If not, flat shards and split layers would change the result.
    elementwise: ClassVar[bool] = False

    lr: NonNegative = 1e-5
    weight_decay: NonNegative = 0.0  # on matrices; biases and norms never decay
    schedule: str = "constant"
    schedule_options: dict[str, Any] = field(default_factory=dict)
    min_lr: NonNegative = 0.0  # where a decay ends
    warmup_steps: Natural = 0  # in optimizer updates
    warmup_ratio: BelowOne = field(default=0.0, kw_only=True)  # the same as a share of all the run's updates
    decay_steps: Count | None = None  # the updates from the warm-up to `min_lr`; by default all the rest
    clip_norm: NonNegative = 1.0  # 0 is off
    ema_decay: BelowOne | None = None  # keep a moving average of the weights, and export it too

    def __post_init__(self) -> None:
        """Does nothing. It is here for subclasses that call it."""

    def check_settings(self, key: str) -> None:
        """Refuses settings that cannot hold together. `key` is `optimizer` or `critic_optimizer`."""
        schedule = self._schedule(key)
        if self.warmup_steps and self.warmup_ratio:
            message = f"{key}.warmup_steps and {key}.warmup_ratio both set the warm-up. Set one of them to 0."
            raise Problem(f"{key}.warmup_ratio", message, also=[f"{key}.warmup_steps"])
        if self.min_lr > self.lr or ((self.min_lr or self.decay_steps) and not schedule.decays):
            raise Problem(
                f"{key}.min_lr",
                f"{key}.min_lr and .decay_steps need a decaying schedule and a higher lr. Set those, or remove them.",
                also=[f"{key}.decay_steps"],
            )
        if isinstance(schedule, Exponential) and not self.min_lr:
            message = f"An exponential schedule never reaches 0. Set {key}.min_lr."
            raise Problem(f"{key}.min_lr", message, also=[f"{key}.schedule"])

    def _schedule(self, key: str = "optimizer") -> Schedule:
        known = registered("schedule")
        if self.schedule not in known:
            message = f"{key}.schedule={self.schedule} is not registered. {suggest(self.schedule, known)}"
            raise Problem(f"{key}.schedule", message)
        return validated(f"{key}.schedule_options", known[self.schedule], self.schedule_options)

    @property
    def follows_run_length(self) -> bool:
        """Whether the learning rate of an update depends on the number of steps in the run."""
        return bool(self.warmup_ratio) or (self._schedule().decays and not self.decay_steps)

    def shares(self, total_updates: int) -> Share:
        """The schedule, as a function from the number of updates done to the share of `lr` for the next."""
        schedule, warmup = self._schedule(), self.warmup_steps or math.ceil(round(self.warmup_ratio * total_updates, 9))
        floor = self.min_lr / self.lr if self.min_lr else 0.0
        end = warmup + (self.decay_steps or max(total_updates - warmup, 1))
        shape = schedule.shape(warmup, end)
        return lambda done: shape(done) if done < warmup else schedule.lifted(shape(min(done, end)), floor)

    def build(self, groups: Groups) -> torch.optim.Optimizer:
        """Makes the torch optimizer. Each group has `params` and `weight_decay`, and gets its `lr` before an update."""
        raise NotImplementedError


@register("optimizer", "adamw")
@dataclass
class AdamW(OptimizerSettings):
    elementwise: ClassVar = True

    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    eps: Positive = 1e-8

    def build(self, groups: Groups) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, betas=self.betas, eps=self.eps, fused=True)


@register("optimizer", "sgd")
@dataclass
class SGD(OptimizerSettings):
    elementwise: ClassVar = True

    momentum: BelowOne = 0.0

    def build(self, groups: Groups) -> torch.optim.Optimizer:
        return torch.optim.SGD(groups, momentum=self.momentum)


@register("optimizer", "adafactor")
@dataclass
class Adafactor(OptimizerSettings):
    """Adafactor as transformers' Trainer sets it up: `lr` is the step size, and is not scaled by the weights."""

    def build(self, groups: Groups) -> torch.optim.Optimizer:
        from transformers.optimization import Adafactor

        return Adafactor(groups, lr=self.lr, scale_parameter=False, relative_step=False)


@register("optimizer", "lamb")
@dataclass
class LAMB(OptimizerSettings):
    """LAMB with no bias correction of the moments, which the trust ratio would all but cancel."""

    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    eps: Positive = 1e-6

    def build(self, groups: Groups) -> torch.optim.Optimizer:
        from pytorch_optimizer import Lamb

        # The paper's decay is part of the update that the trust ratio scales. Without `adam_debias` the library
        # would make the first steps up to ten times as long as `lr` says.
        options = {"weight_decouple": False, "adam_debias": True, "max_grad_norm": 0, "foreach": False}
        optimizer = Lamb(groups, betas=self.betas, eps=self.eps, **options)
        optimizer.clamp = math.inf  # of a weight's norm; its own 10 would slow every large matrix
        return optimizer
