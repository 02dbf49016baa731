"""The losses of a reward model, on the difference between the scores of a chosen and a rejected text."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from alignlib.core.batch import Batch
from alignlib.core.bounds import NonNegative
from alignlib.core.lazy import torch
from alignlib.core.registry import register
from alignlib.losses.base import Outputs, check_pairs


@dataclass
class RankingLoss:
    """The base class of the losses of `algorithm=reward-model`. A subclass writes `per_pair`.

    Its batch is grouped in pairs, with each chosen row just before its rejected one.
    """

    family: ClassVar = "ranking"
    usual_margin: ClassVar = 0.0  # the margin where neither `margin` nor the data gives one
    term_names: ClassVar = ("loss", "accuracy", "margin", "chosen_reward", "rejected_reward")

    margin: NonNegative | None = None  # by default the data's `margin` column, where a row has one
    centring: NonNegative = 0.0  # the weight of (chosen + rejected)², which keeps scores around 0

    def per_pair(self, excess: torch.Tensor) -> torch.Tensor:
        """[pairs]: each pair's loss, from `excess`, [pairs]: the chosen score minus the rejected and the margin."""
        raise NotImplementedError

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        check_pairs(self, batch)
        chosen, rejected = outputs.scores.view(-1, 2).T
        losses = self.per_pair(chosen - rejected - self._margins(batch)) + self.centring * (chosen + rejected) ** 2
        return {
            "loss": batch.row_mean(losses),
            "accuracy": batch.row_mean(chosen > rejected),
            "margin": batch.row_mean(chosen - rejected),
            "chosen_reward": batch.row_mean(chosen),
            "rejected_reward": batch.row_mean(rejected),
        }

    def _margins(self, batch: Batch) -> torch.Tensor | float:
        if self.margin is not None:
            return self.margin
        if "margin" not in batch.per_row:  # pairs that a trainer made itself
            return self.usual_margin
        return batch["margin"][::2].nan_to_num(self.usual_margin)


@register("loss", "bradley-terry")
@register("loss", "log-exp")  # softplus(-d) is the same function
@dataclass
class BradleyTerry(RankingLoss):
    """The negative log-likelihood of the preference under the Bradley-Terry model."""

    def per_pair(self, excess: torch.Tensor) -> torch.Tensor:
        return -torch.nn.functional.logsigmoid(excess)


@register("loss", "ranking/hinge")
@dataclass
class RankingHinge(RankingLoss):
    """A loss that is 0 once the chosen score leads by the margin."""

    usual_margin: ClassVar = 1.0

    def per_pair(self, excess: torch.Tensor) -> torch.Tensor:
        return (-excess).relu()
