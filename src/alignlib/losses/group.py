"""The objectives of critic-free RL. `advantages` has one entry per response."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

from alignlib.core.batch import Batch
from alignlib.core.bounds import Natural, NonNegative, Positive
from alignlib.core.errors import UserError
from alignlib.core.lazy import torch
from alignlib.core.registry import register
from alignlib.losses.base import Outputs
from alignlib.losses.kl import ESTIMATORS
from alignlib.losses.ppo import clipped_policy_loss


@register("loss", "grpo")
@dataclass
class GRPOLoss:
    """Shao et al. (2024). Its variants differ only in these values."""

    family: ClassVar = "group"

    epsilon: Positive = 0.2
    epsilon_high: Positive | None = None  # by default `epsilon`
    beta: NonNegative = 0.0  # the weight of the KL to the reference; at 0 none is loaded
    kl_bias_correction: bool = False  # weigh that KL by the probability ratio
    scale_by_std: bool = True
    ratio: Literal["token", "sequence"] = "token"
    reduction: Literal["token", "sequence", "constant"] = "token"
    mask_truncated: bool = False  # a response that was cut off counts in its group's mean, but is not trained on
    resample: Natural = 0  # the most rounds in which tied groups are replaced

    def __post_init__(self) -> None:
        if self.kl_bias_correction and not self.beta:
            raise UserError("loss.kl_bias_correction acts only with a KL term. Set loss.beta.")

    @property
    def uses_reference(self) -> bool:
        return self.beta > 0

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        log_ratio = outputs.log_probs - batch["old_log_probs"]
        ratio = (batch.spread(batch.row_means(log_ratio)) if self.ratio == "sequence" else log_ratio).exp()
        advantages = batch.spread(batch["advantages"])
        loss = clipped_policy_loss(ratio, advantages, self.epsilon, self.epsilon_high)
        terms = {"policy_loss": self.mean(batch, loss), "clip_fraction": batch.token_mean(loss > -advantages * ratio)}
        if self.beta:
            kl = ESTIMATORS["k3"](outputs.log_probs - batch["reference_log_probs"])
            loss = loss + self.beta * kl * (ratio if self.kl_bias_correction else 1)
        return terms | {"loss": self.mean(batch, loss)}

    def mean(self, batch: Batch, per_token: torch.Tensor) -> torch.Tensor:
        if self.reduction == "token":
            return batch.token_mean(per_token)
        share = batch.per_row.get("kept_share", 1)  # a masked response counts as a row whose loss is 0
        if self.reduction == "sequence":
            return batch.row_mean(share * batch.row_means(per_token))
        return batch.row_mean(share * batch.row_sums(per_token) / batch["max_new_tokens"])


@register("loss", "dr-grpo")
@dataclass
class DrGRPO(GRPOLoss):
    """Liu et al. (2025)."""

    scale_by_std: bool = False
    reduction: Literal["token", "sequence", "constant"] = "constant"


@register("loss", "dapo")
@dataclass
class DAPO(GRPOLoss):
    """Yu et al. (2025)."""

    epsilon_high: Positive | None = 0.28
    resample: Natural = 3


@register("loss", "gspo")
@dataclass
class GSPO(GRPOLoss):
    """Zheng et al. (2025)."""

    epsilon: Positive = 3e-4
    epsilon_high: Positive | None = 4e-4
    ratio: Literal["token", "sequence"] = "sequence"
    reduction: Literal["token", "sequence", "constant"] = "sequence"


@register("loss", "rloo")
@dataclass
class RLOOLoss:
    """A whole response is one action, with one probability ratio."""

    family: ClassVar = "leave-one-out"

    epsilon: Positive = 0.2
    beta: NonNegative = 0.05  # the weight of the KL that is taken from each score; at 0 no reference is loaded

    @property
    def uses_reference(self) -> bool:
        return self.beta > 0

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        ratio = batch.row_sums(outputs.log_probs - batch["old_log_probs"]).exp()
        per_row = clipped_policy_loss(ratio, batch["advantages"], self.epsilon)
        loss = batch.row_mean(per_row)
        return {
            "loss": loss,
            "policy_loss": loss,
            "clip_fraction": batch.row_mean(per_row > -batch["advantages"] * ratio),
        }
