"""The registered optimizers. Each is a config section, and builds a library's own class."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

from alignlib.core.bounds import BelowOne, Count, Natural, NonNegative, Positive
from alignlib.core.errors import UserError, suggest
from alignlib.core.lazy import torch
from alignlib.core.registry import register, registered
from alignlib.core.validation import validated
from alignlib.engines.schedules import Exponential, Schedule, Share

Groups = list[dict[str, Any]]


@dataclass
class OptimizerSettings:
    # Whether each number is updated by itself. If not, flat shards and split layers would change the result.
    elementwise: ClassVar[bool] = False

    lr: NonNegative = 1e-5
    weight_decay: NonNegative = 0.0  # on matrices; biases and norms never decay
    schedule: str = "constant"
    schedule_options: dict[str, Any] = field(default_factory=dict)
    min_lr: NonNegative = 0.0  # where a decay ends
    warmup_steps: Natural = 0  # in optimizer updates
    decay_steps: Count | None = None  # the updates from the warm-up to `min_lr`; by default all the rest
    clip_norm: NonNegative = 1.0  # 0 is off
    ema_decay: BelowOne | None = None  # keep a moving average of the weights, and export it too

    def __post_init__(self) -> None:
        known = registered("schedule")
        if self.schedule not in known:
            raise UserError(f"optimizer.schedule={self.schedule} is not registered. {suggest(self.schedule, known)}")
        self._schedule: Schedule = validated("optimizer.schedule_options", known[self.schedule], self.schedule_options)
        if self.min_lr > self.lr or ((self.min_lr or self.decay_steps) and not self._schedule.decays):
            raise UserError(
                "optimizer.min_lr and .decay_steps need a decaying schedule and a higher lr. Set those, or remove them."
            )
        if isinstance(self._schedule, Exponential) and not self.min_lr:
            raise UserError("An exponential schedule never reaches 0. Set optimizer.min_lr.")

    @property
    def follows_run_length(self) -> bool:
        return self._schedule.decays and not self.decay_steps

    def shares(self, total_updates: int) -> Share:
        warmup, floor = self.warmup_steps, self.min_lr and self.min_lr / self.lr
        end = warmup + (self.decay_steps or max(total_updates - warmup, 1))
        shape = self._schedule.shape(warmup, end)
        return lambda done: shape(done) if done < warmup else self._schedule.lifted(shape(min(done, end)), floor)

    def build(self, groups: Groups) -> torch.optim.Optimizer:
        """Each group has its `params` and `weight_decay`, and is given its `lr` before every update."""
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
    """As transformers' Trainer sets it up: `lr` is the step size, and is not scaled by the weights."""

    def build(self, groups: Groups) -> torch.optim.Optimizer:
        from transformers.optimization import Adafactor

        return Adafactor(groups, lr=self.lr, scale_parameter=False, relative_step=False)


@register("optimizer", "lamb")
@dataclass
class LAMB(OptimizerSettings):
    """With no bias correction of the moments, which the trust ratio all but cancels."""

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
