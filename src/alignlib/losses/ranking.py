"""The losses of a reward model, on the difference between the scores of a chosen and a rejected text."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from alignlib.core.batch import Batch
from alignlib.core.bounds import NonNegative
from alignlib.core.lazy import torch
from alignlib.core.registry import register
from alignlib.losses.base import Outputs


@dataclass
class RankingLoss:
    family: ClassVar = "ranking"
    usual_margin: ClassVar = 0.0

    margin: NonNegative | None = None  # by default the data's `margin` column, where a row has one
    centring: NonNegative = 0.0  # the weight of (chosen + rejected)², which keeps scores around 0

    def per_pair(self, excess: torch.Tensor) -> torch.Tensor:
        """`excess` is by how much the chosen score beats the rejected one and the margin."""
        raise NotImplementedError

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        chosen, rejected = outputs.scores.view(-1, 2).T
        margin = batch["margin"][::2].nan_to_num(self.usual_margin) if self.margin is None else self.margin
        losses = self.per_pair(chosen - rejected - margin) + self.centring * (chosen + rejected) ** 2
        return {
            "loss": batch.row_mean(losses),
            "accuracy": batch.row_mean(chosen > rejected),
            "margin": batch.row_mean(chosen - rejected),
            "chosen_reward": batch.row_mean(chosen),
            "rejected_reward": batch.row_mean(rejected),
        }


@register("loss", "bradley-terry")
@register("loss", "log-exp")  # softplus(-d) is the same function
@dataclass
class BradleyTerry(RankingLoss):
    def per_pair(self, excess: torch.Tensor) -> torch.Tensor:
        return -torch.nn.functional.logsigmoid(excess)


@register("loss", "ranking/hinge")
@dataclass
class RankingHinge(RankingLoss):
    usual_margin: ClassVar = 1.0

    def per_pair(self, excess: torch.Tensor) -> torch.Tensor:
        return (-excess).relu()
